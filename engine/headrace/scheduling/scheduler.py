"""Spends one token budget a step on the gaps of sequences: first single tokens, then prompts and new requests."""

import time
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from headrace.kv.manager import KvCacheManager
from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest
from headrace.scheduling.admission import Admission
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.draft_tree import DraftTree
from headrace.scheduling.fairness import Fairness
from headrace.scheduling.limits import Limits
from headrace.scheduling.pacing import Pacer
from headrace.scheduling.plan import ScheduledSequence, StepPlan
from headrace.scheduling.policy import Policy
from headrace.scheduling.prefill import PrefillPlanner
from headrace.scheduling.residency import Residency
from headrace.scheduling.rows import RowPool
from headrace.scheduling.state import NO_ATTACHMENTS, Pace, RequestAttachments, RequestState, Sequence
from headrace.scheduling.trials import Trials
from headrace.scheduling.waiting import WaitingQueue

_SEQUENCES = attrgetter("sequences")


class Drafter(Protocol):
    reads_hidden_states: bool

    def room(self, num_running: int) -> int:
        """How many tokens of its own it may add to a step with so many requests."""

    def propose(self, sequence: Sequence, most: int, room: int) -> DraftTree: ...

    def close(self) -> None: ...


class Scheduler:
    stages = 1
    """Steps that it takes in flight to keep all devices busy."""

    def __init__(
        self,
        kv: KvCacheManager,
        max_batch_size: int,
        max_num_tokens: int,
        policy: Policy,
        extra_outputs: int = 0,
        drafter: Drafter | None = None,
        attachments: Attachments | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.kv, self.policy, self.drafter = kv, policy, drafter
        self.max_batch_size, self.max_num_tokens = max_batch_size, max_num_tokens
        self._extra_outputs, self.limits = extra_outputs, Limits(max_batch_size, max_num_tokens)
        self.waiting = WaitingQueue()
        self.running: dict[int, RequestState] = {}
        self.attachments = attachments or Attachments()
        self._rows = RowPool(max_batch_size, lends=not policy.static)
        self.residency = Residency(kv, self._rows, self.attachments)
        self._admission = Admission(kv, self.residency, self.waiting, policy, self.limits)
        self._fairness = Fairness(
            kv, self.residency, self._admission, self.waiting, self.running.values(), policy, self.limits
        )
        self.pacer = Pacer(max_num_tokens, kv.block_tokens, clock)
        self._prefill = PrefillPlanner(
            kv,
            self.residency,
            self._admission,
            self._fairness,
            self.pacer,
            self.waiting,
            self.running,
            policy,
            self.limits,
        )
        self._trials = Trials(self.limits, self.running)
        self._batch_paces = weakref.WeakValueDictionary[str, Pace]()
        self._num_wanted_rows = 0
        self._plans_in_flight = self._num_plans = self._num_arrived = 0
        self.num_preempted = 0

    @property
    def static_batch_size(self) -> int:
        return self._prefill.static_batch_size

    def add(
        self, engine_request: EngineRequest, arrived_at: float, attached: RequestAttachments = NO_ATTACHMENTS
    ) -> RequestState:
        self._num_arrived += 1
        request = RequestState.of(
            engine_request, arrived_at, self._num_arrived, self.residency.no_blocks(engine_request, attached), attached
        )
        request.lane = engine_request.tenant.name
        if engine_request.batch_id is not None:
            request.lane += " batches"
            request.pace = self._batch_paces.setdefault(engine_request.batch_id, self.pacer.new_pace())
        elif self.pacer.may_be_costly(engine_request) or self._rows.is_wide(request):
            request.pace = self.pacer.new_pace()
        self._count_open(request, 1)
        self.waiting.add(request)
        return request

    def _count_open(self, request: RequestState, change: int) -> None:
        if request.pace is not None:
            self.pacer.num_watched += change
        self._fairness.count_open(request.lane, change)

    def find(self, request_id: int) -> RequestState | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def finish(self, sequence: Sequence, finish: Finish) -> None:
        request, sequence.finish = sequence.request, finish
        if not sequence.steps_in_flight:
            self.residency.free(sequence)
        if not request.unfinished and self.find(request.params.id) is request:
            self._count_open(request, -1)
            request.fetch = None
            request.attachments.received.clear()
            self.running.pop(request.params.id, None)
            self.waiting.discard(request)
            self.limits.suspects.pop(request, None)

    def plan(self) -> StepPlan | None:
        """None if nothing can run before the step in flight is retired, or before storage has answered."""
        self.pacer.begin_step()
        room = self.drafter.room(len(self.running)) if self.drafter else 0
        if room and self._plans_in_flight:
            return None  # a draft continues from the last token
        self.kv.tiers.begin_step()
        self.attachments.begin_step()
        plan = StepPlan(self.limits.step_tokens, self._extra_outputs)
        if not self._fill(plan, coasts=not room):
            return None
        for scheduled in plan.scheduled:
            if scheduled.samples and (room or scheduled.sequence.request.params.draft):
                room = max(room - self._add_draft(plan, scheduled, room), 0)
        plan.step.transfers = self.kv.tiers.take_transfers()
        if not (plan.coasting or plan.scheduled or plan.step.transfers):
            return None
        plan.describe()
        self.attachments.describe(plan.step)
        self._plans_in_flight += 1
        self._num_plans += 1
        if plan.step.rows:
            self.pacer.note_launch(plan)
        return plan

    def retire(self, plan: StepPlan) -> None:
        """Called once the step has run, before its tokens are appended."""
        self._land(plan)
        if self.limits.suspects:
            self._trials.note_success(plan)

    def _land(self, plan: StepPlan) -> None:
        self._plans_in_flight -= 1
        if plan.step.rows:
            self.pacer.note_retirement()
        if storage := self.kv.tiers.storage:
            for name, page in plan.step.transfers.saves:
                storage.save(name, page)
        for sequence in plan.coasting:
            sequence.num_pending_tokens -= 1
            sequence.steps_in_flight -= 1
            if sequence.finish is not None and not sequence.steps_in_flight:
                self.residency.free(sequence)
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            sequence.num_pending_tokens -= scheduled.samples
            sequence.steps_in_flight -= 1
            if scheduled.draft:
                sequence.is_verifying = False
                sequence.num_computed_tokens -= len(scheduled.draft)  # each counts again once it is accepted
            if sequence.finish is not None and not sequence.steps_in_flight:
                self.residency.free(sequence)

    def retract(self) -> int:
        """Queues all running requests again, and says how many. No step may be in flight."""
        running = list(self.running.values())
        for request in running:
            self._preempt(request)
        return len(running)

    def abandon(self, plans: list[StepPlan]) -> None:
        """In place of `retire`, for all steps in flight, if what they wrote cannot be trusted."""
        for plan in reversed(plans):
            self.kv.tiers.drop_saves(plan.step.transfers)
            self._land(plan)
            for scheduled in (scheduled for scheduled in plan.scheduled if scheduled.num_scored):
                scheduled.sequence.request.next_scored = scheduled.first_scored
        self.retract()
        self.flush()

    def flush(self) -> int:
        self.attachments.flush()
        return self.kv.tiers.flush()

    def forget_fetches(self) -> None:
        for request in (*self.waiting, *self.running.values()):
            request.fetch = None

    @property
    def has_started_requests(self) -> bool:
        return bool(self.running) or any(request.num_preemptions for request in self.waiting)

    def _fill(self, plan: StepPlan, coasts: bool) -> bool:
        """False if it would have to preempt. A step in flight holds its blocks, and may yet free some."""
        self.limits.on_trial = None
        self._num_wanted_rows = 0
        if self.waiting and not self._make_way():
            return False
        lacks_blocks = False
        while True:
            if self._try_fill(plan, coasts, admits=not lacks_blocks):
                if plan.coasting or plan.scheduled or self._plans_in_flight:
                    return True
                if self.pacer.wake_all():
                    continue
                # A blocked request will go on, and free its blocks when it ends.
                if not self.running or self.kv.tiers.has_work or any(one.is_blocked for one in self.running.values()):
                    return True
            if self._plans_in_flight:
                return False
            holders = self._fairness.richest_lane() if self._fairness.is_needed else self.running.values()
            self._preempt(max(holders, key=attrgetter("rank")))
            lacks_blocks = True

    def _make_way(self) -> bool:
        """Preempts and takes borrowed rows back for the next requests. False if that must wait for a step in flight."""
        heads = [head for head in self._admission.heads() if head.pace not in self.pacer.resting]
        if not heads:
            return True
        victims = next(filter(None, (self._admission.victims(head, self.running.values()) for head in heads)), [])
        if self._fairness.is_needed and (claim := self._fairness.find_victims(heads)):
            claimant, victims = claim
            self._fairness.reserve_for(claimant)
        if victims and self._plans_in_flight:
            return False
        for victim in victims:
            self._preempt(victim)
        if self.pacer.num_watched:
            self._num_wanted_rows = sum(map(self._rows.num_owned, heads))
            if (missing := self._num_wanted_rows - len(self._rows.free)) > 0:
                for sequence in self._rows.borrowers(self.running.values())[-missing:]:
                    if self._plans_in_flight:
                        return False
                    self._rows.release(sequence)
        return True

    def _try_fill(self, plan: StepPlan, coasts: bool, admits: bool) -> bool:
        """False if the sequences that lack one token need more blocks than are free."""
        for party in self._trials.parties():
            self.limits.on_trial = party
            coasting, singles, prompts = self._gaps(coasts)
            if sum(map(self.residency.blocks_needed, singles)) > self.kv.pool.num_free:
                return False
            plan.coast(coasting)
            for sequence in singles:
                self.residency.take(plan, sequence, 1)
            if prompts or self.waiting:
                if self.policy.static and not (self.running or self._plans_in_flight):
                    self._prefill.open_static_batch()
                self._prefill.fill(plan, prompts, admits, self._num_plans)
            if plan.coasting or plan.scheduled:
                break
        return True

    def _gaps(self, coasts: bool) -> tuple[list[Sequence], list[Sequence], list[Sequence]]:
        """As far as the budget goes, those that coast and the others that lack one token. Then those that lack more."""
        coasting, singles, prompts, kv = list[Sequence](), list[Sequence](), list[Sequence](), self.kv
        is_restricted = self.pacer.num_watched or self.limits.suspects
        groups = self._allowed_sequences() if is_restricted else map(_SEQUENCES, self.running.values())
        for sequences in groups:
            for sequence in sequences:
                if coasts and sequence.num_computed_tokens < sequence.coasts_until:
                    coasting.append(sequence)
                elif gap := sequence.num_new_tokens:
                    (singles if gap == 1 else prompts).append(sequence)
                    if kv.has_windows:
                        kv.remove_skipped_blocks(
                            sequence.blocks, sequence.num_computed_tokens, len(sequence.request.params.prompt_token_ids)
                        )
        del singles[(budget := self.limits.step_tokens) :]
        return coasting[: budget - len(singles)], singles, prompts

    def _allowed_sequences(self) -> list[list[Sequence]]:
        """Of each running request, the sequences that neither a trial nor their pace keeps out of this step."""
        self.pacer.forget_grants()
        resting = self.pacer.resting
        requests = [request for request in self.running.values() if request.pace not in resting]
        if self.limits.suspects:
            requests = [request for request in requests if not self.limits.sits_out(request)]
        return [one.sequences if one.pace is None else self._paced_sequences(one, one.pace) for one in requests]

    def _paced_sequences(self, request: RequestState, pace: Pace) -> list[Sequence]:
        if self._rows.is_wide(request):
            self._rows.lend(request, self._num_wanted_rows)
        gaps = [(sequence, sequence.num_new_tokens) for sequence in request.sequences if sequence.row is not None]
        singles = [sequence for sequence, gap in gaps if gap == 1]
        if (count := self.pacer.grant(pace, len(singles))) < len(singles):
            singles = sorted(singles, key=attrgetter("num_computed"))[:count]
        return singles + [sequence for sequence, gap in gaps if gap > 1]

    def _add_draft(self, plan: StepPlan, scheduled: ScheduledSequence, room: int) -> int:
        """Drafts take only what the step and the pool have to spare."""
        sequence, kv = scheduled.sequence, self.kv
        sequence.coasts_until = 0
        if self.drafter is None or sequence.num_pending_tokens > 1:
            return 0
        scheduled.reads_hidden_states = self.drafter.reads_hidden_states
        slots = (
            len(sequence.blocks) + kv.pool.num_free // kv.num_layer_groups
        ) * kv.block_tokens - sequence.num_computed_tokens
        wanted = sequence.request.params.stopping.max_tokens - sequence.num_output_tokens - 1
        most = min(plan.tokens_left, plan.outputs_left, slots, wanted, kv.layout.chunk - scheduled.num_tokens)
        if (pace := sequence.request.pace) is not None:
            most = min(most, self.pacer.tokens_left(pace))
        if most > 0:
            plan.add_draft(scheduled, self.drafter.propose(sequence, most, room))
            sequence.num_computed_tokens += len(scheduled.draft)
            sequence.is_verifying = bool(scheduled.draft)
            if pace is not None:
                self.pacer.grant(pace, len(scheduled.draft))
            kv.allocate_slots(sequence.blocks, sequence.num_computed_tokens)
        return len(scheduled.draft)

    def _preempt(self, request: RequestState) -> None:
        for sequence in request.unfinished:
            self.residency.free(sequence)
        request.note("preempted")
        request.num_preemptions += 1
        request.fork_at = request.fetch = None
        self.num_preempted += 1
        self.waiting.add(self.running.pop(request.params.id))
