"""Spends one token budget a step on the gaps of running sequences, oldest first, and then on new requests."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from headrace.core.protocol import Ending, Job
from headrace.kv.manager import KvManager
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowStart, Step


@dataclass(slots=True)
class Plan:
    """A step, and the sequences behind its rows. They keep their rows and blocks until it is retired."""

    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)
    sampling: list[Sequence] = field(default_factory=list)
    started: list[RequestState] = field(default_factory=list)
    num_preempted: int = 0


class Scheduler:
    def __init__(self, kv: KvManager, max_batch_size: int, max_num_tokens: int, chunking: bool) -> None:
        self.kv = kv
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self._chunking = chunking
        self.waiting: OrderedDict[int, RequestState] = OrderedDict()
        self.running: dict[int, RequestState] = {}
        self.free_rows = list(reversed(range(max_batch_size)))
        self._plans_in_flight = 0

    def add(self, job: Job, arrived_at: float) -> RequestState:
        request = RequestState(job, arrived_at)
        request.sequences.append(Sequence(request, 0, list(job.prompt), self.kv.no_blocks()))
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

    def plan(self) -> Plan | None:
        """None if nothing can run before the step in flight is retired."""
        plan = Plan()
        shares = self._running_shares()
        while (
            sum(self.kv.shortfall(one.blocks, one.num_computed + count) for one, count in shares)
            > self.kv.pool.num_free
        ):
            if self._plans_in_flight:
                return None  # its blocks cannot be taken yet, and it may free some
            self._preempt(next(reversed(self.running.values())))
            plan.num_preempted += 1
            shares = self._running_shares()

        for sequence, count in shares:
            self._schedule(plan, sequence, count, blocks_known=len(sequence.blocks))
        budget = self.max_num_tokens - sum(plan.step.counts)
        while budget and self.waiting and not plan.num_preempted and (spent := self._admit(plan, budget)):
            budget -= spent

        if not plan.sequences:
            return None
        self._plans_in_flight += 1
        return plan

    def retire(self, plan: Plan) -> None:
        """Called once the step has run, before its tokens are appended."""
        self._plans_in_flight -= 1
        for sequence in plan.sampling:
            sequence.num_pending -= 1
        for sequence in plan.sequences:
            sequence.steps_in_flight -= 1
            if sequence.ending is not None and not sequence.steps_in_flight:
                self._vacate(sequence)

    def _running_shares(self) -> list[tuple[Sequence, int]]:
        shares, budget = [], self.max_num_tokens
        for request in self.running.values():
            for sequence in request.sequences:
                if count := min(sequence.gap, budget):
                    shares.append((sequence, count))
                    budget -= count
        return shares

    def _admit(self, plan: Plan, budget: int) -> int:
        """Starts the first waiting request if all its tokens have room, and returns the budget that it spent."""
        request = next(iter(self.waiting.values()))
        (sequence,) = request.unfinished
        if not self.free_rows:
            return 0
        prefix = self.kv.find_prefix(sequence.blocks, sequence.token_ids)
        num_cached = len(prefix) * self.kv.block_tokens
        gap = sequence.length - num_cached
        # A preempted sequence may have outgrown the budget, so it is recomputed in chunks even without chunking.
        if gap > budget and not self._chunking and not request.num_preemptions:
            return 0
        if not self.kv.start(sequence.blocks, sequence.length, prefix):
            return 0

        self.running[request.job.id] = self.waiting.pop(request.job.id)
        if request.started_at is None:
            request.started_at, request.num_cached_tokens = time.monotonic(), num_cached
            plan.started.append(request)
        sequence.row, sequence.num_computed = self.free_rows.pop(), num_cached
        start = RowStart(
            sequence.row, list(sequence.token_ids), len(request.job.prompt), request.job.sampling, sequence.index
        )
        plan.step.row_starts.append(start)
        self._schedule(plan, sequence, min(gap, budget), blocks_known=0)
        return min(gap, budget)

    def _schedule(self, plan: Plan, sequence: Sequence, count: int, blocks_known: int) -> None:
        row, blocks, end = sequence.row, sequence.blocks, sequence.num_computed + count
        assert row is not None
        self.kv.grow(blocks, end)
        for index in range(blocks_known, len(blocks)):
            plan.step.new_blocks += [(group, row, index, table[index]) for group, table in enumerate(blocks.tables)]

        samples = end == sequence.length
        plan.step.add(row, sequence.num_computed, count, samples)
        plan.sequences.append(sequence)
        sequence.num_computed = end
        sequence.steps_in_flight += 1
        if samples:
            plan.sampling.append(sequence)
            sequence.num_pending += 1
        # Each layer writes all of a step's KV before it attends. So a request admitted later in this very step
        # can use these blocks, and requests that arrive together compute their shared prefix once.
        self.kv.publish(blocks, sequence.token_ids, end)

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
