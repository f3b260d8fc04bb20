"""A step as plain data: all that a runner is told, and all that it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from headrace.kv.manager import NULL_BLOCK, SequenceBlocks
from headrace.kv.pages import BlockTransfers
from headrace.protocol.request import EngineRequest, SamplingParams
from headrace_kernels.links import RowLinks


@dataclass(frozen=True, slots=True)
class RowSettings:
    row: int
    sampling: SamplingParams
    prompt_length: int
    sequence_index: int = 0


@dataclass(frozen=True, slots=True)
class Ban:
    token_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Mask:
    banned: np.ndarray
    """A flag for each id."""


@dataclass(frozen=True, slots=True)
class Bias:
    token_ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, slots=True)
class Process:
    name: str
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class BanUnlessLikeliest:
    """Leaves a token open only if it is the model's own first choice, so that a later mask cannot push it there."""

    token_id: int


@dataclass(frozen=True, slots=True)
class Redirect:
    """Bans the sources, and raises the target's logit to the highest of theirs."""

    sources: Sequence[int]
    target: int


LogitsEdit = Ban | Mask | Bias | Process | BanUnlessLikeliest | Redirect


@dataclass(slots=True)
class StepInput:
    """Outputs are numbered through the step, in the order of the sequences."""

    settings: list[RowSettings] = field(default_factory=list)
    token_writes: list[tuple[int, int, list[int]]] = field(default_factory=list)
    """(row, position, ids)"""
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target). All are read before any is written."""
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    """(layer group, row, index in the table, block)"""
    # Sequence i computes counts[i] tokens from position starts[i], and the last outputs[i] of them get logits.
    # If samples[i], what is sampled from the very last joins its row.
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)
    tree_mask: dict[int, int] = field(default_factory=dict)
    """For the tokens of the step that lie on a draft's later branches: which of those before them to hide."""
    edits: list[tuple[int, LogitsEdit]] = field(default_factory=list)
    # The outputs whose rows the host wants: as the model gave them, after edits and penalties, and before the head.
    raw: list[int] = field(default_factory=list)
    processed: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    reads_routes: bool = False
    links: list[tuple[int, RowLinks]] = field(default_factory=list)
    has_adapters: bool = False
    input_embeddings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Tokens of the step whose ids are past the vocabulary, and their embeddings."""
    encoder_inputs: list[tuple[EngineRequest, RowLinks]] = field(default_factory=list)
    """For the encoder, before the forward pass."""
    transfers: BlockTransfers = field(default_factory=BlockTransfers)
    """A step may consist of these alone."""

    def map_blocks(self, row: int, blocks: SequenceBlocks, first: int = 0) -> None:
        for index in range(first, len(blocks)):
            places = enumerate(table[index] for table in blocks.tables)
            self.new_blocks += [(group, row, index, block) for group, block in places if block != NULL_BLOCK]

    def add(self, row: int, start: int, count: int, outputs: int, samples: bool) -> None:
        self.rows.append(row)
        self.starts.append(start)
        self.counts.append(count)
        self.outputs.append(outputs)
        self.samples.append(samples)


@dataclass(slots=True)
class StepOutput:
    """By output, but for the last two."""

    sampled: list[int]
    raw: dict[int, np.ndarray] = field(default_factory=dict)
    processed: dict[int, np.ndarray] = field(default_factory=dict)
    hidden: dict[int, np.ndarray] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    routes: np.ndarray | None = None
    """[layers, tokens of the step, choices]"""
    encoded: dict[int, np.ndarray] = field(default_factory=dict)
    """By job."""


class StepRunner(Protocol):
    def launch(self, step: StepInput) -> Callable[[], StepOutput]:
        """Starts a step. Calling the result waits for it."""

    def probe(self) -> None: ...

    def close(self) -> None: ...
