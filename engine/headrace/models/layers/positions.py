"""Relative position encodings: RoPE, the scaling of queries, and T5's attention bias."""

from dataclasses import dataclass

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.models.families.modules import QueryScaling, Rope
from headrace.models.families.spec import DecoderSpec, NotNativeError

# `dynamic` changes its frequencies only past the trained length, and no two tokens are ever scored as that far apart.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class RopeTable:
    """A table by position, followed by a spare row for each token of a step.

    A token of an image has a position on three axes. The runner puts its row together in its spare row.
    """

    values: torch.Tensor
    axes: tuple[int, ...]
    """For each column, the axis whose position it is read at."""
    delay: int = 0
    """Each position has the values of the one so many before it."""


def frequencies(spec: DecoderSpec, length: int, rope: Rope) -> tuple[torch.Tensor, float]:
    """Returns RoPE's inverse frequencies, and the factor on its cosines and sines, for a context of `length`."""
    parameters = spec.rope_config.rope_parameters[rope.kind] if rope.kind else spec.rope_config.rope_parameters
    rope_type = parameters.get("rope_type", "default")
    if rope_type not in _ROPE_TYPES:
        raise NotNativeError(
            f"rope_parameters has the type {rope_type!r}; these are supported: {', '.join(_ROPE_TYPES)}"
        )
    # Proportional RoPE spans the whole head, and gives the pairs past its share a frequency of 0.
    share = 1 if rope_type == "proportional" else parameters.get("partial_rotary_factor", 1)
    head_dim = rope.head_dim or spec.head_dim
    rotary_dim = int(head_dim * share)
    if share != 1 and not rope.may_be_partial:
        raise NotNativeError(f"partial_rotary_factor is {share}; for this family only 1 is supported")
    if not 0 < rotary_dim <= head_dim:
        raise ValueError(f"partial_rotary_factor is {share}, which selects no part of a head of {head_dim}")
    if rope_type == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim), 1.0
    seq_len = length if rope_type == "longrope" else None
    config = spec.rope_config.per_layer_config[rope.kind] if rope.kind and rope.head_dim else spec.rope_config
    inv_freq, factor = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=seq_len, layer_type=rope.kind)
    # The kernels take the number of rotated values from the number of frequencies.
    if 2 * len(inv_freq) != rotary_dim + rotary_dim % 2:
        raise ValueError(f"rope_parameters gives {len(inv_freq)} frequencies for {rotary_dim} values of a head")
    return inv_freq, factor


def query_scales(scaling: QueryScaling, positions: torch.Tensor) -> torch.Tensor:
    return 1 + scaling.beta * ((positions + scaling.offset) // scaling.period).float().log1p()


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
