"""The families that have an encoder: alone, or before a decoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.base.errors import StartupError
from headrace.models.families.spec import DecoderSpec, WeightNames, activation_of

_BIASED: dict[str, Any] = dict.fromkeys(("norm_bias", "qkv_bias", "attention_out_bias", "mlp_bias"), True)
_T5_LONGEST = 2**14  # its positions are relative, and set no limit


def _bert(config: Any, classifier: tuple[str, str] = ("pooler.dense", "classifier"), offset: int = 0) -> DecoderSpec:
    for key, supported in (("is_decoder", False), ("is_causal", False), ("position_embedding_type", "absolute")):
        if (value := getattr(config, key, supported)) != supported:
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
        qkv=tuple(f"attention.self.{part}" for part in ("query", "key", "value")),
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
        max_positions=config.max_position_embeddings - offset,
        activation=activation_of(config, "hidden_act"),
        norm_eps=config.layer_norm_eps,
        tied_embeddings=True,
        attention_scales=(head_dim**-0.5,) * config.num_hidden_layers,
        names=names,
        gated=False,
        causal=False,
        generates=False,
        post_norm=True,
        position_offset=offset,
        token_types=config.type_vocab_size,
        num_labels=config.num_labels * classifies,
        **_BIASED,
    )


def _roberta(config: Any) -> DecoderSpec:
    return _bert(config, ("classifier.dense", "classifier.out_proj"), offset=config.pad_token_id + 1)


def _embeddings(side: str) -> tuple[str, ...]:
    """Of tied tables, a checkpoint may keep any one."""
    return f"{side}.embed_tokens", "shared", "decoder.embed_tokens", "encoder.embed_tokens"


def _t5_side(config: Any, side: str, layers: int) -> DecoderSpec:
    is_decoder = side == "decoder"
    mlp, cross = f"layer.{1 + is_decoder}.", ("layer.1.layer_norm", *(f"layer.1.EncDecAttention.{x}" for x in "qkvo"))
    names = WeightNames(
        prefixes=("",),
        embedding=_embeddings(side),
        relative_bias=f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        layer=side + ".block.{}.",
        attention_norm="layer.0.layer_norm",
        qkv=tuple(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        attention_out="layer.0.SelfAttention.o",
        cross_attention=cross if is_decoder else (),
        mlp_norm=f"{mlp}layer_norm",
        mlp_in=tuple(f"{mlp}DenseReluDense.{part}" for part in (("wi_0", "wi_1") if config.is_gated_act else ("wi",))),
        mlp_out=f"{mlp}DenseReluDense.wo",
        final_norm=f"{side}.final_layer_norm",
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=config.d_ff,
        num_layers=layers,
        num_heads=config.num_heads,
        num_kv_heads=config.num_heads,
        head_dim=config.d_kv,
        max_positions=_T5_LONGEST,
        activation=activation_of(config, "dense_act_fn"),
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=True,
        attention_scales=(1.0,) * layers,
        names=names,
        default_length=getattr(config, "n_positions", 512),
        gated=config.is_gated_act,
        causal=is_decoder,
        relative_buckets=(config.relative_attention_num_buckets, config.relative_attention_max_distance),
    )


def _t5(config: Any) -> DecoderSpec:
    return replace(
        _t5_side(config, "decoder", config.num_decoder_layers),
        encoder=_t5_side(config, "encoder", config.num_layers),
        logit_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )


def _bart_side(config: Any, side: str, positions: int, **norms: Any) -> DecoderSpec:
    layers, heads, inner = (getattr(config, f"{side}_{size}") for size in ("layers", "attention_heads", "ffn_dim"))
    cross = "encoder_attn_layer_norm", *(f"encoder_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    names = WeightNames(
        embedding=_embeddings(side),
        position_embedding=f"{side}.embed_positions",
        layer=side + ".layers.{}.",
        attention_norm="self_attn_layer_norm",
        attention_out="self_attn.out_proj",
        cross_attention=cross if side == "decoder" else (),
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
        head=("lm_head", "proj_out"),
        **norms,
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=inner,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=config.d_model // heads,
        max_positions=positions,
        activation=activation_of(config, "activation_function"),
        norm_eps=1e-5,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=((config.d_model // heads) ** -0.5,) * layers,
        names=names,
        gated=False,
        causal=side == "decoder",
        **_BIASED,
    )


def _bart(config: Any) -> DecoderSpec:
    def half(side: str) -> DecoderSpec:
        norms = {"embedding_norm": f"{side}.layernorm_embedding", "final_norm": None}
        spec = _bart_side(config, side, config.max_position_embeddings, **norms)
        scale = config.d_model**0.5 if config.scale_embedding else 1.0
        return replace(spec, post_norm=True, position_offset=2, embedding_scale=scale)

    return replace(half("decoder"), encoder=half("encoder"))


def _whisper(config: Any) -> DecoderSpec:
    def half(side: str, positions: int) -> DecoderSpec:
        return replace(_bart_side(config, side, positions, final_norm=f"{side}.layer_norm"), key_bias=False)

    encoder = replace(half("encoder", config.max_source_positions), mel_bins=config.num_mel_bins)
    return replace(half("decoder", config.max_target_positions), encoder=encoder)


ENCODERS: dict[str, Callable[[Any], DecoderSpec]] = {"bert": _bert, "roberta": _roberta, "xlm-roberta": _roberta}
ENCODER_DECODERS: dict[str, Callable[[Any], DecoderSpec]] = {"bart": _bart, "t5": _t5, "whisper": _whisper}
