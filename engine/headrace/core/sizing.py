"""Fits the batch, the context and the KV pool into the memory that there is."""

import logging
from dataclasses import dataclass

import torch

from headrace.config import ExecutorConfig
from headrace.errors import StartupError
from headrace.host import available_memory
from headrace.models.decoder import Decoder
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

# The pool becomes resident only as it fills, so it must leave room for what else starts on the machine meanwhile.
_HOST_SHARE = 0.4
_EXTRA_OUTPUTS = 128
_GPU_RESERVE = 2**30  # for cuBLAS, graphs and compiled kernels


@dataclass(frozen=True)
class Capacity:
    max_batch_size: int
    max_num_tokens: int
    max_model_len: int
    num_blocks: int
    trees: bool = False

    @property
    def limits(self) -> BatchLimits:
        return BatchLimits(
            self.max_batch_size + 1,
            self.max_num_tokens,
            self.max_model_len,
            extra_outputs=_EXTRA_OUTPUTS,
            trees=self.trees,
        )


def drafts_trees(config: ExecutorConfig) -> bool:
    return config.speculation in ("lookahead", "medusa")


def size_text(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{max(num_bytes, 0) / 2**20:.1f} MiB"


def usable_memory(device: torch.device, config: ExecutorConfig) -> int:
    """What the engine may still take."""
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)) - _GPU_RESERVE


def require_memory(what: str, needed: int, usable: int, advice: str) -> None:
    if needed > usable:
        raise StartupError(f"too little memory: {what} would take {size_text(needed)} of {size_text(usable)}; {advice}")


def plan_capacity(config: ExecutorConfig, kernels: Kernels, decoder: Decoder) -> Capacity:
    """Called with the weights in place."""
    on_gpu = kernels.device.type == "cuda"
    length = config.max_model_len or min(decoder.spec.context_length, config.max_attention_window or 2**31)
    batch_size = config.max_batch_size or (256 if on_gpu else 128)
    budget = config.max_num_tokens or max(8192 if on_gpu else 512, batch_size, 0 if config.chunked_prefill else length)

    usable = usable_memory(kernels.device, config)
    buffers = decoder.buffer_bytes(Capacity(batch_size, budget, length, 0).limits)
    require_memory("the buffers of a step", buffers, usable, "lower max_num_tokens or max_batch_size")
    usable -= buffers

    block_bytes = kernels.kv_block_bytes(decoder.kv_block_shape)
    num_blocks = -(-(config.kv_cache_tokens or 0) // BLOCK_TOKENS)
    if num_blocks and not config.free_gpu_memory_fraction:
        require_memory(f"kv_cache_tokens {config.kv_cache_tokens}", num_blocks * block_bytes, usable, "lower it")
    else:
        usable = int(usable * ((config.free_gpu_memory_fraction or 1) if on_gpu else _HOST_SHARE))
        require_memory("the smallest KV pool", 2 * block_bytes, usable, "free some, or choose a smaller model")
        # More than a full batch of full sequences could only be cache, and a tiny model would get millions of blocks.
        num_blocks = min(usable // block_bytes - 1, num_blocks or max(batch_size * -(-length // BLOCK_TOKENS), 4096))
    pool_tokens = num_blocks * BLOCK_TOKENS
    if pool_tokens < length and config.max_model_len:
        raise StartupError(
            f"max_model_len is {length}, but the KV pool holds {pool_tokens} tokens; lower it, or raise kv_cache_tokens"
        )
    if pool_tokens < length:
        logger.warning(
            "the KV pool holds %d tokens, so the length limit is lowered from %d to that", pool_tokens, length
        )
    return Capacity(batch_size, budget, min(length, pool_tokens), num_blocks, drafts_trees(config))
