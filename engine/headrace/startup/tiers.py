"""Builds the KV cache's tiers, and decides whether preempted requests are swapped or recomputed."""

import logging

from headrace.api.layer_configs import CacheConfig
from headrace.kv.storage.tier import StorageTier
from headrace.kv.tiers import HostTier, KvTiers
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.runner.block_copier import reserve_pinned
from headrace.runner.sizing import Capacity
from headrace_kernels import BLOCK_TOKENS

logger = logging.getLogger(__name__)

_OPERATIONS_PER_BYTE = {"cpu": 20, "cuda": 16000}
"""Estimates of the arithmetic that a device does while one byte moves to or from host memory."""


def build_tiers(
    config: CacheConfig,
    spec: DecoderSpec,
    kv_spec: KvCacheSpec,
    capacity: Capacity,
    device_type: str,
    storage: StorageTier | None,
) -> KvTiers:
    if config.preemption_mode == "auto":
        swaps = _is_swapping_cheaper(spec, kv_spec, device_type)
    else:
        swaps = config.preemption_mode == "swap"
    if capacity.num_host_blocks:
        # A sharded engine gathers its host blocks into memory that is not pinned.
        if device_type == "cuda" and kv_spec.parallel_sizes == (1, 1):
            reserve_pinned(capacity.num_host_blocks, kv_spec.host_block_bytes)
        num_tokens = capacity.num_host_blocks // len(kv_spec.groups) * BLOCK_TOKENS
        logger.info(
            "host cache of %d tokens; preempted requests are %s", num_tokens, "swapped" if swaps else "recomputed"
        )
    return KvTiers(capacity.num_blocks, HostTier(capacity.num_host_blocks, config.onboard_blocks, swaps), storage)


def _is_swapping_cheaper(spec: DecoderSpec, kv_spec: KvCacheSpec, device_type: str) -> bool:
    """Compares copying one block's tokens to the host and back with computing them again."""
    copied_bytes = 2 * len(kv_spec.groups) * kv_spec.host_block_bytes
    recomputed_operations = 2 * spec.num_parameters * BLOCK_TOKENS
    return copied_bytes * _OPERATIONS_PER_BYTE[device_type] < recomputed_operations
