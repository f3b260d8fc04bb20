"""The shape of the KV cache: how far back each layer attends, where its keys and values lie, and any state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Self

from headrace.api.layer_configs import CacheConfig
from headrace.base.errors import StartupError
from headrace.models.families.gathered_modules import GatheredAttentionSpec
from headrace.models.families.modules import state_sizes
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.block_layout import LayerCache, append_layer, lay_out_blocks
from headrace.models.layers.shard import UNSHARDED, Shard
from headrace.protocol.kv_layout import KvLayout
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
    caches: Mapping[int, LayerCache] = field(default_factory=dict)
    """Where each layer's cache lies in the blocks of its pipeline stage."""
    head_cache: LayerCache | None = None
    """Where a draft head's cache lies."""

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
        is_8_bit = config.kv_cache_dtype != "auto"
        groups, block, caches = lay_out_blocks(shard.local_spec(spec), windows, kernels, is_8_bit, shard.pp_size)
        own_cache = spec.own_cache
        return cls(
            windows=windows,
            sinks=config.sink_token_length if min_window else 0,
            groups=groups,
            block=block,
            max_length=max_length,
            fp8=config.kv_cache_dtype == "fp8",
            parallel_sizes=(shard.tp_size, shard.pp_size),
            state_size=_state_size(shard.local_spec(spec), shard.pp_size),
            own_cache_bytes=own_cache.fixed_bytes + own_cache.token_bytes * max_length + 1 if own_cache else 0,
            caches=caches,
        )

    def with_head(self, head_spec: DecoderSpec, kernels: Kernels) -> Self:
        """Adds room for a draft head's layer, which joins the layer group that attends furthest back."""
        windows = [self.windows[layers[0]] or math.inf for layers in self.groups]
        group = windows.index(max(windows))
        is_8_bit = not self.block.dtype.is_floating_point
        block, cache = append_layer(self.block, head_spec.attentions[0], group, kernels, is_8_bit)
        return replace(self, block=block, head_cache=cache)

    def of_head(self) -> Self:
        """Returns the cache as a draft head sees it, whose only layer is layer 0."""
        assert self.head_cache is not None
        window = self.windows[self.groups[self.head_cache.group][0]]
        return replace(self, windows=(window,), caches={0: self.head_cache})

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


def aligned_state_size(size: int) -> int:
    """Each part of a recurrent state starts on a cache line of its own."""
    return -(-size // 16) * 16


def _state_size(spec: DecoderSpec, pp_size: int) -> int:
    def stage_size(pp_rank: int) -> int:
        layers = Shard(pp_rank=pp_rank, pp_size=pp_size).layers(spec)
        modules = [block.module for layer in layers for block in spec.layers[layer]]
        sizes = [size for module in modules for size in state_sizes(module)]
        return sum(map(aligned_state_size, sizes))

    return max(map(stage_size, range(pp_size)))


def _windows(spec: DecoderSpec, config: CacheConfig) -> tuple[int | None, ...]:
    """Returns for each layer the smaller of the checkpoint's window and the operator's."""
    option = config.max_attention_window
    wanted = (option or None,) if isinstance(option, int | None) else option
    if len(wanted) > spec.num_layers:
        raise StartupError(f"max_attention_window has {len(wanted)} values, but the model has {spec.num_layers} layers")
    # Sinks without a window mean a window that is as long as the context.
    max_window = (spec.default_length or spec.max_positions) if config.sink_token_length else None
    pairs = zip(cycle(wanted), spec.sliding_windows)
    windows = [min(filter(None, (*pair, max_window)), default=None) for pair in pairs]
    for layer, attention in spec.attention_by_layer.items():
        if isinstance(attention, GatheredAttentionSpec) and windows[layer]:
            name = "sink_token_length" if config.sink_token_length else "max_attention_window"
            raise StartupError(f"{name} cannot be applied to latent or sparse attention")
        if attention.kv_source is not None and windows[layer] != windows[attention.kv_source]:
            raise StartupError(
                f"max_attention_window must be the same for the layers {attention.kv_source} and {layer}, "
                "which share their keys and values"
            )
    return tuple(windows)


def _check_window(spec: DecoderSpec, window: int, num_sinks: int, has_draft_trees: bool) -> None:
    if not spec.causal:
        raise StartupError(f"is_causal false cannot go with a sliding_window; set max_model_len to at most {window}")
    if num_sinks and any(attention.is_chunked for attention in spec.attentions):
        raise StartupError("sink_token_length cannot be applied to a model with chunked attention")
    if num_sinks >= window:
        raise StartupError(f"sink_token_length is {num_sinks}; it must be below the window of {window} tokens")
    if has_draft_trees and window - num_sinks <= MAX_TREE_NODES:
        raise StartupError(f"draft trees need a window of over {MAX_TREE_NODES} tokens besides sinks")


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
