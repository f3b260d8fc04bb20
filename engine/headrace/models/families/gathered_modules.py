"""Describes the kinds of attention that gather single entries of the cache: latent attention and sparse attention."""

from dataclasses import dataclass

from headrace.models.families.modules import AttentionSpec, CacheShape


@dataclass(frozen=True)
class IndexerSpec:
    """A small attention of one key head, whose best scores choose the tokens that the real attention sees."""

    num_heads: int
    head_dim: int
    budget: int
    """The number of entries that a token chooses."""
    entry_tokens: int = 1
    """An entry's key is the mean of the keys of so many tokens."""
    has_interleaved_rope: bool = False

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape("index", 1, self.head_dim, self.entry_tokens)

    def check(self) -> None:
        if min(self.num_heads, self.head_dim, self.budget) < 1:
            raise ValueError("the indexer's heads, their size and its number of tokens must each be at least 1")


@dataclass(frozen=True, kw_only=True)
class GatheredAttentionSpec(AttentionSpec):
    """An attention that has neither a window nor sink tokens."""

    indexer: IndexerSpec | None = None

    @property
    def index_shapes(self) -> tuple[CacheShape, ...]:
        return (self.indexer.cache_shape,) if self.indexer else ()

    def check(self) -> None:
        super().check()
        if self.indexer:
            self.indexer.check()


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(GatheredAttentionSpec):
    """DeepSeek's multi-head latent attention. A token keeps one latent and one rotated key, which all heads share.

    `head_dim` counts a query's values, and `qkv_bias` applies to the projections that give latents.
    """

    rope_dim: int
    value_dim: int
    latent_dim: int
    query_latent_dim: int | None
    """The size of the latent that queries are made from, or None if one projection gives them."""
    index_source: int | None = None
    """The earlier layer whose indexer also chooses the tokens for this layer."""

    @property
    def plain_dim(self) -> int:
        """The number of a query's values that RoPE leaves alone. They come first."""
        return self.head_dim - self.rope_dim

    @property
    def cache_shapes(self) -> tuple[CacheShape, ...]:
        return CacheShape("rows", 1, self.rope_dim), CacheShape("rows", 1, self.latent_dim), *self.index_shapes

    @property
    def earlier_layer(self) -> int | None:
        return self.index_source

    def num_parameters(self, hidden_size: int) -> int:
        query_inputs = self.query_latent_dim or hidden_size
        shared = hidden_size * ((self.query_latent_dim or 0) + self.latent_dim + self.rope_dim)
        if self.indexer:
            shared += self.indexer.head_dim * (self.indexer.num_heads * query_inputs + hidden_size)
        by_head = query_inputs * self.head_dim + self.latent_dim * (self.plain_dim + self.value_dim)
        return shared + self.num_heads * (by_head + self.value_dim * hidden_size)

    def check(self) -> None:
        if min(self.plain_dim, self.rope_dim, self.value_dim, self.latent_dim) < 1 or self.rope_dim % 2:
            raise ValueError("the sizes of heads and latents must be at least 1, and qk_rope_head_dim must be even")
        if self.indexer:
            self.indexer.check()


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(GatheredAttentionSpec):
    """Qwen4's attention, which has gated queries, norms of the heads, and an indexer over groups of tokens."""

    indexer: IndexerSpec

    @property
    def cache_shapes(self) -> tuple[CacheShape, ...]:
        heads = CacheShape("rows", self.num_kv_heads, self.head_dim)
        return heads, heads, *self.index_shapes

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The state holds the indexer's keys of the latest tokens, of which the next mean is made."""
        return ((self.indexer.entry_tokens - 1) * self.indexer.head_dim,)

    def num_parameters(self, hidden_size: int) -> int:
        return super().num_parameters(hidden_size) + hidden_size * (self.indexer.num_heads + 1) * self.indexer.head_dim
