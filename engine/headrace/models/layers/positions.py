"""Relative position encodings: RoPE, and T5's attention bias. The formulas are transformers' own functions."""

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.models.families.spec import DecoderSpec, NotNativeError

# `dynamic` changes its frequencies only past the trained length, and no two tokens are ever scored as that far apart.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def frequencies(spec: DecoderSpec, length: int, kind: str | None = None) -> tuple[torch.Tensor, float]:
    """Returns RoPE's inverse frequencies, and the factor on its cosines and sines, for a context of `length`."""
    rope = spec.rope_config.rope_parameters[kind] if kind else spec.rope_config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise NotNativeError(
            f"rope_parameters has the type {rope_type!r}; these are supported: {', '.join(_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotNativeError(f"partial_rotary_factor is {rope['partial_rotary_factor']}; only 1 is supported")
    if rope_type == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim), 1.0
    seq_len = length if rope_type == "longrope" else None
    return ROPE_INIT_FUNCTIONS[rope_type](spec.rope_config, seq_len=seq_len, layer_type=kind)


def cos_sin_cache(inv_freq: torch.Tensor, factor: float, length: int) -> torch.Tensor:
    angles = torch.outer(torch.arange(length).float(), inv_freq)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * factor


def relative_attention_bias(spec: DecoderSpec, by_bucket: torch.Tensor, length: int) -> torch.Tensor:
    """Returns the bias by head and by distance, in the form that `ops.Attention` takes."""
    from transformers.models.t5.modeling_t5 import T5Attention  # This is slow, and only T5 needs it.

    assert spec.relative_buckets is not None
    buckets = T5Attention._relative_position_bucket(
        torch.arange(1 - length, length), not spec.causal, *spec.relative_buckets
    )
    return by_bucket[buckets].T.float().contiguous()
