"""Rotary position tables. The scalings are transformers' own functions of the config."""

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import StartupError
from headrace.models.families import DecoderSpec

# `dynamic` changes its frequencies only past the trained length, and no two tokens are ever scored as that far apart.
_SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn")


def frequencies(spec: DecoderSpec) -> tuple[torch.Tensor, float]:
    """Radians per position for each pair of a head, and the factor on cosines and sines."""
    rope = spec.rope_config.rope_parameters
    scaling = rope.get("rope_type", "default")
    if scaling not in _SCALINGS:
        raise StartupError(f"the RoPE scaling {scaling!r} is not supported; these are: {', '.join(_SCALINGS)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError(f"partial_rotary_factor is {rope['partial_rotary_factor']}; only 1 is supported")
    if scaling == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, spec.head_dim, 2).float() / spec.head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[scaling](spec.rope_config)


def rotation_table(per_position: torch.Tensor, factor: float, length: int) -> torch.Tensor:
    angles = torch.outer(torch.arange(length).float(), per_position)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * factor
