"""With overlap, as on a GPU, a head's chains stay on the device. Its guesses and the answers are still the same."""

import dataclasses

import pytest

from headrace.scheduling.fast_chains import FastChains
from headrace.speculation.chains import AcceptanceByDepth, ChainDrafter
from headrace.speculation.model_proposer import ModelProposer
from headrace_kernels.scoring import entries_of
from support.checkpoints import random_ids, write_tiny
from support.families import MECHANISMS
from support.heads import Eagle3, Mtp, logits_after
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, preemptions, request, run_together

pytestmark = pytest.mark.lengthy

PROMPTS = [random_ids(length, seed=length) for length in (27, 70, 5, 31)]
# At this temperature, the noise that both sides share makes a random head right about every other time.
NOISY = {"temperature": 3.0, "seed": 1, "ignore_eos": True, "max_tokens": 70}
CHAINS = {"speculation": "auto", "max_draft_tokens": 3, "overlap": True}
WINDOWS = {"family": "mistral", "sliding_window": 24}


@dataclasses.dataclass
class Seen:
    guesses: dict = dataclasses.field(default_factory=dict)
    """Each guess, by the sequence's tokens and the guesses before it."""
    num_fast: int = 0


@pytest.fixture
def seen(monkeypatch):
    seen = Seen()
    start = ChainDrafter.start
    commit = FastChains.commit

    def record_guesses(*arguments):
        chains = start(*arguments)
        for sequence, draft in zip(chains.sequences, chains.read(), strict=True):
            seen.guesses |= {(tuple(sequence.token_ids), draft[:depth]): one for depth, one in enumerate(draft)}
        return chains

    def count_fast(chains, *arguments):
        seen.num_fast += len(chains.sequences)
        commit(chains, *arguments)

    monkeypatch.setattr(ChainDrafter, "start", record_guesses)
    monkeypatch.setattr(FastChains, "commit", count_fast)
    return seen


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("target"))
    Mtp(folder)
    return folder


def answers(folder, requests, **options):
    with open_executor(folder, dtype="float32", **options) as executor:
        return run_together(executor, requests)


def endings(results):
    return [(one.token_ids, one.finish_reason, one.stop_reason) for result in results for one in result.completions]


def assert_are_the_references(seen, head):
    assert {len(path) for _, path in seen.guesses} == {0, 1, 2}
    for (token_ids, path), token_id in list(seen.guesses.items())[::2]:
        assert token_id == logits_after(head, list(token_ids), path).argmax(), (token_ids, path)


@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_greedy_guesses_are_those_of_plain_pytorch(tmp_path, seen, form):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=4)
    head = Eagle3(folder, tmp_path / "head")
    requests = [request(prompt, max_tokens=12, ignore_eos=True) for prompt in PROMPTS]
    results = answers(folder, requests, kernels=form, draft_model=tmp_path / "head", max_num_tokens=40, **CHAINS)
    assert endings(results) == endings(answers(folder, requests))
    assert seen.num_fast > 20
    assert_are_the_references(seen, head)


def test_guesses_after_accepted_drafts_are_those_of_a_host_that_waits(target, seen, monkeypatch):
    wanted_guesses = {}
    children_of = ModelProposer._children_of

    def record(self, tip, record, prices):
        wanted_guesses[tuple(tip.sequence.token_ids), tip.node.path if tip.node else ()] = entries_of(record)[-1][0]
        return children_of(self, tip, record, prices)

    monkeypatch.setattr(ModelProposer, "_children_of", record)
    requests = [request(prompt, **NOISY) for prompt in PROMPTS]
    wanted = answers(target, requests, **CHAINS | {"speculation": "mtp", "overlap": False})
    results = answers(target, requests, **CHAINS | {"speculation": "mtp"})
    assert endings(results) == endings(wanted)
    assert all(all(result.drafts.accepted_histogram[:3]) for result in results)
    common = seen.guesses.keys() & wanted_guesses.keys()
    assert len(common) > 0.8 * len(wanted_guesses) > 200
    assert all(seen.guesses[key] == wanted_guesses[key] for key in common)
    assert seen.num_fast == sum(result.drafts.num_verifications for result in results)


def test_each_kind_of_stop_may_come_within_a_chain(target, seen):
    noisy = NOISY | {"temperature": 1e6}
    (whole,) = answers(target, [request(PROMPTS[0], **noisy)])
    stops = []
    for index in range(8, 12):
        stops += [{"max_tokens": index}, {"stop_token_ids": [whole.token_ids[index]]}]
        stops.append({"stop_token_sequences": [whole.token_ids[index - 1 : index + 1]]})
    requests = [request(PROMPTS[0], **noisy | stop) for stop in stops]
    results = answers(target, requests, **CHAINS)
    assert endings(results) == endings(answers(target, requests))
    assert max(len(result.token_ids) for result in results) <= 12
    assert seen.num_fast >= 2 * len(requests)


