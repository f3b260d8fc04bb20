"""The families that have an encoder, either alone or before a decoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.base.errors import StartupError
from headrace.models.families.spec import DecoderSpec, WeightNames, activation_of

_T5_MAX_POSITIONS = 2**14  # T5's positions are relative, so the model itself sets no limit.


def _bert(
    config: Any, classifier: tuple[str, str] = ("pooler.dense", "classifier"), position_offset: int = 0
) -> DecoderSpec:
    for key, supported in (("is_decoder", False), ("is_causal", False), ("position_embedding_type", "absolute")):
        value = getattr(config, key, supported)
        if value != supported:
            raise StartupError(
                f"{key} is {value!r}, but {config.model_type} is supported only as an encoder with absolute positions"
            )
    head_dim = config.hidden_size // config.num_attention_heads
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    names = WeightNames(
        prefixes=("bert.", "roberta."),
        embedding=("embeddings.word_embeddings",),
        position_embedding="embeddings.position_embeddings",
        type_embedding="embeddings.token_type_embeddings",
        embedding_norm="embeddings.LayerNorm",
        layer="encoder.layer.{}.",
        attention_norm="attention.output.LayerNorm",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mlp_norm="output.LayerNorm",
        mlp_in=("intermediate.dense",),
        mlp_out="output.dense",
        final_norm=None,
        classifier=classifier if classifies else (),
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        max_positions=config.max_position_embeddings - position_offset,
        activation=activation_of(config, "hidden_act"),
        norm_eps=config.layer_norm_eps,
        tied_embeddings=True,
        attention_scales=(head_dim**-0.5,) * config.num_hidden_layers,
        names=names,
        gated=False,
        causal=False,
        generates=False,
        post_norm=True,
        position_offset=position_offset,
        token_types=config.type_vocab_size,
        num_labels=config.num_labels if classifies else 0,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def _roberta(config: Any) -> DecoderSpec:
    return _bert(config, ("classifier.dense", "classifier.out_proj"), position_offset=config.pad_token_id + 1)


def _t5(config: Any) -> DecoderSpec:
    return replace(
        _t5_stack(config, "decoder", config.num_decoder_layers),
        encoder=_t5_stack(config, "encoder", config.num_layers),
        logit_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )


def _t5_stack(config: Any, side: str, num_layers: int) -> DecoderSpec:
    """`side` is "encoder" or "decoder"."""
    is_decoder = side == "decoder"
    cross_attention = ("layer.1.layer_norm", *(f"layer.1.EncDecAttention.{part}" for part in "qkvo"))
    mlp = "layer.2." if is_decoder else "layer.1."
    mlp_in = ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
    names = WeightNames(
        prefixes=("",),
        embedding=_embedding_names(side),
        relative_bias=f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        layer=side + ".block.{}.",
        attention_norm="layer.0.layer_norm",
        qkv=tuple(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        attention_out="layer.0.SelfAttention.o",
        cross_attention=cross_attention if is_decoder else (),
        mlp_norm=f"{mlp}layer_norm",
        mlp_in=tuple(f"{mlp}DenseReluDense.{part}" for part in mlp_in),
        mlp_out=f"{mlp}DenseReluDense.wo",
        final_norm=f"{side}.final_layer_norm",
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=config.d_ff,
        num_layers=num_layers,
        num_heads=config.num_heads,
        num_kv_heads=config.num_heads,
        head_dim=config.d_kv,
        max_positions=_T5_MAX_POSITIONS,
        activation=activation_of(config, "dense_act_fn"),
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=True,
        attention_scales=(1.0,) * num_layers,
        names=names,
        default_length=getattr(config, "n_positions", 512),
        gated=config.is_gated_act,
        causal=is_decoder,
        relative_buckets=(config.relative_attention_num_buckets, config.relative_attention_max_distance),
    )


def _bart(config: Any) -> DecoderSpec:
    return replace(_bart_stack(config, "decoder"), encoder=_bart_stack(config, "encoder"))


def _bart_stack(config: Any, side: str) -> DecoderSpec:
    spec = _bart_like_stack(config, side, config.max_position_embeddings)
    return replace(
        spec,
        names=replace(spec.names, embedding_norm=f"{side}.layernorm_embedding", final_norm=None),
        post_norm=True,
        position_offset=2,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
    )


def _whisper(config: Any) -> DecoderSpec:
    encoder = _whisper_stack(config, "encoder", config.max_source_positions)
    decoder = _whisper_stack(config, "decoder", config.max_target_positions)
    return replace(decoder, encoder=replace(encoder, mel_bins=config.num_mel_bins))


def _whisper_stack(config: Any, side: str, max_positions: int) -> DecoderSpec:
    spec = _bart_like_stack(config, side, max_positions)
    return replace(spec, names=replace(spec.names, final_norm=f"{side}.layer_norm"), key_bias=False)


def _bart_like_stack(config: Any, side: str, max_positions: int) -> DecoderSpec:
    """Describes what BART and Whisper share. `side` is "encoder" or "decoder"."""
    is_decoder = side == "decoder"
    num_layers = config.decoder_layers if is_decoder else config.encoder_layers
    num_heads = config.decoder_attention_heads if is_decoder else config.encoder_attention_heads
    head_dim = config.d_model // num_heads
    cross_attention = ("encoder_attn_layer_norm", *(f"encoder_attn.{part}_proj" for part in ("q", "k", "v", "out")))
    names = WeightNames(
        embedding=_embedding_names(side),
        position_embedding=f"{side}.embed_positions",
        layer=side + ".layers.{}.",
        attention_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        cross_attention=cross_attention if is_decoder else (),
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
        head=("lm_head", "proj_out"),
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=config.decoder_ffn_dim if is_decoder else config.encoder_ffn_dim,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        activation=activation_of(config, "activation_function"),
        norm_eps=1e-5,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=(head_dim**-0.5,) * num_layers,
        names=names,
        gated=False,
        causal=is_decoder,
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def _embedding_names(side: str) -> tuple[str, ...]:
    """A checkpoint with tied embeddings may keep them under any one of these names."""
    return f"{side}.embed_tokens", "shared", "decoder.embed_tokens", "encoder.embed_tokens"


ENCODERS: dict[str, Callable[[Any], DecoderSpec]] = {"bert": _bert, "roberta": _roberta, "xlm-roberta": _roberta}
ENCODER_DECODERS: dict[str, Callable[[Any], DecoderSpec]] = {"bart": _bart, "t5": _t5, "whisper": _whisper}
