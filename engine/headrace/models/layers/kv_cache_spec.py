"""How far back each layer attends, and where its keys and values lie."""

import math
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Self

from headrace.api.layer_configs import (
    CacheConfig,
)
from headrace.base.errors import StartupError
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.shard import UNSHARDED, Shard
from headrace.protocol.kv_layout import KvLayout, group_layers
from headrace_kernels import MAX_TREE_NODES
from headrace_kernels.interface import BlockFormat, Kernels

_ENDLESS_LENGTH = 2**17  # the default where positions set no limit; histories and the RoPE table grow with it


@dataclass(frozen=True)
class KvCacheSpec:
    windows: tuple[int | None, ...]
    """By layer."""
    sinks: int
    groups: list[list[int]]
    block: BlockFormat
    max_length: int
    fp8: bool = False
    split: tuple[int, int] = (1, 1)
    """Pieces and stages. Each rank has its own part of a block, and `block` is such a part."""

    @classmethod
    def of(
        cls, spec: DecoderSpec, config: CacheConfig, kernels: Kernels, trees: bool, shard: Shard = UNSHARDED
    ) -> Self:
        windows, sinks = _windows(spec, config), config.sink_token_length
        length = _length(spec, config, windows)
        if config.disable_sliding_window:
            length = _within_sliding_window(spec, config, length)
        windows = tuple(window if window and window < length else None for window in windows)
        if smallest := min(filter(None, windows), default=None):
            if not spec.causal:
                raise StartupError(
                    f"is_causal false cannot go with a sliding_window; set max_model_len to at most {smallest}"
                )
            if sinks >= smallest:
                raise StartupError(f"sink_token_length is {sinks}; it must be below the window of {smallest} tokens")
            if trees and smallest - sinks <= MAX_TREE_NODES:
                raise StartupError(f"lookahead and medusa need a window of over {MAX_TREE_NODES} tokens besides sinks")
        # An encoder keeps nothing from step to step, so its layers take turns in one place.
        groups = group_layers(windows, deals=shard.pp_size > 1) if spec.causal else [[0]]
        stages = [Shard(pp_rank=stage, pp_size=shard.pp_size).layers(spec) for stage in range(shard.pp_size)]
        depth = max(sum(layer in stage for layer in layers) for layers in groups for stage in stages)
        block = kernels.block_format(
            depth, shard.local_spec(spec).num_kv_heads, spec.head_dim, config.kv_cache_dtype != "auto"
        )
        fp8, split = config.kv_cache_dtype == "fp8", (shard.tp_size, shard.pp_size)
        return cls(windows, sinks if smallest else 0, groups, block, length, fp8, split)

    @property
    def page_bytes(self) -> int:
        return self.block.num_bytes * math.prod(self.split)

    @property
    def layout(self) -> KvLayout:
        return KvLayout(tuple(self.windows[layers[0]] for layers in self.groups), self.sinks)

    def place_of(self, layer: int, first: int = 0) -> tuple[int, int]:
        """Its group, and its index in that group's blocks, on a rank whose layers begin with `first`."""
        owned = ([one for one in layers if one >= first] for layers in self.groups)
        places = ((group, layers.index(layer)) for group, layers in enumerate(owned) if layer in layers)
        return next(places, (0, 0))


def _windows(spec: DecoderSpec, config: CacheConfig) -> tuple[int | None, ...]:
    given = config.max_attention_window
    wanted = (given or None,) if isinstance(given, int | None) else given
    if len(wanted) > spec.num_layers:
        raise StartupError(f"max_attention_window has {len(wanted)} values, but the model has {spec.num_layers} layers")
    # Sinks alone mean a window as long as the context.
    widest = (spec.default_length or spec.max_positions) if config.sink_token_length else None
    pairs = islice(zip(cycle(wanted), cycle(spec.sliding_windows)), spec.num_layers)
    return tuple(min(filter(None, (*pair, widest)), default=None) for pair in pairs)


def _within_sliding_window(spec: DecoderSpec, config: CacheConfig, length: int) -> int:
    """The longest context in which the checkpoint's own window hides nothing."""
    window = min(filter(None, spec.sliding_windows), default=length)
    if (config.max_model_len or 0) > window:
        raise StartupError(
            f"max_model_len is {config.max_model_len}, but disable_sliding_window limits the context to the "
            f"model's window of {window} tokens"
        )
    return min(length, window)


def _length(spec: DecoderSpec, config: CacheConfig, windows: tuple[int | None, ...]) -> int:
    is_endless = spec.rope_config is not None and config.sink_token_length > 0 and all(windows)
    if config.max_model_len is None:
        return max(spec.default_length or spec.max_positions, _ENDLESS_LENGTH * is_endless)
    if config.max_model_len > spec.max_positions and not is_endless:
        advice = "; only sink_token_length lets it go on" if spec.rope_config is not None else ""
        raise StartupError(
            f"max_model_len is {config.max_model_len}, above the model's context of {spec.max_positions}{advice}"
        )
    return config.max_model_len
