"""What a kernel backend offers to models and to the model runner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.rows import as_rows
from headrace_kernels.ops import AdapterSlots, Op, SavedTables, Weight
from headrace_kernels.quantization import quantize


@dataclass(frozen=True)
class BlockFormat:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Program(ABC):
    """A list of kernel calls, ready to run for whatever step its batch describes."""

    @abstractmethod
    def run(self, shape: StepShape) -> None: ...

    def tune(self) -> None:  # noqa: B027 (most backends have nothing to choose)
        """Times the ways to run its calls, and keeps the fastest. Call it before any step is captured."""

    def capture(self, shape: StepShape) -> None:
        """Prepares for a shape that will recur, and may run the step that the batch describes to do so."""
        self.run(shape)


class Kernels(ABC):
    """Allocates tensors in the layouts that its kernels want, and builds programs over them."""

    replays_shapes = False
    """Whether small steps should be padded to a few captured shapes."""

    compiles_by_shape = False
    """Whether a step of a new size may compile kernels, so that warming up must try every size."""

    has_own_threads = False
    """Whether the backend has a thread pool.

    Callers then use NumPy on its buffers, since a large torch call would wake threads that spin beside that pool.
    """

    has_fp8 = True
    """Whether weights and KV may be in FP8."""

    kv_layout: str
    """Backends with the same layout name can read each other's KV blocks, and would have computed them alike."""

    earlier_kv_layout: str | None = None
    """The `kv_layout` under which release 0.1.0 stored this backend's blocks, if it was another."""

    span_rows = 64
    """How many query rows, which are tokens times grouped heads, attention takes at once."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        """The dtype of the KV pool, which is also the widest that weights keep."""
        self.activation_dtype = dtype

    @abstractmethod
    def build(self, calls: Sequence[Op], batch: Batch) -> Program: ...

    def close(self) -> None:  # noqa: B027 (most backends hold nothing but tensors)
        """Ends the backend's threads. Its programs must not run afterwards."""

    def batch(self, limits: BatchLimits, group: int, num_kv_heads: int = 1) -> Batch:
        """Allocates the buffers that describe a step. `group` is the number of query heads that share a KV head."""
        return Batch(limits, self.device, span_tokens=max(1, self.span_rows // group))

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Returns the dtype that `pack` gives to a matrix which a checkpoint stores as `stored`."""
        return self.dtype

    def narrowed(self, matrix: torch.Tensor) -> torch.Tensor:
        """Returns the same values in a smaller dtype, if they fit one that `pack` would keep."""
        return matrix

    def pack(self, matrix: torch.Tensor) -> Weight:
        """Lays out a matrix of the shape [outputs, inputs] for this backend's products."""
        return Weight(matrix.to(self.device, self.dtype, copy=True).contiguous(), *matrix.shape)

    def pack_quantized(self, matrix: torch.Tensor, scheme: str) -> Weight:
        codes, scales = quantize(matrix.to(self.device), scheme)
        return Weight(codes.contiguous(), len(matrix), matrix.shape[1], scales)

    def pack_codes(self, matrix: QuantizedMatrix) -> Weight:
        """Packs a quantized matrix as it is, so that no weight changes."""
        padded = matrix.padded(len(matrix), matrix.depth)
        order = None if padded.input_order is None else padded.input_order.to(self.device)
        return Weight(as_rows(padded).to(self.device), *matrix.shape, format=matrix.format, input_order=order)

    def pack_fp8(self, codes: torch.Tensor, output_scales: torch.Tensor) -> Weight:
        """Packs a checkpoint's own FP8 codes, with a scale for each output. It needs `has_fp8`."""
        scales = torch.stack([output_scales, torch.zeros_like(output_scales)]).to(self.device, torch.float32)
        return Weight(codes.to(self.device).contiguous(), len(codes), codes.shape[1], scales)

    def stack(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Lays experts' matrices end to end, so that a kernel finds all from the first."""
        for name in ("data", "scales", "input_order"):
            if getattr(weights[0], name) is not None:
                stacked: Any = torch.stack([getattr(weight, name) for weight in weights])
                weights = [replace(weight, **{name: own}) for weight, own in zip(weights, stacked, strict=True)]
        return weights

    def pack_heads(self, matrices: torch.Tensor) -> torch.Tensor:
        """Lays out the matrices of `ops.HeadLinear`, which come in the shape [heads, outputs, inputs]."""
        return matrices.to(self.device, self.dtype, copy=True).contiguous()

    def pack_adapter(self, down: torch.Tensor, ups: Sequence[torch.Tensor]) -> torch.Tensor:
        """Packs one site of a LoRA adapter on the host.

        `down` has the shape [parts * rank, inputs], and each of `ups` has [outputs, rank]. The rank is a multiple of 8.
        """
        return torch.cat([matrix.to(self.dtype).flatten() for matrix in (down, *ups)])

    def adapter_size(self, inputs: int, widths: Sequence[int], rank: int) -> int:
        """Returns the length of what `pack_adapter` gives for such a site."""
        return rank * (len(widths) * inputs + sum(widths))

    def adapter_slots(self, slots: int, room: int, sites: int, max_rank: int) -> AdapterSlots:
        values = self.kv_pool(slots, BlockFormat((-(-room // 64) * 64,), self.dtype))
        return AdapterSlots(values, torch.zeros(slots, sites, 2, dtype=torch.int32, device=self.device), max_rank)

    def saved_tables(self, slots: int, max_rows: int, width: int) -> SavedTables:
        values = self.kv_pool(slots, BlockFormat((max_rows, width), self.dtype))
        return SavedTables(values, torch.zeros(slots, dtype=torch.int32, device=self.device))

    def vector(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Puts a bias or a norm's scale on the device."""
        return values.to(self.device, dtype or self.activation_dtype, copy=True).contiguous()

    def buffer(self, rows: int, width: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(rows, width, dtype=dtype or self.activation_dtype, device=self.device)

    def block_format(self, layers: int, num_kv_heads: int, head_dim: int, int8: bool = False) -> BlockFormat:
        # All layers of a block lie together, so that one copy moves it.
        width = head_dim + int8 * torch.float32.itemsize
        return BlockFormat((layers, 2, num_kv_heads, BLOCK_TOKENS, width), torch.int8 if int8 else self.dtype)

    def rows_format(self, num_heads: int, dim: int, int8: bool = False, entry_tokens: int = 1) -> BlockFormat:
        """Returns the part of a block that one `ops.PagedRows` takes."""
        width = dim + int8 * torch.float32.itemsize
        return BlockFormat((num_heads, BLOCK_TOKENS // entry_tokens, width), torch.int8 if int8 else self.dtype)

    def kv_pool(self, num_blocks: int, block: BlockFormat) -> torch.Tensor:
        """Allocates the KV pool without clearing it, since no kernel lets an unwritten slot reach a result."""
        return torch.empty(num_blocks, *block.shape, dtype=block.dtype, device=self.device)
