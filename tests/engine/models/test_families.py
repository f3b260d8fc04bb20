"""Each family against transformers, on tiny random checkpoints that transformers writes."""

import pytest
import torch

from headrace import Executor, ExecutorConfig, StartupError
from headrace_kernels import BACKENDS
from support.adapters import adapted_logits, write_adapter
from support.checkpoints import (
    assert_close,
    assert_greedy,
    edit_json,
    logits_of,
    random_ids,
    reference_logits,
    reference_of,
    write_tiny,
)
from support.families import MECHANISMS
from support.library import open_executor, request, run_together


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


LLAMA3_ROPE = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
LONGROPE = rope("longrope", short_factor=[1.0, 1.5, 2.0] * 2, long_factor=[4.0] * 6)
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 20}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"head_dim": 16, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
FAMILIES = {
    "qwen3": {"family": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {"family": "gpt2"},
    "gemma2": {"family": "gemma2", **GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "granitemoe": {"family": "granitemoe", **GRANITE, **EXPERTS},
    "opt, through transformers": {"family": "opt", "ffn_dim": 100, "word_embed_proj_dim": 72, "init_std": 0.2},
    **MECHANISMS,
    "gemma3": {"family": "gemma3_text", **GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"family": "granite", **GRANITE},
    "phi3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 40},
    "phi3 with longrope": {"family": "phi3", "pad_token_id": 0, "original_max_position_embeddings": 64, **LONGROPE},
    "mixtral": {"family": "mixtral", **EXPERTS},
    "qwen3_moe": {"family": "qwen3_moe", **QWEN_EXPERTS, "norm_topk_prob": True},
    "qwen3_moe with a dense layer": {"family": "qwen3_moe", **QWEN_EXPERTS, "mlp_only_layers": [1]},
    "olmo2, through transformers": {"family": "olmo2"},
    "cohere2, through transformers": {"family": "cohere2", "sliding_window": 20},
    "partial rotation": {"family": "phi3", "pad_token_id": 0, "partial_rotary_factor": 0.5},
    "llama 2": {"num_key_value_heads": 6},
    "llama 3, sharded": {**LLAMA3_ROPE, "shard_size": "100KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "linear scaling": rope("linear", factor=4.0),
    "dynamic scaling": rope("dynamic", factor=4.0),
    "mistral": {"family": "mistral", "head_dim": 24, "sliding_window": None},
    "qwen2": {"family": "qwen2"},
    "qwen2 with yarn": {"family": "qwen2", **rope("yarn", factor=4.0, original_max_position_embeddings=32)},
    "gpt2 scaled by layer": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "stored as bfloat16": {"dtype": torch.bfloat16},
    "stored as float16": {"dtype": torch.float16},
}
# The interpreter is slow, so few families run on it. The kernels' own tests reach every branch in each run.
ON_CUDA = {
    **dict.fromkeys(("qwen3", "gpt2"), ()),
    **dict.fromkeys(("gemma2", "granitemoe", "opt, through transformers"), pytest.mark.slow),
    **dict.fromkeys(MECHANISMS, pytest.mark.sweep),
}
CASES = [
    pytest.param(name, form, marks=ON_CUDA[name] if form == "cuda" else ())
    for name in FAMILIES
    for form in BACKENDS
    if form != "cuda" or name in ON_CUDA
]


@pytest.mark.parametrize(("name", "form"), CASES)
def test_greedy_tokens_are_transformers(tmp_path, caplog, name, form):
    write_tiny(tmp_path, **FAMILIES[name])
    prompts = [random_ids(length, seed=length) for length in (1, 31, 45)]
    options = {"dtype": "float32", "kernels": form, "max_num_tokens": 40, "max_batch_size": 4, "overlap": True}
    with open_executor(tmp_path, **options) as executor:
        asked = {"max_tokens": 8, "ignore_eos": True, "return_generation_logits": True}
        results = run_together(executor, [request(prompt, **asked) for prompt in prompts])
    assert ("so transformers' layers run" in caplog.text) == name.endswith("transformers")
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.token_ids) == 8
        assert_greedy(tmp_path, prompt, result.token_ids)
        assert_close(logits_of(result), reference_logits(tmp_path, prompt, result.token_ids))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_near_transformers(tiny, dtype):
    prompt = random_ids(70, seed=0)
    with open_executor(tiny, dtype=dtype) as executor:
        assert_greedy(tiny, prompt, executor.generate(prompt, max_tokens=40, ignore_eos=True).token_ids, tie=0.2)


def test_the_generation_config_gives_defaults_and_every_eos_id(tmp_path):
    prompt = random_ids(9, seed=0)
    with open_executor(write_tiny(tmp_path)) as executor:
        greedy = executor.generate(prompt, max_tokens=12).token_ids
        sampled = executor.generate(prompt, max_tokens=12, temperature=3, top_k=7, seed=1, ignore_eos=True).token_ids
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, greedy[5]], do_sample=True, temperature=3, top_k=7)
    with open_executor(tmp_path) as executor:
        assert executor.generate(prompt, temperature=0).token_ids == greedy[: greedy.index(greedy[5]) + 1]
        assert executor.generate(prompt, max_tokens=12, seed=1, ignore_eos=True).token_ids == sampled
        assert len({tuple(executor.generate(prompt, max_tokens=12).token_ids) for _ in range(5)}) > 1


