"""The one description of a stack of transformer layers, which every family is translated into."""

from dataclasses import dataclass
from typing import Any

from headrace.base.errors import StartupError


class NotNativeError(StartupError):
    """Headrace's own layers cannot run the model, though those of transformers may."""


@dataclass(frozen=True)
class ExpertNames:
    """The names of an MoE layer's weights. A name with `{}` is one expert's, and one without holds all, stacked."""

    router: str
    ups: tuple[str, ...]
    """The gate and up projections, or one tensor that holds both."""
    down: str


@dataclass(frozen=True)
class WeightNames:
    """Where a checkpoint keeps each weight. The defaults are Llama's.

    The matrices that `qkv` or `mlp_in` lists are fused into one. For `embedding`, `head` and `experts`, the first entry
    that the checkpoint has is used.
    """

    prefixes: tuple[str, ...] = ("model.",)
    embedding: tuple[str, ...] = ("embed_tokens",)
    position_embedding: str | None = None
    type_embedding: str | None = None
    embedding_norm: str | None = None
    relative_bias: str | None = None
    layer: str = "layers.{}."
    """The prefix of a layer's weights, which are named by the fields from here to `experts`."""
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    """The norms of each query head and each key head."""
    attention_out: str = "self_attn.o_proj"
    cross_attention: tuple[str, ...] = ()
    """The norm of cross-attention, and then its query, key, value and output projections."""
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    output_norms: tuple[str, ...] = ()
    """The norms of the outputs of attention and of the MLP, before those are added to the residual."""
    experts: tuple[ExpertNames, ...] = ()
    final_norm: str | None = "norm"
    head: tuple[str, ...] = ("lm_head", "language_model.lm_head")
    classifier: tuple[str, ...] = ()
    """The classifier's two linear layers, which have a tanh between them."""
    transposed: bool = False
    """Whether the layers' matrices are stored as [inputs, outputs]."""


@dataclass(frozen=True)
class MoeSpec:
    num_experts: int
    top_k: int
    intermediate_size: int
    layers: tuple[int, ...]
    """The indices of the layers that have experts in place of an MLP."""
    normalizes: bool = True
    """Whether the weights of a token's chosen experts are scaled to sum to 1."""


@dataclass(frozen=True)
class DecoderSpec:
    """The sizes and switches of a stack of layers. It also describes an encoder, for which `causal` is false."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    activation: str
    norm_eps: float
    tied_embeddings: bool
    attention_scales: tuple[float, ...]
    """The factor on the attention scores, for each layer."""
    names: WeightNames = WeightNames()
    rope_config: Any = None
    """The transformers config, if positions are rotary."""
    rope_kinds: tuple[str | None, ...] = (None,)
    """Each layer's key in `rope_parameters`, if that has several sets. The pattern repeats over the layers."""
    sliding_windows: tuple[int | None, ...] = (None,)
    """Each layer's window, or None for full attention. The pattern repeats over the layers."""
    default_length: int | None = None
    """The default of `max_model_len`, if the model was made for less than `max_positions`."""
    gated: bool = True
    norm_bias: bool = False
    qkv_bias: bool = False
    key_bias: bool = True
    """Whether `qkv_bias` includes the keys."""
    attention_out_bias: bool = False
    mlp_bias: bool = False
    causal: bool = True
    generates: bool = True
    post_norm: bool = False
    """Whether a norm follows each addition to the residual, instead of preceding each sublayer."""
    norm_offset: float = 0.0
    """This is added to the norms' stored scales."""
    position_offset: int = 0
    """How many rows at the start of the position embedding are never used."""
    token_types: int = 0
    embedding_scale: float = 1.0
    input_embedding_scale: float = 1.0
    """The factor on prompt embeddings that a request brings, in place of `embedding_scale`."""
    attention_cap: float = 0.0
    """The soft cap on attention scores, or 0 for none. `logit_cap` does the same to the logits."""
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    relative_buckets: tuple[int, int] | None = None
    """The number of buckets of T5's attention bias, and the distance from which all tokens share the last one."""
    num_labels: int = 0
    moe: MoeSpec | None = None
    encoder: "DecoderSpec | None" = None
    mel_bins: int = 0
    """The height of the spectrogram, if this is an encoder that reads audio."""
    sees_images: bool = False
    foreign_config: str | None = None
    """The config as JSON if transformers' layers run the model, since the other fields then do not tell all."""

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def qkv_biases(self) -> list[bool]:
        return [self.qkv_bias, self.qkv_bias and self.key_bias, self.qkv_bias]

    @property
    def num_parameters(self) -> int:
        """The number of parameters in matrices. Norms and biases are left out."""
        embedding_rows = self.vocab_size if self.tied_embeddings else 2 * self.vocab_size
        if self.names.position_embedding:
            embedding_rows += self.max_positions
        return self.hidden_size * embedding_rows + self.layer_parameters

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in the matrices of all layers, including the encoder's."""
        attention_width = sum(self.qkv_widths) + self.qkv_widths[0]
        if self.encoder:
            attention_width *= 2  # Cross-attention is as large as self-attention.
        mlp_width = self.num_layers * self.intermediate_size
        if moe := self.moe:
            mlp_width += len(moe.layers) * (moe.num_experts * moe.intermediate_size - self.intermediate_size)
        num_mlp_matrices = 3 if self.gated else 2
        total = self.hidden_size * (self.num_layers * attention_width + num_mlp_matrices * mlp_width)
        return total + (self.encoder.layer_parameters if self.encoder else 0)


_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
}


def activation_of(config: Any, key: str) -> str:
    """Returns the kernels' name for the activation that this key of the config names."""
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise NotNativeError(f"{key} {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
