"""Sliding windows and sinks, against dense attention under a mask."""

import itertools

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import rotate_half

from headrace import RequestError, StartupError
from support.checkpoints import assert_greedy, random_ids, write_tiny
from support.library import FORMS_SLOW_ON_CUDA, open_executor, preemptions, request, run_together


@torch.no_grad()
def dense_logits(folder, token_ids, windows, sinks):
    def attend(module, queries, keys, values, attention_mask, scaling, **_):
        window, places = windows[module.layer_idx % len(windows)], torch.arange(len(token_ids))
        keys, values = (one.repeat_interleave(queries.shape[1] // keys.shape[1], 1) for one in (keys, values))
        scores = queries @ keys.mT
        if rotary := getattr(model.base_model, "rotary_emb", None):
            # To the sinks, a query stands at its place in the window rather than in the text.
            angles = torch.outer(places.clamp(max=window - 1) - places, rotary.inv_freq).repeat(1, 2)
            scores[..., :sinks] = (queries * angles.cos() + rotate_half(queries) * angles.sin()) @ keys[:, :, :sinks].mT
        distances = places[:, None] - places
        visible = (distances >= 0) & ((distances < window - sinks) | (places < sinks))
        return ((scores * scaling).masked_fill(~visible, -torch.inf).softmax(-1) @ values).transpose(1, 2), None

    AttentionInterface.register("masked", attend)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="masked").eval()
    return model(torch.tensor([token_ids])).logits[0]


YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
CASES = {
    "one window": ({}, [40], 0),
    "by layer": ({}, [33, 512], 0),
    "sinks, past the trained length": ({"max_position_embeddings": 64, "rope_parameters": YARN}, [48, 64], 4),
    "sinks with learned positions": ({"family": "gpt2"}, [70], 35),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", FORMS_SLOW_ON_CUDA)
def test_logits_match_dense_masked_attention(tmp_path, form, case):
    changes, windows, sinks = CASES[case]
    model, prompt = write_tiny(tmp_path, **changes), random_ids(158, seed=0)
    options = {"max_attention_window": windows, "sink_token_length": sinks, "max_model_len": 200}
    with open_executor(model, kernels=form, max_batch_size=1, max_num_tokens=70, **options) as executor:
        result = executor.generate(
            prompt, max_tokens=5, ignore_eos=True, return_context_logits=True, return_generation_logits=True
        )
    logits = [*result.context_logits, *(place.logits for place in result.completions[0].scores[1:])]
    wanted = dense_logits(model, prompt + result.token_ids[:-1], windows, sinks)
    assert (torch.stack([torch.tensor(row) for row in logits]) - wanted).abs().max() < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {"family": "mistral", "sliding_window": 48},
        {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ],
)
def test_a_checkpoints_own_window_slides(tmp_path, changes):
    write_tiny(tmp_path, **changes)
    with open_executor(tmp_path) as executor:
        answer = executor.generate(prompt := random_ids(100, seed=0), max_tokens=100, ignore_eos=True).token_ids
    assert len(answer) == 100
    assert_greedy(tmp_path, prompt, answer)


@pytest.mark.lengthy
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_stream_outgrows_the_pool_and_the_context_with_the_same_tokens(tiny, kv_cache_dtype):
    common = {"max_attention_window": [64, 48], "sink_token_length": 4, "kv_cache_dtype": kv_cache_dtype}
    same = {"ignore_eos": True, "logprobs": 0, "allowed_token_ids": [5, 6, 7]}
    requests = [
        request(random_ids(700, seed=0), max_tokens=300, **same),
        request(random_ids(700, seed=0) + [5] * 40, max_tokens=40, n=2, seed=1, **same),
        request(random_ids(30, seed=1), max_tokens=100, **same),
    ]
    with open_executor(tiny, prefix_caching=False, **common) as executor:
        wanted = [run_together(executor, [one])[0].completions for one in requests]
    for budget, speculation in zip((13, 512), ("none", "lookahead"), strict=True):
        limits = {"kv_cache_tokens": 384, "max_num_tokens": budget, "speculation": speculation, "overlap": True}
        with open_executor(tiny, **limits, **common) as executor:
            assert [one.completions for one in run_together(executor, requests)] == wanted
            (again,) = run_together(executor, requests[2:])
            assert again.completions == wanted[2]


def test_a_windowed_prefix_comes_back_from_the_cache_and_after_preemption(tiny):
    requests = [request(random_ids(200, seed), max_tokens=80, ignore_eos=True) for seed in range(4)]
    with open_executor(tiny, max_attention_window=[40, 512]) as executor:
        cold, warm = (run_together(executor, requests) for _ in range(2))
    with open_executor(tiny, max_attention_window=[40, 512], kv_cache_tokens=352, max_num_tokens=32) as executor:
        cramped = run_together(executor, requests)
        assert preemptions(executor) > 0
    assert [one.num_cached_tokens for one in warm] == [192] * 4
    assert all(one.token_ids == other.token_ids for one, other in zip(warm + cramped, itertools.cycle(cold)))


def test_without_sinks_the_context_is_the_limit(tiny):
    with open_executor(tiny, max_attention_window=32, kv_cache_tokens=128) as executor:
        assert executor.generate([5], ignore_eos=True).num_output_tokens == 511
        with pytest.raises(RequestError, match="has 512 tokens; the limit is 511"):
            executor.generate([5] * 512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_attention_window": 64, "max_model_len": 513}, "only sink_token_length lets it go on"),
        ({"max_attention_window": "64,8", "sink_token_length": 8}, "must be below the window of 8"),
        ({"max_attention_window": [8, 8, 8]}, "has 3 values, but the model has 2 layers"),
        ({"max_attention_window": "8,x"}, "max_attention_window must be an integer"),
        ({"max_attention_window": 16, "speculation": "lookahead"}, "draft trees need a window of over 31"),
    ],
)
def test_a_wrong_window_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, **options)
