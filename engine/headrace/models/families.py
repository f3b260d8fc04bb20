"""Each supported family, as a translation of its transformers config into one description of a decoder."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import StartupError


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each weight. Several names in one entry are stacked into one product."""

    prefix: str = "model."
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    final_norm: str = "norm"
    transposed: bool = False
    """The layers' matrices are stored as [inputs, outputs]."""


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    positions: int
    activation: str
    norm_eps: float
    tied_embeddings: bool
    attention_scales: tuple[float, ...]
    names: Names = Names()
    rope_config: Any = None
    """The transformers config, if positions are rotary."""
    sliding_windows: tuple[int | None, ...] = (None,)
    """By layer, repeating."""
    norm_bias: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.query_heads, self.kv_heads, self.kv_heads)]

    @property
    def num_parameters(self) -> int:
        """Of the matrices."""
        per_layer = sum(self.qkv_widths) + self.qkv_widths[0] + self.intermediate * (len(self.names.mlp_in) + 1)
        tables = self.vocab_size * (2 - self.tied_embeddings) + (self.positions if self.names.position_embedding else 0)
        return self.hidden * (self.layers * per_layer + tables)


_ACTIVATIONS = dict.fromkeys(("silu", "swish"), "silu") | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _rotary_positions(config: Any) -> int:
    rope = config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards switch YaRN on by adding its factor, and leave max_position_embeddings as it was.
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return int(config.max_position_embeddings)


def _llama(config: Any) -> DecoderSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = getattr(config, "attention_bias", False)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        positions=_rotary_positions(config),
        activation=_activation(config.hidden_act),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=(head_dim**-0.5,) * config.num_hidden_layers,
        rope_config=config,
        qkv_bias=attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def _mistral(config: Any) -> DecoderSpec:
    return dataclasses.replace(_llama(config), sliding_windows=(config.sliding_window,))


def _qwen_windows(config: Any) -> tuple[int | None, ...]:
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


def _qwen2(config: Any) -> DecoderSpec:
    return dataclasses.replace(_llama(config), sliding_windows=_qwen_windows(config), qkv_bias=True)


def _qwen3(config: Any) -> DecoderSpec:
    names = Names(head_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return dataclasses.replace(_llama(config), sliding_windows=_qwen_windows(config), names=names)


def _gpt2(config: Any) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    by_layer = config.scale_attn_by_inverse_layer_idx
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden=config.n_embd,
        intermediate=config.n_inner or 4 * config.n_embd,
        layers=config.n_layer,
        query_heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        positions=config.n_positions,
        activation=_activation(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=tuple(scale / (layer + 1 if by_layer else 1) for layer in range(config.n_layer)),
        names=Names(
            prefix="transformer.",
            embedding="wte",
            position_embedding="wpe",
            layer="h.{}.",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
            final_norm="ln_f",
            transposed=True,
        ),
        norm_bias=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def check_supported(config: Mapping[str, Any]) -> None:
    """Works on the bare `config.json`, so that it can run before the weights are downloaded."""
    family, architectures = config.get("model_type"), config.get("architectures") or []
    generates = not architectures or any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
    if not isinstance(family, str) or family not in FAMILIES or not generates:
        named = ", ".join(map(str, architectures)) or family
        raise StartupError(
            f"the architecture {named} (model_type {family!r}) is not supported; "
            f"Headrace serves causal language models of these types: {', '.join(FAMILIES)}"
        )
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", "unknown") if isinstance(quantisation, dict) else quantisation
        raise StartupError(f"the checkpoint is quantised ({method}), which is not supported; use its 16-bit original")