def test_requests_of_the_general_path_share_the_passes(target, seen):
    kinds = [{}, {"logprobs": 2}, {"n": 2}, {"min_tokens": 20}, {"num_draft_tokens": 1}, {"draft_token_ids": [5, 6]}]
    kinds += [{"repetition_penalty": 1.5}, {"logit_bias": {5: 2.0}}]
    requests = [request(PROMPTS[index % 4], return_metrics=True, **NOISY | kind) for index, kind in enumerate(kinds)]
    results = answers(target, requests, **CHAINS)
    wanted = answers(target, requests, speculation="ngram")
    assert endings(results) == endings(wanted)
    assert results[1].completions[0].scores == wanted[1].completions[0].scores
    assert all(result.drafts.num_accepted > 5 for result in results)
    assert results[4].drafts.num_drafted == results[4].drafts.num_verifications
    assert 0 < seen.num_fast < sum(result.drafts.num_verifications for result in results)


def test_a_sequence_returns_to_the_fast_path_after_a_prompt_lookup(target, seen):
    few = NOISY | {"top_k": 3, "return_metrics": True}
    requests = [request(prompt[:5] * 3, **few) for prompt in PROMPTS]
    results = answers(target, requests, **CHAINS)
    assert endings(results) == endings(answers(target, requests))
    assert 100 < seen.num_fast < sum(result.drafts.num_verifications for result in results)


@pytest.mark.parametrize("changes", [{}, WINDOWS], ids=["full", "windowed"])
def test_a_small_pool_is_enough_and_keeps_the_answers_for_the_next_turn(tmp_path, seen, changes):
    Mtp(write_tiny(tmp_path, **changes))
    memory = {"dtype": "float32", "kv_cache_tokens": 256, "max_num_tokens": 32, "iter_stats_max_iterations": 999}

    def turns(**options):
        with open_executor(tmp_path, **memory, **options) as executor:
            results = run_together(executor, [request(prompt, **NOISY) for prompt in PROMPTS])
            num_preempted = preemptions(executor)
            first = executor.generate(PROMPTS[2], **NOISY | {"max_tokens": 150, "seed": 2})
            second = executor.generate([*PROMPTS[2], *first.token_ids], **NOISY)
        return num_preempted, endings([*results, first, second]), second.num_cached_tokens

    num_preempted, *got = turns(**CHAINS)
    assert got == [*turns()[1:]]
    assert got[-1] == 128
    assert bool(num_preempted) == (not changes)  # A window frees the blocks that it has passed.
    assert seen.num_fast > 100


def test_a_recurrent_model_takes_its_chains_on_the_general_path(tmp_path, seen):
    layers = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    head = Mtp(write_tiny(tmp_path, **{"family": "qwen3_5_text"} | MECHANISMS["qwen3_5_text"] | layers))
    greedy = [request(prompt, max_tokens=9, ignore_eos=True) for prompt in PROMPTS]
    assert endings(answers(tmp_path, greedy, **CHAINS)) == endings(answers(tmp_path, greedy))
    assert_are_the_references(seen, head)
    noisy = [request(prompt, return_metrics=True, **NOISY) for prompt in PROMPTS]
    results = answers(tmp_path, noisy, **CHAINS)
    assert endings(results) == endings(answers(tmp_path, noisy))
    assert all(result.drafts.num_accepted > 10 for result in results)


@pytest.mark.slow
def test_chains_under_tensor_parallelism(tmp_path, seen):
    Mtp(write_tiny(tmp_path, num_attention_heads=4, num_key_value_heads=2))
    requests = [request(prompt, return_metrics=True, **NOISY) for prompt in PROMPTS]
    results = answers(tmp_path, requests, tensor_parallel=2, **CHAINS)
    assert endings(results) == endings(answers(tmp_path, requests))
    assert all(result.drafts.num_accepted > 10 for result in results)
    assert seen.num_fast > 50


def test_a_chain_is_as_long_as_its_guesses_have_paid_and_is_tried_again_in_time():
    acceptance = AcceptanceByDepth(8)
    for num_accepted, num_chains in enumerate([200, 400, 300, 100]):
        acceptance.observe(3, num_accepted, num_chains)
    assert acceptance.chances(0.05) == pytest.approx([0.8, 0.4, 0.1], abs=0.01)
    assert len(acceptance.chances(0.3)) == 2
    assert not acceptance.chances(0.85)
    for _ in range(2000):
        acceptance.forget()
    assert acceptance.chances(0.85)
