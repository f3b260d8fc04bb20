"""Builds the tiers behind the KV pool."""

import dataclasses
import functools
import hashlib
import json
import logging

import numpy as np

from headrace.config import ExecutorConfig
from headrace.core.mover import pinned_copy, reserve_pinned
from headrace.core.sizing import Capacity
from headrace.kv.tiers import HostTier, Tiers
from headrace.models import positions
from headrace.models.attention import AttentionPlan
from headrace.models.spec import DecoderSpec
from headrace.storage.entries import EntryFormat
from headrace.storage.storage import Storage, Store
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_TRAITS = (
    *("post_norm", "norm_offset", "position_offset", "embedding_scale", "given_scale", "attention_cap"),
    *("relative_buckets", "mixture", "foreign_config"),
)
# Estimates of the arithmetic that a device does while one byte moves to or from host memory.
_OPERATIONS_PER_BYTE = {"cpu": 20, "cuda": 16000}


def entry_format(
    weights_digest: str, spec: DecoderSpec, attention: AttentionPlan, kernels: Kernels, quantization: str
) -> EntryFormat:
    """The format of the blocks that leave the process, for a store or for a peer."""
    identity = functools.partial(kv_identity, weights_digest, spec, attention, kernels, quantization)
    earlier = identity(kernels.earlier_kv_layout) if kernels.earlier_kv_layout else None
    return EntryFormat(identity(), attention.page_bytes, earlier)


def kv_identity(
    weights_digest: str,
    spec: DecoderSpec,
    attention: AttentionPlan,
    kernels: Kernels,
    quantization: str = "none",
    kv_layout: str | None = None,
) -> bytes:
    """Stored blocks are found by this. A new fact may join it only where it differs from what held before."""
    kinds = spec.rope_kinds if spec.rope_config else ()
    ropes = [positions.frequencies(spec, attention.max_length, kind) for kind in kinds]
    frequencies, factor = ropes[0] if ropes else (np.empty(0), 1.0)
    facts = {
        "weights": weights_digest,
        "heads": [spec.query_heads, spec.kv_heads, spec.head_dim],
        "activation": spec.activation,
        "norm_eps": spec.norm_eps,
        "attention_scales": spec.attention_scales,
        "rope": [frequencies.tolist(), factor],
        "windows": [attention.windows, attention.sinks, attention.groups],
        "dtypes": [str(kernels.dtype), "fp8" if attention.fp8 else str(attention.block.dtype)],
        "layout": [kv_layout or kernels.kv_layout, attention.block.shape],
    }
    if len(ropes) > 1:
        facts["ropes"] = [(own.tolist(), factor) for own, factor in ropes]
    facts |= _traits(spec)
    if attention.split != (1, 1):
        facts["split"] = attention.split
    if quantization != "none":
        facts["quantization"] = quantization
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def _traits(spec: DecoderSpec) -> dict[str, object]:
    traits: dict[str, object] = {
        field.name: repr(getattr(spec, field.name))
        for field in dataclasses.fields(spec)
        if field.name in _TRAITS and getattr(spec, field.name) != field.default
    }
    if encoder := spec.encoder:
        traits["encoder"] = [encoder.query_heads, encoder.activation, encoder.norm_eps, _traits(encoder)]
    return traits


def open_storage(store: Store, entries: EntryFormat, config: ExecutorConfig, on_gpu: bool) -> Storage:
    return Storage(
        store,
        entries,
        config.storage_write_policy,
        config.storage_prefetch_policy,
        config.storage_timeout,
        pinned_copy if on_gpu else np.asarray,
    )


def build_tiers(
    config: ExecutorConfig,
    spec: DecoderSpec,
    attention: AttentionPlan,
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
