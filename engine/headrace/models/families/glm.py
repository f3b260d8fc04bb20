"""GLM-4.5 to GLM-5, which have DeepSeek's experts. GLM-4.7-Flash and GLM-5 have its latent attention too."""

from dataclasses import replace
from typing import Any

from headrace.models.families import deepseek, llama
from headrace.models.families.modules import QkNorm, Rope
from headrace.models.families.reading import by_layer_type, grouped_routing
from headrace.models.families.spec import DecoderSpec


def describe_glm4_moe(config: Any) -> DecoderSpec:
    qk_norm = QkNorm() if config.use_qk_norm else None
    attention = replace(llama.attention(config), out_bias=False, rope=Rope(may_be_partial=True), qk_norm=qk_norm)
    moe = deepseek.experts(config, grouped_routing(config))
    return llama.decoder(config, [llama.layer(attention, one) for one in deepseek.dense_first(config, moe)])


def describe_glm4_moe_lite(config: Any) -> DecoderSpec:
    attention = deepseek.attention(config, config.rope_interleave)
    return llama.decoder(config, [llama.layer(attention, one) for one in deepseek.listed_feed_forwards(config)])


def describe_glm5(config: Any) -> DecoderSpec:
    attentions = deepseek.indexed_attentions(config, has_interleaved_indexer=True)
    has_indexer = by_layer_type(config, {"full": True, "shared": False}, "indexer_types")
    if not all(has_indexer[:1]):
        raise ValueError("indexer_types must start with full")
    source = 0
    for index, attention in enumerate(attentions):
        if has_indexer[index]:
            source = index
        else:
            attentions[index] = replace(attention, indexer=None, index_source=source)
    return llama.decoder(config, map(llama.layer, attentions, deepseek.listed_feed_forwards(config)))
