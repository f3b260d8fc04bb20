"""Checks adapters, each mechanism of the families, encoders and streamed weights against the reference kernels."""

from typing import Any

import numpy as np
import torch
import transformers

from gpu.shapes import CONFIGS, TINY, sizes_of
from headrace import Executor, ExecutorConfig, Request, SamplingConfig
from headrace_kernels.backends import open_kernels
from headrace_kernels.checks import CHECKS
from headrace_kernels.verify import mismatch

OF_SOME_MODELS = (
    "adapters",
    "experts",
    "cap",
    "biases",
    "all",
    "pooling",
    "types",
    "partial",
    "chunks",
    "joint",
    "learned",
    "gates",
    "recurrent",
    "heads",
    "latent",
    "indexed",
    "streams",
    "n-grams",
)
"""Words in the names of the kernel checks that a plain decoder does not need."""

_TINY = CONFIGS[TINY] | {"initializer_range": 0.1}
_T5 = {"model_type": "t5", "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4, "vocab_size": 300}
_GENERATING = {"max_tokens": 3, "ignore_eos": True, "return_generation_logits": True}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0}
_SMALL_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["full_attention", "linear_attention"]}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_LATENTS = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENTS |= {"qk_nope_head_dim": 8, "n_routed_experts": 4, "first_k_dense_replace": 1}
_QWEN_EXPERTS = _SMALL_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_QWEN4 = {"hc_lowrank": 16, "indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": 4, "eos_token_id": 2}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 2}
_NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_GEMMA4 = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_GEMMA4_SIZES = {"global_head_dim": 32, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 16}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_DECODERS: dict[str, dict[str, Any]] = {
    "mixtral": _EXPERTS,
    "glm4_moe": _SMALL_EXPERTS | {"n_routed_experts": 4, "n_group": 2},
    "minimax_m2": _EXPERTS | {"rotary_dim": 8},
    "llama4_text": _EXPERTS | {"attention_chunk_size": 4, "no_rope_layer_interval": 2, "floor_scale": 4},
    "gpt_oss": _EXPERTS,
    "qwen3_next": _HYBRID | _DELTA_NET | _QWEN_EXPERTS,
    "qwen4_exp_text": _HYBRID | _DELTA_NET | _QWEN_EXPERTS | _QWEN4 | _NGRAMS,
    "deepseek_v2": _LATENTS | _SMALL_EXPERTS | {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1},
    "glm_moe_dsa": _LATENTS | _SMALL_EXPERTS | {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 24},
    "gemma4_text": _GEMMA4 | _GEMMA4_SIZES | _GEMMA4_EXPERTS | {"num_kv_shared_layers": 1, "attention_k_eq_v": True},
    "granitemoehybrid": _HYBRID | _EXPERTS | {"mamba_n_heads": 2, "mamba_d_state": 16, "shared_intermediate_size": 32},
    "lfm2": {"layer_types": ["full_attention", "conv"]},
}
"""Together these have every mechanism. Each begins with an attention layer, whose output projection is adapted."""
CASES: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    **{
        family: (transformers.AutoModelForCausalLM, _TINY | {"model_type": family} | settings, _GENERATING)
        for family, settings in _DECODERS.items()
    },
    "T5": (transformers.AutoModelForSeq2SeqLM, _T5 | {"decoder_start_token_id": 0}, _GENERATING),
    "BERT": (transformers.AutoModel, _TINY | {"model_type": "bert", "max_position_embeddings": 64}, {}),
}
_HIDDEN = 64
_RANK = 8
_TOLERANCE = 1e-3


def check_model_kernels(device: torch.device, model: str, dtype: str) -> None:
    """Checks the kernels that only some models need, at this model's sizes."""
    kernels = open_kernels("cuda", device, getattr(torch, dtype))
    checks = [one for one in CHECKS if set(one.split()) & set(OF_SOME_MODELS) and (kernels.has_fp8 or "fp8" not in one)]
    if found := list(filter(None, (mismatch(kernels, sizes_of(model), check) for check in checks))):
        raise SystemExit(f"{model} in {dtype}: {'; '.join(found)}")


def check_model(device: torch.device, name: str, dtype: str) -> None:
    """Serves one of `CASES`."""
    kind, described, options = CASES[name]
    torch.manual_seed(0)
    module = kind.from_config(transformers.AutoConfig.for_model(**described), dtype=getattr(torch, dtype))
    got = _values(module, options, str(device), "cuda")
    wanted = _values(module, options, "cpu", "reference")
    if not np.abs(got - wanted).max() <= _TOLERANCE * np.abs(wanted).max():
        raise SystemExit(f"{name} with adapters and streamed weights differs from the reference")
    print(f"{name} with adapters and streamed weights agrees with the reference")


def _values(module: Any, options: dict[str, Any], device: str, form: str) -> np.ndarray:
    """Two adapters take turns in one slot, beside the base model."""
    weights = np.random.default_rng(0).normal(0, 0.1, (2, 1, 2 * _RANK * _HIDDEN))
    uses = [
        {"lora_task_id": one, "lora_weights": own, "lora_config": [[4, 0, _RANK]]} for one, own in enumerate(weights)
    ]
    requests = [
        Request([5, 6, 7] * count, SamplingConfig(**options, **use)) for count, use in enumerate([{}, *uses], 1)
    ]
    limits: dict[str, Any] = {"max_loras": 1, "max_lora_rank": _RANK, "max_batch_size": 2, "max_model_len": 16}
    limits["max_num_tokens"] = 16
    config = ExecutorConfig(device=device, kernels=form, gpu_weights_percent=0.5, kv_cache_tokens=256, **limits)
    with Executor.from_weights(module.config, module.state_dict(), config) as executor:
        responses = executor.await_responses(executor.enqueue_requests(requests))
    values = []
    for (response,) in responses:
        if (result := response.result) is None:
            raise SystemExit(response.error_msg)
        values.append([place.logits for place in result.completions[0].scores] or [result.embedding])
    return np.array(values)
