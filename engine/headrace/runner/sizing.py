"""Fits the batch, the context and the KV pool into the memory that there is."""

import logging
from dataclasses import dataclass, replace

import torch

from headrace.api.layer_configs import (
    CacheConfig,
    SchedulerConfig,
)
from headrace.base.errors import StartupError
from headrace.base.host import available_memory
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.protocol.kv_layout import KvLayout
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

# The pool becomes resident only as it fills, so it must leave room for what else starts on the machine meanwhile.
_HOST_SHARE = 0.4
_EXTRA_OUTPUTS = 128
_GPU_RESERVE = 2**30  # for cuBLAS, graphs, compiled kernels and staged blocks
_HOST_CACHE_SHARE = 0.7
_CHUNK_SHARE = 1 / 8


class NotEnoughMemoryError(StartupError):
    """Of memory."""


@dataclass(frozen=True)
class Capacity:
    max_batch_size: int
    max_num_tokens: int
    max_model_len: int
    layout: KvLayout
    num_blocks: int = 0
    num_host_blocks: int = 0
    trees: bool = False
    max_encoder_len: int = 0
    num_source_blocks: int = 0

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(
            self.max_batch_size + 1,
            self.max_num_tokens,
            self.max_model_len,
            len(self.layout.windows),
            extra_outputs=_EXTRA_OUTPUTS,
            trees=self.trees,
            max_encoder_len=self.max_encoder_len,
        )


def size_text(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{max(num_bytes, 0) / 2**20:.1f} MiB"


def usable_memory(device: torch.device, gpu_memory_utilization: float) -> int:
    """What the engine may still take."""
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * gpu_memory_utilization) - torch.cuda.memory_reserved(device)) - _GPU_RESERVE


def require_memory(what: str, needed: int, usable: int, advice: str) -> None:
    if needed > usable:
        raise NotEnoughMemoryError(
            f"too little memory: {what} would take {size_text(needed)} of {size_text(usable)}; {advice}"
        )


def plan_capacity(
    config: CacheConfig,
    scheduler_config: SchedulerConfig,
    kernels: Kernels,
    network: Network,
    attention: KvCacheSpec,
    trees: bool,
    elsewhere: float,
) -> Capacity:
    """Called with the weights in place. `elsewhere` is the least memory that another rank has."""
    on_gpu, length, spec = kernels.device.type == "cuda", attention.max_length, network.spec
    batch_size = scheduler_config.max_batch_size or (256 if on_gpu else 128)
    whole_prompt = 0 if scheduler_config.chunked_prefill else min(length, spec.max_positions)
    budget = scheduler_config.max_num_tokens or max(8192 if on_gpu else 512, batch_size, whole_prompt)
    wanted = Capacity(batch_size, budget, length, replace(attention.layout, chunk=budget), trees=trees)
    if spec.encoder:
        wanted = replace(wanted, max_encoder_len=spec.encoder.max_positions if spec.encoder.mel_bins else length)

    usable, buffers = (
        int(min(elsewhere, usable_memory(kernels.device, config.gpu_memory_utilization))),
        network.buffer_bytes(wanted.limits),
    )
    require_memory("the buffers of a step", buffers, usable, "lower max_num_tokens or max_batch_size")
    block_bytes, page_bytes = attention.block.num_bytes, attention.page_bytes
    # torch rounds pinned memory up to a power of two.
    num_host_blocks = _host_blocks(config, 1 << (page_bytes - 1).bit_length() if on_gpu else page_bytes)
    usable -= buffers + (0 if on_gpu else num_host_blocks * page_bytes)
    share, one_source = (
        config.cross_kv_cache_fraction * bool(spec.encoder),
        wanted.layout.blocks_for(wanted.max_encoder_len),
    )
    usable = min(int(usable * (1 - share)), usable - one_source * block_bytes)
    num_blocks = _pool_blocks(config, wanted, usable, block_bytes, on_gpu)
    wanted = replace(wanted, num_source_blocks=max(int(num_blocks * share / (1 - share)), one_source))

    layout, longest = _fit_layout(wanted, num_blocks, scheduler_config.chunked_prefill)
    pool_tokens = num_blocks // len(layout.windows) * BLOCK_TOKENS
    if longest < length and config.max_model_len:
        raise StartupError(
            f"max_model_len is {length}, but the KV pool holds {pool_tokens} tokens; lower it, or raise kv_cache_tokens"
        )
    if longest < length:
        logger.warning(
            "the KV pool holds %d tokens, so the length limit is lowered from %d to %d", pool_tokens, length, longest
        )
    return replace(wanted, max_model_len=longest, layout=layout, num_blocks=num_blocks, num_host_blocks=num_host_blocks)


def _host_blocks(config: CacheConfig, page_bytes: int) -> int:
    size = min(config.host_cache_bytes, int(available_memory() * _HOST_CACHE_SHARE))
    if size < config.host_cache_bytes:
        logger.warning("host_cache_bytes is lowered to %s, since no more memory is free", size_text(size))
    if 0 < config.host_cache_bytes < page_bytes:
        raise StartupError(f"host_cache_bytes is {config.host_cache_bytes}, but one block takes {page_bytes}")
    return size // page_bytes


def _pool_blocks(config: CacheConfig, wanted: Capacity, usable: int, block_bytes: int, on_gpu: bool) -> int:
    groups = len(wanted.layout.windows)
    num_blocks = wanted.layout.blocks_for(config.kv_cache_tokens or 0) * groups
    if num_blocks and not config.free_gpu_memory_fraction:
        require_memory(f"kv_cache_tokens {config.kv_cache_tokens}", num_blocks * block_bytes, usable, "lower it")
        return num_blocks
    usable = int(usable * ((config.free_gpu_memory_fraction or 1) if on_gpu else _HOST_SHARE / config.local_processes))
    require_memory("the smallest KV pool", (groups + 1) * block_bytes, usable, "free some, or choose a smaller model")
    # More than a full batch of full sequences could only be cache, and a tiny model would get millions of blocks.
    useful = max(wanted.max_batch_size * wanted.layout.peak(wanted.max_model_len), 4096 * groups)
    return min(usable // block_bytes - 1, num_blocks or useful)


def _fit_layout(wanted: Capacity, num_blocks: int, chunking: bool) -> tuple[KvLayout, int]:
    """A window must hold a chunk too. So chunks take a small part of the pool, and less if that allows more length."""
    chunks, windows = [wanted.max_num_tokens], wanted.layout.windows
    if chunking and any(windows):
        chunks = [min(chunks[0], max(int(num_blocks * _CHUNK_SHARE) // len(windows), 1) * BLOCK_TOKENS)]
    while chunking and chunks[-1] > BLOCK_TOKENS:
        chunks.append(max(chunks[-1] // 2, BLOCK_TOKENS))
    layouts = [replace(wanted.layout, chunk=chunk) for chunk in chunks]
    return max(((one, one.longest(num_blocks, wanted.max_model_len)) for one in layouts), key=lambda pair: pair[1])
