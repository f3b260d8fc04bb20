"""Log-probs, logits and hidden states, against transformers."""

import numpy as np
import pytest
import torch

from headrace import RequestError
from headrace.runner.model_runner import ModelRunner
from support.checkpoints import random_ids, reference_logits, reference_of
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together

PROMPT = random_ids(40, seed=0)


@pytest.fixture(scope="module", params=FORMS_SLOW_ON_CUDA)
def executor(request, tiny):
    with open_executor(tiny, kernels=request.param, max_batch_size=4, max_num_tokens=24, overlap=True) as opened:
        yield opened


def assert_scores(places, token_ids, logits):
    logprobs = logits.log_softmax(1)
    assert [place.chosen.token_id for place in places] == token_ids
    for place, row in zip(places, logprobs, strict=True):
        for one in (place.chosen, *place.others):
            assert one.logprob == pytest.approx(float(row[one.token_id]), abs=1e-3)
            assert one.rank == 1 + int((row > row[one.token_id]).sum())


def test_scores_of_prompt_and_answer_in_chunks_and_on_a_cache_hit(executor, tiny):
    options = {
        "logprobs": 3,
        "prompt_logprobs": 2,
        "logprob_token_ids": [7],
        "return_entropy": True,
        "return_num_nans": True,
    }
    for start in (1, 35):
        result = executor.generate(PROMPT, max_tokens=3, temperature=2, seed=1, prompt_logprobs_start=start, **options)
        answer, (completion,) = result.token_ids, result.completions
        logits = reference_logits(tiny, PROMPT, answer)
        assert_scores(completion.scores, answer, logits)
        assert_scores(result.prompt_scores, PROMPT[start:], reference_logits(tiny, PROMPT[:start], PROMPT[start:]))
        assert result.num_cached_tokens == (32 if start == 35 else 0)
        for place, row in zip(completion.scores, logits, strict=True):
            assert {one.token_id for one in (place.chosen, *place.others)} == {
                place.chosen.token_id,
                7,
                *row.topk(3).indices.tolist(),
            }
            assert place.entropy == pytest.approx(
                float(torch.distributions.Categorical(logits=row).entropy()), abs=1e-3
            )
            assert place.num_nans == 0
        assert completion.cumulative_logprob == pytest.approx(sum(place.chosen.logprob for place in completion.scores))


def test_logits_and_hidden_states(executor, tiny):
    switches = dict.fromkeys(("return_context_logits", "return_generation_logits", "return_hidden_states"), True)
    result = executor.generate(PROMPT, max_tokens=2, presence_penalty=5, logit_bias={9: 100}, **switches)
    with torch.no_grad():
        wanted = reference_of(tiny)(torch.tensor([PROMPT + result.token_ids[:-1]]), output_hidden_states=True)
    places = result.completions[0].scores
    assert result.token_ids == [9, 9]
    np.testing.assert_allclose(result.context_logits, wanted.logits[0, :40], atol=1e-3)
    np.testing.assert_allclose([place.logits for place in places], wanted.logits[0, 39:], atol=1e-3)
    np.testing.assert_allclose([place.hidden_state for place in places], wanted.hidden_states[-1][0, 39:], atol=1e-3)


def test_the_modes_of_logprobs(executor, tiny):
    options = {"max_tokens": 1, "logprobs": 0, "temperature": 2, "top_k": 4, "seed": 0, "repetition_penalty": 3}
    processed, normalized = run_together(
        executor, [request(PROMPT, logprobs_mode=mode, **options) for mode in ("processed", "normalized")]
    )
    logits = reference_logits(tiny, PROMPT, processed.token_ids)
    seen = logits[0, PROMPT]
    logits[0, PROMPT] = torch.where(seen > 0, seen / 3, seen * 3)
    assert_scores(processed.completions[0].scores, processed.token_ids, logits / 2)
    kept = logits.masked_fill(logits < logits.topk(4).values.min(), -torch.inf)
    assert_scores(normalized.completions[0].scores, processed.token_ids, kept / 2)


def test_a_long_prompt_is_scored_a_part_at_a_time(tiny, monkeypatch):
    outputs, execute, prompt = [], ModelRunner.execute_model, random_ids(500, seed=1)
    monkeypatch.setattr(
        ModelRunner,
        "execute_model",
        lambda runner, step: outputs.append(sum(step.outputs)) or execute(runner, step),
    )
    with open_executor(tiny) as executor:
        result = executor.generate(prompt, max_tokens=0, prompt_logprobs=0)
    assert (result.token_ids, result.finish_reason, max(outputs)) == ([], "length", 128)
    assert_scores(result.prompt_scores, prompt[1:], reference_logits(tiny, prompt[:1], prompt[1:]))


def test_a_reply_with_too_many_logits_is_refused(tiny):
    with (
        open_executor(tiny, max_logits_bytes=10000) as executor,
        pytest.raises(RequestError, match="33760 bytes; the limit is 10000"),
    ):
        executor.generate(PROMPT, return_context_logits=True)
