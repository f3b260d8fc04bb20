"""What modules record a forward pass with, and the interface that they implement."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from headrace.models.families.modules import QueryScaling, Rope
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts, positions
from headrace.models.layers.kv_cache_spec import KvCacheSpec, aligned_state_size
from headrace.models.layers.shard import Shard
from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.interface import Kernels

T = TypeVar("T")

FINAL_STATES = -1
"""Among the taps, this stands for the hidden states after the final norm."""


@dataclass(frozen=True)
class ForwardContext:
    """What a forward pass reads and writes besides its weights and buffers."""

    batch: Batch
    pool: torch.Tensor
    """The blocks of the KV cache."""
    kv_cache_spec: KvCacheSpec
    slots: ops.AdapterSlots | None = None
    cross_pool: torch.Tensor | None = None
    """The cross-attention blocks, if the model has an encoder."""
    states: torch.Tensor | None = None
    """For each row of the batch, the recurrent state of all this rank's layers, if the model has such layers."""
    taps: tuple[int, ...] = ()
    """The hidden states that a draft head reads. Each entry is the number of layers that they have passed."""

    def kv_cache(self, layer: int, num_heads: int, head_dim: int) -> ops.PagedKV:
        cache = self.kv_cache_spec.caches[layer]
        (blocks,) = cache.views(self.pool)
        is_fp8 = self.kv_cache_spec.fp8 and not blocks.is_floating_point()
        return ops.PagedKV(blocks, self.batch.block_tables[cache.group], num_heads, head_dim, is_fp8)

    def row_caches(self, layer: int) -> list[ops.PagedRows]:
        """Returns one cache for each of the layer's `cache_shapes`."""
        cache = self.kv_cache_spec.caches[layer]
        block_table = self.batch.block_tables[cache.group]
        return [
            ops.PagedRows(blocks, block_table, self.kv_cache_spec.fp8 and not blocks.is_floating_point())
            for blocks in cache.views(self.pool)
        ]

    def cross_kv_cache(self, layer: int, num_heads: int, head_dim: int) -> ops.PagedKV:
        assert self.cross_pool is not None
        block_table = self.batch.cross_block_table
        return ops.PagedKV(self.cross_pool[:, layer], block_table, num_heads, head_dim, self.kv_cache_spec.fp8)


