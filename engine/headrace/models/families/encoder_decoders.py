"""The families that have an encoder before their decoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.models.families.modules import AttentionSpec, Block, CrossAttentionSpec, Layer, MlpSpec, ModuleSpec
from headrace.models.families.spec import DecoderSpec, WeightNames, activation_of

_T5_MAX_POSITIONS = 2**14  # T5's positions are relative, so the model itself sets no limit.


def _t5(config: Any) -> DecoderSpec:
    return replace(
        _t5_stack(config, "decoder", config.num_decoder_layers),
        encoder=_t5_stack(config, "encoder", config.num_layers),
        logit_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )


def _t5_stack(config: Any, side: str, num_layers: int) -> DecoderSpec:
    """`side` is "encoder" or "decoder"."""
    names = WeightNames(
        prefixes=("",),
        embedding=_embedding_names(side),
        relative_bias=f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        layer=side + ".block.{}.",
        final_norm=f"{side}.final_layer_norm",
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        layers=(_t5_layer(config, side),) * num_layers,
        max_positions=_T5_MAX_POSITIONS,
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=True,
        names=names,
        default_length=getattr(config, "n_positions", 512),
        causal=side == "decoder",
        relative_buckets=(config.relative_attention_num_buckets, config.relative_attention_max_distance),
    )


def _t5_layer(config: Any, side: str) -> Layer:
    def attention(module: str) -> AttentionSpec:
        qkv = tuple(f"{module}.{projection}" for projection in "qkv")
        return AttentionSpec(config.num_heads, config.num_heads, config.d_kv, scale=1.0, qkv=qkv, out=f"{module}.o")

    modules: list[ModuleSpec] = [attention("layer.0.SelfAttention")]
    if side == "decoder":
        modules.append(CrossAttentionSpec(attention("layer.1.EncDecAttention")))
    mlp = f"layer.{len(modules)}.DenseReluDense"
    up = (f"{mlp}.wi_0", f"{mlp}.wi_1") if config.is_gated_act else (f"{mlp}.wi",)
    modules.append(MlpSpec(config.d_ff, activation_of(config, "dense_act_fn"), up, f"{mlp}.wo", config.is_gated_act))
    return tuple(Block(module, input_norm=f"layer.{index}.layer_norm") for index, module in enumerate(modules))


def _bart(config: Any) -> DecoderSpec:
    return replace(_bart_stack(config, "decoder"), encoder=_bart_stack(config, "encoder"))


def _bart_stack(config: Any, side: str) -> DecoderSpec:
    modules = _bart_like_modules(config, side, has_key_bias=True)
    layer = tuple(Block(module, residual_norm=norm) for norm, module in modules.items())
    spec = _bart_like_stack(config, side, layer, config.max_position_embeddings)
    return replace(
        spec,
        names=replace(spec.names, embedding_norm=f"{side}.layernorm_embedding", final_norm=None),
        position_offset=2,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
    )


def _whisper(config: Any) -> DecoderSpec:
    encoder = _whisper_stack(config, "encoder", config.max_source_positions)
    decoder = _whisper_stack(config, "decoder", config.max_target_positions)
    return replace(decoder, encoder=replace(encoder, mel_bins=config.num_mel_bins))


def _whisper_stack(config: Any, side: str, max_positions: int) -> DecoderSpec:
    modules = _bart_like_modules(config, side, has_key_bias=False)
    layer = tuple(Block(module, input_norm=norm) for norm, module in modules.items())
    spec = _bart_like_stack(config, side, layer, max_positions)
    return replace(spec, names=replace(spec.names, final_norm=f"{side}.layer_norm"))


def _bart_like_stack(config: Any, side: str, layer: Layer, max_positions: int) -> DecoderSpec:
    """Describes what BART and Whisper share. `side` is "encoder" or "decoder"."""
    names = WeightNames(
        embedding=_embedding_names(side),
        position_embedding=f"{side}.embed_positions",
        layer=side + ".layers.{}.",
        head=("lm_head", "proj_out"),
    )
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        layers=(layer,) * getattr(config, f"{side}_layers"),
        max_positions=max_positions,
        norm_eps=1e-5,
        tied_embeddings=config.tie_word_embeddings,
        names=names,
        causal=side == "decoder",
        norm_bias=True,
    )


def _bart_like_modules(config: Any, side: str, has_key_bias: bool) -> dict[str, ModuleSpec]:
    """Returns the modules of a layer in order, each by the name of its norm."""
    num_heads = getattr(config, f"{side}_attention_heads")
    head_dim = config.d_model // num_heads

    def attention(module: str) -> AttentionSpec:
        return AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            qkv=tuple(f"{module}.{projection}_proj" for projection in "qkv"),
            out=f"{module}.out_proj",
            qkv_bias=True,
            key_bias=has_key_bias,
            out_bias=True,
        )

    modules: dict[str, ModuleSpec] = {"self_attn_layer_norm": attention("self_attn")}
    if side == "decoder":
        modules["encoder_attn_layer_norm"] = CrossAttentionSpec(attention("encoder_attn"))
    size = getattr(config, f"{side}_ffn_dim")
    activation = activation_of(config, "activation_function")
    modules["final_layer_norm"] = MlpSpec(size, activation, ("fc1",), "fc2", gated=False, bias=True)
    return modules


def _embedding_names(side: str) -> tuple[str, ...]:
    """A checkpoint with tied embeddings may keep them under any one of these names."""
    return f"{side}.embed_tokens", "shared", "decoder.embed_tokens", "encoder.embed_tokens"


ENCODER_DECODERS: dict[str, Callable[[Any], DecoderSpec]] = {"bart": _bart, "t5": _t5, "whisper": _whisper}
