"""Fits the batch, the context length and the KV pool into the memory that there is."""

import logging
from dataclasses import dataclass, replace

import torch

from headrace.api.layer_configs import CacheConfig, SchedulerConfig
from headrace.base.errors import StartupError
from headrace.base.host import available_memory
from headrace.models.families.spec import DecoderSpec
from headrace.models.heads.interface import DraftHead
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.protocol.kv_layout import KvLayout
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_CPU_POOL_SHARE = 0.4
"""A CPU's pool becomes resident only as it fills, so it must leave room for what else starts on the machine."""
_HOST_CACHE_SHARE = 0.7
"""The largest share of the available memory that the host tier may take."""
_GPU_RESERVE_BYTES = 2**30
"""This is left for cuBLAS, graphs, compiled kernels and staged blocks."""
_MAX_CONTEXT_BYTES = 3 * 2**28
_MAX_NCCL_BYTES = 2**30
"""Memory that torch has not allocated counts as the engine's own up to these sizes, and as other programs' beyond."""
_CHUNK_SHARE = 1 / 8
"""With sliding windows, a prefill chunk may take this share of the pool."""
_STATE_SHARE = 1 / 2
"""By default, the recurrent states of a full batch may take this share of the memory for the KV pool."""
_EXTRA_OUTPUTS = 128
"""How many positions of a step get logits beyond one for each sequence, for drafts and for scoring prompts."""


class NotEnoughMemoryError(StartupError):
    """An estimate says that something will not fit, before any of it is allocated."""


@dataclass(frozen=True)
class Capacity:
    """The sizes that an engine is built with. All its ranks have the same."""

    max_batch_size: int
    max_num_tokens: int
    max_model_len: int
    layout: KvLayout
    num_blocks: int = 0
    num_host_blocks: int = 0
    has_draft_trees: bool = False
    max_encoder_len: int = 0
    num_cross_blocks: int = 0

    @property
    def limits(self) -> BatchLimits:
        """The limits of the runner's batch, which has a spare row for padding."""
        return BatchLimits(
            self.max_batch_size + 1,
            self.max_num_tokens,
            self.max_model_len,
            len(self.layout.windows),
            extra_outputs=_EXTRA_OUTPUTS,
            trees=self.has_draft_trees,
            max_encoder_len=self.max_encoder_len,
            has_state=self.layout.has_state,
        )


def usable_memory(device: torch.device, gpu_memory_utilization: float, has_peers: bool = False) -> int:
    """Says how many more bytes the engine may take on its device. With `has_peers`, it has NCCL's buffers too."""
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    max_outside_torch = _MAX_CONTEXT_BYTES + (_MAX_NCCL_BYTES if has_peers else 0)
    outside_torch = min(total - free - reserved, max_outside_torch)
    allowed = int(total * gpu_memory_utilization) - reserved - outside_torch
    return min(free, allowed) - _GPU_RESERVE_BYTES


def require_memory(what: str, needed: int, usable: int, advice: str) -> None:
    if needed > usable:
        raise NotEnoughMemoryError(
            f"too little memory: {what} would take {_format_bytes(needed)} of {_format_bytes(usable)}; {advice}"
        )


def plan_capacity(
    config: CacheConfig,
    scheduler_config: SchedulerConfig,
    kernels: Kernels,
    network: Network,
    kv_spec: KvCacheSpec,
    has_draft_trees: bool,
    min_follower_memory: float,
    has_peers: bool,
    head: DraftHead | None = None,
) -> Capacity:
    """Divides the memory that the weights have left on this rank, or on another rank if that has less."""
    on_gpu = kernels.device.type == "cuda"
    wanted = _wanted_capacity(scheduler_config, network.spec, kv_spec, has_draft_trees, on_gpu)

    usable = int(min(min_follower_memory, usable_memory(kernels.device, config.gpu_memory_utilization, has_peers)))
    buffer_bytes = network.buffer_bytes(wanted.limits) + (head.buffer_bytes(wanted.limits) if head else 0)
    require_memory(
        "the buffers of a step", buffer_bytes, usable, "lower max_num_tokens, max_batch_size or max_model_len"
    )
    usable -= buffer_bytes

    num_host_blocks = _count_host_blocks(config, kv_spec.host_block_bytes, on_gpu)
    if not on_gpu:
        usable -= num_host_blocks * kv_spec.host_block_bytes

    if wanted.layout.has_state:
        wanted = _fit_states(config, scheduler_config, wanted, usable, on_gpu)
        usable -= wanted.limits.rows * wanted.layout.state_bytes

    # The cross-attention pool gets its share, and at least the blocks of the longest encoder input.
    block_bytes = kv_spec.block.num_bytes
    cross_share = config.cross_kv_cache_fraction if network.spec.encoder else 0.0
    min_cross_blocks = wanted.layout.blocks_for(wanted.max_encoder_len)
    usable = min(int(usable * (1 - cross_share)), usable - min_cross_blocks * block_bytes)
    num_blocks = _count_pool_blocks(config, wanted, usable, block_bytes, on_gpu)
    num_cross_blocks = max(int(num_blocks * cross_share / (1 - cross_share)), min_cross_blocks)

    layout, max_model_len = _fit_layout(wanted, num_blocks, scheduler_config.chunked_prefill)
    if max_model_len < wanted.max_model_len:
        pool_tokens = num_blocks // len(layout.windows) * BLOCK_TOKENS
        _report_small_pool(config, pool_tokens, wanted.max_model_len, max_model_len)
    return replace(
        wanted,
        max_model_len=max_model_len,
        layout=layout,
        num_blocks=num_blocks,
        num_host_blocks=num_host_blocks,
        num_cross_blocks=num_cross_blocks,
    )


