"""Each feature gives on a simulated GPU what the reference kernels give on the CPU."""

import numpy as np
import pytest

from headrace.engine.core import EngineCore
from support.checkpoints import assert_close, assert_greedy, write_speaking, write_tiny
from support.gpu_features import FEATURES, ONE_LAYER, PROMPT, SCORED
from support.library import open_executor, request, run_together

pytestmark = pytest.mark.usefixtures("untuned")
SMALL = {"max_batch_size": 2, "max_num_tokens": 16}


def serve(folder, feature, options):
    with open_executor(folder, **SMALL | options) as executor:
        return [result for requests in feature.rounds for result in run_together(executor, requests)]


def numbers_of(result):
    positions = [position for completion in result.completions for position in completion.scores]
    arrays = [array for position in positions for array in (position.logits, position.hidden_state)]
    arrays += [
        [one.logprob for one in (position.chosen, *position.others)] for position in positions + result.prompt_scores
    ]
    arrays += [result.embedding, result.routed_experts]
    return np.concatenate([np.ravel(array) for array in arrays if array is not None])


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_agrees_with_the_reference_and_stays_on_its_gpu(tmp_path, monitor, name):
    feature = FEATURES[name]
    options = feature.prepare(tmp_path)
    wanted = serve(tmp_path, feature, options | {"device": "cpu", "kernels": "reference"})
    monitor.contexts.clear()
    results = serve(tmp_path, feature, options | {"device": "cuda:1"})
    assert monitor.contexts == {1}
    for result, other in zip(results, wanted, strict=True):
        assert [one.token_ids for one in result.completions] == [one.token_ids for one in other.completions]
        assert_close(numbers_of(result), numbers_of(other))
    if "speculation" in options:
        assert results[0].drafts.num_drafted
    if tier := {"the host tier": "host", "storage": "storage"}.get(name):
        assert results[-1].metrics.cached_tokens[tier] == 32


def test_two_engines_of_one_process_keep_to_their_own_gpus(tmp_path):
    write_tiny(tmp_path, **ONE_LAYER)
    with (
        open_executor(tmp_path, device="cuda:0", **SMALL) as first,
        open_executor(tmp_path, device="cuda:1", **SMALL) as second,
    ):
        sent = [(executor, executor.enqueue_requests([request(PROMPT, **SCORED)])) for executor in (first, second)]
        for executor, request_ids in sent:
            ((response,),) = executor.await_responses(request_ids, timeout=60)
            assert_greedy(tmp_path, PROMPT, response.result.token_ids)


def test_a_request_with_a_grammar_takes_part_in_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(EngineCore, "_mask_wait_seconds", lambda engine: 10.0)  # No mask may be late on a busy machine.
    write_speaking(tmp_path, **ONE_LAYER)
    with open_executor(tmp_path, device="cuda:0", **SMALL) as executor:
        neighbor = executor.enqueue_request(request("cd", max_tokens=400, ignore_eos=True))
        result = executor.generate("ab", max_tokens=6, structured_outputs={"regex": "[a-f]{9}"})
        executor.cancel_request(neighbor)
        steps = [step.inflight_batching_stats for step in executor.get_latest_iteration_stats()]
    assert len(result.text) == 6
    assert "2" * 6 in "".join(str(step.num_scheduled_requests) for step in steps)
