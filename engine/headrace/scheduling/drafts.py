"""Offers a step's spare tokens to the drafter, and puts the drafts that it gives into the step."""

from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from headrace.kv.manager import KvCacheManager
from headrace.scheduling.draft_tree import Branches, DraftTree
from headrace.scheduling.pacing import Pacer
from headrace.scheduling.plan import ScheduledSequence, StepBuilder, StepPlan
from headrace.scheduling.state import RequestState, Sequence


@dataclass(frozen=True, slots=True)
class DraftOffer:
    """The room that a step has for drafts."""

    sequences: list[Sequence]
    """These sample in the step, and the host knows all their tokens."""
    room_of: Callable[[Sequence], int]
    """It gives the most draft tokens that a sequence could have, if no other had any."""
    max_tokens: int
    """The most draft tokens of all sequences together."""
    num_step_tokens: int
    """How many tokens the step has so far."""


class Drafter(Protocol):
    """Proposes draft tokens for speculative decoding."""

    is_active: bool
    """Whether it makes drafts of its own, besides passing on those of clients."""
    num_lookahead_slots: int
    """How many slots a sequence should have past its draft, for a draft head's keys and values."""

    def client_draft(self, sequence: Sequence) -> abc.Sequence[int]:
        """Returns what is left of the draft that the sequence's client has sent."""

    def awaits_tokens(self, running: abc.Collection[RequestState]) -> bool:
        """Whether the next step should wait for the tokens in flight, since it is likely to have drafts."""

    def propose(self, offer: DraftOffer) -> dict[Sequence, Branches]: ...

    def note_launch(self, plan: StepPlan) -> None: ...

    def note_retirement(self, plan: StepPlan) -> None: ...

    def close(self) -> None: ...


class DraftPlanner:
    def __init__(self, drafter: Drafter, kv: KvCacheManager, pacer: Pacer) -> None:
        self._drafter = drafter
        self._kv = kv
        self._pacer = pacer

    def add_client_drafts(self, builder: StepBuilder) -> None:
        for scheduled in _with_known_tokens(builder.scheduled):
            if scheduled.sequence.request.params.draft:
                self._add(builder, scheduled, [self._drafter.client_draft(scheduled.sequence)])

    def add_own_drafts(self, builder: StepBuilder, num_step_tokens: int) -> None:
        """No step may be in flight. A decode on the fast path leaves it only if it gets a draft."""
        general = {one.sequence: one for one in _with_known_tokens(builder.scheduled) if not one.draft}

        def room_of(sequence: Sequence) -> int:
            return self._room(sequence, general[sequence].num_tokens if sequence in general else 1)

        sequences = [*builder.fast_decodes.sequences, *general]
        offer = DraftOffer(sequences, room_of, min(builder.tokens_left, builder.outputs_left), num_step_tokens)
        leaving = []
        for sequence, branches in self._drafter.propose(offer).items():
            scheduled = general.get(sequence) or ScheduledSequence(
                sequence, sequence.num_computed_tokens - 1, 1, 0, samples=True, num_known_blocks=len(sequence.blocks)
            )
            self._add(builder, scheduled, branches)
            if scheduled.draft and sequence not in general:
                leaving.append(scheduled)
        if leaving:
            builder.leave_fast_path(leaving)

    def _room(self, sequence: Sequence, num_scheduled: int) -> int:
        """A draft takes only the blocks that the pool has to spare, and ends before the answer must."""
        kv = self._kv
        request = sequence.request
        num_blocks = len(sequence.blocks) + kv.pool.num_free // kv.num_layer_groups
        room = min(
            num_blocks * kv.block_tokens - sequence.num_computed_tokens,
            request.params.stopping.max_tokens - sequence.num_output_tokens - 1,
            kv.layout.max_chunk_tokens - num_scheduled,
        )
        return room if request.pace is None else min(room, self._pacer.tokens_left(request.pace))

    def _add(self, builder: StepBuilder, scheduled: ScheduledSequence, branches: Branches) -> None:
        sequence = scheduled.sequence
        room = self._room(sequence, scheduled.num_tokens)
        draft = DraftTree.of(branches, min(room, builder.tokens_left, builder.outputs_left))
        if not draft:
            return
        builder.add_draft(scheduled, draft)
        scheduled.num_lookahead_slots = min(self._drafter.num_lookahead_slots, room - len(draft))
        sequence.num_computed_tokens += len(draft)
        sequence.is_verifying = True
        sequence.fast_decode_until = 0
        if sequence.request.pace is not None:
            self._pacer.grant(sequence.request.pace, len(draft))
        self._kv.allocate_slots(sequence.blocks, sequence.num_computed_tokens + scheduled.num_lookahead_slots)


def _with_known_tokens(scheduled: Iterable[ScheduledSequence]) -> list[ScheduledSequence]:
    return [one for one in scheduled if one.samples and one.sequence.num_pending_tokens == 1]