def columns_by_projection(num_groups: int, widths: Sequence[int]) -> list[torch.Tensor]:
    """Returns the columns of each projection, where each of the groups in turn has a piece of every projection."""
    groups = torch.arange(sum(widths)).view(num_groups, -1)
    return [pieces.flatten() for pieces in groups.split([width // num_groups for width in widths], dim=1)]


class Recorder:
    """Collects the kernel calls of a forward pass. Code that uses it reads like a `forward`, but computes nothing."""

    def __init__(
        self,
        spec: DecoderSpec,
        kernels: Kernels,
        shard: Shard,
        context: ForwardContext,
        buffers: dict[tuple[str, int], torch.Tensor] | None = None,
    ) -> None:
        """A pass that never runs at the same time as another can use that one's `buffers`."""
        self.spec = spec
        """This has the sizes on this rank."""
        self.kernels = kernels
        self.shard = shard
        self.context = context
        self.limits = context.batch.limits
        self.calls: list[ops.Op] = []
        self.rows = ops.Rows.TOKENS
        """The rows that the calls from here on cover."""
        self.attention_bias: torch.Tensor | None = None
        """The bias by distance that all layers add to their scores, if the model has one."""
        self.rope_tables: list[positions.RopeTable] = []
        self.buffers = {} if buffers is None else buffers
        self._shared: dict[Hashable, Any] = {}
        self._state_offset = 0

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns what all layers share under this key. The first to ask for it makes it."""
        if key not in self._shared:
            self._shared[key] = make()
        value: T = self._shared[key]
        return value

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a buffer with a row for each token. All layers share the one that has this name and width."""
        if (name, width) not in self.buffers:
            self.buffers[name, width] = self.kernels.buffer(self.limits.tokens, width, dtype)
        return self.buffers[name, width]

    def heads(self, name: str, num_heads: int, head_dim: int) -> torch.Tensor:
        """Returns a `buffer` as a view of the shape [tokens, heads, head_dim]."""
        return self.buffer(name, num_heads * head_dim).unflatten(1, (num_heads, head_dim))

    def rotation(self, rope: Rope, delay: int = 0) -> torch.Tensor:
        """Returns RoPE's cosines and sines. With a `delay`, each position has those of so many before it."""

        def make() -> torch.Tensor:
            inv_freq, factor = positions.frequencies(self.spec, self.context.kv_cache_spec.max_length, rope)
            table = positions.cos_sin_cache(inv_freq, factor, self.limits.length).roll(delay, 0)
            if not (self.spec.towers and self.spec.towers.mrope_axes):
                return table.to(self.kernels.device)
            table = torch.nn.functional.pad(table, (0, 0, 0, self.limits.tokens)).to(self.kernels.device)
            axes = (*self.spec.towers.mrope_axes, *[0] * len(inv_freq))[: len(inv_freq)]
            self.rope_tables.append(positions.RopeTable(table, 2 * axes, delay))
            return table

        return self.shared((rope, delay), make)

    def query_scales(self, scaling: QueryScaling | None, window: ops.Window | None = None) -> torch.Tensor | None:
        if scaling is None:
            return None
        # With sinks, a token attends as if it were the last of a sequence no longer than the window.
        last_position = window.size - 1 if window and window.sinks else self.limits.length

        def make() -> torch.Tensor:
            token_positions = torch.arange(self.limits.length).clamp(max=last_position)
            return positions.query_scales(scaling, token_positions).to(self.kernels.device)

        return self.shared((scaling, last_position), make)

    def take_states(self, sizes: Iterable[int]) -> list[torch.Tensor]:
        """Hands out the next parts of the recurrent state, each with a row for each row of the batch."""
        assert self.context.states is not None
        states = []
        for size in sizes:
            states.append(self.context.states[:, self._state_offset : self._state_offset + size])
            self._state_offset += aligned_state_size(size)
        return states

    def normed(self, norm: parts.Norm | None, x: torch.Tensor) -> torch.Tensor:
        """Returns hidden states that are normalized if there is a norm."""
        if norm is None:
            return x
        normed = self.buffer("normed", self.spec.hidden_size)
        self.calls += norm(x, normed, self.rows)
        return normed

    def select(self, x: torch.Tensor, columns: torch.Tensor, buffer_name: str) -> torch.Tensor:
        out = self.buffer(buffer_name, len(columns))
        self.calls.append(ops.Select(x, out, columns.to(self.kernels.device, torch.int32)))
        return out

    def ungroup(self, x: torch.Tensor, num_groups: int, widths: Sequence[int], buffer_name: str) -> torch.Tensor:
        """Brings together the columns of each projection, if `x` holds a piece of each in every group."""
        return self.select(x, torch.cat(columns_by_projection(num_groups, widths)), buffer_name)

    def linear(self, linear: parts.Linear, x: torch.Tensor, buffer_name: str) -> torch.Tensor:
        out = self.buffer(buffer_name, linear.weight.outputs)
        self.linear_into(linear, x, out, accumulate=False)
        return out

    def linear_into(self, linear: parts.Linear, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        self.calls += linear(x, out, self.rows, self.context.slots, accumulate)


class Module(Protocol):
    """A mixer or a feed-forward part. It is built from its spec and a `LayerLoader`, and keeps this rank's weights."""

    needs_all_tokens: bool
    """Whether the module must also run on tokens whose result nothing reads."""
    projects_any_rows: bool
    """Whether `project` can be given only the tokens that get logits."""

    def buffer_widths(self) -> set[tuple[str, int]]:
        """Returns the name of each buffer that the module uses, and its number of values for each token."""

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        """Records all calls before the last projection, and returns that projection's input."""

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        """Records the last projection, which writes or adds this rank's part of the result to `out`."""
