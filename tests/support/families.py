"""Arguments of `write_tiny` that turn on every mechanism of a family, at sizes that two ranks can share."""

_EXPERTS = {"head_dim": 16, "pad_token_id": 0, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}

_LATENTS = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 28,
    "q_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
# With few heads, the indexer's scores would often all be 0, and transformers breaks such ties in no set order.
_INDEXER = {"index_topk": 20, "index_head_dim": 12, "index_n_heads": 24}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 24,
    "sliding_window": 40,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 5.0,
}

MECHANISMS = {
    "deepseek_v2": _LATENTS | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "attention_bias": True},
    "deepseek_v3": _LATENTS | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v32": _LATENTS | _INDEXER,
    "glm4_moe_lite": _LATENTS | {"rope_interleave": False, "attention_bias": True},
    "glm_moe_dsa": _LATENTS | _INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "mistral4": _LATENTS | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5, "partial_rotary_factor": 0.4}},
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *_GEMMA4["layer_types"]],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 211,
        "hidden_size_per_layer_input": 12,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {
        **_EXPERTS,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "gpt_oss": {**_EXPERTS, "num_local_experts": 4, "sliding_window": 40, "swiglu_limit": 1.5},
    "llama4_text": {
        **_EXPERTS,
        "num_local_experts": 4,
        "intermediate_size_mlp": 56,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 36,
        "floor_scale": 8,
        "attn_scale": 0.5,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 128},
    },
    "minimax_m2": {**_EXPERTS, "num_local_experts": 4, "num_key_value_heads": 1, "rotary_dim": 8},
    "ministral3": {"head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "olmo3": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40},
    "smollm3": {"pad_token_id": 0, "no_rope_layer_interval": 2},
}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_DELTA_NET |= {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
_QWEN4 = {"hc_count": 3, "hc_lowrank": 20, "indexer_n_heads": 24, "indexer_head_dim": 20, "indexer_budget": 16}
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 40, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
HYBRIDS = {
    "qwen4_text": _DELTA_NET | _QWEN4 | {"output_gate_type": "sigmoid", "partial_rotary_factor": 0.5},
    "qwen4_moe_text": _DELTA_NET | _QWEN_EXPERTS | _QWEN4 | _NGRAMS | {"split_ngram_parts": 3},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"mlp_only_layers": [1], "attention_bias": True},
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 16},
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 24, "num_dense_layers": 1},
    "lfm3": {
        "head_dim": 16,
        "pad_token_id": 0,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "conv", "full_attention"],
        "sliding_window": 40,
    },
    "granitemoehybrid": {
        **_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 6,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
    },
    "nemotron_h": {
        **_EXPERTS,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
}
"""These families have recurrent layers."""
HYBRIDS = {family: {"family": family, **settings} for family, settings in HYBRIDS.items()}
MECHANISMS = HYBRIDS | {family: {"family": family, **settings} for family, settings in MECHANISMS.items()}
