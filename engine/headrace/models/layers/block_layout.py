"""Divides the bytes of a KV block among the layers of a group, whose caches may differ in shape."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace.models.families.modules import AttentionSpec, CacheShape
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.shard import Shard
from headrace.protocol.kv_layout import group_layers
from headrace_kernels.interface import BlockFormat, Kernels

_ALIGNMENT = 64


@dataclass(frozen=True)
class LayerCache:
    group: int
    offset: int
    """The byte of a block at which the layer's parts start."""
    parts: tuple[BlockFormat, ...]
    """The format of each of the layer's `cache_shapes`."""

    def views(self, pool: torch.Tensor) -> list[torch.Tensor]:
        """Returns each part in all blocks of the pool."""
        content = pool.flatten(1).view(torch.uint8)
        starts = itertools.accumulate(map(_aligned_bytes, self.parts), initial=self.offset)
        return [
            content[:, start : start + part.num_bytes].view(part.dtype).unflatten(1, part.shape)
            for start, part in zip(starts, self.parts, strict=False)
        ]


class BlockLayout(NamedTuple):
    groups: list[list[int]]
    block: BlockFormat
    caches: dict[int, LayerCache]


def lay_out_blocks(
    spec: DecoderSpec, windows: Sequence[int | None], kernels: Kernels, is_8_bit: bool, pp_size: int = 1
) -> BlockLayout:
    """`spec` has the sizes on one rank."""
    attentions = spec.attention_by_layer
    parts = {
        layer: tuple(_part_format(shape, kernels, is_8_bit) for shape in attention.cache_shapes)
        for layer, attention in attentions.items()
        if attention.cache_shapes
    }
    sizes = {layer: sum(map(_aligned_bytes, formats)) for layer, formats in parts.items()}
    if not spec.causal:
        # An encoder keeps nothing from step to step, so all its layers take turns in the space of one.
        caches = {layer: LayerCache(0, 0, formats) for layer, formats in parts.items()}
        return BlockLayout([[0]], _block_format(spec, max(sizes.values()), kernels, is_8_bit), caches)

    layers = list(parts)
    members = group_layers([windows[layer] for layer in layers], pp_size > 1, list(sizes.values()))
    groups = [[layers[member] for member in group] for group in members]
    caches = {}
    block_bytes = 0
    for pp_rank, (index, group) in itertools.product(range(pp_size), enumerate(groups)):
        offset = 0
        for layer in sorted(set(group).intersection(Shard(pp_rank=pp_rank, pp_size=pp_size).layers(spec))):
            caches[layer] = LayerCache(index, offset, parts[layer])
            offset += sizes[layer]
        block_bytes = max(block_bytes, offset)
    caches |= {layer: caches[one.kv_source] for layer, one in attentions.items() if one.kv_source is not None}
    return BlockLayout(groups, _block_format(spec, block_bytes, kernels, is_8_bit), caches)


def append_layer(
    block: BlockFormat, attention: AttentionSpec, group: int, kernels: Kernels, is_8_bit: bool
) -> tuple[BlockFormat, LayerCache]:
    """Returns a larger block, and the cache of one more layer at its end."""
    parts = tuple(_part_format(shape, kernels, is_8_bit) for shape in attention.cache_shapes)
    offset = _aligned_bytes(block)
    num_bytes = offset + sum(map(_aligned_bytes, parts))
    return BlockFormat((num_bytes // block.dtype.itemsize,), block.dtype), LayerCache(group, offset, parts)


def _part_format(shape: CacheShape, kernels: Kernels, is_8_bit: bool) -> BlockFormat:
    if shape.kind == "blocks":
        one_layer = kernels.block_format(1, shape.num_heads, shape.dim, is_8_bit)
        return BlockFormat(one_layer.shape[1:], one_layer.dtype)
    return kernels.rows_format(shape.num_heads, shape.dim, is_8_bit and shape.kind == "rows", shape.entry_tokens)


def _block_format(spec: DecoderSpec, num_bytes: int, kernels: Kernels, is_8_bit: bool) -> BlockFormat:
    """If all layers have the same keys and values, the shape has an axis for the layers. Stored blocks name that."""
    shape, *others = {shape for attention in spec.attentions for shape in attention.cache_shapes}
    if shape.kind == "blocks" and not others:
        one_layer = _part_format(shape, kernels, is_8_bit)
        return BlockFormat((num_bytes // one_layer.num_bytes, *one_layer.shape), one_layer.dtype)
    dtype = torch.int8 if is_8_bit else kernels.dtype
    return BlockFormat((num_bytes // dtype.itemsize,), dtype)


def _aligned_bytes(part: BlockFormat) -> int:
    return -(-part.num_bytes // _ALIGNMENT) * _ALIGNMENT
