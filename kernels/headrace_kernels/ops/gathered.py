"""Attention over single entries of the pool, for latents and for sparse attention."""

from dataclasses import dataclass

from torch import Tensor

from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.quantization import FP8


@dataclass(frozen=True)
class PagedRows:
    """A part of the KV pool in which each head of an entry is one plain row, so that any entries can be gathered.

    In 8 bits, a head of a block holds the codes of all its entries, and then a float32 scale for each.
    """

    blocks: Tensor
    """The shape is [blocks, heads, entries, width], and `Kernels.rows_format` gives all but the first."""
    block_table: Tensor
    fp8: bool = False

    @property
    def num_heads(self) -> int:
        return self.blocks.shape[1]

    @property
    def block_entries(self) -> int:
        return self.blocks.shape[2]

    @property
    def entry_tokens(self) -> int:
        """How many tokens an entry stands for."""
        return BLOCK_TOKENS // self.block_entries

    @property
    def is_scaled(self) -> bool:
        return not self.blocks.is_floating_point()

    @property
    def dim(self) -> int:
        return self.blocks.shape[3] - 4 * self.is_scaled

    @property
    def codes(self) -> Tensor:
        return self.blocks.view(FP8) if self.fp8 else self.blocks


@dataclass(frozen=True)
class Store:
    """Writes the view `x` of the shape [tokens, heads, dim] into the pool. Only an entry's last token writes it."""

    x: Tensor
    cache: PagedRows


INDEXED_TOKENS = 512
"""A backend holds the scores of `Index` for at most so many tokens at once."""


@dataclass(frozen=True)
class Index:
    """Chooses the positions that each token attends to, as the indexer of a sparse attention does.

    A token scores each complete entry that it can see by `sum(weights * relu(queries @ key))` over the heads. It takes
    the tokens of the best entries, and of equal ones the earliest. It also takes those after the last complete entry.
    """

    queries: Tensor
    """A view of the shape [tokens, heads, dim]."""
    weights: Tensor | None
    """The shape is [tokens, heads]. Without them, all heads count alike."""
    keys: PagedRows
    """These have one head, and are never in 8 bits. With draft trees, an entry must be one token."""
    budget: int
    """The number of entries to take."""
    out: Tensor
    """Each int32 row gets the number of positions, and then those in ascending order."""


@dataclass(frozen=True)
class GatheredAttention:
    """Causal attention over entries that are gathered from the pool. Tensors are views [tokens, heads, dim]."""

    queries: Tensor
    out: Tensor
    keys: PagedRows
    values: PagedRows
    scale: float
    latent_queries: Tensor | None = None
    """In latent attention, the values are latents that also act as keys, and these queries add their scores."""
    selection: Tensor | None = None
    """The result of `Index`, if tokens do not attend to all that they can see."""
    query_scales: Tensor | None = None
    """A float32 factor on the scores for each position of a query."""

    @property
    def group(self) -> int:
        return self.queries.shape[1] // self.keys.num_heads
