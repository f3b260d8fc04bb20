"""Builds the tiers behind the KV pool."""

import logging

from headrace.api.layer_configs import (
    CacheConfig,
)
from headrace.kv.storage.tier import Storage
from headrace.kv.tiers import HostTier, Tiers
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.runner.block_copier import reserve_pinned
from headrace.runner.sizing import Capacity
from headrace_kernels import BLOCK_TOKENS

logger = logging.getLogger(__name__)
# Estimates of the arithmetic that a device does while one byte moves to or from host memory.
_OPERATIONS_PER_BYTE = {"cpu": 20, "cuda": 16000}


def build_tiers(
    config: CacheConfig,
    spec: DecoderSpec,
    attention: KvCacheSpec,
    capacity: Capacity,
    device_type: str,
    storage: Storage | None,
) -> Tiers:
    groups, block_bytes = len(attention.groups), attention.page_bytes
    recomputing, copying = 2 * spec.num_parameters * BLOCK_TOKENS, 2 * groups * block_bytes
    is_cheaper = copying * _OPERATIONS_PER_BYTE[device_type] < recomputing
    swaps = is_cheaper if config.preemption_mode == "auto" else config.preemption_mode == "swap"
    if capacity.num_host_blocks:
        if device_type == "cuda" and attention.split == (1, 1):
            reserve_pinned(capacity.num_host_blocks, block_bytes)
        tokens, fate = capacity.num_host_blocks // groups * BLOCK_TOKENS, "swapped" if swaps else "recomputed"
        logger.info("host cache of %d tokens; preempted requests are %s", tokens, fate)
    return Tiers(capacity.num_blocks, HostTier(capacity.num_host_blocks, config.onboard_blocks, swaps), storage)
