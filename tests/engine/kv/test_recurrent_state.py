"""A hybrid gives the same logits however its state reaches a position, and finds most of a chat in the cache."""

import logging
import time

import pytest
import torch

from headrace import RequestError, StartupError
from headrace.runner import sizing
from support.checkpoints import assert_close, logits_of, random_ids, reference_logits, write_tiny
from support.families import HYBRIDS
from support.library import open_executor, preemptions, request, run_together

SCORED = {"max_tokens": 6, "ignore_eos": True, "return_generation_logits": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), **HYBRIDS["qwen3_5_text"], max_position_embeddings=4096)


@pytest.fixture(scope="module")
def uncached(hybrid):
    with open_executor(hybrid, device="cpu", prefix_caching=False) as executor:
        yield executor


def assert_as_uncached(uncached, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        alone = uncached.generate(prompt, **SCORED | {"max_tokens": len(result.token_ids)})
        assert torch.equal(logits_of(result), logits_of(alone))


@pytest.mark.parametrize("family", ["lfm2", "granitemoehybrid", "qwen3_next"])
def test_chunks_and_hits_change_no_bit(tmp_path, family):
    write_tiny(tmp_path, **HYBRIDS[family])
    prompts = [random_ids(length, seed=length) for length in (2, 32, 33, 100)]
    with open_executor(tmp_path, device="cpu", prefix_caching=False) as whole:
        wanted = [whole.generate(prompt, **SCORED) for prompt in prompts]
    with open_executor(tmp_path, device="cpu", max_num_tokens=7, max_batch_size=3, overlap=True) as executor:
        for cached in ([0, 0, 0, 0], [0, 0, 32, 96]):
            results = run_together(executor, [request(prompt, **SCORED) for prompt in prompts])
            assert [result.num_cached_tokens for result in results] == cached
            assert all(
                torch.equal(logits_of(one), logits_of(other)) for one, other in zip(results, wanted, strict=True)
            )


@pytest.mark.parametrize("keeps_answers", [True, False], ids=["answers are kept", "answers are rewritten"])
def test_a_chat_gets_most_of_a_plain_decoders_hits(hybrid, uncached, tmp_path, keeps_answers):
    """Templates of reasoning models drop the reasoning of earlier turns, and the prompt's last tokens with it."""

    def chat(folder):
        history = random_ids(150, seed=0)
        prompts = []
        results = []
        with open_executor(folder, device="cpu") as executor:
            for turn in range(1, 9):
                prompts.append(history + random_ids(20 + 7 * turn, seed=turn))
                results.append(executor.generate(prompts[-1], **SCORED | {"max_tokens": 70}))
                answer = results[-1].token_ids
                history = prompts[-1] + answer if keeps_answers else [*prompts[-1][:-3], 3, *answer[40:]]
        return prompts, results

    prompts, results = chat(hybrid)
    _, plain_results = chat(write_tiny(tmp_path, max_position_embeddings=4096))
    cached, plain_cached = (sum(one.num_cached_tokens for one in own) for own in (results, plain_results))
    assert cached >= 0.8 * plain_cached > 0
    assert_as_uncached(uncached, prompts[-2:], results[-2:])


def test_a_shared_prefix_gets_a_snapshot_once_two_prompts_part_there(hybrid, uncached):
    """The first prompt's only snapshot lies in its own tokens."""
    prompts = [random_ids(100, seed=0) + random_ids(70, seed) for seed in (1, 2, 3)]
    with open_executor(hybrid, device="cpu") as executor:
        results = [executor.generate(prompt, **SCORED) for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 96]
    assert_as_uncached(uncached, prompts, results)


def test_a_long_prompt_has_snapshots_at_intervals(hybrid, uncached):
    prompts = [random_ids(1500, seed=0), random_ids(1500, seed=0)[:1200] + random_ids(9, seed=1)]
    with open_executor(hybrid, device="cpu") as executor:
        results = [executor.generate(prompt, **SCORED) for prompt in prompts]
    assert results[1].num_cached_tokens == 1024
    assert_as_uncached(uncached, prompts, results)


def test_no_request_starts_from_a_snapshot_that_its_step_has_yet_to_write(hybrid, uncached):
    prompts = [random_ids(97, seed=0) + random_ids(extra, seed=extra) for extra in (0, 0, 1, 40, 70) * 3]
    with open_executor(hybrid, device="cpu", max_num_tokens=150, overlap=True) as executor:
        results = run_together(executor, [request(prompt, **SCORED) for prompt in prompts])
    assert sum(result.num_cached_tokens for result in results) > 0
    assert_as_uncached(uncached, prompts, results)


def test_rejected_drafts_leave_no_trace_in_states_or_snapshots(hybrid, uncached):
    asked = SCORED | {"max_tokens": 90, "allowed_token_ids": [5, 6, 7]}
    prompts = [random_ids(40, seed, vocabulary=8) for seed in range(4)]
    with open_executor(hybrid, device="cpu", speculation="ngram", max_batch_size=4) as executor:
        results = run_together(executor, [request(prompt, **asked) for prompt in prompts])
        next_turns = [prompt + result.token_ids + [9] for prompt, result in zip(prompts, results, strict=True)]
        next_results = [executor.generate(prompt, **SCORED) for prompt in next_turns]
    assert 0 < sum(one.drafts.num_accepted for one in results) < sum(one.drafts.num_drafted for one in results)
    assert [one.token_ids for one in results] == [uncached.generate(prompt, **asked).token_ids for prompt in prompts]
    assert min(result.num_cached_tokens for result in next_results) >= 96
    assert_as_uncached(uncached, next_turns, next_results)


def test_each_of_several_sequences_has_its_own_state(hybrid):
    prompt = random_ids(64, seed=0)
    asked = SCORED | {"max_tokens": 40, "temperature": 1.0}
    with open_executor(hybrid, device="cpu") as executor:
        together = executor.generate(prompt, n=20, seed=0, **asked).completions
        beams = executor.generate(prompt, beam_width=3, max_tokens=40, ignore_eos=True, logprobs=0).completions
        alone = [executor.generate(prompt, seed=seed, **asked).token_ids for seed in (0, 1, 19)]
    assert [together[index].token_ids for index in (0, 1, 19)] == alone
    for beam in beams:
        wanted = reference_logits(hybrid, prompt, beam.token_ids).log_softmax(1)[range(40), beam.token_ids]
        assert_close([place.chosen.logprob for place in beam.scores], wanted)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"tensor_parallel": 2, "pipeline_parallel": 2}, marks=pytest.mark.slow)], ids=str
)
def test_snapshots_come_back_from_every_tier(hybrid, tmp_path, options):
    prompts = [random_ids(70, seed) for seed in range(4)]
    asked = SCORED | {"max_tokens": 70}
    tiers = {"kv_cache_tokens": 320, "host_cache_bytes": "2MB", "storage": tmp_path, "preemption_mode": "swap"}
    with open_executor(hybrid, device="cpu", **tiers, **options) as executor:
        first = run_together(executor, [request(prompt, **asked) for prompt in prompts])
        assert preemptions(executor) > 0
        again = [executor.generate(prompt, **asked) for prompt in prompts]
        time.sleep(0.2)  # The last writes to storage take a moment.
        executor.flush_cache()
        stored = executor.generate(prompts[0], **asked)
    assert sum(one.metrics.cached_tokens["host"] for one in again) > 0
    assert stored.metrics.cached_tokens["storage"] == 64
    for one, other in zip([*again, stored], [*first, first[0]], strict=True):
        assert torch.equal(logits_of(one), logits_of(other))
    assert_close(logits_of(stored), reference_logits(hybrid, prompts[0], stored.token_ids))


