"""The CPU backend, which packs weights for this processor and records kernel calls for its team of threads."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.cpu import (
    adapter_extras,
    adapters,
    attention,
    embedding,
    experts,
    gates,
    gathered_attention,
    indexer,
    kv_write,
    linear,
    paged_rows,
    recurrent,
    routing,
    rowwise,
    sampler,
    scoring,
)
from headrace_kernels.cpu.allocation import Arena, lazy_zeros
from headrace_kernels.cpu.calls import Call
from headrace_kernels.cpu.code_panels import as_code_panels
from headrace_kernels.cpu.compact import ROUND_ROWS, compacted
from headrace_kernels.cpu.jit import HAS_AMX, HAS_VNNI, LANES, MULTIPLIES_PAIRS
from headrace_kernels.cpu.panels import ROUNDING_COMPACT, as_pairs, as_panels, padded
from headrace_kernels.cpu.quads import as_quads
from headrace_kernels.cpu.team import Team, TeamProgram
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.interface import BlockFormat, Kernels, Program
from headrace_kernels.quantization import quantize

_CHECKED_ROWS = 1024
"""A matrix is checked in pieces of so many rows, so that one which needs float32 is known at once."""

_RECORDERS: dict[type, Callable[[Any, Batch], Call]] = {
    ops.Embed: embedding.record_embed,
    ops.Gather: rowwise.record_gather,
    ops.Norm: rowwise.record_norm,
    ops.Pool: rowwise.record_pool,
    ops.Adapt: adapters.record_adapt,
    ops.AdaptHeads: adapter_extras.record_adapt_heads,
    ops.Rescale: adapter_extras.record_rescale,
    ops.SavedHead: adapter_extras.record_saved_head,
    ops.Route: routing.record_route,
    ops.MeanSquares: kv_write.record_mean_squares,
    ops.RopeWrite: kv_write.record_rope_write,
    ops.Attention: attention.record_attention,
    ops.Select: gates.record_select,
    ops.NormRope: kv_write.record_norm_rope,
    ops.Store: paged_rows.record_store,
    ops.Index: indexer.record_index,
    ops.GatheredAttention: gathered_attention.record_gathered_attention,
    ops.HeadLinear: linear.record_head_linear,
    ops.EmbedNgrams: embedding.record_embed_ngrams,
    ops.Multiply: gates.record_multiply,
    ops.Match: gates.record_match,
    ops.GatedNorm: gates.record_gated_norm,
    ops.CausalConv: recurrent.record_causal_conv,
    ops.Recurrence: recurrent.record_recurrence,
    ops.Activation: rowwise.record_activation,
    ops.Sample: sampler.record_sample,
    ops.Mask: sampler.record_mask,
    ops.Score: scoring.record_score,
}


class _Stretches(Program):
    def __init__(self, stretches: Sequence[Program | ops.Exchange]) -> None:
        self._stretches = stretches

    def run(self, shape: StepShape) -> None:
        for stretch in self._stretches:
            stretch.run(shape)


def _kv_layouts(dtype: torch.dtype) -> tuple[str, str | None]:
    """The name of this processor's arithmetic, and the name that release 0.1.0 gave it, if that was another.

    That release gave one name to processors with AMX and to the like of them without, though they round bfloat16
    differently. Its blocks do not say which kind wrote them, so both kinds read that name and neither writes it.
    """
    layout = f"cpu, {LANES} lanes"
    if MULTIPLIES_PAIRS:
        layout += ", pairs"
    if HAS_VNNI:
        layout += ", VNNI"
    amx_would_apply = dtype == torch.bfloat16 and LANES == 16 and HAS_VNNI and not MULTIPLIES_PAIRS
    if not amx_would_apply:
        return layout, None
    return layout + (", AMX" if HAS_AMX else ", no AMX"), layout


class CpuKernels(Kernels):
    """Activations and sums are float32, whatever the weights and the KV pool are. In pairs or on AMX, a product
    first rounds its inputs to bfloat16, as a GPU's does. With int8 weights, it rounds them to int8. With other
    quantized weights it does so too, unless the dtype is float32 or the codes are FP8.
    """

    has_own_threads = True
    span_rows = 48
    has_fp8 = False

    def __init__(self, dtype: torch.dtype, threads: int, cores: Sequence[Collection[int]] = ()) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.kv_layout, self.earlier_kv_layout = _kv_layouts(dtype)
        self._team = Team(threads, cores)
        self._arena = Arena()

    def build(self, calls: Sequence[ops.Op], batch: Batch) -> Program:
        rounded = functools.cache(self.buffer)
        record_linear = functools.partial(linear.record_linear, rounded=rounded, is_exact=self.dtype == torch.float32)
        mixtures = experts.ExpertsRecorder(batch, record_linear, self._team.threads)
        stretches = list[Program | ops.Exchange]()

        def record(call: ops.Op) -> list[Call]:
            if isinstance(call, ops.Linear):
                return record_linear(call)
            return mixtures.record(call) if isinstance(call, ops.Experts) else [_RECORDERS[type(call)](call, batch)]

        for is_break, run in itertools.groupby(calls, lambda call: isinstance(call, ops.Exchange)):
            if is_break:
                stretches += cast("Iterable[ops.Exchange]", run)
            else:
                recorded = [part for call in run for part in record(call)]
                stretches.append(TeamProgram(self._team, recorded, keep_alive=(calls, batch, rounded, mixtures)))
        return stretches[0] if len(stretches) == 1 and isinstance(stretches[0], Program) else _Stretches(stretches)

    def close(self) -> None:
        self._team.close()

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        # Widening in registers is exact, so 16-bit weights can stay small under float32.
        return stored if self.dtype == torch.float32 else self.dtype

    def narrowed(self, matrix: torch.Tensor) -> torch.Tensor:
        # Many float32 checkpoints, such as Whisper's, were trained in 16 bits.
        if self.weight_dtype(matrix.dtype) == torch.float32:
            for dtype in (torch.bfloat16, torch.float16):
                if all(torch.equal(rows.to(dtype).to(rows.dtype), rows) for rows in matrix.split(_CHECKED_ROWS)):
                    return matrix.to(dtype)
        return matrix

    def pack(self, matrix: torch.Tensor) -> ops.Weight:
        stored = matrix.to(self.weight_dtype(matrix.dtype))
        if MULTIPLIES_PAIRS and self.dtype == torch.bfloat16:
            return self._keep(as_panels(as_pairs(stored)), matrix)
        if stored.dtype == torch.bfloat16 and matrix.shape[1] % ROUND_ROWS == 0:
            mark = ROUNDING_COMPACT if self.dtype == torch.bfloat16 else torch.int16
            return self._keep(compacted(as_panels(stored)).view(mark), matrix)
        return self._keep(as_panels(stored), matrix)

    def pack_quantized(self, matrix: torch.Tensor, scheme: str) -> ops.Weight:
        return self._keep(as_panels(as_quads(*quantize(matrix, scheme))).view(torch.uint32), matrix)

    def pack_codes(self, matrix: QuantizedMatrix) -> ops.Weight:
        panels = as_code_panels(matrix)
        data = self._arena.zeros(panels.shape, panels.dtype).copy_(panels)
        order = None if matrix.input_order is None else matrix.padded(len(matrix), matrix.depth).input_order
        return ops.Weight(data, *matrix.shape, format=matrix.format, input_order=order)

    def _keep(self, packed: torch.Tensor, matrix: torch.Tensor) -> ops.Weight:
        return ops.Weight(self._arena.zeros(packed.shape, packed.dtype).copy_(packed), *matrix.shape)

    def stack(self, weights: Sequence[ops.Weight]) -> Sequence[ops.Weight]:
        return weights

    def pack_heads(self, matrices: torch.Tensor) -> torch.Tensor:
        packed = torch.stack([as_panels(matrix) for matrix in matrices.to(self.weight_dtype(matrices.dtype))])
        return self._arena.zeros(packed.shape, packed.dtype).copy_(packed)

    def pack_adapter(self, down: torch.Tensor, ups: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([as_panels(matrix.to(self.dtype)).flatten() for matrix in (down, *ups)])

    def adapter_size(self, inputs: int, widths: Sequence[int], rank: int) -> int:
        return padded(len(widths) * rank) * inputs + sum(map(padded, widths)) * rank

    def vector(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        # A product reads its bias a whole panel at a time.
        room = torch.zeros(padded(values.numel()), dtype=torch.float32)
        return room[: values.numel()].view(values.shape).copy_(values)

    def buffer(self, rows: int, width: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        # A product writes whole panels. One more cache line keeps a tile's rows out of each other's cache sets.
        return lazy_zeros([rows, padded(width) + 16], torch.float32)[:, :width]

    def block_format(self, layers: int, num_kv_heads: int, head_dim: int, int8: bool = False) -> BlockFormat:
        return super().block_format(layers, num_kv_heads, padded(head_dim), int8)

    def kv_pool(self, num_blocks: int, block: BlockFormat) -> torch.Tensor:
        return lazy_zeros([num_blocks, *block.shape], block.dtype)
