"""One backend's batch and random buffers, on which its kernels are checked."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.formats import Format, QuantizedMatrix, Table
from headrace_kernels.interface import BlockFormat, Kernels
from headrace_kernels.links import RowLinks
from headrace_kernels.sampling import SETTINGS, seed_keys

_SAMPLING_CASES: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_k": 20},
    {"top_p": 0.4},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 50, "top_p": 0.8},
    {"temperature": 0, "repetition_penalty": 9, "presence_penalty": -4, "frequency_penalty": -6, "counted_from": 3},
]
LIMITS = BatchLimits(rows=len(_SAMPLING_CASES), tokens=160, length=160, has_state=True)
FIRST_STEP = [70, 33, 1, 31, 8, 9]
"""The length of each row's prompt."""


@dataclass(frozen=True)
class Sizes:
    hidden: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocabulary: int
    latent_dim: int = 40


class StoredAs(NamedTuple):
    format: Format
    is_reordered: bool = False


class Trial:
    """Holds one backend's buffers. Trials with the same sizes and dtype hold the same values."""

    def __init__(self, kernels: Kernels, sizes: Sizes, trees: bool = False) -> None:
        self.kernels = kernels
        self.sizes = sizes
        limits = dataclasses.replace(LIMITS, trees=trees)
        self.batch = kernels.batch(limits, sizes.num_heads // sizes.num_kv_heads, sizes.num_kv_heads)
        self._generator = torch.Generator().manual_seed(0)
        self._inputs: list[tuple[torch.Tensor, float, bool]] = []
        """The buffers to fill before each step, with the spread of their values and whether those are whole."""
        blocks_per_row = LIMITS.length // BLOCK_TOKENS
        blocks = torch.randperm(LIMITS.rows * blocks_per_row, generator=self._generator).tolist()
        self.batch.assign_blocks([(0, *divmod(place, blocks_per_row), block) for place, block in enumerate(blocks)])
        for row, case in enumerate(_SAMPLING_CASES):
            settings = np.zeros((), SETTINGS)
            for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | case).items():
                settings[name] = value
            settings["key_low"], settings["key_high"] = seed_keys(row)
            history = torch.randint(min(sizes.vocabulary, 90), [LIMITS.length], generator=self._generator)
            self.batch.start_row(row, history.numpy(), settings)
            self.batch.link(row, RowLinks(adapter_slot=row % 4, length=FIRST_STEP[row]))

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.kernels.dtype)

    def vector(self, *shape: int) -> torch.Tensor:
        return self.kernels.vector(self.random(*shape))

    def weight(self, outputs: int, inputs: int, scheme: str | StoredAs | None = None) -> ops.Weight:
        if isinstance(scheme, StoredAs):
            return self.kernels.pack_codes(self._quantized(outputs, inputs, scheme))
        matrix = self.random(outputs, inputs, scale=inputs**-0.5)
        return self.kernels.pack_quantized(matrix, scheme) if scheme else self.kernels.pack(matrix)

    def _quantized(self, outputs: int, inputs: int, stored_as: StoredAs) -> QuantizedMatrix:
        """Returns random codes and tables, whose weights have about the size of a plain matrix's."""
        format = stored_as.format
        codes = torch.randint(2**format.bits, (outputs, inputs), generator=self._generator, dtype=torch.uint8)
        if format.kind == "fp8":
            codes &= 0xBF  # This leaves out NaN, and keeps the levels under 2.
        unit = inputs**-0.5 * (2.0 ** (1 - format.bits) if format.kind == "int" else 0.3)
        sizes = {"scales": unit, "offsets": inputs**-0.5, "zero_points": 2.0 ** (format.bits - 3)}
        for name in ("scales", "offsets"):
            if any(table.name == f"block_{name}" for table in format.tables):
                sizes |= {name: 30.0, f"block_{name}": sizes[name] / 30}
        tables = {}
        for table in format.tables:
            values = torch.rand(outputs, table.num_entries(inputs), generator=self._generator) * 3 - 1.5
            tables[table.name] = Table((values * sizes[table.name]).to(table.dtype), table.span)
        order = torch.randperm(inputs, generator=self._generator).int() if stored_as.is_reordered else None
        return QuantizedMatrix(codes, format.bits, tables, format.zero, format.kind, order)

    def buffer(
        self, width: int, rows: int = LIMITS.tokens, dtype: torch.dtype | None = None, is_whole: bool = False
    ) -> torch.Tensor:
        """Returns a buffer that is filled anew for every step."""
        buffer = self.kernels.buffer(rows, width, dtype)
        self._inputs.append((buffer, 3.0 if dtype else 1.0, is_whole))
        return buffer

    def heads(self, num_heads: int, dim: int, is_whole: bool = False) -> torch.Tensor:
        """Returns a `buffer` as a view whose heads lie apart."""
        return self.buffer(num_heads * (dim + 8), is_whole=is_whole).unflatten(1, (num_heads, -1))[..., 8:]

    def fill_buffers(self) -> None:
        for buffer, scale, is_whole in self._inputs:
            values = self.random(*buffer.shape, scale=scale)
            buffer.copy_(values.round() if is_whole else values)

    def rotation(self, rotary_dim: int) -> torch.Tensor:
        angles = self.random(LIMITS.length, rotary_dim // 2).float()
        angles[0] = 0
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(self.kernels.device)

    def state(self, size: int) -> torch.Tensor:
        """Returns a recurrent state for each row. It starts as NaN, which a sequence's first token must not see."""
        return torch.full((LIMITS.rows, size + 16), torch.nan, device=self.kernels.device)[:, 16:]

    def paged_kv(self, scheme: str | None) -> ops.PagedKV:
        block = self.kernels.block_format(2, self.sizes.num_kv_heads, self.sizes.head_dim, scheme is not None)
        pool = self._pool(block)
        heads = self.sizes.num_heads, self.sizes.head_dim
        return ops.PagedKV(pool[:, 1], self.batch.block_tables[0], *heads, fp8=scheme == "fp8")

    def paged_rows(self, num_heads: int, dim: int, scheme: str | None = None, entry_tokens: int = 1) -> ops.PagedRows:
        pool = self._pool(self.kernels.rows_format(num_heads, dim, scheme is not None, entry_tokens))
        return ops.PagedRows(pool, self.batch.block_tables[0], fp8=scheme == "fp8")

    def _pool(self, block: BlockFormat) -> torch.Tensor:
        pool = self.kernels.kv_pool(self.batch.block_tables.numel(), block)
        # These bytes are a NaN in every floating-point type.
        pool.view(torch.int8).fill_(-1)
        return pool


Check = Callable[[Trial], list[ops.Op]]
