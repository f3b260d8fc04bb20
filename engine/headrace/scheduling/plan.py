"""A step while it is being put together, and the sequences behind its rows."""

from dataclasses import dataclass, field
from typing import Self, cast

from headrace.scheduling.draft_tree import NO_DRAFT, DraftTree
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowSettings, StepInput


@dataclass(slots=True, eq=False)
class ScheduledSequence:
    """What one sequence does in a step. Its outputs are the scored places, the sampled one, and one a draft token."""

    sequence: Sequence
    start: int
    num_tokens: int
    """Without the draft."""
    num_scored: int
    """Places of the prompt, short of its last, that get logits."""
    samples: bool
    draft: DraftTree = NO_DRAFT
    reads_hidden_states: bool = False
    blocks_known: int = 0
    first_token: int = 0
    first_output: int = 0

    @classmethod
    def of(cls, sequence: Sequence, count: int, outputs_left: int) -> Self | None:
        """Of up to `count` tokens."""
        start, request, num_scored = sequence.num_computed_tokens, sequence.request, 0
        if request.next_scored is not None:
            last = len(request.params.prompt_token_ids) - 1
            if min(start + count, last) - request.next_scored > outputs_left:
                count = request.next_scored + outputs_left - start
            num_scored = max(min(start + count, last) - request.next_scored, 0)
        return cls(sequence, start, count, num_scored, start + count == sequence.length) if count else None

    @property
    def first_scored(self) -> int:
        return self.start + self.num_tokens - self.samples - self.num_scored

    @property
    def sampled_output(self) -> int:
        return self.first_output + self.num_scored


@dataclass(slots=True)
class StepPlan:
    """Its sequences keep their rows and blocks until it is retired."""

    tokens_left: int
    outputs_left: int
    step: StepInput = field(default_factory=StepInput)
    coasting: list[Sequence] = field(default_factory=list)
    """Most of a large batch. They come first in the step, and cost too little to be worth a share each."""
    scheduled: list[ScheduledSequence] = field(default_factory=list)
    started: list[RequestState] = field(default_factory=list)

    @property
    def sequences(self) -> list[Sequence]:
        return self.coasting + [scheduled.sequence for scheduled in self.scheduled]

    def coast(self, sequences: list[Sequence]) -> None:
        step, count = self.step, len(sequences)
        self.coasting, self.tokens_left = sequences, self.tokens_left - count
        step.rows = cast("list[int]", [sequence.row for sequence in sequences])
        step.starts = [sequence.num_computed_tokens for sequence in sequences]
        step.counts, step.outputs, step.samples = [1] * count, [1] * count, [True] * count
        for sequence in sequences:
            sequence.num_computed_tokens += 1
            sequence.num_pending_tokens += 1
            sequence.steps_in_flight += 1

    def add(self, scheduled: ScheduledSequence) -> None:
        self.scheduled.append(scheduled)
        self.tokens_left -= scheduled.num_tokens
        self.outputs_left -= scheduled.num_scored

    def add_draft(self, scheduled: ScheduledSequence, draft: DraftTree) -> None:
        scheduled.draft = draft
        self.tokens_left -= len(draft)
        self.outputs_left -= len(draft)

    def describe(self) -> None:
        """Fills in the step, with only what the device does not know yet."""
        step = self.step
        next_token = next_output = len(self.coasting)
        for scheduled in self.scheduled:
            sequence, row, request = scheduled.sequence, scheduled.sequence.row, scheduled.sequence.request.params
            assert row is not None
            if sequence.row_is_stale:
                step.settings.append(RowSettings(row, request.sampling, len(request.prompt_token_ids), sequence.index))
                step.links.append((row, sequence.links))
                step.token_writes.append((row, 0, sequence.token_ids + scheduled.draft.token_ids))
            elif sequence.last_token_is_stale or scheduled.draft:
                step.token_writes.append(
                    (row, scheduled.start, sequence.token_ids[scheduled.start :] + scheduled.draft.token_ids)
                )
            step.map_blocks(row, sequence.blocks, 0 if sequence.row_is_stale else scheduled.blocks_known)
            sequence.row_is_stale = sequence.last_token_is_stale = False
            num_outputs = scheduled.num_scored + scheduled.samples + len(scheduled.draft)
            if scheduled.draft:
                nodes = enumerate(scheduled.draft.tree_mask(), next_token + scheduled.num_tokens)
                step.tree_mask |= {token: hidden for token, hidden in nodes if hidden}
            if (
                request.prompt_embeddings is not None
                and request.encoder_input is None
                and scheduled.start < len(request.prompt_token_ids)
            ):
                places, rows = request.prompt_embeddings.used_by(
                    request.prompt_token_ids[scheduled.start : scheduled.start + scheduled.num_tokens]
                )
                step.input_embeddings.append((next_token + places, rows))
            scheduled.first_token, next_token = next_token, next_token + scheduled.num_tokens + len(scheduled.draft)
            step.add(row, scheduled.start, scheduled.num_tokens + len(scheduled.draft), num_outputs, scheduled.samples)
            scheduled.first_output, next_output = next_output, next_output + num_outputs
