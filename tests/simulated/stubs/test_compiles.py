"""Nothing compiles once an engine has warmed up, so no request waits for the compiler."""

import sys

import pytest
import torch
from triton import JITFunction

from headrace.models.families.decoders import FAMILIES
from support.checkpoints import write_tiny
from support.encoders import random_rows
from support.families import MECHANISMS
from support.formats import write_quantized
from support.gpu_features import FEATURES, ONE_LAYER
from support.library import open_executor, request, run_together

# Each has a number of requests, and the length of their prompts.
LOADS = [(1, 1), (1, 17), (1, 90), (2, 2), (3, 70), (9, 5), (20, 1), (70, 3)]
GENERATING = {"max_tokens": 3, "ignore_eos": True}
LIMITS = {"device": "cuda:0", "dtype": "bfloat16", "max_batch_size": 70, "max_num_tokens": 300}
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "dtype": torch.bfloat16, "pad_token_id": 0}
# These are other names for `deepseek_v3` and `qwen4_moe_text`.
SAME_LAYERS = {"kimi_k2", "qwen4_exp_text"}


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    modules = [module for name, module in sys.modules.items() if name.startswith("headrace_kernels.cuda.")]
    for member in (member for module in modules for member in vars(module).values()):
        if isinstance(member, JITFunction):
            member.device_caches.clear()


def assert_warm(monitor, folder, rounds=(), loads=LOADS, asked=GENERATING, **options):
    monitor.compiled.clear()
    with open_executor(folder, **LIMITS | options) as executor:
        assert {"paged_attention", "_gathered_attention"} & set(monitor.compiled)
        monitor.compiled.clear()
        for requests in rounds:
            run_together(executor, requests)
        for count, length in loads:
            run_together(executor, [request([10 + index] * length, **asked) for index in range(count)])
    assert monitor.compiled == []


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - SAME_LAYERS))
def test_every_family(tmp_path, monitor, family):
    settings = MECHANISMS.get(family, {"family": family}) | ({} if family == "gpt2" else SIZES)
    if "kv_lora_rank" in settings:  # Latent attention has head sizes of its own.
        del settings["head_dim"]
    assert_warm(monitor, write_tiny(tmp_path, **settings))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8", "kv_cache_dtype": "int8"},
        {"quantization": "fp8", "kv_cache_dtype": "fp8", "max_batch_size": 64},
        {"quantization": "fp8", "deterministic": True},
        {"dtype": "float16", "max_attention_window": 64, "sink_token_length": 4},
        {"dtype": "float32"},
        {"quantization": "int4"},
    ],
    ids=str,
)
def test_every_precision(tmp_path, monitor, family, options):
    assert_warm(monitor, write_tiny(tmp_path, family, **SIZES | ONE_LAYER), **options)


@pytest.mark.parametrize(
    "settings", [{"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 4, "group_size": 32}], ids=str
)
def test_stored_formats(tmp_path, monitor, settings):
    write_quantized(tmp_path, settings)
    assert_warm(monitor, tmp_path, dtype="auto")


@pytest.mark.parametrize("name", FEATURES)
def test_every_feature(tmp_path, monitor, name):
    feature = FEATURES[name]
    options = feature.prepare(tmp_path)
    is_short = {"kv_cache_tokens", "max_model_len"} & options.keys()
    loads = [(count, min(length, 12) if is_short else length) for count, length in LOADS]
    asked = {"Whisper": GENERATING | {"encoder_input_features": random_rows(16, 8)}}.get(name, GENERATING)
    if "BERT" in name:
        asked = {}
    if name == "an image":  # A tower checks its own values, which the stubs do not compute.
        options = options | {"tower_device": "cpu"}
    assert_warm(monitor, tmp_path, feature.rounds, loads, asked, **options)


def test_a_warm_up_that_leaves_out_a_kernel_is_noticed(tmp_path, monitor, monkeypatch):
    monkeypatch.setattr("headrace.runner.scorer.Scorer.warm_up", lambda scorer: None)
    with pytest.raises(AssertionError, match="_score"):
        assert_warm(monitor, write_tiny(tmp_path), asked=GENERATING | {"logprobs": 1})
