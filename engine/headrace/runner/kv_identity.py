"""The identity of stored KV blocks: a digest of everything but the tokens that decides their bytes."""

import functools
import hashlib
import json

import numpy as np

from headrace.api.layer_configs import (
    StorageConfig,
)
from headrace.kv.storage.entries import EntryFormat
from headrace.kv.storage.tier import Storage, Store
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import positions
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.runner.block_copier import pinned_copy
from headrace_kernels.interface import Kernels


def entry_format(
    weights_digest: str, spec: DecoderSpec, attention: KvCacheSpec, kernels: Kernels, quantization: str
) -> EntryFormat:
    """The format of the blocks that leave the process, for a store or for a peer."""
    identity = functools.partial(kv_identity, weights_digest, spec, attention, kernels, quantization)
    earlier = identity(kernels.earlier_kv_layout) if kernels.earlier_kv_layout else None
    return EntryFormat(identity(), attention.page_bytes, earlier)


def kv_identity(
    weights_digest: str,
    spec: DecoderSpec,
    attention: KvCacheSpec,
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
        "heads": [spec.num_heads, spec.num_kv_heads, spec.head_dim],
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
    """The keys and the spelling of the values belong to the stored format, so they must not follow a rename."""
    values_and_defaults = {
        "post_norm": (spec.post_norm, False),
        "norm_offset": (spec.norm_offset, 0.0),
        "position_offset": (spec.position_offset, 0),
        "embedding_scale": (spec.embedding_scale, 1.0),
        "given_scale": (spec.input_embedding_scale, 1.0),
        "attention_cap": (spec.attention_cap, 0.0),
        "relative_buckets": (spec.relative_buckets, None),
        "foreign_config": (spec.foreign_config, None),
    }
    traits: dict[str, object] = {
        key: repr(value) for key, (value, default) in values_and_defaults.items() if value != default
    }
    if moe := spec.moe:
        template = "Mixture(experts={!r}, choices={!r}, intermediate={!r}, layers={!r}, normalises={!r})"
        traits["mixture"] = template.format(
            moe.num_experts, moe.top_k, moe.intermediate_size, moe.layers, moe.normalizes
        )
    if encoder := spec.encoder:
        traits["encoder"] = [encoder.num_heads, encoder.activation, encoder.norm_eps, _traits(encoder)]
    return traits


def open_storage(store: Store, entries: EntryFormat, config: StorageConfig, on_gpu: bool) -> Storage:
    return Storage(
        store,
        entries,
        config.storage_write_policy,
        config.storage_prefetch_policy,
        config.storage_timeout,
        pinned_copy if on_gpu else np.asarray,
    )
