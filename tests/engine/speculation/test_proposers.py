"""Lookahead, Medusa and a draft model: the same tokens as without them, and the same logits to the bit."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

from headrace import RequestError, StartupError
from support import processors
from support.checkpoints import TINY_VOCABULARY, random_ids, write_tiny
from support.heads import Eagle3
from support.launcher import SUPPORT_ON_PATH
from support.library import open_executor, request, run_together
from support.serving import Server, joined, rows

PROMPT = random_ids(27, seed=0)  # so that trees cross a block's end
SAME = {"max_tokens": 30, "ignore_eos": True, "allowed_token_ids": [5, 6, 7], "logprobs": 0}
WAYS = [{}, {"seed": 1, "temperature": 0.5}, {"frequency_penalty": 0.2}]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def model(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), request.param)


def fit_heads(model, folder):
    """Two heads, by least squares on the model's own answer."""
    with open_executor(model) as executor:
        places = (
            executor.generate(PROMPT, **SAME | {"max_tokens": 40, "return_hidden_states": True}).completions[0].scores
        )
    states = torch.stack([torch.from_numpy(place.hidden_state) for place in places])
    tokens = torch.nn.functional.one_hot(torch.tensor([place.chosen.token_id for place in places]), TINY_VOCABULARY)
    weights = {}
    for head in range(2):
        weight, bias = torch.randn(72, 72, generator=torch.Generator().manual_seed(head)) * 0.05, torch.zeros(72)
        inputs = (states + torch.nn.functional.silu(states @ weight.T))[: -1 - head]
        projection = (torch.linalg.pinv(inputs) @ tokens[1 + head :].float()).T.contiguous()
        weights |= {f"{head}.0.linear.weight": weight, f"{head}.0.linear.bias": bias, f"{head}.1.weight": projection}
    save_file(weights, folder / "medusa_lm_head.safetensors")
    return folder


def options_for(speculation, model, folder):
    if speculation == "medusa":
        return {"draft_model": fit_heads(model, folder), "medusa_choices": "[[0], [1], [2], [0, 0], [1, 0], [1, 1]]"}
    if speculation == "eagle3":
        Eagle3(model, folder, "speculators", token_ids=[5, 6, 7])
        return {"draft_model": folder, "eagle_choices": "[[0, 0], [1, 0], [2]]"}
    return {"draft_model": model} if speculation == "draft" else {}


@pytest.mark.parametrize("speculation", ["lookahead", "medusa", "draft"])
@pytest.mark.parametrize(
    ("model", "form"),
    [
        *itertools.product(["llama", "gpt2"], ["cpu", "reference"]),
        pytest.param("llama", "cuda", marks=pytest.mark.sweep),
        pytest.param("gpt2", "cuda", marks=pytest.mark.sweep),
    ],
    indirect=["model"],
)
def test_a_proposer_changes_nothing(model, tmp_path, form, speculation):
    requests = [
        request(PROMPT, **SAME | way | ({"allowed_token_ids": ()} if speculation == "draft" else {})) for way in WAYS
    ]
    with open_executor(model) as executor:
        wanted = run_together(executor, requests)
    options = {"kernels": form, "max_batch_size": 2, "overlap": True}
    options |= options_for(speculation, model, tmp_path)
    with open_executor(model, speculation=speculation, **options) as executor:
        results = [run_together(executor, [one])[0] for one in requests]
    assert [one.token_ids for one in results] == [one.token_ids for one in wanted]
    assert form != "cpu" or [one.completions for one in results] == [one.completions for one in wanted]
    assert results[0].drafts.num_accepted >= (1 if speculation == "lookahead" else 7)
    if speculation == "draft":  # the model drafts for itself, with the same noise
        assert all(one.drafts.num_accepted == one.drafts.num_drafted for one in results)


def test_a_poor_draft_model_changes_nothing_in_a_crowd_and_is_seldom_verified(tiny, tmp_path):
    requests = [request(random_ids(20 + seed * 30, seed), max_tokens=60, ignore_eos=True) for seed in range(4)]
    with open_executor(tiny) as executor:
        wanted = run_together(executor, requests)
    other = write_tiny(tmp_path, seed=1, vocab_size=TINY_VOCABULARY + 50, max_position_embeddings=128)
    with open_executor(
        tiny, speculation="draft", draft_model=other, adaptive_drafts=True, kv_cache_tokens=256
    ) as executor:
        results = run_together(executor, requests)
    assert [one.token_ids for one in results] == [one.token_ids for one in wanted]
    assert results[0].drafts.num_drafted < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculation": "draft"}, "needs draft_model"),
        ({"medusa_choices": "[[0]]", "speculation": "auto"}, "medusa_choices applies only if speculation is medusa"),
        ({"speculation": "lookahead", "lookahead_window_size": 9}, "24 tokens, above max_draft_tokens"),
        ({"speculation": "medusa", "draft_model": "./nowhere"}, "has no medusa_lm_head.safetensors"),
    ],
)
def test_a_wrong_setup_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, **options)


def test_a_request_cannot_ask_for_speculation_that_the_engine_lacks(tiny):
    with open_executor(tiny) as executor:
        for name in ("num_draft_tokens", "lookahead_window_size"):
            with pytest.raises(RequestError, match=f"{name} needs an engine"):
                executor.generate(PROMPT, **{name: 2})


@pytest.mark.slow
def test_lookahead_through_triton_with_a_requests_own_sizes(tiny):
    inputs = {"input_ids": PROMPT, "input_lengths": 27, "request_output_len": 30, "return_perf_metrics": True}
    with Server(tiny, "--speculation=lookahead", "--no-adaptive-drafts", "--dialects=tensorrt_llm") as server:
        cases = [
            {"num_draft_tokens": 0},
            {},
            {"lookahead_window_size": 1, "lookahead_ngram_size": 2},
            {"lookahead_window_size": 9},
        ]
        plain, usual, small, (refused,) = (
            server.call("tensorrt_llm", **rows(**inputs, **case)).rest() for case in cases
        )
    assert joined(plain, "output_ids") == joined(usual, "output_ids") == joined(small, "output_ids")
    assert (
        [0]
        == joined(plain, "total_draft_tokens")
        < joined(small, "total_draft_tokens")
        < joined(usual, "total_draft_tokens")
    )
    assert "lookahead_window_size makes 24 tokens; the limit is 11" in refused["error"]


@pytest.mark.parametrize(
    "speculation", ["eagle3", *(pytest.param(one, marks=pytest.mark.sweep) for one in ("draft", "medusa"))]
)
def test_models_that_draft_and_processors_through_triton(tiny, tmp_path, speculation):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options_for(speculation, tiny, tmp_path).items()]
    flags += [
        f"--speculation={speculation}",
        "--no-adaptive-drafts",
        f"--logits-processors={processors.REGISTERED}",
        "--dialects=native",
    ]
    options = json.dumps(SAME | ({"allowed_token_ids": []} if speculation == "draft" else {}))
    with Server(tiny, *flags, environment=SUPPORT_ON_PATH) as server:
        plain = server.generate(input_ids=PROMPT, sampling_parameters=options, num_draft_tokens=0)
        drafted = server.generate(input_ids=PROMPT, sampling_parameters=options)
        assert server.generate(input_ids=[10], max_tokens=2, logits_processors="count_up")["output_ids"] == [11, 12]
        assert "'broken' failed" in server.post(input_ids=[10], logits_processors="broken")[1]["error"]
    assert json.loads(drafted.pop("draft_stats"))["num_accepted"] > 10
    assert drafted == plain
