"""The fixed buffers that tell kernels which tokens a step holds and where their state lives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.links import RowLinks
from headrace_kernels.sampling import SETTINGS
from headrace_kernels.tables import Tables

_SETTINGS_WORDS = SETTINGS.itemsize // 4
_STEP_FIELDS = 7
_RUN_FIELDS = 3


class StepShape(NamedTuple):
    tokens: int
    spans: int
    outputs: int


class Run(NamedTuple):
    """One sequence's tokens in a step."""

    row: int
    first_token: int
    first_position: int
    length: int
    num_kept: int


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
    has_state: bool = False
    """Whether layers keep a recurrent state for each row."""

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

    Two tables have an entry for each token of a step, which is 0 except around images. RoPE reads the row of its table
    that lies `rope_offsets` past the token's position. Attention may let a token see `lookahead` tokens after itself.

    Recurrent layers take a sequence's tokens of a step as one run. A run from position 0 starts with a state of zeros.
    It leaves the row's state as it is after its first `run_kept` tokens, since the rest are a draft. Entries past the
    step's sequences have a length of 0.
    """

    def __init__(
        self,
        limits: BatchLimits,
        device: torch.device,
        span_tokens: int,
        own_tables: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        """`own_tables` has the shapes of a backend's further tables, which are uploaded together with these."""
        self.limits = limits
        self.device = device
        self.span_tokens = span_tokens
        self._table_width = -(-limits.length // BLOCK_TOKENS)
        self._cross_table_width = max(-(-limits.max_encoder_len // BLOCK_TOKENS), 1)
        # Each row of the step's table starts at a multiple of 16 bytes.
        step_width = (limits.tokens + 4) // 4 * 4
        shapes: dict[str, tuple[int, ...]] = {
            "tokens": (limits.rows, limits.length + 1),
            "block_tables": (limits.num_layer_groups, limits.rows, self._table_width),
            "settings": (limits.rows, _SETTINGS_WORDS),
            "sampled": (limits.tokens,),
            "cross_block_table": (limits.rows, self._cross_table_width),
            "lengths": (limits.rows,),
            "adapter_slots": (limits.rows,),
            "rope_offsets": (step_width,),
            "lookahead": (step_width,),
            "draft_sources": (step_width,),
            "step": (_STEP_FIELDS + _RUN_FIELDS * limits.has_state, step_width),
        }
        self.tables = Tables(device, shapes | dict(own_tables or {}))
        """Describing a step flushes the writes to these."""
        self.tokens = self.tables["tokens"]
        self.block_tables = self.tables["block_tables"]
        self.settings = self.tables["settings"]
        self.sampled = self.tables["sampled"]
        self.cross_block_table = self.tables["cross_block_table"]
        self.lengths = self.tables["lengths"]
        self.adapter_slots = self.tables["adapter_slots"]
        self.rope_offsets = self.tables["rope_offsets"]
        self.lookahead = self.tables["lookahead"]
        self.draft_sources = self.tables["draft_sources"]
        """For each token of a draft head's pass, the row of the hidden states that it starts from."""
        step = self.tables["step"]
        self.token_rows, self.positions, self.span_starts, self.output_tokens, self.output_kept = step[:5]
        self.tree_mask, self.rope_positions = step[5:_STEP_FIELDS]
        if limits.has_state:
            self.run_starts, self.run_lengths, self.run_kept = step[_STEP_FIELDS:]
        self._links: list[RowLinks] = [RowLinks()] * limits.rows
        self._host_lengths = np.zeros(limits.rows, np.int32)
        self._step_indices = np.arange(step.numel()).reshape(step.shape)
        self._decodes = np.zeros(step.shape, np.int32)
        self._decodes[2:4] = np.arange(step_width)
        self._decodes[4] = 1
        if limits.has_state:
            self._decodes[7] = np.arange(step_width)
            self._decodes[8:] = 1

    def upload(self, values: ArrayLike, dtype: type = np.int32) -> torch.Tensor:
        """Copies host values to the device without waiting for it."""
        host = torch.from_numpy(np.array(values, dtype))
        # torch keeps a pinned buffer out of use until its copy is done.
        return host if self.device.type == "cpu" else host.pin_memory().to(self.device, non_blocking=True)

    def start_row(self, row: int, token_ids: ArrayLike, settings: NDArray[np.void]) -> None:
        self.write_tokens(row, 0, token_ids)
        self.write_settings(row, settings)

    def write_tokens(self, row: int, position: int, token_ids: ArrayLike) -> None:
        self.tables.write("tokens", row * (self.limits.length + 1) + position, token_ids)

    def write_each(self, entries: ArrayLike) -> None:
        """Writes single tokens into rows, where later writes may replace them. Each entry is (row, position, id)."""
        row, position, token_id = np.array(entries, np.int64).T
        self.tables.scatter("tokens", row * (self.limits.length + 1) + position, token_id)
        self.tables.flush()

    def keep_sampled(self, count: int, shift: int = 0) -> None:
        """Appends the sampled ids to their rows, as the sampler would have, when another rank has sampled them."""
        tokens = self.output_tokens[:count].long()
        is_kept = self.output_kept[:count] != 0
        # The other outputs, which may repeat a kept one's token, go to a position that no step computes.
        positions = torch.where(is_kept, self.positions[tokens].long() + 1 + shift, self.limits.length)
        self.tokens[self.token_rows[tokens].long(), positions] = self.sampled[:count].clamp(min=0)

    def write_settings(self, row: int, settings: NDArray[np.void]) -> None:
        self.tables.write("settings", row * _SETTINGS_WORDS, settings.reshape(1).view(np.int32))

    def link(self, row: int, links: RowLinks) -> None:
        if links != self._links[row]:
            self._links[row] = links
            self._host_lengths[row] = links.length
            self.tables.write("adapter_slots", row, links.adapter_slot)
            self.tables.write("lengths", row, links.length)
            self.tables.write("cross_block_table", row * self._cross_table_width, links.source_blocks)

    def assign_blocks(self, entries: Sequence[tuple[int, int, int, int]]) -> None:
        """Writes into the block tables. Each entry is (layer group, row, index in the table, block)."""
        num_rows = self.limits.rows
        indices = [(group * num_rows + row) * self._table_width + index for group, row, index, _ in entries]
        self.tables.scatter("block_tables", np.array(indices), np.array([entry[3] for entry in entries]))

    def describe_step(
        self,
        rows: NDArray[np.int32],
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        samples: NDArray[np.bool_] | NDArray[np.int32],
        num_outputs: NDArray[np.int32] | None = None,
        tree_mask: Mapping[int, int] | None = None,
        padded: StepShape | None = None,
        draft_lengths: Mapping[int, int] | None = None,
    ) -> StepShape:
        """Sequence i computes `counts[i]` tokens from position `starts[i]`, and its last `num_outputs[i]` get logits.

        What is sampled from the last `samples[i]` of those joins its row. By default only these get logits.
        `tree_mask` is by token of the step, and `draft_lengths` by sequence. With `padded`, the step is filled up to
        that shape, which is returned.
        """
        ends = counts.cumsum()
        num_tokens = int(ends[-1])
        tokens = np.arange(num_tokens)
        owners = np.arange(len(counts)).repeat(counts)
        offsets = tokens - (ends - counts)[owners]
        (span_starts,) = (offsets % self.span_tokens == 0).nonzero()
        left = ends[owners] - tokens
        (outputs,) = (left <= (samples if num_outputs is None else num_outputs)[owners]).nonzero()

        shape = padded or StepShape(num_tokens, len(span_starts), len(outputs))
        step = self._padding(shape)
        step[0, :num_tokens] = rows[owners]
        step[1, :num_tokens] = starts[owners] + offsets
        step[2, : len(span_starts)] = span_starts
        step[2, len(span_starts)] = num_tokens
        step[3, : len(outputs)] = outputs
        step[4, : len(outputs)] = (left <= samples[owners])[outputs]
        step[6] = step[1]
        for token, hidden in (tree_mask or {}).items():
            step[5, token] = hidden
            step[6, token] = step[1, token] - hidden.bit_count()
        if self.limits.has_state:
            step[7, : len(counts)] = ends - counts
            step[8:, : len(counts)] = counts
            for sequence, length in (draft_lengths or {}).items():
                step[9, sequence] -= length
        self._write_step(step, shape, len(span_starts))
        return shape

    def describe_padding(self, shape: StepShape) -> None:
        """Describes a step of nothing but padding, for warming up."""
        self._write_step(self._padding(shape), shape, num_spans=0)

    def _padding(self, shape: StepShape) -> NDArray[np.int32]:
        """A token that pads a step is the first of the last row. It lies in no span, so attention leaves it out."""
        step = np.zeros((len(self._decodes), max(shape.tokens, shape.outputs) + 1), np.int32)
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
        self.tables.scatter("step", self._step_indices[:, : step.shape[1]].ravel(), step.ravel())
        self.tables.flush()

    def read_runs(self, shape: StepShape) -> Iterator[Run]:
        """Reads the step's runs back from the device, for code that computes them one by one on the host."""
        fields = (field[: shape.spans].tolist() for field in (self.run_starts, self.run_lengths, self.run_kept))
        for token, length, num_kept in zip(*fields, strict=True):
            if length:
                yield Run(int(self.token_rows[token]), token, int(self.positions[token]), length, num_kept)

    def read_sampled(self, count: int) -> NDArray[np.int32]:
        """Returns a copy of the sampled ids on the host. From a GPU, it is filled only once the step has ended."""
        return self.tables.read("sampled", 0, count)
