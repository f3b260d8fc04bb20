"""Latents, indexers' keys, shared keys and heads of several sizes give the same bits however they reach the cache."""

import pytest
import torch

from headrace import ExecutorConfig, RequestError, StartupError
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.shard import Shard
from headrace.models.loading import describe_decoder
from headrace_kernels.backends import open_kernels
from support.checkpoints import assert_close, edit_json, logits_of, random_ids, reference_logits, write_tiny
from support.encoders import random_rows
from support.families import MECHANISMS
from support.library import open_executor, preemptions, request, run_together

SCORED = {"max_tokens": 40, "ignore_eos": True, "return_generation_logits": True}
GEMMA_31B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
}


def cache_spec_of(config):
    kernels = open_kernels("reference", torch.device("cpu"), torch.bfloat16)
    return KvCacheSpec.of(describe_decoder(config), ExecutorConfig().cache_config, kernels, trees=False)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", {"speculation": "lookahead"}),
        ("gemma4_text", {"speculation": "lookahead"}),
        ("qwen4_moe_text", {"speculation": "ngram", "kv_cache_tokens": 288}),  # A snapshot takes three blocks.
        ("deepseek_v2", {"speculation": "lookahead", "dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_chunks_drafts_preemption_and_tiers_change_no_bit(tmp_path, family, options):
    model = write_tiny(tmp_path / "model", **MECHANISMS[family])
    precision = {"device": "cpu"}
    if "dtype" in options:
        precision |= {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"}
    asked = SCORED | {"allowed_token_ids": [2, 5, 6]}
    requests = [request(random_ids(length, seed=length, vocabulary=8), **asked) for length in (2, 33, 60, 64, 100)]
    with open_executor(model, prefix_caching=False, **precision) as executor:
        wanted = [run_together(executor, [one])[0] for one in requests]
    stress = {"max_num_tokens": 23, "kv_cache_tokens": 192, "host_cache_bytes": "9MB", "preemption_mode": "swap"}
    with open_executor(model, overlap=True, **stress | precision | options) as executor:
        results = run_together(executor, requests) + run_together(executor, requests)
        assert preemptions(executor) > 0
    assert min(sum(one.num_cached_tokens for one in results), sum(one.drafts.num_accepted for one in results)) > 0
    for result, alone in zip(results, wanted * 2, strict=True):
        assert torch.equal(logits_of(result), logits_of(alone))


@pytest.mark.parametrize("family", ["deepseek_v32", "gemma4_text", "qwen4_moe_text"])
def test_weights_can_be_updated(tmp_path, family):
    other = write_tiny(tmp_path / "other", seed=1, **MECHANISMS[family])
    prompt = random_ids(40, seed=0)
    with open_executor(write_tiny(tmp_path / "model", **MECHANISMS[family])) as executor:
        executor.generate(prompt, max_tokens=1)
        executor.update_weights_from_disk(path=other)
        result = executor.generate(prompt, **SCORED | {"max_tokens": 2})
        if family != "deepseek_v32":
            with pytest.raises(RequestError, match="whose layers look up each token's id"):
                executor.generate([211], prompt_embedding_table=random_rows(1, 72))
    assert_close(logits_of(result), reference_logits(other, prompt, result.token_ids))


def test_a_token_of_deepseek_v3_takes_only_its_latent_and_its_rotated_key():
    assert cache_spec_of({"model_type": "deepseek_v3"}).block.num_bytes == 32 * 61 * (512 + 64) * 2


def test_layers_of_different_sizes_leave_no_room_unused():
    kv_spec = cache_spec_of(GEMMA_31B)
    assert len(kv_spec.groups) * kv_spec.block.num_bytes == 32 * 2 * 2 * (50 * 16 * 256 + 10 * 4 * 512)


def test_layers_that_share_a_cache_stay_in_one_pipeline_stage():
    spec = describe_decoder({"model_type": "gemma4_text", "num_hidden_layers": 12, "num_kv_shared_layers": 6})
    stages = [Shard(pp_rank=rank, pp_size=3).layers(spec) for rank in range(3)]
    assert stages == [range(3), range(3, 4), range(4, 12)]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("deepseek_v3", {"max_attention_window": 64}, "max_attention_window cannot be applied to latent or sparse"),
        ("qwen4_text", {"sink_token_length": 4, "max_model_len": 999}, "sink_token_length cannot be applied to latent"),
        ("gemma4_text", {"max_attention_window": [99, 99, 99, 20, 99]}, "must be the same for the layers 1 and 3"),
        ("gemma4_text", {"pipeline_parallel": 3}, "some of which use the cache of an earlier one; these do: 1, 2"),
    ],
)
def test_what_these_caches_rule_out_is_refused(tmp_path, family, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(write_tiny(tmp_path, **MECHANISMS[family]), **options)


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    prompt = random_ids(9, seed=0)
    model = write_tiny(tmp_path, **MECHANISMS["deepseek_v3"])
    wanted = reference_logits(model, prompt, [0])
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    edit_json(model / "config.json", model_type="kimi_k2", auto_map=own_code, scoring_func="sigmoid", moe_layer_freq=1)
    with open_executor(model) as executor:
        assert_close(logits_of(executor.generate(prompt, **SCORED | {"max_tokens": 1})), wanted)
