"""A step as plain data: all that a runner is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.core.protocol import Sampling


@dataclass(frozen=True, slots=True)
class RowStart:
    """A sequence takes over a row, for the first time or after preemption."""

    row: int
    token_ids: list[int]
    prompt_length: int
    sampling: Sampling
    sequence_index: int = 0


@dataclass(slots=True)
class Step:
    row_starts: list[RowStart] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    """(layer group, row, index in the table, block)"""

    # Sequence i computes counts[i] tokens from position starts[i], and then samples one if samples[i].
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)

    banned: list[tuple[int, Sequence[int]]] = field(default_factory=list)
    """(index among the sequences that sample, token ids)"""

    def add(self, row: int, start: int, count: int, samples: bool) -> None:
        self.rows.append(row)
        self.starts.append(start)
        self.counts.append(count)
        self.samples.append(samples)
