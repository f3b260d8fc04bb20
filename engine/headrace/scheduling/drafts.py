"""Offers a step's spare tokens to the drafter, and puts the drafts that it gives into the step."""

from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headrace.kv.manager import KvCacheManager
from headrace.scheduling.draft_tree import Branches, DraftTree, valid_start
from headrace.scheduling.fast_chains import NO_CHAINS, Chains
from headrace.scheduling.fast_decode import extend_fast_decode
from headrace.scheduling.pacing import Pacer
from headrace.scheduling.plan import ScheduledSequence, StepBuilder, StepPlan
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import block_table_entries


@dataclass(frozen=True, slots=True)
class DraftOffer:
    """The room that a step has for drafts."""

    sequences: list[Sequence]
    """These sample in the step, and the host knows all their tokens."""
    room_of: Callable[[Sequence], int]
    """It gives the most draft tokens that a sequence could have, if no other had any."""
    known_slots_of: Callable[[Sequence], int]
    """Gives how many KV slots of a sequence the device had in the last step. A newer block may still be in use."""
    max_tokens: int
    """The most draft tokens of all sequences together."""
    num_step_tokens: int
    """How many tokens the step has so far."""


class Drafts(NamedTuple):
    branches: dict[Sequence, Branches]
    """The drafts whose tokens the host knows."""
    chains: Chains = NO_CHAINS


class Drafter(Protocol):
    """Proposes draft tokens for speculative decoding."""

    is_active: bool
    """Whether it makes drafts of its own, besides passing on those of clients."""
    vocab_size: int
    num_lookahead_slots: int
    """How many slots a sequence should have past its draft, for a draft head's keys and values."""

    def client_draft(self, sequence: Sequence) -> abc.Sequence[int]:
        """Returns what is left of the draft that the sequence's client has sent."""

    def awaits_tokens(self, running: abc.Collection[RequestState]) -> bool:
        """Whether the next step should wait for the tokens in flight, since it is likely to have drafts."""

    def propose(self, offer: DraftOffer) -> Drafts: ...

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

        rows_with_new_blocks = {row for _, row, _, _ in builder.new_blocks}

        def known_slots_of(sequence: Sequence) -> int:
            if sequence in general:
                return general[sequence].num_known_blocks * self._kv.block_tokens
            return (len(sequence.blocks) - (sequence.row in rows_with_new_blocks)) * self._kv.block_tokens

        sequences = [*builder.fast_decodes.sequences, *general]
        max_tokens = min(builder.tokens_left, builder.outputs_left)
        drafts = self._drafter.propose(DraftOffer(sequences, room_of, known_slots_of, max_tokens, num_step_tokens))
        if drafts.chains.sequences:
            drafts.branches.update(self._add_fast_chains(builder, drafts.chains, general))
        leaving = []
        for sequence, branches in drafts.branches.items():
            scheduled = general.get(sequence) or ScheduledSequence(
                sequence, sequence.num_computed_tokens - 1, 1, 0, samples=True, num_known_blocks=len(sequence.blocks)
            )
            self._add(builder, scheduled, branches)
            if scheduled.draft and sequence not in general:
                leaving.append(scheduled)
        if leaving:
            builder.leave_fast_path(leaving)

    def _add_fast_chains(
        self, builder: StepBuilder, chains: Chains, general: dict[Sequence, ScheduledSequence]
    ) -> dict[Sequence, Branches]:
        """Returns the chains that must take the general path. If there are any, it waits for their tokens."""
        is_fast = [
            self._prepare_fast_chain(builder, sequence, length, general.get(sequence))
            for sequence, length in zip(chains.sequences, chains.lengths, strict=True)
        ]
        builder.add_fast_chains(chains.select(is_fast))
        if all(is_fast):
            return {}
        others = chains.select([not one for one in is_fast])
        return {
            sequence: [valid_start(draft, self._drafter.vocab_size)]
            for sequence, draft in zip(others.sequences, others.read(), strict=True)
        }

    def _prepare_fast_chain(
        self, builder: StepBuilder, sequence: Sequence, length: int, scheduled: ScheduledSequence | None
    ) -> bool:
        """Says whether a sequence can verify its chain on the fast path, and if so, gives it the blocks for that."""
        kv = self._kv
        request = sequence.request
        if request.score_query is not None or request.pace is not None or kv.layout.has_state:
            return False
        start = sequence.num_computed_tokens - 1
        end = start + 1 + length
        if scheduled is None and end + self._drafter.num_lookahead_slots < sequence.fast_decode_until:
            return True
        # A plain sequence returns from the general path if only an earlier draft has taken it there.
        if scheduled and not (scheduled.num_tokens == 1 and sequence.draft_result and sequence.fast_decode_until):
            return False
        if kv.has_windows:
            kv.remove_skipped_blocks(sequence.blocks, start, len(request.params.prompt_token_ids))
        room = self._room(sequence, 1)
        if room < length:
            return False
        num_known_blocks = scheduled.num_known_blocks if scheduled else len(sequence.blocks)
        kv.allocate_slots(sequence.blocks, end + min(self._drafter.num_lookahead_slots, room - length))
        assert sequence.row is not None
        builder.new_blocks += block_table_entries(sequence.row, sequence.blocks, num_known_blocks)
        if kv.prefix_caching:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, start)
        extend_fast_decode(sequence, len(sequence.blocks) * kv.block_tokens)
        sequence.last_token_is_stale = False  # With a head, the sampler appends each token of a verified chain.
        return True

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