@pytest.mark.parametrize("family", ["glm4_moe", "llama4_text", "minimax_m2"])
def test_an_adapter_gives_pefts_logits(tmp_path, family):
    model = write_tiny(tmp_path / "model", **MECHANISMS[family])
    targets = r".*(\.[qkvo]_proj|shared_expert\.\w+_proj)"
    adapter = write_adapter(tmp_path / "adapter", model, target_modules=targets)
    prompt = random_ids(45, seed=0)
    with open_executor(model, lora={"a": adapter}) as executor:
        result = executor.generate(prompt, lora_name="a", max_tokens=3, ignore_eos=True, return_generation_logits=True)
    assert_close(logits_of(result), adapted_logits(model, adapter, prompt, result.token_ids))


@pytest.mark.parametrize("family", ["glm4_moe", "llama4_text", "minimax_m2", "gpt_oss"])
def test_experts_load_as_transformers_holds_them_in_memory(tmp_path, family):
    model = reference_of(write_tiny(tmp_path, **MECHANISMS[family]))
    prompt = random_ids(20, seed=0)
    with Executor.from_weights(model.config, model.state_dict(), ExecutorConfig(device="cpu")) as executor:
        result = executor.generate(prompt, max_tokens=2, ignore_eos=True, return_generation_logits=True)
    assert_close(logits_of(result), reference_logits(tmp_path, prompt, result.token_ids))


def test_a_long_answer_and_a_prefix_hit_cross_chunks(tmp_path):
    write_tiny(tmp_path, **MECHANISMS["llama4_text"] | {"no_rope_layer_interval": 3})
    prompt = random_ids(110, seed=0)
    asked = {"ignore_eos": True, "return_generation_logits": True}
    with open_executor(tmp_path, kv_cache_tokens=512, max_num_tokens=50) as executor:
        first = executor.generate(prompt, max_tokens=200, **asked)
        again = executor.generate(prompt, max_tokens=20, **asked)
    assert again.num_cached_tokens == 96
    assert torch.equal(logits_of(again), logits_of(first)[:20])
    assert_close(logits_of(first), reference_logits(tmp_path, prompt, first.token_ids))


def test_sink_tokens_are_refused_with_chunks(tmp_path):
    with pytest.raises(StartupError, match="sink_token_length cannot be applied to a model with chunked attention"):
        open_executor(write_tiny(tmp_path, **MECHANISMS["llama4_text"]), sink_token_length=4)
