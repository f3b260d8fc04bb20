"""Spends one token budget in each step: first on running decodes, then on prompts and on new requests.

There are no phases. A sequence has tokens that are known and tokens that are computed, and a step narrows the
difference. So prefill, chunked prefill, decode and resuming after a preemption are all the same case.
"""

import math
import time
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from headrace.kv.manager import KvCacheManager
from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest
from headrace.scheduling.admission import Admission
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.drafts import Drafter, DraftPlanner
from headrace.scheduling.fairness import Fairness
from headrace.scheduling.fast_decode import FastDecodeResult
from headrace.scheduling.limits import Limits
from headrace.scheduling.pacing import Pacer
from headrace.scheduling.plan import ScheduledSequence, StepBuilder, StepPlan
from headrace.scheduling.policy import Policy
from headrace.scheduling.prefill import PrefillPlanner
from headrace.scheduling.recurrent import RecurrentStates
from headrace.scheduling.residency import Residency
from headrace.scheduling.rows import RowPool
from headrace.scheduling.state import NO_ATTACHMENTS, DraftResult, Pace, RequestAttachments, RequestState, Sequence
from headrace.scheduling.step import StepOutput
from headrace.scheduling.trials import Trials
from headrace.scheduling.waiting import WaitingQueue

_MAX_PIPELINED_DRAFTERS = 11
"""Drafts leave a pipeline only one step in flight, so more running requests than this get none."""


class _Candidates(NamedTuple):
    """The running sequences that could take part in a step."""

    fast_decodes: list[Sequence]
    decodes: list[Sequence]
    """These lack one token, and take the general path."""
    prefills: list[Sequence]
    """These lack more than one token."""


