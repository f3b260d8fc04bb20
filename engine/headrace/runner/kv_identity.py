"""The identity of stored KV blocks: a digest of everything but the tokens that decides their bytes.

Every string key here, and the spelling of every value, belongs to the stored format. None may follow a rename.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from headrace.kv.storage.entries import EntryFormat
from headrace.models.families.embedding_modules import NgramSpec
from headrace.models.families.gathered_modules import GatheredAttentionSpec
from headrace.models.families.modules import AttentionSpec, MlpSpec, MoeSpec
from headrace.models.families.recurrent_modules import GatedDeltaNetSpec, Mamba2Spec
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import positions
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace_kernels.interface import Kernels


def entry_format(
    weights_digest: str, spec: DecoderSpec, kv_spec: KvCacheSpec, kernels: Kernels, quantization: str
) -> EntryFormat:
    """Returns the format of the blocks that leave the process, for a store or for a peer."""
    identity = functools.partial(kv_identity, weights_digest, spec, kv_spec, kernels, quantization)
    earlier = identity(kernels.earlier_kv_layout) if kernels.earlier_kv_layout else None
    return EntryFormat(identity(), kv_spec.host_block_bytes, earlier)


def kv_identity(
    weights_digest: str,
    spec: DecoderSpec,
    kv_spec: KvCacheSpec,
    kernels: Kernels,
    quantization: str = "none",
    kv_layout: str | None = None,
) -> bytes:
    """Returns the digest by which stored blocks are found.

    A new fact may join it only for the models where it differs from what held before, or their blocks would be lost.
    """
    layer_ropes = [attention.rope for attention in spec.attentions if attention.rope]
    if not any(rope.kind for rope in layer_ropes):
        layer_ropes = layer_ropes[:1]
    ropes = [positions.frequencies(spec, kv_spec.max_length, rope) for rope in layer_ropes]
    frequencies, factor = ropes[0] if ropes else (np.empty(0), 1.0)
    facts = {
        "weights": weights_digest,
        "heads": [spec.num_heads, spec.num_kv_heads, spec.head_dim],
        "activation": _activation(spec),
        "norm_eps": spec.norm_eps,
        "attention_scales": [attention.scale for attention in spec.attentions],
        "rope": [frequencies.tolist(), factor],
        "windows": [kv_spec.windows, kv_spec.sinks, kv_spec.groups],
        "dtypes": [str(kernels.dtype), "fp8" if kv_spec.fp8 else str(kv_spec.block.dtype)],
        "layout": [kv_layout or kernels.kv_layout, kv_spec.block.shape],
    }
    if len(ropes) > 1:
        facts["ropes"] = [(rope_frequencies.tolist(), rope_factor) for rope_frequencies, rope_factor in ropes]
    facts |= _traits(spec)
    if kv_spec.state_size:
        mambas = [module for module in spec.modules() if isinstance(module, Mamba2Spec)]
        facts["state"] = [kv_spec.state_size, [(one.num_groups, one.norm_eps, one.step_limits) for one in mambas]]
    if kv_spec.parallel_sizes != (1, 1):
        facts["split"] = kv_spec.parallel_sizes
    if quantization != "none":
        facts["quantization"] = quantization
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


def _traits(spec: DecoderSpec) -> dict[str, object]:
    """Returns the facts in which a model departs from the defaults."""
    ngrams = [module for module in spec.modules() if isinstance(module, NgramSpec)]
    delta_nets = [module for module in spec.modules() if isinstance(module, GatedDeltaNetSpec)]
    values_and_defaults: dict[str, tuple[object, object]] = {
        "post_norm": (spec.layers[0][0].residual_norm is not None, False),
        "norm_offset": (spec.norm_offset, 0.0),
        "position_offset": (spec.position_offset, 0),
        "embedding_scale": (spec.embedding_scale, 1.0),
        "given_scale": (spec.input_embedding_scale, 1.0),
        "attention_cap": (spec.attentions[0].cap, 0.0),
        "relative_buckets": (spec.relative_buckets, None),
        "foreign_config": (spec.foreign_config, None),
        "ngrams": ([(one.boundary_id, *astuple(one.hashes)) for one in ngrams if one.hashes], []),
        "sigmoid_gates": (any(one.has_sigmoid_gate for one in delta_nets), False),
    }
    traits = _departures(values_and_defaults)
    if moe := spec.moe:
        template = "Mixture(experts={!r}, choices={!r}, intermediate={!r}, layers={!r}, normalises={!r})"
        traits["mixture"] = template.format(
            moe.num_experts, moe.top_k, moe.intermediate_size, spec.moe_layers, moe.routing.normalizes
        )
        traits |= _expert_traits(moe)
    attention_traits = [_attention_traits(spec, attention) for attention in spec.attentions]
    if any(attention_traits):
        traits["attention"] = attention_traits
    if encoder := spec.encoder:
        traits["encoder"] = [encoder.num_heads, _activation(encoder), encoder.norm_eps, _traits(encoder)]
    return traits


def _expert_traits(moe: MoeSpec) -> dict[str, object]:
    routing = moe.routing
    values_and_defaults = {
        "sigmoid_routing": (routing.uses_sigmoid, False),
        "expert_groups": ((routing.num_groups, routing.num_chosen_groups), (1, 1)),
        "groups_by_best": (routing.ranks_groups_by_best, False),
        "routing_factor": (float(routing.factor), 1.0),
        "weighs_inputs": (moe.weighs_inputs, False),
        "activation_shape": ((float(moe.activation_limit), float(moe.activation_slope)), (1.0, 1.0)),
    }
    return _departures(values_and_defaults)


def _attention_traits(spec: DecoderSpec, attention: AttentionSpec) -> dict[str, object]:
    """A mechanism that has weights is left out, since their digest tells it."""
    scaling = attention.query_scaling
    indexer = attention.indexer if isinstance(attention, GatheredAttentionSpec) else None
    values_and_defaults = {
        "no_rope": (spec.rope_config is not None and attention.rope is None, False),
        "interleaved": (attention.rope is not None and attention.rope.is_interleaved, False),
        "weightless_norm": (attention.qk_norm is not None and attention.qk_norm.kind == "weightless", False),
        "query_scaling": (scaling and (float(scaling.beta), scaling.period, scaling.offset), None),
        "chunk": (attention.window if attention.is_chunked else None, None),
        "shared_kv": ((attention.earlier_layer, attention.keys_are_values), (None, False)),
        "indexer": (indexer and astuple(indexer), None),
    }
    return _departures(values_and_defaults)


def _departures(values_and_defaults: Mapping[str, tuple[object, object]]) -> dict[str, object]:
    return {key: repr(value) for key, (value, default) in values_and_defaults.items() if value != default}


def _activation(spec: DecoderSpec) -> str:
    return next((module.activation for module in spec.modules() if isinstance(module, MlpSpec | MoeSpec)), "none")
