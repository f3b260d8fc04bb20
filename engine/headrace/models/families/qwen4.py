"""Qwen4, which adds sparse attention, gated residual streams and embeddings of n-grams to Qwen3.5's layers."""

from dataclasses import replace
from typing import Any

from headrace.models.families import llama, qwen_hybrid
from headrace.models.families.embedding_modules import NgramSpec
from headrace.models.families.gathered_modules import IndexerSpec, SparseAttentionSpec
from headrace.models.families.modules import Block, Layer, MlpSpec, ModuleSpec, MoeSpec, Routing
from headrace.models.families.reading import by_layer_type
from headrace.models.families.spec import DecoderSpec, NotNativeError, Streams
from headrace_kernels import BLOCK_TOKENS


def describe(config: Any) -> DecoderSpec:
    return _decoder(config, _layers(config, llama.mlp(config)))


def describe_moe(config: Any) -> DecoderSpec:
    layers = _layers(config, replace(qwen_hybrid.experts(config), routing=Routing(normalizes=config.norm_topk_prob)))
    ngrams = Block(_ngrams(config))
    numbered = enumerate(layers, start=1)
    return _decoder(
        config, [(ngrams, *layer) if number in config.ple_layer_ids else layer for number, layer in numbered]
    )


def _layers(config: Any, feed_forward: MlpSpec | MoeSpec) -> list[Layer]:
    delta_net = replace(qwen_hybrid.gated_delta_net(config), has_sigmoid_gate=config.output_gate_type == "sigmoid")
    mixers: dict[str, ModuleSpec] = {"indexed_attention": _attention(config), "linear_attention": delta_net}
    mixers["qwen_sparse_attention"] = mixers["indexed_attention"]  # The name depends on transformers' release.
    second = Block(feed_forward, stream_gate="mlp_hyper_connection")
    return [(Block(mixer, stream_gate="attn_hyper_connection"), second) for mixer in by_layer_type(config, mixers)]


def _attention(config: Any) -> SparseAttentionSpec:
    ratio = config.indexer_compress_ratio
    if ratio < 2 or BLOCK_TOKENS % ratio:
        raise NotNativeError(f"indexer_compress_ratio must be a power of 2, from 2 to {BLOCK_TOKENS}")
    if config.indexer_kv_heads != 1:
        raise NotNativeError("indexer_kv_heads must be 1")
    indexer = IndexerSpec(config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget // ratio, ratio)
    return SparseAttentionSpec(**vars(qwen_hybrid.attention(config)), indexer=indexer)


def _ngrams(config: Any) -> NgramSpec:
    _ = config.seed  # The checkpoint stores the multipliers that this key gives.
    num_heads = (config.ngram_size - 1) * config.heads_per_ngram
    eos_ids = config.eos_token_id
    return NgramSpec(
        num_heads=num_heads,
        head_dim=config.ple_embed_dim // max(num_heads, 1),
        max_length=config.ngram_size,
        head_rows=config.ngram_vocab_size_base,
        row_multiple=config.make_ngram_vocab_size_divisible_by,
        num_shards=config.split_ngram_parts,
        boundary_id=eos_ids[0] if isinstance(eos_ids, list) else eos_ids,
        num_taps=config.ple_conv_kernel_size,
        streams_width=config.hc_count * config.hidden_size,
    )


def _decoder(config: Any, layers: list[Layer]) -> DecoderSpec:
    return replace(
        llama.decoder(config, layers),
        norm_offset=1.0,
        names=replace(qwen_hybrid.NAMES, final_norm=None),
        streams=Streams(config.hc_count, config.hc_lowrank, "hyper_connection_mixer"),
    )
