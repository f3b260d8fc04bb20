"""The description of a whole model, which every family is translated into."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from headrace.base.errors import StartupError
from headrace.models.families.embedding_modules import NgramSpec, PerLayerEmbeddingSpec
from headrace.models.families.modules import AttentionSpec, Layer, MlpSpec, ModuleSpec, MoeSpec, state_sizes

SEQUENCE_CLASSIFICATION = "sequence-classification"
TOKEN_CLASSIFICATION = "token-classification"
FILL_MASK = "fill-mask"


class NotNativeError(StartupError):
    """Headrace's own layers cannot run the model, though those of transformers may."""


@dataclass(frozen=True)
class WeightNames:
    """Where a checkpoint keeps the layers, and each weight outside them. The defaults are Llama's.

    For `embedding` and `head`, the first entry that the checkpoint has is used.
    """

    prefixes: tuple[str, ...] = ("model.",)
    embedding: tuple[str, ...] = ("embed_tokens",)
    position_embedding: str | None = None
    type_embedding: str | None = None
    embedding_norm: str | None = None
    relative_bias: str | None = None
    layer: str = "layers.{}."
    """The prefix of a layer's weights."""
    final_norm: str | None = "norm"
    head: tuple[str, ...] = ("lm_head", "language_model.lm_head")
    transposed: bool = False
    """Whether the layers' matrices are stored as [inputs, outputs]."""


@dataclass(frozen=True)
class TaskHead:
    """Turns hidden states into the logits of labels. It has a dense layer, its activation, a norm and a projection."""

    width: int
    projection: tuple[str, ...] = ("classifier",)
    """The first of these modules that the checkpoint has is used. A bias is applied where there is one."""
    dense: str | None = None
    activation: str = "tanh"
    norm: str | None = None
    pooling: str | None = "cls"
    """How a sequence's states are pooled before the head, or None if every token gets logits."""
    bias: str | None = None
    """The name of the projection's bias, if that may be stored outside its module."""


@dataclass(frozen=True)
class Towers:
    """What a decoder takes from the towers that encode images, video and audio."""

    mrope_axes: tuple[int, ...] = ()
    """With multimodal RoPE, each frequency turns by one axis of a token's position: 0 is time, 1 height, 2 width."""
    num_deepstack_layers: int = 0
    """After each of so many first layers, further features of the tower are added to the tokens of an image."""
    max_image_tokens: int | None = None
    """In a longer image, transformers would let tokens see past their window, which the kernels cannot do."""


@dataclass(frozen=True)
class Stepping:
    """How a module of transformers is made to go on with a sequence."""

    mode: Literal["chunks", "tokens", "none"]
    """With `chunks`, its cache takes any number of further tokens, and with `tokens`, one at a time. With `none`, the
    cache is not used, and each step computes the whole sequence."""
    passes_positions: bool = False
    """Whether it must be told the positions, which most modules infer from the cache."""


@dataclass(frozen=True)
class OwnCache:
    """What is known of a model whose sequences each have a cache of transformers' own."""

    stepping: Stepping
    fixed_bytes: int
    token_bytes: int
    num_heads: int
    """The number of attention heads, by which the memory for scores is estimated."""
    num_parameters: int


@dataclass(frozen=True)
class Streams:
    """The residual is several streams. A module reads a gated mean of them, and adds its result to each by a gate."""

    count: int
    gate_rank: int
    final_gate: str
    """The name of the gate that takes the place of the final norm."""


