"""Each feature gives on a simulated GPU what the reference kernels give on the CPU."""

import pytest

from headrace.engine.core import EngineCore
from support.checkpoints import assert_greedy, write_speaking, write_tiny
from support.gpu_features import FEATURES, ONE_LAYER, PROMPT, SCORED, SMALL, assert_agrees_with_the_reference
from support.library import open_executor, request

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_agrees_with_the_reference_and_stays_on_its_gpu(tmp_path, monitor, name):
    monitor.contexts.clear()
    assert_agrees_with_the_reference(name, tmp_path, "cuda:1")
    assert monitor.contexts == {1}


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
