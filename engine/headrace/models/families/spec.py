"""The one description of a stack of transformer layers, which every family is translated into."""

from dataclasses import dataclass
from typing import Any

from headrace.base.errors import StartupError


class NotNativeError(StartupError):
    """Our own layers cannot run the model. transformers' may."""


@dataclass(frozen=True)
class ExpertNames:
    """With `{}`, each expert has its own tensors. Without, they are stacked."""

    router: str
    ups: tuple[str, ...]
    down: str


@dataclass(frozen=True)
class WeightNames:
    """Where a checkpoint keeps each weight. Several names of a layer's matrix are stacked into one product."""

    prefixes: tuple[str, ...] = ("model.",)
    embedding: tuple[str, ...] = ("embed_tokens",)
    """The first that is there, like `head` and `experts`."""
    position_embedding: str | None = None
    type_embedding: str | None = None
    embedding_norm: str | None = None
    relative_bias: str | None = None
    layer: str = "layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()
    attention_out: str = "self_attn.o_proj"
    cross_attention: tuple[str, ...] = ()
    """Its norm, queries, keys, values and output."""
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    output_norms: tuple[str, ...] = ()
    """Of what attention and the MLP add to the residual."""
    experts: tuple[ExpertNames, ...] = ()
    final_norm: str | None = "norm"
    head: tuple[str, ...] = ("lm_head", "language_model.lm_head")
    classifier: tuple[str, ...] = ()
    """Two layers with a tanh between."""
    transposed: bool = False
    """The layers' matrices are stored as [inputs, outputs]."""


@dataclass(frozen=True)
class MoeSpec:
    num_experts: int
    top_k: int
    intermediate_size: int
    layers: tuple[int, ...]
    normalizes: bool = True


@dataclass(frozen=True)
class DecoderSpec:
    """An encoder is the same, but not `causal`."""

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
    names: WeightNames = WeightNames()
    rope_config: Any = None
    """The transformers config, if positions are rotary."""
    rope_kinds: tuple[str | None, ...] = (None,)
    """By layer, repeating: which of the config's sets of parameters, if it has several."""
    sliding_windows: tuple[int | None, ...] = (None,)
    """By layer, repeating."""
    default_length: int | None = None
    """If the model was made for less than `positions`."""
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
    """A norm follows each addition to the residual, rather than precede each branch."""
    norm_offset: float = 0.0
    """Added to the norms' stored scales."""
    position_offset: int = 0
    """Rows at the start of the position table that are never used."""
    token_types: int = 0
    embedding_scale: float = 1.0
    input_embedding_scale: float = 1.0
    """The same, for embeddings that a request brings."""
    attention_cap: float = 0.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    relative_buckets: tuple[int, int] | None = None
    """Of T5's bias: how many, and the distance from which all share the last."""
    num_labels: int = 0
    moe: MoeSpec | None = None
    encoder: "DecoderSpec | None" = None
    mel_bins: int = 0
    """Of an encoder that reads a spectrogram."""
    sees_images: bool = False
    foreign_config: str | None = None
    """Of a model that transformers' layers run, since the other fields do not tell all that it computes."""

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def num_parameters(self) -> int:
        """Of the matrices."""
        tables = self.vocab_size * (2 - self.tied_embeddings) + (
            self.max_positions if self.names.position_embedding else 0
        )
        return self.hidden_size * tables + self.layer_parameters

    @property
    def layer_parameters(self) -> int:
        attention = (sum(self.qkv_widths) + self.qkv_widths[0]) * (2 if self.encoder else 1)
        inner = self.num_layers * self.intermediate_size
        if mixture := self.moe:
            inner += len(mixture.layers) * (mixture.num_experts * mixture.intermediate_size - self.intermediate_size)
        own = self.hidden_size * (self.num_layers * attention + inner * (2 + self.gated))
        return own + (self.encoder.layer_parameters if self.encoder else 0)


_ACTIVATIONS = (
    dict.fromkeys(("silu", "swish"), "silu")
    | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
    | {"gelu": "gelu", "relu": "relu"}
)


def activation_of(config: Any, key: str) -> str:
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise NotNativeError(f"{key} {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