@dataclass(frozen=True)
class DecoderSpec:
    """A list of layers, and what surrounds them. It also describes an encoder, for which `causal` is false.

    A layer has at most one self-attention. The heads given here are those of the first. All MoE layers have
    the same sizes.
    """

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    names: WeightNames = WeightNames()
    rope_config: Any = None
    """The transformers config, if positions are rotary."""
    default_length: int | None = None
    """The default of `max_model_len`, if the model was made for less than `max_positions`."""
    streams: Streams | None = None
    norm_bias: bool = False
    centers_norms: bool = False
    """Whether the norms are LayerNorms even if they have no bias."""
    causal: bool = True
    generates: bool = True
    hides_later_tokens: bool = False
    """Whether a model that runs as an encoder, on whole inputs, is a decoder inside."""
    norm_offset: float = 0.0
    """This is added to the norms' stored scales."""
    position_offset: int = 0
    """How many rows at the start of the position embedding are never used."""
    token_types: int = 0
    embedding_scale: float = 1.0
    input_embedding_scale: float = 1.0
    """The factor on prompt embeddings that a request brings, in place of `embedding_scale`."""
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """The soft cap on the logits, or 0 for none."""
    relative_buckets: tuple[int, int] | None = None
    """The number of buckets of T5's attention bias, and the distance from which all tokens share the last one."""
    task: str | None = None
    """The task, by transformers' name, whose logits the model gives in place of hidden states."""
    task_head: TaskHead | None = None
    encoder: "DecoderSpec | None" = None
    mel_bins: int = 0
    """The height of the spectrogram, if this is an encoder that reads audio."""
    towers: Towers | None = None
    foreign_config: str | None = None
    """The config as JSON if transformers' layers run the model, since the other fields then do not tell all."""
    own_cache: OwnCache | None = None
    """If this is set, the model does not use the paged cache, and `layers` holds only a placeholder."""

    def modules(self) -> Iterator[ModuleSpec]:
        """Yields the modules of all layers, without the encoder's."""
        return (block.module for layer in self.layers for block in layer)

    @property
    def num_labels(self) -> int:
        return self.task_head.width if self.task_head else 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The self-attention of each layer that has one."""
        return [module for module in self.modules() if isinstance(module, AttentionSpec)]

    @property
    def num_heads(self) -> int:
        return self.attentions[0].num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.attentions[0].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.attentions[0].head_dim

    @property
    def qkv_widths(self) -> list[int]:
        return self.attentions[0].qkv_widths

    @property
    def sliding_windows(self) -> list[int | None]:
        """Each layer's window or chunk, or None if it has none."""
        windows = {index: attention.window for index, attention in self.attention_by_layer.items()}
        return [windows.get(index) for index in range(self.num_layers)]

    @property
    def attention_layers(self) -> list[int]:
        return list(self._layers_with(AttentionSpec))

    @property
    def attention_by_layer(self) -> dict[int, AttentionSpec]:
        return dict(zip(self.attention_layers, self.attentions, strict=True))

    @property
    def max_group(self) -> int:
        """The most query heads that share a KV head."""
        return max(attention.num_heads // attention.num_kv_heads for attention in self.attentions)

    @property
    def stage_starts(self) -> list[int]:
        """The layers at which a pipeline stage may start. A layer stays with any earlier one whose cache it uses."""
        starts = set(range(self.num_layers))
        for index, attention in self.attention_by_layer.items():
            if attention.earlier_layer is not None:
                starts -= set(range(attention.earlier_layer + 1, index + 1))
        return sorted(starts)

    @property
    def needs_token_ids(self) -> bool:
        """Whether layers look tokens up again, so that an embedding cannot stand for a token."""
        return any(isinstance(module, PerLayerEmbeddingSpec | NgramSpec) for module in self.modules())

    def _layers_with(self, kind: type) -> Iterator[int]:
        return (index for index, layer in enumerate(self.layers) for block in layer if isinstance(block.module, kind))

    @property
    def has_state(self) -> bool:
        """Whether a sequence has a recurrent state besides its keys and values."""
        return self.own_cache is not None or any(map(state_sizes, self.modules()))

    @property
    def intermediate_size(self) -> int:
        """The width of the widest dense MLP, or 0 if there is none."""
        return max((module.intermediate_size for module in self.modules() if isinstance(module, MlpSpec)), default=0)

    @property
    def moe(self) -> MoeSpec | None:
        return next((module for module in self.modules() if isinstance(module, MoeSpec)), None)

    @property
    def moe_layers(self) -> tuple[int, ...]:
        """The indices of the layers that have experts."""
        return tuple(self._layers_with(MoeSpec))

    @property
    def num_parameters(self) -> int:
        """The number of parameters in matrices. Norms, biases and routers are left out."""
        if self.own_cache:
            return self.own_cache.num_parameters
        embedding_rows = self.vocab_size if self.tied_embeddings else 2 * self.vocab_size
        if self.names.position_embedding:
            embedding_rows += self.max_positions
        return self.hidden_size * embedding_rows + self.layer_parameters

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in the matrices of all layers, including the encoder's."""
        total = sum(module.num_parameters(self.hidden_size) for module in self.modules())
        if self.streams:
            total += 2 * sum(map(len, self.layers)) * self.streams.count * self.hidden_size * self.streams.gate_rank
        return total + (self.encoder.layer_parameters if self.encoder else 0)


_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}


def activation_of(config: Any, key: str) -> str:
    """Returns the kernels' name for the activation that this key of the config names."""
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        raise NotNativeError(f"{key} {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require_silu(config: Any, key: str) -> None:
    if activation_of(config, key) != "silu":
        raise NotNativeError(f"{key} {getattr(config, key)!r} is not supported in a convolution; silu is")
