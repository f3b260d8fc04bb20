"""A step while it is being put together, and the sequences behind its rows."""

from dataclasses import dataclass, field
from typing import Self, cast

from headrace.scheduling.draft_tree import NO_DRAFT, Tree
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowSettings, Step


@dataclass(slots=True, eq=False)
class Share:
    """What one sequence does in a step. Its outputs are the scored places, the sampled one, and one a draft token."""

    sequence: Sequence
    start: int
    count: int
    """Without the draft."""
    num_scored: int
    """Places of the prompt, short of its last, that get logits."""
    samples: bool
    draft: Tree = NO_DRAFT
    reads_hidden_states: bool = False
    blocks_known: int = 0
    first_token: int = 0
    first_output: int = 0

    @classmethod
    def of(cls, sequence: Sequence, count: int, outputs_left: int) -> Self | None:
        """Of up to `count` tokens."""
        start, request, num_scored = sequence.num_computed, sequence.request, 0
        if request.next_scored is not None:
            last = len(request.job.prompt) - 1
            if min(start + count, last) - request.next_scored > outputs_left:
                count = request.next_scored + outputs_left - start
            num_scored = max(min(start + count, last) - request.next_scored, 0)
        return cls(sequence, start, count, num_scored, start + count == sequence.length) if count else None

    @property
    def first_scored(self) -> int:
        return self.start + self.count - self.samples - self.num_scored

    @property
    def sampled_output(self) -> int:
        return self.first_output + self.num_scored


@dataclass(slots=True)
class Plan:
    """Its sequences keep their rows and blocks until it is retired."""

    tokens_left: int
    outputs_left: int
    step: Step = field(default_factory=Step)
    coasting: list[Sequence] = field(default_factory=list)
    """Most of a large batch. They come first in the step, and cost too little to be worth a share each."""
    shares: list[Share] = field(default_factory=list)
    started: list[RequestState] = field(default_factory=list)

    @property
    def sequences(self) -> list[Sequence]:
        return self.coasting + [share.sequence for share in self.shares]

    def coast(self, sequences: list[Sequence]) -> None:
        step, count = self.step, len(sequences)
        self.coasting, self.tokens_left = sequences, self.tokens_left - count
        step.rows = cast("list[int]", [sequence.row for sequence in sequences])
        step.starts = [sequence.num_computed for sequence in sequences]
        step.counts, step.outputs, step.samples = [1] * count, [1] * count, [True] * count
        for sequence in sequences:
            sequence.num_computed += 1
            sequence.num_pending += 1
            sequence.steps_in_flight += 1

    def add(self, share: Share) -> None:
        self.shares.append(share)
        self.tokens_left -= share.count
        self.outputs_left -= share.num_scored

    def add_draft(self, share: Share, draft: Tree) -> None:
        share.draft = draft
        self.tokens_left -= len(draft)
        self.outputs_left -= len(draft)

    def describe(self) -> None:
        """Fills in the step, with only what the device does not know yet."""
        step = self.step
        next_token = next_output = len(self.coasting)
        for share in self.shares:
            sequence, row, job = share.sequence, share.sequence.row, share.sequence.request.job
            assert row is not None
            if sequence.row_is_stale:
                step.settings.append(RowSettings(row, job.sampling, len(job.prompt), sequence.index))
                step.links.append((row, sequence.links))
                step.token_writes.append((row, 0, sequence.token_ids + share.draft.token_ids))
            elif sequence.last_token_is_stale or share.draft:
                step.token_writes.append((row, share.start, sequence.token_ids[share.start :] + share.draft.token_ids))
            step.map_blocks(row, sequence.blocks, 0 if sequence.row_is_stale else share.blocks_known)
            sequence.row_is_stale = sequence.last_token_is_stale = False
            num_outputs = share.num_scored + share.samples + len(share.draft)
            if share.draft:
                nodes = enumerate(share.draft.skips(), next_token + share.count)
                step.skips |= {token: hidden for token, hidden in nodes if hidden}
            if job.table is not None and job.source is None and share.start < len(job.prompt):
                places, rows = job.table.used_by(job.prompt[share.start : share.start + share.count])
                step.given.append((next_token + places, rows))
            share.first_token, next_token = next_token, next_token + share.count + len(share.draft)
            step.add(row, share.start, share.count + len(share.draft), num_outputs, share.samples)
            share.first_output, next_output = next_output, next_output + num_outputs
