"""Mixtures of experts. Tokens are sorted by expert, so each expert is one plain product over a run of rows."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import TILE_ROWS, helper
from headrace_kernels.cpu.pointers import Record, call, floats, ints, longs, row_address
from headrace_kernels.cpu.rowwise import TASK_ROWS, add_into, record_activation, scale_into

_ALL_ROWS = 2**40
_PIECES_PER_THREAD = 16


def _sort(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    """Finds where each expert's rows start, and the row of each token's choices."""
    starts = ints(args.starts)
    cursors = ints(scratch)
    chosen = ints(args.chosen)
    for expert in range(args.experts + 1):
        starts[expert] = 0
    for pair in range(end * args.choices):
        starts[chosen[pair] + 1] += 1
    for expert in range(args.experts):
        cursors[expert] = starts[expert]
        starts[expert + 1] += starts[expert]
    for pair in range(end * args.choices):
        ints(args.places)[pair] = cursors[chosen[pair]]
        cursors[chosen[pair]] += 1


def _scatter(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for pair in range(first * args.choices, end * args.choices):
        row = row_address(args.rows, ints(args.places)[pair])
        share = floats(args.shares)[pair] if args.weighs_inputs else np.float32(1)
        scale_into(row, row_address(args.x, pair // args.choices), args.width, share)


def _combine(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    for pair in range(first * args.choices, end * args.choices):
        out = row_address(args.out, pair // args.choices)
        row = row_address(args.rows, ints(args.places)[pair])
        if not args.accumulate and pair % args.choices == 0:
            for index in range(args.width):
                floats(out)[index] = 0
        if args.first <= ints(args.chosen)[pair] < args.end:
            add_into(out, row, args.width, np.float32(1) if args.weighs_inputs else floats(args.shares)[pair])


def _for_each_choice(args: Record, first: int, end: int, column: int, scratch: int) -> None:
    call(args.function, (args.arguments, first * args.choices, end * args.choices, column, scratch))


@helper
def _tiles_of(starts: int, expert: int) -> int:
    return (ints(starts)[expert + 1] - ints(starts)[expert] + TILE_ROWS - 1) // TILE_ROWS


def _for_each_expert(args: Record, first: int, end: int, piece: int, scratch: int) -> None:
    """Computes one of the equal pieces of all experts' work, so an expert that no token chose costs no task."""
    work = 0
    for expert in range(args.experts):
        work += _tiles_of(args.starts, expert) * args.panels
    low = work * piece // args.pieces
    high = work * (piece + 1) // args.pieces
    for expert in range(args.experts):
        tiles = _tiles_of(args.starts, expert)
        if tiles == 0:
            continue
        start = np.int64(ints(args.starts)[expert])
        stop = np.int64(ints(args.starts)[expert + 1])
        for panel in range(max((low + tiles - 1) // tiles, 0), min((high + tiles - 1) // tiles, args.panels)):
            call(args.function, (longs(args.arguments)[expert], start, stop, panel, scratch))
        low -= tiles * args.panels
        high -= tiles * args.panels


class ExpertsRecorder:
    """Records the calls of MoE layers, and owns the memory that they point to."""

    def __init__(self, batch: Batch, record_linear: Callable[[ops.Linear], list[Call]], threads: int) -> None:
        self._batch = batch
        self._pieces = threads * _PIECES_PER_THREAD
        self._record_linear = record_linear
        self._kept: list[object] = []

    def record(self, op: ops.Experts) -> list[Call]:
        chosen = op.route.chosen
        tokens = ops.Rows.TOKENS
        choices = op.route.chosen.shape[1]
        count = len(op.route.load)
        end = op.first + len(op.ups)
        starts, places = (torch.zeros(size, dtype=torch.int32) for size in (count + 1, chosen.numel()))
        self._kept += [starts, places]
        shared: dict[str, Argument] = {"places": places, "choices": choices, "chosen": chosen.view(-1)}
        moving: dict[str, Argument] = shared | {"x": op.x, "out": op.out, "rows": op.results, "width": op.x.shape[1]}
        moving |= {"shares": op.route.shares.view(-1), "weighs_inputs": op.weighs_inputs}
        held: dict[str, Argument] = {"first": op.first, "end": end, "accumulate": op.accumulate}
        activation = record_activation(op.activation, self._batch)
        return [
            record_call(
                _sort, shared | {"starts": starts, "experts": count}, tokens, _ALL_ROWS, scratch_bytes=4 * count
            ),
            record_call(_scatter, moving, tokens, TASK_ROWS),
            *self._products(op.results, op.activation.x, op.ups, op.up_biases, starts[op.first :], choices),
            self._repeated(activation, choices),
            *self._products(op.activation.out, op.results, op.downs, op.down_biases, starts[op.first :], choices),
            record_call(_combine, moving | held, tokens, TASK_ROWS),
        ]

    def _repeated(self, inner: Call, choices: int) -> Call:
        self._kept.append(inner)
        arguments = {"function": inner.function, "arguments": inner.arguments.ctypes.data, "choices": choices}
        return record_call(_for_each_choice, {**arguments}, inner.rows, max(inner.task_rows // choices, 1))

    def _products(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        weights: Sequence[ops.Weight],
        biases: torch.Tensor | None,
        starts: torch.Tensor,
        choices: int,
    ) -> list[Call]:
        each = [
            self._record_linear(ops.Linear(x, out, weight, None if biases is None else biases[index]))
            for index, weight in enumerate(weights)
        ]
        *preparations, products = zip(*each, strict=True)
        if weights[0].input_order is None:
            # All experts prepare their inputs in the same way.
            prepared = [self._repeated(calls[0], choices) for calls in preparations]
        else:
            prepared = [self._grouped(calls, starts) for calls in preparations]
        return [*prepared, self._grouped(products, starts)]

    def _grouped(self, calls: Sequence[Call], starts: torch.Tensor) -> Call:
        """Takes one call for each expert, and runs it on that expert's rows."""
        first = calls[0]
        table = torch.tensor([one.arguments.ctypes.data for one in calls])
        self._kept += [calls, table]
        arguments: dict[str, Argument] = {"function": first.function, "arguments": table, "starts": starts}
        arguments |= {"experts": len(calls), "panels": first.columns, "pieces": self._pieces}
        return record_call(_for_each_expert, arguments, first.rows, _ALL_ROWS, self._pieces, first.scratch_bytes)
