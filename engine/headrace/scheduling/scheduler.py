"""Spends one token budget a step on the gaps of running sequences, oldest first, and then on new requests."""

import itertools
import time
from collections import OrderedDict
from typing import Protocol

from headrace.core.protocol import Ending, Job
from headrace.kv.manager import KvManager
from headrace.scheduling.plan import Plan, Share
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.tree import Tree


class Drafter(Protocol):
    reads_hidden_states: bool

    def room(self, num_running: int) -> int:
        """How many tokens of its own it may add to a step with so many requests."""

    def propose(self, sequence: Sequence, most: int, room: int) -> Tree: ...

    def close(self) -> None: ...


class Scheduler:
    def __init__(
        self,
        kv: KvManager,
        max_batch_size: int,
        max_num_tokens: int,
        chunking: bool,
        extra_outputs: int = 0,
        drafter: Drafter | None = None,
    ) -> None:
        self.kv = kv
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self._chunking = chunking
        self._extra_outputs = extra_outputs
        self.drafter = drafter
        self.waiting: OrderedDict[int, RequestState] = OrderedDict()
        self.running: dict[int, RequestState] = {}
        self.free_rows = list(reversed(range(max_batch_size)))
        self._plans_in_flight = 0

    def add(self, job: Job, arrived_at: float) -> RequestState:
        request = RequestState(job, arrived_at, needs_last_token=job.needs_last_token)
        if job.scoring.context_logits or job.scoring.prompt_top is not None:
            request.next_scored = 0 if job.scoring.context_logits else job.scoring.prompt_start - 1
        for index in range(job.num_sequences):
            request.sequences.append(Sequence(request, index, list(job.prompt), self.kv.no_blocks()))
        self.waiting[job.id] = request
        return request

    def find(self, job_id: int) -> RequestState | None:
        return self.running.get(job_id) or self.waiting.get(job_id)

    def finish(self, sequence: Sequence, ending: Ending) -> None:
        sequence.ending = ending
        if not sequence.steps_in_flight:
            self._vacate(sequence)
        if not sequence.request.unfinished:
            self.running.pop(sequence.request.job.id, None)
            self.waiting.pop(sequence.request.job.id, None)

    def branch(self, parents: dict[Sequence, Sequence]) -> None:
        """Each sequence becomes a copy of its parent. None of either may be in a step."""
        copies = {
            child: (list(parent.token_ids), self.kv.fork(parent.blocks, parent.num_computed), parent.num_computed)
            for child, parent in parents.items()
        }
        for child, copy in copies.items():
            self.kv.release(child.blocks)
            (child.token_ids, child.blocks, child.num_computed), child.row_is_stale = copy, True

    def plan(self) -> Plan | None:
        """None if nothing can run before the step in flight is retired."""
        room = self.drafter.room(len(self.running)) if self.drafter else 0
        if room and self._plans_in_flight:
            return None  # a draft continues from the last token
        plan = Plan(self.max_num_tokens, self._extra_outputs)
        shares = self._running_shares()
        while sum(map(self._blocks_needed, shares)) > self.kv.pool.num_free:
            if self._plans_in_flight:
                return None  # its blocks cannot be taken yet, and it may free some
            self._preempt(next(reversed(self.running.values())))
            plan.num_preempted += 1
            shares = self._running_shares()
        for share in shares:
            self._take(plan, share)
        while plan.tokens_left and self.waiting and not plan.num_preempted and self._admit(plan):
            pass
        if not plan.shares:
            return None
        for share in plan.shares:
            if share.samples and (room or share.sequence.request.job.draft):
                room = max(room - self._add_draft(plan, share, room), 0)
        plan.describe()
        self._plans_in_flight += 1
        return plan

    def retire(self, plan: Plan) -> None:
        """Called once the step has run, before its tokens are appended."""
        self._plans_in_flight -= 1
        for share in plan.shares:
            sequence = share.sequence
            sequence.num_pending -= share.samples
            sequence.steps_in_flight -= 1
            if share.draft:
                sequence.is_verifying = False
                sequence.num_computed -= len(share.draft)  # each counts again once it is accepted
            if sequence.ending is not None and not sequence.steps_in_flight:
                self._vacate(sequence)

    def _running_shares(self) -> list[Share]:
        shares, tokens_left, outputs_left = [], self.max_num_tokens, self._extra_outputs
        for request in self.running.values():
            for sequence in request.sequences:
                if (gap := sequence.gap) and (share := Share.of(sequence, min(gap, tokens_left), outputs_left)):
                    shares.append(share)
                    tokens_left -= share.count
                    outputs_left -= share.num_scored
        return shares

    def _writes_shared_block(self, share: Share) -> bool:
        return share.sequence.request.job.num_sequences > 1 and self.kv.is_shared(share.sequence.blocks, share.start)

    def _blocks_needed(self, share: Share) -> int:
        copies = self._writes_shared_block(share) * self.kv.layer_groups
        return self.kv.shortfall(share.sequence.blocks, share.start + share.count) + copies

    def _admit(self, plan: Plan) -> bool:
        """Starts the first waiting request if all its tokens have room."""
        request = next(iter(self.waiting.values()))
        first, *others = sequences = request.unfinished
        if len(sequences) > len(self.free_rows):
            return False
        # The last token is always computed, since it gives the logits. So are those that are yet to be scored.
        computed_from = first.length - 1 if request.next_scored is None else min(request.next_scored, first.length - 1)
        prefix = self.kv.find_prefix(first.blocks, first.token_ids, computed_from)
        num_cached = len(prefix) * self.kv.block_tokens
        gap = first.length - num_cached
        # A preempted sequence may have outgrown the budget, so it is recomputed in chunks even without chunking.
        if gap > plan.tokens_left and not self._chunking and not request.num_preemptions:
            return False
        shared = _shared_length(sequences) if others else 0
        spare = sum(
            self.kv.shortfall(one.blocks, one.length - shared + shared % self.kv.block_tokens) for one in others
        )
        if not self.kv.start(first.blocks, first.length, prefix, spare):
            return False
        self.running[request.job.id] = self.waiting.pop(request.job.id)
        if request.started_at is None:
            request.started_at, request.num_cached_tokens = time.monotonic(), num_cached
            plan.started.append(request)
        for sequence in sequences:
            sequence.row, sequence.row_is_stale = self.free_rows.pop(), True
        first.num_computed, request.fork_at = num_cached, shared if others else None
        if share := Share.of(first, min(gap, plan.tokens_left), plan.outputs_left):
            self._take(plan, share)
        return True

    def _take(self, plan: Plan, share: Share) -> None:
        sequence, request = share.sequence, share.sequence.request
        share.blocks_known = len(sequence.blocks)
        if self._writes_shared_block(share):
            plan.step.block_copies += self.kv.unshare(sequence.blocks, share.start)
            share.blocks_known = share.start // self.kv.block_tokens
        sequence.num_computed = share.start + share.count
        self.kv.grow(sequence.blocks, sequence.num_computed)
        sequence.steps_in_flight += 1
        sequence.num_pending += share.samples
        if share.num_scored:
            request.next_scored = sequence.num_computed if sequence.num_computed < len(request.job.prompt) - 1 else None
        plan.add(share)
        # Each layer writes all of a step's KV before it attends. So a request admitted later in this very step
        # can use these blocks, and requests that arrive together compute their shared prefix once.
        self.kv.publish(sequence.blocks, sequence.token_ids, sequence.num_computed)
        if request.fork_at is not None and sequence.num_computed >= request.fork_at:
            for other in request.unfinished[1:]:
                other.blocks, other.num_computed = self.kv.fork(sequence.blocks, request.fork_at), request.fork_at
            request.fork_at = None

    def _add_draft(self, plan: Plan, share: Share, room: int) -> int:
        """Drafts take only what the step and the pool have to spare."""
        sequence, kv = share.sequence, self.kv
        if self.drafter is None or sequence.num_pending > 1:
            return 0
        share.reads_hidden_states = self.drafter.reads_hidden_states
        slots = (len(sequence.blocks) + kv.pool.num_free // kv.layer_groups) * kv.block_tokens - sequence.num_computed
        wanted = sequence.request.job.stopping.max_tokens - sequence.num_generated - 1
        if (most := min(plan.tokens_left, plan.outputs_left, slots, wanted)) > 0:
            plan.add_draft(share, self.drafter.propose(sequence, most, room))
            sequence.num_computed += len(share.draft)
            sequence.is_verifying = bool(share.draft)
            kv.grow(sequence.blocks, sequence.num_computed)
        return len(share.draft)

    def _preempt(self, request: RequestState) -> None:
        for sequence in request.unfinished:
            self._vacate(sequence)
        request.num_preemptions += 1
        self.waiting[request.job.id] = self.running.pop(request.job.id)
        self.waiting.move_to_end(request.job.id, last=False)

    def _vacate(self, sequence: Sequence) -> None:
        if sequence.row is None:
            return
        self.kv.publish(sequence.blocks, sequence.token_ids, sequence.num_computed)
        self.kv.release(sequence.blocks)
        self.free_rows.append(sequence.row)
        sequence.row, sequence.num_computed = None, 0


def _shared_length(sequences: list[Sequence]) -> int:
    """Short of each one's last token, which it computes itself to get logits."""
    columns = zip(*(sequence.token_ids[:-1] for sequence in sequences), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
