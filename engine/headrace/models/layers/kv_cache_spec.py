"""The shape of the KV cache: how far back each layer attends, where its keys and values lie, and any state."""

import math
from dataclasses import dataclass
from itertools import cycle
from typing import Self

from headrace.api.layer_configs import CacheConfig
from headrace.base.errors import StartupError
from headrace.models.families.recurrent_modules import RecurrentSpec
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.shard import UNSHARDED, Shard
from headrace.protocol.kv_layout import KvLayout, group_layers
from headrace_kernels import MAX_TREE_NODES
from headrace_kernels.interface import BlockFormat, Kernels

# This is the default context where positions set no limit. Token histories and RoPE's cache grow with it.
_DEFAULT_UNLIMITED_LENGTH = 2**17


@dataclass(frozen=True)
class KvCacheSpec:
    windows: tuple[int | None, ...]
    """Each layer's window, or None if it attends to the whole context."""
    sinks: int
    """How many tokens at the start of a sequence stay visible outside the window."""
    groups: list[list[int]]
    """The layers of each group. They have the same window, and share one block table."""
    block: BlockFormat
    max_length: int
    fp8: bool = False
    parallel_sizes: tuple[int, int] = (1, 1)
    """This is (tp_size, pp_size). Each rank has its own part of a block, and `block` describes such a part."""
    state_size: int = 0
    """The number of float32 values in a sequence's recurrent state, on the rank that has the most."""
    own_cache_bytes: int = 0
    """The largest size of a sequence's cache, if transformers keeps that. It counts as a state without snapshots."""

    @classmethod
    def of(
        cls, spec: DecoderSpec, config: CacheConfig, kernels: Kernels, trees: bool, shard: Shard = UNSHARDED
    ) -> Self:
        """`trees` says whether drafts may be trees, which must fit into every window."""
        windows = _windows(spec, config)
        max_length = _max_length(spec, config, windows)
        if config.disable_sliding_window:
            max_length = _within_sliding_window(spec, config, max_length)
        windows = tuple(window if window and window < max_length else None for window in windows)
        min_window = min(filter(None, windows), default=None)
        if min_window:
            _check_window(spec, min_window, config.sink_token_length, trees)
        # An encoder keeps nothing from step to step, so all its layers take turns in the space of one.
        groups = _group_attention_layers(spec, windows, shard.pp_size) if spec.causal else [[0]]
        layers_per_block = _layers_per_block(spec, groups, shard.pp_size)
        num_kv_heads = shard.local_spec(spec).num_kv_heads
        own_cache = spec.own_cache
        return cls(
            windows=windows,
            sinks=config.sink_token_length if min_window else 0,
            groups=groups,
            block=kernels.block_format(layers_per_block, num_kv_heads, spec.head_dim, config.kv_cache_dtype != "auto"),
            max_length=max_length,
            fp8=config.kv_cache_dtype == "fp8",
            parallel_sizes=(shard.tp_size, shard.pp_size),
            state_size=_state_size(shard.local_spec(spec), shard.pp_size),
            own_cache_bytes=own_cache.fixed_bytes + own_cache.token_bytes * max_length + 1 if own_cache else 0,
        )

    @property
    def host_block_bytes(self) -> int:
        """The size of a host block, which holds the parts of all ranks."""
        return self.block.num_bytes * math.prod(self.parallel_sizes)

    @property
    def layout(self) -> KvLayout:
        windows = tuple(self.windows[layers[0]] for layers in self.groups)
        # A state is padded to whole blocks, so that its snapshots can lie in the pool and move between the tiers.
        snapshot_blocks = -(-4 * self.state_size // self.block.num_bytes)
        state_bytes = self.own_cache_bytes or snapshot_blocks * self.block.num_bytes
        return KvLayout(windows, self.sinks, state_bytes=state_bytes, snapshot_blocks=snapshot_blocks)

    def locate_layer(self, layer: int, first_layer: int = 0) -> tuple[int, int]:
        """Returns a layer's group and its index in that group's blocks, on a rank that begins at `first_layer`."""
        for group, layers in enumerate(self.groups):
            local_layers = [member for member in layers if member >= first_layer]
            if layer in local_layers:
                return group, local_layers.index(layer)
        return 0, 0  # An encoder's layers all use the space of the first.


def aligned_state_size(size: int) -> int:
    """Each part of a recurrent state starts on a cache line of its own."""
    return -(-size // 16) * 16


def _state_size(spec: DecoderSpec, pp_size: int) -> int:
    def stage_size(pp_rank: int) -> int:
        layers = Shard(pp_rank=pp_rank, pp_size=pp_size).layers(spec)
        modules = [block.module for layer in layers for block in spec.layers[layer]]
        sizes = [size for module in modules if isinstance(module, RecurrentSpec) for size in module.state_sizes]
        return sum(map(aligned_state_size, sizes))

    return max(map(stage_size, range(pp_size)))


def _group_attention_layers(spec: DecoderSpec, windows: tuple[int | None, ...], pp_size: int) -> list[list[int]]:
    layers = spec.attention_layers
    groups = group_layers([windows[layer] for layer in layers], round_robin=pp_size > 1)
    return [[layers[member] for member in group] for group in groups]


def _layers_per_block(spec: DecoderSpec, groups: list[list[int]], pp_size: int) -> int:
    """Returns the largest number of layers that any group has in any pipeline stage."""
    stages = [Shard(pp_rank=pp_rank, pp_size=pp_size).layers(spec) for pp_rank in range(pp_size)]
    return max(len(set(layers).intersection(stage)) for layers in groups for stage in stages)


def _windows(spec: DecoderSpec, config: CacheConfig) -> tuple[int | None, ...]:
    """Returns for each layer the smaller of the checkpoint's window and the operator's."""
    option = config.max_attention_window
    wanted = (option or None,) if isinstance(option, int | None) else option
    if len(wanted) > spec.num_layers:
        raise StartupError(f"max_attention_window has {len(wanted)} values, but the model has {spec.num_layers} layers")
    # Sinks without a window mean a window that is as long as the context.
    max_window = (spec.default_length or spec.max_positions) if config.sink_token_length else None
    pairs = zip(cycle(wanted), spec.sliding_windows)
    return tuple(min(filter(None, (*pair, max_window)), default=None) for pair in pairs)


def _check_window(spec: DecoderSpec, window: int, num_sinks: int, has_draft_trees: bool) -> None:
    if not spec.causal:
        raise StartupError(f"is_causal false cannot go with a sliding_window; set max_model_len to at most {window}")
    if num_sinks and any(attention.is_chunked for attention in spec.attentions):
        raise StartupError("sink_token_length cannot be applied to a model with chunked attention")
    if num_sinks >= window:
        raise StartupError(f"sink_token_length is {num_sinks}; it must be below the window of {window} tokens")
    if has_draft_trees and window - num_sinks <= MAX_TREE_NODES:
        raise StartupError(f"lookahead and medusa need a window of over {MAX_TREE_NODES} tokens besides sinks")


def _within_sliding_window(spec: DecoderSpec, config: CacheConfig, length: int) -> int:
    """Returns the longest context in which the checkpoint's own window hides nothing."""
    window = min(filter(None, spec.sliding_windows), default=length)
    if (config.max_model_len or 0) > window:
        raise StartupError(
            f"max_model_len is {config.max_model_len}, but disable_sliding_window limits the context to the "
            f"model's window of {window} tokens"
        )
    return min(length, window)


def _max_length(spec: DecoderSpec, config: CacheConfig, windows: tuple[int | None, ...]) -> int:
    is_unlimited = spec.rope_config is not None and config.sink_token_length > 0 and all(windows)
    if config.max_model_len is None:
        default = spec.default_length or spec.max_positions
        return max(default, _DEFAULT_UNLIMITED_LENGTH) if is_unlimited else default
    if config.max_model_len > spec.max_positions and not is_unlimited:
        advice = "; only sink_token_length lets it go on" if spec.rope_config is not None else ""
        raise StartupError(
            f"max_model_len is {config.max_model_len}, above the model's context of {spec.max_positions}{advice}"
        )
    return config.max_model_len
