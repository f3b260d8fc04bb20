"""Arguments of `write_tiny` that turn on every mechanism of a family, at sizes that two ranks can share."""

_EXPERTS = {"head_dim": 16, "pad_token_id": 0, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}

MECHANISMS = {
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
MECHANISMS = {family: {"family": family, **settings} for family, settings in MECHANISMS.items()}