class Scheduler:
    """Owns the requests' sequences. A step is scheduled, then retired, and then its tokens are appended."""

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
        pp_size: int = 1,
    ) -> None:
        self.kv = kv
        self.policy = policy
        self.drafter = drafter
        self.max_batch_size = max_batch_size
        self.max_num_tokens = max_num_tokens
        self.pp_size = pp_size
        """The number of pipeline stages. So many steps must be in flight to keep all of them busy."""
        self.limits = Limits(max_batch_size, max_num_tokens)
        self.waiting = WaitingQueue()
        self.running: dict[int, RequestState] = {}
        self.attachments = attachments or Attachments()
        self.num_preempted = 0
        self._extra_outputs = extra_outputs
        self._states = RecurrentStates(kv, max_num_tokens) if kv.layout.has_state else None
        # A sequence that gave up its row would lose its recurrent state.
        self._rows = RowPool(max_batch_size, lends=not (policy.static or self._states))
        self.residency = Residency(kv, self._rows, self.attachments, self._states)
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
        self._steps_in_flight = 0
        self._num_steps = 0
        self._num_arrived = 0

    @property
    def static_batch_size(self) -> int:
        return self._prefill.static_batch_size

    @property
    def has_started_requests(self) -> bool:
        return bool(self.running) or any(request.num_preemptions for request in self.waiting)

    def add(
        self, params: EngineRequest, arrived_at: float, attachments: RequestAttachments = NO_ATTACHMENTS
    ) -> RequestState:
        self._num_arrived += 1
        blocks = self.residency.empty_blocks(params, attachments)
        request = RequestState.of(params, arrived_at, self._num_arrived, blocks, attachments)
        if self._states and request.reads_last_token:
            request.needs_last_token = True  # `discard_sample` could not take a token back out of the state.
        request.lane = params.tenant.name
        if params.batch_id is not None:
            request.lane += " batches"
            request.pace = self._batch_paces.setdefault(params.batch_id, self.pacer.new_pace())
        elif self.pacer.may_be_costly(params) or self._rows.is_wide(request):
            request.pace = self.pacer.new_pace()
        self._count_open(request, 1)
        self.waiting.add(request)
        return request

    def find(self, request_id: int) -> RequestState | None:
        return self.running.get(request_id) or self.waiting.get(request_id)

    def schedule(self) -> StepPlan | None:
        """Plans the next step. Returns None if nothing can run before a step is retired, or storage has answered."""
        self.pacer.begin_step()
        drafter = self.drafter
        is_drafting = drafter is not None and drafter.is_active
        is_drafting &= self.pp_size == 1 or len(self.running) <= _MAX_PIPELINED_DRAFTERS
        if drafter and is_drafting and self._steps_in_flight:
            if self.pp_size > 1 or drafter.awaits_tokens(self.running.values()):
                return None  # A draft continues from the last token, which only the device knows yet.
            is_drafting = False
        self.kv.tiers.begin_step()
        self.attachments.begin_step()
        builder = StepBuilder(self.limits.step_tokens, self._extra_outputs)
        if not self._fill(builder, is_drafting):
            return None
        if drafter:
            planner = DraftPlanner(drafter, self.kv, self.pacer)
            planner.add_client_drafts(builder)
            if is_drafting:
                planner.add_own_drafts(builder, self.limits.step_tokens - builder.tokens_left)
        if self._states:
            self._states.finish_step(builder)
        transfers = self.kv.tiers.take_transfers()
        if not builder.is_empty:
            plan = builder.build(transfers, self.attachments.has_adapters, self.attachments.take_encoder_inputs())
            self.pacer.note_launch(plan)
            if drafter:
                drafter.note_launch(plan)
        elif transfers or builder.state_copies:
            plan = builder.build(transfers, has_adapters=False, encoder_inputs=[])
        else:
            return None
        self._steps_in_flight += 1
        self._num_steps += 1
        return plan

    def retire(self, plan: StepPlan) -> None:
        """Notes that a step has run. It must precede the appending of that step's tokens."""
        self._end_flight(plan)
        if self.drafter:
            self.drafter.note_retirement(plan)
        if self.limits.suspects:
            self._trials.note_success(plan)

    def commit_fast_decodes(self, plan: StepPlan, step_output: StepOutput) -> FastDecodeResult:
        result = plan.fast_decodes.commit(step_output, self.finish)
        if plan.fast_chains.sequences:
            plan.fast_chains.commit(step_output.sampled[len(plan.fast_decodes.sequences) :], self.finish, result)
        return result

    def discard_sample(self, scheduled: ScheduledSequence) -> None:
        """Gives up the token that a decode in flight will sample. A later step computes its position again."""
        scheduled.samples = False
        scheduled.sequence.num_computed_tokens -= 1
        scheduled.sequence.num_pending_tokens -= 1

    def append_token(self, sequence: Sequence, token_id: int, is_on_device: bool) -> None:
        """`is_on_device` says that the sampler has itself appended this token to the sequence's row."""
        sequence.token_ids.append(token_id)
        sequence.last_token_is_stale = not is_on_device

    def accept_draft(self, sequence: Sequence, result: DraftResult, num_computed: int) -> None:
        """Takes the result of a verification. The KV of the first `num_computed` accepted tokens is in place.

        A recurrent state has not taken them in, so such a model computes them again.
        """
        sequence.draft_result = result
        if not self._states:
            sequence.num_computed_tokens += num_computed

    def fork(self, parents: dict[Sequence, Sequence]) -> None:
        """Makes each sequence a copy of its parent, for beam search. None of them may be in a step."""
        self.residency.fork(parents)

    def set_blocked(self, request: RequestState, is_blocked: bool) -> None:
        """A blocked request keeps its rows and blocks, but sits out of steps."""
        request.is_blocked = is_blocked

    def finish(self, sequence: Sequence, finish: Finish) -> None:
        """Ends a sequence, and forgets its request if that was the last. A step in flight keeps its blocks."""
        request = sequence.request
        sequence.finish = finish
        if not sequence.steps_in_flight:
            self.residency.free(sequence)
        if not request.unfinished and self.find(request.params.id) is request:
            self._count_open(request, -1)
            request.fetch = None
            request.attachments.received.clear()
            self.running.pop(request.params.id, None)
            self.waiting.discard(request)
            self.limits.suspects.pop(request, None)

    def retract(self) -> int:
        """Preempts all running requests, and says how many there were. No step may be in flight."""
        running = list(self.running.values())
        for request in running:
            self._preempt(request)
        return len(running)

    def abandon(self, plans: list[StepPlan]) -> None:
        """Takes the place of `retire` for all steps in flight, if what they wrote cannot be trusted."""
        for plan in reversed(plans):
            self.kv.tiers.cancel_transfers(plan.step.transfers)
            self._end_flight(plan)
            for scheduled in plan.scheduled:
                if scheduled.num_scored:
                    scheduled.sequence.request.next_scored = scheduled.first_scored
        self.retract()
        self.flush()

    def flush(self) -> int:
        """Forgets the cached blocks on the device and in host memory, and says how many there were."""
        self.attachments.flush()
        return self.kv.tiers.flush()

    def forget_fetches(self) -> None:
        """Drops all reads from storage, so that they start again on the next one."""
        for request in (*self.waiting, *self.running.values()):
            request.fetch = None

    def _count_open(self, request: RequestState, change: int) -> None:
        if request.pace is not None:
            self.pacer.num_watched += change
        self._fairness.count_open(request.lane, change)

    def _end_flight(self, plan: StepPlan) -> None:
        self._steps_in_flight -= 1
        if plan.step.rows:
            self.pacer.note_retirement()
        if storage := self.kv.tiers.storage:
            for block_hash, host_block in plan.step.transfers.saves:
                storage.save(block_hash, host_block)
        plan.fast_decodes.retire(self.residency.free)
        plan.fast_chains.retire(self.residency.free)
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            sequence.num_pending_tokens -= scheduled.samples
            sequence.steps_in_flight -= 1
            if scheduled.draft:
                sequence.is_verifying = False
                sequence.num_computed_tokens -= len(scheduled.draft)  # `accept_draft` counts the accepted ones again.
            if sequence.finish is not None and not sequence.steps_in_flight:
                self.residency.free(sequence)

    def _fill(self, builder: StepBuilder, is_drafting: bool) -> bool:
        """Returns False if it would have to preempt while a step is in flight, which may yet free some blocks."""
        self.limits.on_trial = None
        self._num_wanted_rows = 0
        if self.waiting and not self._make_way():
            return False
        has_preempted = False
        while True:
            if self._try_fill(builder, is_drafting, admits=not has_preempted):
                if not builder.is_empty or self._steps_in_flight:
                    return True
                if self.pacer.wake_all():
                    continue
                if not self.running or self.kv.tiers.has_work:
                    return True
                # A blocked request will go on, and free its blocks when it ends.
                if any(request.is_blocked for request in self.running.values()):
                    return True
            if self._steps_in_flight:
                return False
            holders = self._fairness.richest_lane() if self._fairness.is_needed else self.running.values()
            self._preempt(max(holders, key=attrgetter("sort_key")))
            has_preempted = True

    def _make_way(self) -> bool:
        """Preempts, and takes borrowed rows back, for the next requests. Returns False if that must wait for a step."""
        heads = [head for head in self._admission.heads() if head.pace not in self.pacer.resting]
        if not heads:
            return True
        victims = self._choose_victims(heads)
        if victims and self._steps_in_flight:
            return False
        for victim in victims:
            self._preempt(victim)
        if not self.pacer.num_watched:
            return True
        self._num_wanted_rows = sum(map(self._rows.num_owned, heads))
        num_missing = self._num_wanted_rows - len(self._rows.free)
        if num_missing > 0:
            for sequence in self._rows.borrowers(self.running.values())[-num_missing:]:
                if self._steps_in_flight:
                    return False
                self._rows.release(sequence)
        return True

    def _choose_victims(self, heads: list[RequestState]) -> list[RequestState]:
        """A tenant's claim to its share comes before the priorities within a tenant."""
        if self._fairness.is_needed and (claim := self._fairness.find_victims(heads)):
            claimant, victims = claim
            self._fairness.reserve_for(claimant)
            return victims
        for head in heads:
            if victims := self._admission.victims(head, self.running.values()):
                return victims
        return []

    def _try_fill(self, builder: StepBuilder, is_drafting: bool, admits: bool) -> bool:
        """Returns False if the running decodes need more blocks than are free."""
        for party in self._trials.parties():
            self.limits.on_trial = party
            candidates = self._find_candidates()
            if self.pp_size > 1:
                candidates = self._micro_batch(candidates, is_drafting)
            if sum(map(self.residency.blocks_needed, candidates.decodes)) > self.kv.pool.num_free:
                return False
            self._add_decodes(builder, candidates)
            if candidates.prefills or self.waiting:
                if self.policy.static and not (self.running or self._steps_in_flight):
                    self._prefill.open_static_batch()
                self._prefill.fill(builder, candidates.prefills, admits, self._num_steps)
            if not builder.is_empty:
                break
        return True

    def _add_decodes(self, builder: StepBuilder, candidates: _Candidates) -> None:
        general: list[Sequence] = []
        for sequence in candidates.decodes:
            stays_fast = self.residency.continue_fast_decode(builder, sequence)
            (candidates.fast_decodes if stays_fast else general).append(sequence)
        builder.add_fast_decodes(candidates.fast_decodes)
        for sequence in general:
            self.residency.schedule(builder, sequence, 1)

    def _find_candidates(self) -> _Candidates:
        """The decodes are cut to the step's token budget."""
        fast_decodes: list[Sequence] = []
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        kv = self.kv
        for sequences in self._allowed_sequences():
            for sequence in sequences:
                if sequence.num_computed_tokens < sequence.fast_decode_until:
                    fast_decodes.append(sequence)
                    continue
                num_new_tokens = sequence.num_new_tokens
                if num_new_tokens == 1:
                    decodes.append(sequence)
                elif num_new_tokens:
                    prefills.append(sequence)
                if num_new_tokens and kv.has_windows:
                    prompt_length = len(sequence.request.params.prompt_token_ids)
                    kv.remove_skipped_blocks(sequence.blocks, sequence.num_computed_tokens, prompt_length)
        budget = self.limits.step_tokens
        del decodes[budget:]
        del fast_decodes[budget - len(decodes) :]
        return _Candidates(fast_decodes, decodes, prefills)

    def _micro_batch(self, candidates: _Candidates, is_drafting: bool) -> _Candidates:
        """Takes one pipeline stage's share of the decodes.

        A sequence whose token is still in the pipeline sits out, since the first stage would need that token.
        """
        fast_decodes, decodes, prefills = (
            [sequence for sequence in sequences if not sequence.num_pending_tokens] for sequences in candidates
        )
        if not is_drafting:  # With drafts, only one step is in flight.
            num_sequences = sum(len(request.sequences) for request in self.running.values())
            size = math.ceil(num_sequences / self.pp_size)
            del decodes[size:]
            del fast_decodes[size - len(decodes) :]
        return _Candidates(fast_decodes, decodes, prefills)

    def _allowed_sequences(self) -> Iterable[list[Sequence]]:
        """Gives, for each running request, the sequences that neither a trial nor their pace keeps out of this step."""
        if not (self.pacer.num_watched or self.limits.suspects):
            return map(attrgetter("sequences"), self.running.values())
        self.pacer.forget_grants()
        resting = self.pacer.resting
        requests = [request for request in self.running.values() if request.pace not in resting]
        if self.limits.suspects:
            requests = [request for request in requests if not self.limits.sits_out(request)]
        return [
            request.sequences if request.pace is None else self._paced_sequences(request, request.pace)
            for request in requests
        ]

    def _paced_sequences(self, request: RequestState, pace: Pace) -> list[Sequence]:
        if self._rows.is_wide(request):
            self._rows.lend(request, self._num_wanted_rows)
        wanted = [(sequence, sequence.num_new_tokens) for sequence in request.sequences if sequence.row is not None]
        decodes = [sequence for sequence, num_tokens in wanted if num_tokens == 1]
        num_granted = self.pacer.grant(pace, len(decodes))
        if num_granted < len(decodes):
            decodes = sorted(decodes, key=attrgetter("num_computed_tokens"))[:num_granted]
        return decodes + [sequence for sequence, num_tokens in wanted if num_tokens > 1]

    def _preempt(self, request: RequestState) -> None:
        for sequence in request.unfinished:
            self.residency.free(sequence)
        request.record_event("preempted")
        request.num_preemptions += 1
        request.fork_at = None
        request.fetch = None
        self.num_preempted += 1
        self.waiting.add(self.running.pop(request.params.id))
