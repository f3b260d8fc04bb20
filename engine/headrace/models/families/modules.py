"""Describes the modules that layers are made of: their sizes, their switches, and the names of their weights.

Names are relative to the layer, and the defaults are Llama's. Each class here has a module in `models/layers/`.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from headrace.models.families.embedding_modules import NgramSpec, PerLayerEmbeddingSpec
from headrace.models.families.recurrent_modules import RecurrentSpec


@dataclass(frozen=True)
class Rope:
    kind: str | None = None
    """The key in the config's `rope_parameters`, if that has several sets."""
    may_be_partial: bool = False
    """Whether the family applies `partial_rotary_factor`."""
    is_interleaved: bool = False
    """Whether neighboring values form a pair, instead of one from each half."""
    head_dim: int | None = None
    """The size that the frequencies are computed for, if it is not that of the first attention layer's heads."""


@dataclass(frozen=True)
class QkNorm:
    """An RMSNorm of queries and keys.

    With the kind `head`, each head is normalized by itself before RoPE. With `joint`, one norm spans all query heads
    and another all key heads. With `weightless`, each head is normalized after RoPE, and there are no scales.
    """

    kind: Literal["head", "joint", "weightless"] = "head"
    names: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by `1 + beta * log(1 + (position + offset) // period)`, to sharpen it in a long context."""

    beta: float
    period: int
    offset: int = 0


class CacheShape(NamedTuple):
    """One of the things that a layer keeps in the KV cache."""

    kind: Literal["blocks", "rows", "index"]
    """`blocks` is an `ops.PagedKV`. The others are `ops.PagedRows`, and an indexer's keys are never in 8 bits."""
    num_heads: int
    dim: int
    entry_tokens: int = 1


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """The factor on the scores."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """The three projections, or one that holds them all."""
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    key_bias: bool = True
    """Whether `qkv_bias` includes the keys."""
    out_bias: bool = False
    rope: Rope | None = None
    qk_norm: QkNorm | None = None
    query_scaling: QueryScaling | None = None
    window: int | None = None
    """The most tokens that one attends to, or None for full attention."""
    radius: int | None = None
    """In an encoder, a token sees only so many tokens on each side of itself."""
    sees_whole_images: bool = False
    """Whether the tokens of an image attend to each other in both directions."""
    is_chunked: bool = False
    """Whether the window does not slide, so that a token sees only its own chunk of that many tokens."""
    cap: float = 0.0
    """The soft cap on the scores, or 0 for none."""
    sink_logits: str | None = None
    """The name of a learned score for each head, which joins the softmax as a key without a value."""
    gated_queries: bool = False
    """Whether the query projection also gives, after each head, a sigmoid gate for each value of that head's result."""
    head_gate: tuple[str, ...] = ()
    """The possible names of a projection that gives one sigmoid gate for each head's result."""
    normalizes_values: bool = False
    """Whether each value head has an RMSNorm without scales."""
    keys_are_values: bool = False
    """Whether the key projection also gives the values, which then have no projection of their own."""
    kv_source: int | None = None
    """The earlier layer whose keys and values this layer attends to. It then projects only queries."""

    @property
    def cache_shapes(self) -> tuple[CacheShape, ...]:
        return (CacheShape("blocks", self.num_kv_heads, self.head_dim),) if self.kv_source is None else ()

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return ()

    @property
    def earlier_layer(self) -> int | None:
        """The layer whose cache or whose choice of tokens this one uses, if that is another."""
        return self.kv_source

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def projection_widths(self) -> list[int]:
        query_width, *kv_widths = self.qkv_widths
        if self.kv_source is not None:
            return [query_width]
        return [2 * query_width if self.gated_queries else query_width, *kv_widths[: 1 if self.keys_are_values else 2]]

    @property
    def qkv_biases(self) -> list[bool]:
        return [self.qkv_bias, self.qkv_bias and self.key_bias, self.qkv_bias]

    def num_parameters(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.projection_widths) + self.qkv_widths[0])

    def can_shard(self, tp_size: int) -> bool:
        """Where KV heads are fewer than ranks, several ranks hold the same one."""
        return self.num_heads % tp_size == 0 and (self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0)

    def sharded(self, tp_size: int) -> Self:
        return replace(self, num_heads=self.num_heads // tp_size, num_kv_heads=max(self.num_kv_heads // tp_size, 1))

    def check(self) -> None:
        if self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads or self.head_dim % 2:
            raise ValueError("KV heads must divide the query heads, and head_dim must be even")
        if self.radius is not None and self.radius < 0:
            raise ValueError("sliding_window and local_attention must not be negative")
        if self.window is not None and self.window < 1:
            raise ValueError(f"{'attention_chunk_size' if self.is_chunked else 'sliding_window'} must be at least 1")


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attention to the encoder's output."""

    attention: AttentionSpec
    """Only its sizes, its scale, its biases and the names of its four projections apply."""

    def num_parameters(self, hidden_size: int) -> int:
        return self.attention.num_parameters(hidden_size)

    def can_shard(self, tp_size: int) -> bool:
        return self.attention.can_shard(tp_size)

    def sharded(self, tp_size: int) -> Self:
        return replace(self, attention=self.attention.sharded(tp_size))

    def check(self) -> None:
        self.attention.check()


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    activation: str
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and up projections, or one that holds both, or the up projection of an MLP without a gate."""
    down: str = "mlp.down_proj"
    gated: bool = True
    bias: bool = False

    @property
    def up_widths(self) -> list[int]:
        return [self.intermediate_size] * (2 if self.gated else 1)

    def under(self, module: str) -> Self:
        """Returns this MLP with Llama's three projections in another module."""
        return replace(self, up=(f"{module}.gate_proj", f"{module}.up_proj"), down=f"{module}.down_proj")

    def num_parameters(self, hidden_size: int) -> int:
        return hidden_size * (sum(self.up_widths) + self.intermediate_size)

    def can_shard(self, tp_size: int) -> bool:
        return self.intermediate_size % tp_size == 0

    def sharded(self, tp_size: int) -> Self:
        return replace(self, intermediate_size=self.intermediate_size // tp_size)

    def check(self) -> None:
        if self.intermediate_size < 1:
            raise ValueError("intermediate_size must be at least 1")


@dataclass(frozen=True)
class ExpertLayout:
    """How a checkpoint stores an MoE layer. A name with `{}` is one expert's, and one without holds all, stacked."""

    router: str = "mlp.gate.weight"
    ups: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    """The gate and up projections, or one tensor that holds both."""
    down: str = "mlp.experts.down_proj"
    score_bias: str | None = None
    """The bias on the router's scores, which changes the choice of experts but not their weights."""
    biases: tuple[str, str, str] | None = None
    """The biases of the router, of the stacked gate and up projections, and of the stacked down projections."""
    expert_factors: str | None = None
    """A factor on the routing weight of each expert."""
    input_scales: tuple[str, str] | None = None
    """If the router and the experts each have an RMSNorm of their own, these name the scales of the two."""
    is_transposed: bool = False
    """Whether stacked matrices are stored as [experts, inputs, outputs]."""
    may_be_transposed: bool = False
    """Whether checkpoints exist in both orders, so that only the shapes tell."""
    is_interleaved: bool = False
    """Whether the outputs of stacked gate and up projections alternate."""

    def unstacked(self, experts: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Self:
        """Returns this layout with a numbered module for each expert inside the module `experts`."""
        gate, up, down = (f"{experts}.{{}}.{projection}.weight" for projection in (gate, up, down))
        return replace(self, ups=(gate, up), down=down, is_transposed=False, is_interleaved=False)


@dataclass(frozen=True)
class Routing:
    """The fields mean what they do in `ops.Route`."""

    normalizes: bool = True
    uses_sigmoid: bool = False
    num_groups: int = 1
    num_chosen_groups: int = 1
    ranks_groups_by_best: bool = False
    factor: float = 1.0


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each an MLP. Tensor parallelism gives whole experts to each rank."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: str
    layouts: tuple[ExpertLayout, ...]
    """The first layout that the checkpoint has is used."""
    routing: Routing = Routing()
    shared: MlpSpec | None = None
    """The shared experts, as one MLP that every token passes through."""
    shared_gate: str | None = None
    """The name of a projection that gives one sigmoid gate for the shared experts."""
    gated: bool = True
    weighs_inputs: bool = False
    """Whether a routing weight multiplies an expert's input instead of its result."""
    activation_limit: float = 1.0
    """This and `activation_slope` belong to the activation `clamped_swiglu`."""
    activation_slope: float = 1.0

    @property
    def up_width(self) -> int:
        return self.intermediate_size * (2 if self.gated else 1)

    def expert_parameters(self, hidden_size: int) -> int:
        return hidden_size * (self.up_width + self.intermediate_size)

    def num_parameters(self, hidden_size: int) -> int:
        shared = self.shared.num_parameters(hidden_size) if self.shared else 0
        return shared + self.num_experts * self.expert_parameters(hidden_size)

    def can_shard(self, tp_size: int) -> bool:
        return self.num_experts % tp_size == 0 and (self.shared is None or self.shared.can_shard(tp_size))

    def sharded(self, tp_size: int) -> Self:
        """Every rank routes among all experts, so their number stays."""
        return replace(self, shared=self.shared.sharded(tp_size) if self.shared else None)

    def check(self) -> None:
        routing = self.routing
        if not 0 < routing.num_chosen_groups <= routing.num_groups:
            raise ValueError(f"topk_group must be from 1 to n_group, which is {routing.num_groups}")
        group_size, remainder = divmod(self.num_experts, routing.num_groups)
        if routing.num_groups > 1 and (remainder or group_size < 2):
            raise ValueError(f"n_group must divide the {self.num_experts} experts into groups of at least 2")
        most = group_size * routing.num_chosen_groups
        if not 0 < self.top_k <= most:
            reason = ", given n_group and topk_group" if most < self.num_experts else ""
            raise ValueError(f"num_experts_per_tok must be from 1 to {most}{reason}")


ModuleSpec = AttentionSpec | CrossAttentionSpec | RecurrentSpec | MlpSpec | MoeSpec | PerLayerEmbeddingSpec | NgramSpec


def state_sizes(module: ModuleSpec) -> tuple[int, ...]:
    """Returns the number of float32 values in each part of the module's recurrent state."""
    return module.state_sizes if isinstance(module, AttentionSpec | RecurrentSpec | NgramSpec) else ()


@dataclass(frozen=True)
class Block:
    """A module whose result is added to the residual, with the names of the norms around it."""

    module: ModuleSpec
    input_norm: str | None = None
    output_norm: str | None = None
    """The norm of the module's result, before that is added."""
    residual_norm: str | None = None
    """The norm of the residual, after the addition."""
    residual_scale: str | None = None
    """A stored factor on the residual, after the addition."""
    joins_next: bool = False
    """Whether the normalized result is added to that of the next block instead, which reads the same residual."""
    joint_norm: str | None = None
    """The norm of the sum with the result of the block before, if that one has `joins_next`."""
    stream_gate: str | None = None
    """If the residual has several streams, this names the gate that takes the place of the norms."""


Layer = tuple[Block, ...]
"""Usually a block that mixes tokens, and then the feed-forward part."""
