"""Writes what a step's media need into the forward pass's buffers: embeddings, positions and attention spans."""

import numpy as np

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.network import ForwardPass
from headrace.protocol.media import MropePositions
from headrace.runner.row_copier import RowCopier
from headrace.scheduling.step import StepInput
from headrace_kernels.batch import Batch


class MediaWriter:
    """What it writes for one step, it sets back to zero for the next. A step of text alone costs it nothing."""

    def __init__(self, spec: DecoderSpec, forward: ForwardPass, batch: Batch, row_copier: RowCopier) -> None:
        self._hidden_size = spec.hidden_size
        self._embedding_scale = spec.input_embedding_scale
        self._forward = forward
        self._batch = batch
        self._row_copier = row_copier
        self._host_tables = [table.values.cpu().numpy() for table in forward.rope_tables]
        self._max_delay = max((table.delay for table in forward.rope_tables), default=0)
        self._positions: dict[int, MropePositions] = {}
        self._num_deepstack_rows = 0
        self._num_written = {"rope_offsets": 0, "lookahead": 0}

    def write(self, step: StepInput) -> None:
        """It must precede the description of the step, which uploads the batch's tables."""
        if step.input_embeddings or self._num_deepstack_rows:
            self._write_embeddings(step)
        if self._positions or step.mrope_positions:
            for row, _ in step.links:
                self._positions.pop(row, None)
            self._positions.update(step.mrope_positions)
            self._replace("rope_offsets", self._rope_offsets(step))
        if step.bidirectional_spans or self._num_written["lookahead"]:
            lookahead = np.zeros(max((end for _, end in step.bidirectional_spans), default=0), np.int32)
            for start, end in step.bidirectional_spans:
                lookahead[start:end] = np.arange(end - start)[::-1]
            self._replace("lookahead", lookahead)

    def _replace(self, table: str, values: np.ndarray) -> None:
        padded = np.zeros(max(len(values), self._num_written[table]), np.int32)
        padded[: len(values)] = values
        self._num_written[table] = len(values)
        if len(padded):
            self._batch.tables.write(table, 0, padded)

    def _write_embeddings(self, step: StepInput) -> None:
        deepstack_inputs = self._forward.deepstack_inputs
        for buffer in deepstack_inputs:
            self._row_copier.clear(buffer, self._num_deepstack_rows)
        self._num_deepstack_rows = sum(step.counts) if deepstack_inputs and step.input_embeddings else 0
        width = self._hidden_size
        for tokens, rows in step.input_embeddings:
            embeddings = rows[:, :width] if self._embedding_scale == 1 else rows[:, :width] * self._embedding_scale
            self._row_copier.write(self._forward.inputs, tokens, embeddings)
            for buffer, start in zip(deepstack_inputs, range(width, rows.shape[1], width), strict=False):
                self._row_copier.write(buffer, tokens, rows[:, start : start + width])

    def _rope_offsets(self, step: StepInput) -> np.ndarray:
        """Text after the last image only shifts in the table. The tokens up to there get spare rows of their own."""
        length = self._batch.limits.length
        offsets = np.zeros(sum(step.counts), np.int32)
        end_token = 0
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            end_token += count
            positions = self._positions.get(row)
            if positions is None:
                continue
            if start >= len(positions) + self._max_delay and not step.tree_mask:
                offsets[end_token - count : end_token] = positions.delta
                continue
            tokens = np.arange(end_token - count, end_token)
            indices = np.arange(start, start + count)
            if step.tree_mask:
                indices -= np.array([step.tree_mask.get(token, 0).bit_count() for token in tokens.tolist()])
            offsets[tokens] = length + tokens - indices
            for table, host_table in zip(self._forward.rope_tables, self._host_tables, strict=True):
                rows = _rope_rows(host_table[:length], table.axes, table.delay, positions, indices)
                self._row_copier.write(table.values, length + tokens, rows)
        return offsets


def _rope_rows(
    table: np.ndarray, axes: tuple[int, ...], delay: int, positions: MropePositions, indices: np.ndarray
) -> np.ndarray:
    """Returns the row of a `RopeTable` for each of these indices into a sequence."""
    sources = np.maximum(indices - delay, 0)
    is_listed = sources < len(positions)
    places = np.repeat((sources + positions.delta)[:, None], len(axes), axis=1)
    if positions.axes is not None:
        places[is_listed] = positions.axes[sources[is_listed]][:, axes]
    rows: np.ndarray = np.take_along_axis(table, (places + delay) % len(table), axis=0)
    if positions.cos_sin is not None and positions.cos_sin.shape[1] == len(axes):  # A draft head's may be narrower.
        rows[is_listed] = positions.cos_sin[sources[is_listed]]
    return rows
