"""Spends one token budget a step on the gaps of sequences: first single tokens, then prompts and new requests."""

from operator import attrgetter
from typing import Protocol

from headrace.core.protocol import Ending, Job
from headrace.kv.manager import KvManager
from headrace.scheduling.admission import Admission
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.limits import Limits
from headrace.scheduling.plan import Plan, Share
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import NOTHING_ATTACHED, Attached, RequestState, Sequence
from headrace.scheduling.tree import Tree
from headrace.scheduling.waiting import WaitingQueue

_FAIR_PERIOD = 8  # in one step of so many, prompts go by age, so that urgent ones cannot starve one that has started


class Drafter(Protocol):
    reads_hidden_states: bool

    def room(self, num_running: int) -> int:
        """How many tokens of its own it may add to a step with so many requests."""

    def propose(self, sequence: Sequence, most: int, room: int) -> Tree: ...

    def close(self) -> None: ...


class Scheduler:
    stages = 1
    """Steps that it takes in flight to keep all devices busy."""

    def __init__(
        self,
        kv: KvManager,
        max_batch_size: int,
        max_num_tokens: int,
        policy: Policy,
        extra_outputs: int = 0,
        drafter: Drafter | None = None,
        attachments: Attachments | None = None,
    ) -> None:
        self.kv, self.policy, self.drafter = kv, policy, drafter
        self.max_batch_size, self.max_num_tokens = max_batch_size, max_num_tokens
        self._extra_outputs, self.limits = extra_outputs, Limits(max_batch_size, max_num_tokens)
        self.waiting = WaitingQueue()
        self.running: dict[int, RequestState] = {}
        self.attachments = attachments or Attachments()
        self.residency = Residency(kv, max_batch_size, self.attachments)
        self._admission = Admission(kv, self.residency, self.waiting, policy, self.limits)
        self._plans_in_flight = self._num_plans = self._num_arrived = 0
        self.num_preempted = 0
        self.static_batch_size, self._batch_is_closed = 0, False

    def add(self, job: Job, arrived_at: float, attached: Attached = NOTHING_ATTACHED) -> RequestState:
        self._num_arrived += 1
        request = RequestState.of(job, arrived_at, self._num_arrived, self.residency.no_blocks(job, attached), attached)
        self.waiting.add(request)
        return request

    def find(self, job_id: int) -> RequestState | None:
        return self.running.get(job_id) or self.waiting.get(job_id)

    def finish(self, sequence: Sequence, ending: Ending) -> None:
        request, sequence.ending = sequence.request, ending
        if not sequence.steps_in_flight:
            self.residency.vacate(sequence)
        if not request.unfinished:
            request.fetch = None
            request.attached.received.clear()
            self.running.pop(request.job.id, None)
            self.waiting.discard(request)
            if request in self.limits.suspects:
                self.limits.suspects.remove(request)

    def plan(self) -> Plan | None:
        """None if nothing can run before the step in flight is retired, or before storage has answered."""
        room = self.drafter.room(len(self.running)) if self.drafter else 0
        if room and self._plans_in_flight:
            return None  # a draft continues from the last token
        self.kv.tiers.begin_step()
        self.attachments.begin_step()
        plan = Plan(self.limits.step_tokens, self._extra_outputs)
        if not self._fill(plan, coasts=not room):
            return None
        for share in plan.shares:
            if share.samples and (room or share.sequence.request.job.draft):
                room = max(room - self._add_draft(plan, share, room), 0)
        plan.step.transfers = self.kv.tiers.take_transfers()
        if not (plan.coasting or plan.shares or plan.step.transfers):
            return None
        plan.describe()
        self.attachments.describe(plan.step)
        self._plans_in_flight += 1
        self._num_plans += 1
        return plan

    def retire(self, plan: Plan) -> None:
        """Called once the step has run, before its tokens are appended."""
        self._plans_in_flight -= 1
        if storage := self.kv.tiers.storage:
            for name, page in plan.step.transfers.saves:
                storage.save(name, page)
        for sequence in plan.coasting:
            sequence.num_pending -= 1
            sequence.steps_in_flight -= 1
            if sequence.ending is not None and not sequence.steps_in_flight:
                self.residency.vacate(sequence)
        for share in plan.shares:
            sequence = share.sequence
            sequence.num_pending -= share.samples
            sequence.steps_in_flight -= 1
            if share.draft:
                sequence.is_verifying = False
                sequence.num_computed -= len(share.draft)  # each counts again once it is accepted
            if sequence.ending is not None and not sequence.steps_in_flight:
                self.residency.vacate(sequence)

    def retract(self) -> int:
        """Queues all running requests again, and says how many. No step may be in flight."""
        running = list(self.running.values())
        for request in running:
            self._preempt(request)
        return len(running)

    def abandon(self, plans: list[Plan]) -> None:
        """In place of `retire`, for all steps in flight, if what they wrote cannot be trusted."""
        for plan in reversed(plans):
            self.kv.tiers.drop_saves(plan.step.transfers)
            self.retire(plan)
            for share in (share for share in plan.shares if share.num_scored):
                share.sequence.request.next_scored = share.first_scored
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

    def _fill(self, plan: Plan, coasts: bool) -> bool:
        """False if it would have to preempt. A step in flight holds its blocks, and may yet free some."""
        victims, lacks_blocks = self._admission.victims(self.running.values()), False
        while True:
            if victims and self._plans_in_flight:
                return False
            for victim in victims:
                self._preempt(victim)
            coasting, singles, prompts = self._gaps(coasts)
            if sum(map(self.residency.blocks_needed, singles)) <= self.kv.pool.num_free:
                plan.coast(coasting)
                for sequence in singles:
                    self.residency.take(plan, sequence, 1)
                self._add_prompts(plan, prompts, admits=not lacks_blocks)
                if coasting or plan.shares or self._plans_in_flight or not self.running or self.kv.tiers.has_work:
                    return True
                if any(request.is_blocked for request in self.running.values()):
                    return True  # A blocked request will go on, and free its blocks when it ends.
            victims, lacks_blocks = [max(self.running.values(), key=attrgetter("rank"))], True

    def _gaps(self, coasts: bool) -> tuple[list[Sequence], list[Sequence], list[Sequence]]:
        """As far as the budget goes, those that coast and the others that lack one token. Then those that lack more."""
        coasting, singles, prompts, kv = list[Sequence](), list[Sequence](), list[Sequence](), self.kv
        for request in self.running.values():
            for sequence in request.sequences:
                if coasts and sequence.num_computed < sequence.coasts_until:
                    coasting.append(sequence)
                elif gap := sequence.gap:
                    (singles if gap == 1 else prompts).append(sequence)
                    if kv.has_windows:
                        kv.slide(sequence.blocks, sequence.num_computed, len(request.job.prompt))
        del singles[(budget := self.limits.step_tokens) :]
        return coasting[: budget - len(singles)], singles, prompts

    def _add_prompts(self, plan: Plan, prompts: list[Sequence], admits: bool) -> None:
        newcomer = self._admission.next_in_line() if admits else None
        quota, kept = self.max_num_tokens, 0
        if self.policy.equal_progress:
            newcomers = min(len(self.waiting), len(self.residency.free_rows)) if newcomer else 0
            quota = self._even_share(plan, len(prompts) + newcomers)
            ahead, behind = [], sorted(prompts, key=attrgetter("gap"))
            kept = sum(min(sequence.gap, quota) for sequence in prompts)
        elif self._num_plans % _FAIR_PERIOD == _FAIR_PERIOD - 1:
            ahead, behind = sorted(prompts, key=attrgetter("request.serial")), []
        else:
            prompts.sort(key=attrgetter("request.rank"))
            ahead = [one for one in prompts if newcomer is None or one.request.rank < newcomer.rank]
            behind = prompts[len(ahead) :]
        for sequence in ahead:
            self._add_chunk(plan, sequence, quota)
        if newcomer:
            self._admit(plan, quota, kept)
        for index, sequence in enumerate(behind):
            later = len(behind) - index if self.policy.equal_progress else 1
            self._add_chunk(plan, sequence, self._even_share(plan, later))

    def _even_share(self, plan: Plan, contenders: int) -> int:
        """In whole blocks, so that each can use what the others have computed."""
        size = self.kv.block_tokens
        return plan.tokens_left if contenders <= 1 else max(plan.tokens_left // contenders // size, 1) * size

    def _add_chunk(self, plan: Plan, sequence: Sequence, most: int, is_new: bool = False) -> None:
        """Takes only the blocks that are free, so a prompt never preempts."""
        if plan.tokens_left:
            if not is_new:
                self.residency.catch_up(sequence)
            room = min(most, plan.tokens_left, self.kv.layout.chunk, self.residency.slots(sequence))
            self.residency.take(plan, sequence, min(sequence.gap, room))
            if sequence.gap <= self.kv.block_tokens:
                sequence.request.fetch = None

    def _admit(self, plan: Plan, quota: int, kept: int) -> None:
        """Starts requests in their order, while `kept` tokens stay unspent."""
        admission, spare = self._admission, None
        if self.policy.static and not (self.running or self._plans_in_flight):
            self.static_batch_size, self._batch_is_closed = 0, False
        while not self._batch_is_closed and (request := admission.next_in_line()):
            if plan.tokens_left <= kept:
                return
            if len(self.running) >= self.limits.running:
                break
            if not self.attachments.make_room(request):
                if self.attachments.is_loading(request):
                    continue
                return
            sequences = request.unfinished
            if not admission.has_rows(request) or self.static_batch_size + len(sequences) > self.max_batch_size:
                break
            prefix = self.residency.find_prefix(request)
            gap = sequences[0].length - prefix.num_full * self.kv.block_tokens
            # A preempted sequence may have outgrown the budget, so it is recomputed in chunks even without chunking.
            if gap > plan.tokens_left and not self.policy.chunking and not request.num_preemptions:
                return
            spare = admission.spare_blocks(self.running.values()) if spare is None else spare
            if (spare := spare - admission.blocks_needed(request, prefix)) < 0:
                break
            self.waiting.serve(request)
            self.running[request.job.id] = request
            self.static_batch_size += self.policy.static * len(sequences)
            plan.started += [request] * (request.started_at is None)
            request.note("scheduled")
            self.residency.seat(request, prefix)
            self._add_chunk(plan, sequences[0], min(quota, plan.tokens_left - kept), is_new=True)
        self._batch_is_closed = self.policy.static

    def _add_draft(self, plan: Plan, share: Share, room: int) -> int:
        """Drafts take only what the step and the pool have to spare."""
        sequence, kv = share.sequence, self.kv
        sequence.coasts_until = 0
        if self.drafter is None or sequence.num_pending > 1:
            return 0
        share.reads_hidden_states = self.drafter.reads_hidden_states
        slots = (len(sequence.blocks) + kv.pool.num_free // kv.layer_groups) * kv.block_tokens - sequence.num_computed
        wanted = sequence.request.job.stopping.max_tokens - sequence.num_generated - 1
        if (most := min(plan.tokens_left, plan.outputs_left, slots, wanted, kv.layout.chunk - share.count)) > 0:
            plan.add_draft(share, self.drafter.propose(sequence, most, room))
            sequence.num_computed += len(share.draft)
            sequence.is_verifying = bool(share.draft)
            kv.grow(sequence.blocks, sequence.num_computed)
        return len(share.draft)

    def _preempt(self, request: RequestState) -> None:
        for sequence in request.unfinished:
            self.residency.vacate(sequence)
        request.note("preempted")
        request.num_preemptions += 1
        request.fork_at = request.fetch = None
        self.num_preempted += 1
        self.waiting.add(self.running.pop(request.job.id))
