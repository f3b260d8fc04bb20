"""How options describe themselves, and what each option of a request does to its tokens."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from headrace import ExecutorConfig, HeadraceError, SamplingConfig
from headrace.api.operations import OPERATIONS
from headrace_kernels import BACKENDS
from support.checkpoints import assert_greedy, random_ids, reference_logits, write_tiny
from support.library import open_executor, request, run_together

PROMPT = random_ids(20, seed=0)


@pytest.fixture(scope="module", params=BACKENDS)
def executor(request, tiny):
    with open_executor(tiny, kernels=request.param, max_batch_size=8, overlap=request.param != "reference") as opened:
        yield opened


def test_options_apply_to_their_own_request_in_a_batch(executor, tiny):
    narrowing = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]
    sampling = [{"seed": 1}, {"seed": 1}, {"seed": 2}]
    requests = [request(PROMPT, max_tokens=6, ignore_eos=True, temperature=5, **case) for case in narrowing + sampling]
    *narrowed, first, again, other = (result.token_ids for result in run_together(executor, requests))
    for answer in narrowed:
        assert_greedy(tiny, PROMPT, answer)
    assert narrowed[0] != first == again != other


def test_penalties_follow_their_definitions(executor, tiny):
    options = {"repetition_penalty": 1.7, "presence_penalty": -6.0, "frequency_penalty": 0.9}
    answer = executor.generate(PROMPT, max_tokens=12, ignore_eos=True, **options).token_ids
    assert len(set(answer)) < len(answer)
    for position, logits in enumerate(reference_logits(tiny, PROMPT, answer)):
        scores = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([PROMPT + answer[:position]]), logits[None])[0]
        counts = torch.bincount(torch.tensor(answer[:position], dtype=torch.long), minlength=len(scores))
        assert (scores + 6.0 * (counts > 0) - 0.9 * counts).argmax() == answer[position]


def test_a_stop_id_ends_the_answer_once_min_tokens_allows(executor):
    greedy = executor.generate(PROMPT, max_tokens=4).token_ids
    requests = [request(PROMPT, max_tokens=4, stop_token_ids=[greedy[2]], min_tokens=least) for least in (0, 2, 3)]
    free, just_allowed, banned = run_together(executor, requests)
    assert free.token_ids == just_allowed.token_ids == greedy[:3]
    assert (free.finish_reason, free.completions[0].stop_reason) == ("stop", greedy[2])
    assert banned.token_ids[:2] == greedy[:2]
    assert banned.token_ids[2] != greedy[2]


def test_penalties_can_count_the_prompt(executor):
    options = {"max_tokens": 3, "presence_penalty": -100, "logit_bias": {"4": 50}}
    counted, plain = run_together(
        executor, [request(PROMPT, penalize_prompt=flag, **options) for flag in (True, False)]
    )
    assert set(counted.token_ids) <= set(PROMPT)
    assert (4 in PROMPT, plain.token_ids) == (False, [4, 4, 4])


def test_runs_of_ids_stop_or_are_banned(executor):
    a, b, c, _ = executor.generate(PROMPT, max_tokens=4).token_ids
    cases = [
        {"stop_token_sequences": [[a, c], [b, c]], "min_length": 4},
        {"bad_token_sequences": [[b, c], [c, a]]},
        {"bad_token_sequences": [[PROMPT[-1], a]]},
    ]
    stopped, banned, banned_at_once = run_together(executor, [request(PROMPT, max_tokens=4, **case) for case in cases])
    assert (stopped.token_ids, stopped.finish_reason) == ([a, b, c], "stop")
    assert banned.token_ids[:2] == [a, b]
    assert banned.token_ids[2] != c
    assert banned_at_once.token_ids[0] != a


def test_echo_puts_the_prompt_first(executor):
    plain, echoed = run_together(executor, [request(PROMPT, max_tokens=2, echo=echo) for echo in (False, True)])
    assert echoed.token_ids == PROMPT + plain.token_ids
    assert echoed.num_output_tokens == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path, backend):
    from safetensors.torch import load_file, save_file

    path = write_tiny(tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][0] = torch.nan
    save_file(weights, path, {"format": "pt"})
    with open_executor(tmp_path, kernels=backend, kv_cache_tokens=32, max_batch_size=2) as executor:
        with pytest.raises(HeadraceError, match="NaN or infinite logits"):
            executor.generate([0] * 30)
        assert_greedy(tmp_path, PROMPT, executor.generate(PROMPT, max_tokens=2).token_ids)  # in the same block


@pytest.mark.parametrize(
    ("name", "takes", "default"),
    [
        ("max_queue_size", "an integer of at least 0", "4096"),
        ("max_batch_size", "an integer from 1 to 65536", ""),
        ("storage_bytes", "a number of bytes or a size like 4GiB, at least 1 MiB", "16 GiB"),
        ("session_timeout", "a number above 0", "1800"),
        ("gpu_memory_utilization", "a number above 0 and at most 1", "0.9"),
        ("prefix_caching", "true or false", "true"),
        ("lora_folders", "comma-separated names", ""),
    ],
)
def test_an_option_describes_its_values_and_its_default(name, takes, default):
    declared = {option.name: option for option in ExecutorConfig.declared()}[name]
    assert (str(declared.kind), declared.default_text) == (takes, default)


@pytest.mark.parametrize("options", [ExecutorConfig, SamplingConfig, *OPERATIONS.values()])
def test_help_ends_in_a_full_stop_and_a_printed_default_is_accepted(options):
    for option in options.declared():
        assert option.help.endswith("."), option.name
        if option.default_text:
            assert option.kind.convert(option.default_text) == option.default


@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [("max_tokens", 2**31, 2**31 - 1), ("stop_token_ids", [1, 2**31], 2**31 - 1), ("seed", -(2**64), -(2**63))],
)
def test_an_error_names_a_bound_that_the_description_leaves_out(name, value, limit):
    with pytest.raises(HeadraceError, match=f"{name} must be .*; the limit is {limit}$"):
        SamplingConfig(**{name: value})
