"""The fixed buffers that tell kernels which tokens a step holds and where their state lives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.links import RowLinks
from headrace_kernels.sampling import SETTINGS


class StepShape(NamedTuple):
    tokens: int
    spans: int
    outputs: int


@dataclass(frozen=True)
class BatchLimits:
    rows: int
    tokens: int
    length: int
    num_layer_groups: int = 1
    extra_outputs: int = 0
    """The rows of logits beyond one for each sequence, for drafts and for scoring prompts."""
    trees: bool = False
    """Whether a step may hold a draft with several branches."""
    max_encoder_len: int = 0
    """The most positions of an encoder's output that a row attends to."""

    @property
    def outputs(self) -> int:
        return self.rows + self.extra_outputs

    @property
    def encoder_tokens(self) -> int:
        """The most tokens in one pass of the encoder."""
        return max(self.tokens, self.max_encoder_len)


class Batch:
    """A sequence keeps one row of `tokens`, `block_tables` and `settings` while it runs.

    A step names each of its tokens by row and position, so kernels find ids and KV slots by themselves and a
    sampled id never has to visit the host before the next step. A span is a run of one sequence's tokens that
    attention handles as a unit.

    The nodes of a draft tree follow each other like any tokens. Bit i of a node's `tree_mask` hides the token i + 1
    before it, which is no ancestor. Its entry in `rope_positions` leaves those out. RoPE and the sampler's noise go by
    that entry.
    """

    def __init__(self, limits: BatchLimits, device: torch.device, span_tokens: int) -> None:
        self.limits = limits
        self.device = device
        self.span_tokens = span_tokens
        self.tokens = self._zeros(limits.rows, limits.length + 1)
        self.block_tables = self._zeros(limits.num_layer_groups, limits.rows, -(-limits.length // BLOCK_TOKENS))
        self.settings = self._zeros(limits.rows, SETTINGS.itemsize // 4)
        self.sampled = self._zeros(limits.tokens)
        self.cross_block_table = self._zeros(limits.rows, max(-(-limits.max_encoder_len // BLOCK_TOKENS), 1))
        self.lengths = self._zeros(limits.rows)
        self.adapter_slots = self._zeros(limits.rows)
        self._links: list[RowLinks] = [RowLinks()] * limits.rows
        self._host_lengths = np.zeros(limits.rows, np.int32)
        # One buffer, so that describing a step takes one copy. Compiled CUDA kernels assume 16-byte alignment.
        self._step = self._zeros(7, (limits.tokens + 4) // 4 * 4)
        self.token_rows, self.positions, self.span_starts, self.output_tokens, self.output_kept = self._step[:5]
        self.tree_mask, self.rope_positions = self._step[5:]
        # After a step has flushed the caches, each call into torch takes tens of microseconds. NumPy's take fewer.
        self._on_host = (self._step.numpy(), self.sampled.numpy()) if device.type == "cpu" else None
        self._decodes = np.zeros(self._step.shape, np.int32)
        self._decodes[2:4] = np.arange(self._step.shape[1])
        self._decodes[4] = 1

    def _zeros(self, *shape: int) -> torch.Tensor:
        if self.device.type == "cpu":
            # NumPy's zeros take memory only where they are written.
            return torch.from_numpy(np.zeros(shape, np.int32))
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def upload(self, values: ArrayLike, dtype: type = np.int32) -> torch.Tensor:
        """Copies host values to the device without waiting for it."""
        host = torch.from_numpy(np.array(values, dtype))
        # torch keeps a pinned buffer out of use until its copy is done.
        return host if self.device.type == "cpu" else host.pin_memory().to(self.device, non_blocking=True)

    def start_row(self, row: int, token_ids: ArrayLike, settings: NDArray[np.void]) -> None:
        self.write_tokens(row, 0, token_ids)
        self.write_settings(row, settings)

    def write_tokens(self, row: int, position: int, token_ids: ArrayLike) -> None:
        history = self.upload(token_ids)
        self.tokens[row, position : position + len(history)] = history

    def write_each(self, entries: ArrayLike) -> None:
        """Writes single tokens into rows. Each entry is (row, position, id)."""
        row, position, token_id = self.upload(entries, np.int64).T
        self.tokens[row, position] = token_id.int()

    def keep_sampled(self, count: int) -> None:
        """Appends the sampled ids to their rows, as the sampler would have, when another rank has sampled them."""
        tokens = self.output_tokens[:count].long()
        places = self.token_rows[tokens].long(), self.positions[tokens].long() + 1
        is_kept = self.output_kept[:count] != 0
        self.tokens[places] = torch.where(is_kept, self.sampled[:count].clamp(min=0), self.tokens[places])

    def write_settings(self, row: int, settings: NDArray[np.void]) -> None:
        self.settings[row] = self.upload(settings.reshape(1).view(np.int32))

    def link(self, row: int, links: RowLinks) -> None:
        if links != self._links[row]:
            self._links[row] = links
            self._host_lengths[row] = links.length
            self.adapter_slots[row], self.lengths[row] = self.upload(links[:2])
            self.cross_block_table[row, : len(links.source_blocks)] = self.upload(links.source_blocks)

    def assign_blocks(self, entries: ArrayLike) -> None:
        """Writes into the block tables. Each entry is (layer group, row, index in the table, block)."""
        group, row, index, block = self.upload(entries, np.int64).T
        self.block_tables[group, row, index] = block.int()

    def describe_step(
        self,
        rows: NDArray[np.int32],
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        samples: NDArray[np.bool_],
        num_outputs: NDArray[np.int32] | None = None,
        tree_mask: Mapping[int, int] | None = None,
        padded: StepShape | None = None,
    ) -> StepShape:
        """Sequence i computes `counts[i]` tokens from position `starts[i]`, and its last `num_outputs[i]` get logits.

        If `samples[i]`, what is sampled from the last of those joins its row. By default only that one gets logits.
        `tree_mask` is by token of the step. With `padded`, the step is filled up to that shape, which is returned.
        """
        ends = np.cumsum(counts)
        num_tokens = int(ends[-1])
        offsets = np.arange(num_tokens) - np.repeat(ends - counts, counts)
        span_starts = np.flatnonzero(offsets % self.span_tokens == 0)
        left = np.repeat(counts, counts) - offsets
        outputs = np.flatnonzero(left <= np.repeat(samples if num_outputs is None else num_outputs, counts))

        shape = padded or StepShape(num_tokens, len(span_starts), len(outputs))
        step = self._padding(shape)
        step[0, :num_tokens] = np.repeat(rows, counts)
        step[1, :num_tokens] = np.repeat(starts, counts) + offsets
        step[2, : len(span_starts)] = span_starts
        step[2, len(span_starts)] = num_tokens
        step[3, : len(outputs)] = outputs
        step[4, : len(outputs)] = (left <= np.repeat(samples, counts))[outputs]
        step[6] = step[1]
        for token, hidden in (tree_mask or {}).items():
            step[5, token] = hidden
            step[6, token] = step[1, token] - hidden.bit_count()
        self._write_step(step, shape, len(span_starts))
        return shape

    def describe_padding(self, shape: StepShape) -> None:
        """Describes a step of nothing but padding, for warming up."""
        self._write_step(self._padding(shape), shape, num_spans=0)

    def _padding(self, shape: StepShape) -> NDArray[np.int32]:
        """A token that pads a step is the first of the last row. It lies in no span, so attention leaves it out."""
        step = np.zeros((7, shape.tokens + 1), np.int32)
        step[0] = self.limits.rows - 1
        return step

    def describe_decodes(self, rows: Sequence[int], positions: Sequence[int]) -> StepShape:
        """A faster `describe_step`, for a step in which each sequence computes one token and samples the next."""
        count = len(rows)
        step = self._decodes
        step[0, :count] = rows
        step[1, :count] = positions
        step[6, :count] = step[1, :count]
        shape = StepShape(count, count, count)
        self._write_step(step[:, : count + 1], shape, count)
        return shape

    def _write_step(self, step: NDArray[np.int32], shape: StepShape, num_spans: int) -> None:
        """`num_spans` counts the step's own spans, where a padded `shape` gives only a bound."""
        if self._on_host:
            self._on_host[0][:, : step.shape[1]] = step
        else:
            self._step[:, : step.shape[1]] = self.upload(step)

    def read_sampled(self, count: int) -> NDArray[np.int32] | torch.Tensor:
        """Returns a copy of the sampled ids on the host.

        From a GPU, the copy is filled only once the step has ended.
        """
        return self._on_host[1][:count].copy() if self._on_host else self.sampled[:count].to("cpu", non_blocking=True)