def test_the_batch_is_sized_from_free_memory(tmp_path, monkeypatch, caplog):
    write_tiny(tmp_path, **HYBRIDS["qwen3_5_text"] | {"linear_key_head_dim": 256, "linear_value_head_dim": 256})
    monkeypatch.setattr(sizing, "available_memory", lambda: 100 * 2**20)
    with caplog.at_level(logging.INFO), open_executor(tmp_path, device="cpu", max_num_tokens=32) as executor:
        assert "max_batch_size is 8, since a sequence's state takes 2.0 MiB" in caplog.text
        with pytest.raises(RequestError, match="8"):
            executor.generate([5], n=9, temperature=1.0)
    with pytest.raises(StartupError, match=r"the batch's recurrent states would take .* lower max_batch_size"):
        open_executor(tmp_path, device="cpu", max_batch_size=64)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("lfm2", {"speculation": "lookahead"}, "lookahead cannot go with recurrent layers"),
        ("nemotron_h", {"tensor_parallel": 2}, "tensor_parallel cannot be applied to Mamba2 layers"),
    ],
)
def test_what_a_state_rules_out_is_refused(tmp_path, family, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(write_tiny(tmp_path, **HYBRIDS[family]), **options)


def test_a_draft_model_with_a_state_is_refused(tiny, hybrid):
    with pytest.raises(StartupError, match="draft_model cannot have recurrent layers"):
        open_executor(tiny, speculation="draft", draft_model=hybrid)
