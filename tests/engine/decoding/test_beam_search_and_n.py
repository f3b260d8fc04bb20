"""Several sequences from one prompt: sampled, and searched."""

import pytest
import torch

from headrace import RequestError
from support.checkpoints import COUNTING, GPT2, random_ids, reference_of, tokenizer_of
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together

PROMPT = random_ids(35, seed=0)


@pytest.fixture(scope="module")
def executor(tiny):
    with open_executor(tiny, max_batch_size=8, kv_cache_tokens=1024) as opened:
        yield opened


def assert_beams(model, prompt, result, eos, max_tokens, beam_width, **options):
    wanted = reference_of(model).generate(
        torch.tensor([prompt]),
        max_new_tokens=max_tokens,
        num_beams=beam_width,
        num_return_sequences=beam_width,
        do_sample=False,
        eos_token_id=eos,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    assert [beam.beam_score for beam in result.completions] == pytest.approx(wanted.sequences_scores.tolist(), abs=1e-3)
    for beam, tokens in zip(result.completions, wanted.sequences[:, len(prompt) :].tolist(), strict=True):
        assert beam.token_ids == tokens[: len(beam.token_ids)]


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_beams_are_transformers(executor, tiny, length_penalty, early_stopping):
    eos = list(range(20, 28))  # many, so that beams end at different lengths
    options = {"max_tokens": 16, "length_penalty": length_penalty, "early_stopping": early_stopping}
    cases = [(random_ids(length, length), width) for length, width in ((1, 2), (32, 4), (45, 3))]
    requests = [request(prompt, beam_width=width, end_id=-1, stop_token_ids=eos, **options) for prompt, width in cases]
    for (prompt, width), result in zip(cases, run_together(executor, requests), strict=True):
        assert_beams(tiny, prompt, result, eos, beam_width=width, **options)


@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
def test_forks_work_on_every_form(tiny, form):
    with open_executor(tiny, kernels=form, max_batch_size=4, overlap=True) as opened:
        beams, pair = run_together(
            opened, [request(PROMPT, max_tokens=4, beam_width=2), request(PROMPT, max_tokens=3, n=2, seed=5)]
        )
        assert pair.completions[1].token_ids == opened.generate(PROMPT, max_tokens=3, seed=6).token_ids
    assert_beams(tiny, PROMPT, beams, 2, 4, 2)


def test_beams_on_a_real_model_with_bans_and_stop_strings():
    prompt = tokenizer_of(GPT2).encode("The weather today is")
    with open_executor(GPT2) as opened:
        assert_beams(
            GPT2,
            prompt,
            opened.generate(prompt, max_tokens=20, beam_width=4, no_repeat_ngram_size=2),
            50256,
            20,
            4,
            no_repeat_ngram_size=2,
        )
        stopped = opened.generate(COUNTING, max_tokens=20, beam_width=3, stop="7")
    assert (stopped.text, stopped.finish_reason) == (" 5, 6, ", "stop")
    assert not any("7" in beam.text for beam in stopped.completions)


def test_a_diversity_rate_changes_the_beams_but_not_how_they_are_scored(executor):
    plain, diverse = (
        executor.generate(PROMPT, max_tokens=8, beam_width=4, logprobs=0, beam_search_diversity_rate=rate)
        for rate in (0, 3)
    )
    assert plain.token_ids != diverse.token_ids
    for beam in diverse.completions:
        assert beam.cumulative_logprob == pytest.approx(sum(place.chosen.logprob for place in beam.scores), abs=1e-4)


def test_streamed_beams_end_with_the_whole_answer(executor):
    request_id, results = executor.enqueue_request(request(PROMPT, streaming=True, max_tokens=5, beam_width=3, n=2)), []
    while not (results and results[-1].is_final):
        results += [response.result for response in executor.await_responses(request_id)]
    assert [len(result.token_ids) for result in results] == [1, 2, 3, 4, 5]
    assert results[-1].completions == executor.generate(PROMPT, max_tokens=5, beam_width=3).completions[:2]


def test_sequences_share_one_prefill_and_best_of_keeps_the_likeliest(executor):
    prompt, options = random_ids(70, seed=3), {"max_tokens": 6, "temperature": 1.5, "ignore_eos": True}
    executor.get_latest_iteration_stats()
    every = executor.generate(prompt, n=4, seed=10, logprobs=0, **options).completions
    assert sum(step.inflight_batching_stats.num_ctx_tokens for step in executor.get_latest_iteration_stats()) == 70 + 3
    assert [one.token_ids for one in every] == [
        executor.generate(prompt, seed=10 + index, **options).token_ids for index in range(4)
    ]
    best = executor.generate(prompt, n=2, best_of=4, seed=10, **options).completions
    assert [one.token_ids for one in best] == [
        one.token_ids for one in sorted(every, key=lambda one: -one.cumulative_logprob)[:2]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 9}, "n is 9; the limit is 8"),
        ({"n": 3, "beam_width": 2}, "n is 3, above beam_width"),
        ({"beam_width": 8, "max_tokens": 400}, "the KV pool has room for 62 new tokens in each"),
        ({"beam_width": 2, "top_k": 5}, "top_k cannot be combined with beam search"),
        ({"length_penalty": 2}, "length_penalty would have no effect without beam_width"),
    ],
)
def test_what_cannot_work_is_refused(executor, options, message):
    with pytest.raises(RequestError, match=message):
        executor.generate(PROMPT, **options)