def _wanted_capacity(
    config: SchedulerConfig, spec: DecoderSpec, kv_spec: KvCacheSpec, has_draft_trees: bool, on_gpu: bool
) -> Capacity:
    """Returns the limits that the options ask for, without any blocks yet."""
    max_model_len = kv_spec.max_length
    max_batch_size = config.max_batch_size or (256 if on_gpu else 128)
    whole_prompt = 0 if config.chunked_prefill else min(max_model_len, spec.max_positions)
    max_num_tokens = config.max_num_tokens or max(8192 if on_gpu else 512, max_batch_size, whole_prompt)
    max_encoder_len = 0
    if spec.encoder:
        max_encoder_len = spec.encoder.max_positions if spec.encoder.mel_bins else max_model_len
    return Capacity(
        max_batch_size,
        max_num_tokens,
        max_model_len,
        replace(kv_spec.layout, max_chunk_tokens=max_num_tokens),
        has_draft_trees=has_draft_trees,
        max_encoder_len=max_encoder_len,
    )


def _pool_share(config: CacheConfig, on_gpu: bool) -> float:
    return (config.free_gpu_memory_fraction or 1) if on_gpu else _CPU_POOL_SHARE / config.local_processes


def _fit_states(
    config: CacheConfig, scheduler_config: SchedulerConfig, wanted: Capacity, usable: int, on_gpu: bool
) -> Capacity:
    """Each row of the batch has a recurrent state. A batch size that the operator has asked for is never lowered."""
    state_bytes = wanted.layout.state_bytes
    num_fitting = max(int(usable * _pool_share(config, on_gpu) * _STATE_SHARE) // state_bytes - 1, 1)
    if not scheduler_config.max_batch_size and num_fitting < wanted.max_batch_size:
        logger.info("max_batch_size is %d, since a sequence's state takes %s", num_fitting, _format_bytes(state_bytes))
        wanted = replace(wanted, max_batch_size=num_fitting)
    advice = "lower max_batch_size" if wanted.layout.snapshot_blocks else "lower max_batch_size or max_model_len"
    require_memory("the batch's recurrent states", wanted.limits.rows * state_bytes, usable, advice)
    return wanted


def _count_host_blocks(config: CacheConfig, block_bytes: int, is_pinned: bool) -> int:
    if is_pinned:
        block_bytes = 1 << (block_bytes - 1).bit_length()  # torch rounds pinned memory up to a power of two.
    cache_bytes = min(config.host_cache_bytes, int(available_memory() * _HOST_CACHE_SHARE))
    if cache_bytes < config.host_cache_bytes:
        logger.warning("host_cache_bytes is lowered to %s, since no more memory is free", _format_bytes(cache_bytes))
    if 0 < config.host_cache_bytes < block_bytes:
        raise StartupError(f"host_cache_bytes is {config.host_cache_bytes}, but one block takes {block_bytes}")
    return cache_bytes // block_bytes


def _count_pool_blocks(config: CacheConfig, wanted: Capacity, usable: int, block_bytes: int, on_gpu: bool) -> int:
    num_groups = len(wanted.layout.windows)
    num_asked = wanted.layout.blocks_for(config.kv_cache_tokens or 0) * num_groups
    if num_asked and not config.free_gpu_memory_fraction:
        require_memory(f"kv_cache_tokens {config.kv_cache_tokens}", num_asked * block_bytes, usable, "lower it")
        return num_asked
    usable = int(usable * _pool_share(config, on_gpu))
    min_bytes = (num_groups + 1) * block_bytes
    require_memory("the smallest KV pool", min_bytes, usable, "free some, or choose a smaller model")
    # More than a full batch of full sequences could only be cache, and a tiny model would get millions of blocks.
    num_useful = max(wanted.max_batch_size * wanted.layout.peak_blocks(wanted.max_model_len), 4096 * num_groups)
    return min(usable // block_bytes - 1, num_asked or num_useful)


def _fit_layout(wanted: Capacity, num_blocks: int, chunked_prefill: bool) -> tuple[KvLayout, int]:
    """Chooses the size of prefill chunks. Returns the layout with that size, and the longest sequence that fits.

    A sliding window must hold a chunk too. So chunks take a small part of the pool, and less if that allows longer
    sequences.
    """
    windows = wanted.layout.windows
    largest = wanted.max_num_tokens
    if chunked_prefill and any(windows):
        largest = min(largest, max(int(num_blocks * _CHUNK_SHARE) // len(windows), 1) * BLOCK_TOKENS)
    chunks = [largest]
    while chunked_prefill and chunks[-1] > BLOCK_TOKENS:
        chunks.append(max(chunks[-1] // 2, BLOCK_TOKENS))
    layouts = [replace(wanted.layout, max_chunk_tokens=chunk) for chunk in chunks]
    lengths = [layout.max_sequence_length(num_blocks, wanted.max_model_len) for layout in layouts]
    max_length = max(lengths)
    return layouts[lengths.index(max_length)], max_length


def _report_small_pool(config: CacheConfig, pool_tokens: int, wanted_length: int, max_length: int) -> None:
    """A length that the operator has asked for is never lowered."""
    if config.max_model_len:
        raise StartupError(
            f"max_model_len is {wanted_length}, but the KV pool holds {pool_tokens} tokens; "
            "lower it, or raise kv_cache_tokens"
        )
    logger.warning(
        "the KV pool holds %d tokens, so the length limit is lowered from %d to %d",
        pool_tokens,
        wanted_length,
        max_length,
    )


def _format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{max(num_bytes, 0) / 2**20:.1f} MiB"
