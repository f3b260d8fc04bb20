"""What a form of the kernels offers to models and to the runner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.ops import AdapterSlots, Op, Weight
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
    """If so, callers use NumPy on its buffers: a large torch call would wake threads that then spin beside them."""

    has_fp8 = True
    """Whether weights and KV may be in FP8."""

    kv_layout: str
    """Forms with the same one can read each other's blocks, and would have computed them alike."""

    earlier_kv_layout: str | None = None
    """The `kv_layout` under which release 0.1.0 stored this backend's blocks, if it was another."""

    span_rows = 64
    """Query rows (tokens times grouped heads) that attention takes at once."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the KV pool, and the most that weights keep
        self.activation_dtype = dtype

    @abstractmethod
    def build(self, calls: Sequence[Op], batch: Batch) -> Program: ...

    def close(self) -> None:  # noqa: B027 (most forms hold nothing but tensors)
        """Ends the form's threads. Its programs must not run afterwards."""

    def batch(self, limits: BatchLimits, group: int, num_kv_heads: int = 1) -> Batch:
        """`group` is the number of query heads that share one of the `num_kv_heads`."""
        return Batch(limits, self.device, span_tokens=max(1, self.span_rows // group))

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """What `pack` makes of a matrix that a checkpoint stores as `stored`."""
        return self.dtype

    def pack(self, matrix: torch.Tensor) -> Weight:
        """Takes [outputs, inputs]."""
        return Weight(matrix.to(self.device, self.dtype, copy=True).contiguous(), *matrix.shape)

    def pack_quantized(self, matrix: torch.Tensor, scheme: str) -> Weight:
        codes, scales = quantize(matrix.to(self.device), scheme)
        return Weight(codes.contiguous(), len(matrix), matrix.shape[1], scales)

    def pack_fp8(self, codes: torch.Tensor, steps: torch.Tensor) -> Weight:
        """Takes a checkpoint's own codes, with a step for each output. Needs `has_fp8`."""
        scales = torch.stack([steps, torch.zeros_like(steps)]).to(self.device, torch.float32)
        return Weight(codes.to(self.device).contiguous(), len(codes), codes.shape[1], scales)

    def stack(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Lays experts' matrices end to end, so that a kernel finds all from the first."""
        data = torch.stack([one.data for one in weights])
        scales = [one.scales for one in weights if one.scales is not None]
        stacked = torch.stack(scales) if scales else [None] * len(weights)
        return [replace(one, data=own, scales=steps) for one, own, steps in zip(weights, data, stacked, strict=True)]

    def pack_adapter(self, down: torch.Tensor, ups: Sequence[torch.Tensor]) -> torch.Tensor:
        """One site, on the host: [parts * rank, inputs], and [outputs, rank] for each part. 8 divides the rank."""
        return torch.cat([matrix.to(self.dtype).flatten() for matrix in (down, *ups)])

    def adapter_size(self, inputs: int, widths: Sequence[int], rank: int) -> int:
        """The length of what `pack_adapter` gives."""
        return rank * (len(widths) * inputs + sum(widths))

    def adapter_slots(self, slots: int, room: int, sites: int, max_rank: int) -> AdapterSlots:
        values = self.kv_pool(slots, BlockFormat((-(-room // 64) * 64,), self.dtype))
        return AdapterSlots(values, torch.zeros(slots, sites, 2, dtype=torch.int32, device=self.device), max_rank)

    def vector(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A bias or a norm's scale."""
        return values.to(self.device, dtype or self.activation_dtype, copy=True).contiguous()

    def buffer(self, rows: int, width: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(rows, width, dtype=dtype or self.activation_dtype, device=self.device)

    def block_format(self, layers: int, num_kv_heads: int, head_dim: int, int8: bool = False) -> BlockFormat:
        # All layers of a block lie together, so that one copy moves it.
        width = head_dim + int8 * torch.float32.itemsize
        return BlockFormat((layers, 2, num_kv_heads, BLOCK_TOKENS, width), torch.int8 if int8 else self.dtype)

    def kv_pool(self, num_blocks: int, block: BlockFormat) -> torch.Tensor:
        """Not cleared: no kernel lets a slot that was not written reach a result."""
        return torch.empty(num_blocks, *block.shape, dtype=block.dtype, device=self.device)
