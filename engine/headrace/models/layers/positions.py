"""Tables of relative positions: rotary ones, and T5's biases. The formulas are transformers' own functions."""

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.models.families.spec import DecoderSpec, NotNativeError

# `dynamic` changes its frequencies only past the trained length, and no two tokens are ever scored as that far apart.
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def frequencies(spec: DecoderSpec, length: int, kind: str | None = None) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of a head, and the factor on cosines and sines, for a context of `length`."""
    rope = spec.rope_config.rope_parameters[kind] if kind else spec.rope_config.rope_parameters
    scaling = rope.get("rope_type", "default")
    if scaling not in _SCALINGS:
        raise NotNativeError(f"rope_parameters has the type {scaling!r}; these are supported: {', '.join(_SCALINGS)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotNativeError(f"partial_rotary_factor is {rope['partial_rotary_factor']}; only 1 is supported")
    if scaling == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim), 1.0
    reach = length if scaling == "longrope" else None
    return ROPE_INIT_FUNCTIONS[scaling](spec.rope_config, seq_len=reach, layer_type=kind)


def rotation_table(per_position: torch.Tensor, factor: float, length: int) -> torch.Tensor:
    angles = torch.outer(torch.arange(length).float(), per_position)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * factor


def bias_table(spec: DecoderSpec, by_bucket: torch.Tensor, length: int) -> torch.Tensor:
    """As `Attention.bias` takes it."""
    from transformers.models.t5.modeling_t5 import T5Attention  # slow, and only T5 needs it

    assert spec.relative_buckets is not None
    buckets = T5Attention._relative_position_bucket(
        torch.arange(1 - length, length), not spec.causal, *spec.relative_buckets
    )
    return by_bucket[buckets].T.float().contiguous()
