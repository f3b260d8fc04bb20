"""Spends what is left of a step's token budget on prompts, and starts waiting requests."""

from collections import Counter
from operator import attrgetter

from headrace.kv.manager import KvCacheManager, PrefixHit
from headrace.scheduling.admission import Admission
from headrace.scheduling.fairness import Fairness
from headrace.scheduling.limits import Limits
from headrace.scheduling.pacing import Pacer
from headrace.scheduling.plan import StepBuilder
from headrace.scheduling.policy import Policy
from headrace.scheduling.residency import Residency
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.waiting import WaitingQueue

_FAIR_PERIOD = 8
"""In one step of so many, prompts go by age, so that urgent ones cannot starve one that has started."""


class PrefillPlanner:
    def __init__(
        self,
        kv: KvCacheManager,
        residency: Residency,
        admission: Admission,
        fairness: Fairness,
        pacer: Pacer,
        waiting: WaitingQueue,
        running: dict[int, RequestState],
        policy: Policy,
        limits: Limits,
    ) -> None:
        self._kv = kv
        self._residency = residency
        self._admission = admission
        self._fairness = fairness
        self._pacer = pacer
        self._waiting = waiting
        self._running = running
        self._policy = policy
        self._limits = limits
        self._max_batch_size = limits.requests
        self._max_num_tokens = limits.tokens
        self._step_number = 0
        self._turns = Counter[str]()
        """For each lane, the number of the step after the last one in which it went first."""
        self.static_batch_size = 0
        self._batch_is_closed = False

    def open_static_batch(self) -> None:
        self.static_batch_size = 0
        self._batch_is_closed = False

    def fill(self, builder: StepBuilder, prompts: list[Sequence], admits: bool, step_number: int) -> None:
        """Lanes take turns at going first, and each leaves to the next what it cannot use."""
        self._step_number = step_number
        by_lane = {lane: list[Sequence]() for lane in self._waiting.lanes}
        for sequence in prompts:
            by_lane.setdefault(sequence.request.lane, []).append(sequence)
        budget = builder.tokens_left
        is_full = False
        for lane in sorted(by_lane, key=self._turns.__getitem__):
            is_first = builder.tokens_left == budget
            is_full |= self._add_prompts(builder, lane, by_lane[lane], admits)
            if is_first and builder.tokens_left < budget:
                self._turns[lane] = self._step_number + 1
        # After a failed step, the batch starts again one suspect at a time.
        if self._policy.static and is_full and not self._limits.suspects:
            self._batch_is_closed = True

    def _add_prompts(self, builder: StepBuilder, lane: str, prompts: list[Sequence], admits: bool) -> bool:
        """Schedules one lane's prompts and new requests. Returns whether the batch is full, as `_admit` does."""
        ready = self._admission.ready(lane) if admits else []
        newcomer = ready[0] if ready else None
        max_chunk = self._max_num_tokens
        reserved_tokens = 0
        yielding = []
        if self._pacer.num_watched and not self._policy.equal_progress:
            yielding = self._yielding_prompts(prompts, ready)
            prompts = [sequence for sequence in prompts if sequence not in yielding]
        if self._policy.equal_progress:
            newcomers = min(len(self._waiting), len(self._residency.rows.free)) if newcomer else 0
            max_chunk = self._even_share(builder, len(prompts) + newcomers)
            ahead = []
            behind = sorted(prompts, key=attrgetter("num_new_tokens"))
            reserved_tokens = sum(min(sequence.num_new_tokens, max_chunk) for sequence in prompts)
        elif self._step_number % _FAIR_PERIOD == _FAIR_PERIOD - 1:
            ahead = sorted(prompts, key=attrgetter("request.arrival_index"))
            behind = []
        else:
            prompts.sort(key=attrgetter("request.sort_key"))
            ahead = [
                sequence for sequence in prompts if newcomer is None or sequence.request.sort_key < newcomer.sort_key
            ]
            behind = prompts[len(ahead) :]
        budget = builder.tokens_left
        for sequence in ahead:
            self._add_chunk(builder, sequence, max_chunk)
        is_full = newcomer is not None and self._admit(builder, lane, max_chunk, reserved_tokens)
        for index, sequence in enumerate(behind):
            later = len(behind) - index if self._policy.equal_progress else 1
            self._add_chunk(builder, sequence, self._even_share(builder, later))
        is_crowded = 2 * builder.tokens_left < budget
        for sequence in yielding:
            self._add_chunk(builder, sequence, max_chunk)
            sequence.request.was_crowded_out = is_crowded
        return is_full

    def _yielding_prompts(self, prompts: list[Sequence], ready: list[RequestState]) -> list[Sequence]:
        """Long prompts let shorter ones go first, but not in two steps running if those take most of the budget."""
        is_long = self._pacer.is_long
        if all(is_long(request.params) for request in (*ready, *(sequence.request for sequence in prompts))):
            return []
        yielding = [
            sequence
            for sequence in prompts
            if is_long(sequence.request.params) and not sequence.request.was_crowded_out
        ]
        return sorted(yielding, key=attrgetter("request.sort_key"))

    def _even_share(self, builder: StepBuilder, contenders: int) -> int:
        """Divides the budget in whole blocks, so that each prompt can use what the others have computed."""
        size = self._kv.block_tokens
        if contenders <= 1:
            return builder.tokens_left
        return max(builder.tokens_left // contenders // size, 1) * size

    def _add_chunk(self, builder: StepBuilder, sequence: Sequence, max_tokens: int, is_new: bool = False) -> None:
        """Takes only the blocks that are free, so a prompt never preempts."""
        if builder.tokens_left:
            if not is_new:
                self._residency.catch_up(sequence)
            kv_room = min(self._kv.layout.max_chunk_tokens, self._residency.num_free_slots(sequence))
            num_tokens = min(sequence.num_new_tokens, max_tokens, builder.tokens_left, kv_room)
            request = sequence.request
            request.was_crowded_out = False
            if request.pace is not None and self._policy.chunking:
                # A request that starts needs a place in the step, so that the encoder reads its input.
                num_tokens = max(self._pacer.grant(request.pace, num_tokens), min(num_tokens, 1) if is_new else 0)
            if request.params.bidirectional_spans and num_tokens:
                budget = self._max_num_tokens if builder.is_empty else builder.tokens_left
                num_tokens = _keeping_images_whole(sequence, num_tokens, min(budget, kv_room))
            self._residency.schedule(builder, sequence, num_tokens)
            if sequence.num_new_tokens <= self._kv.block_tokens:
                sequence.request.fetch = None

    def _admit(self, builder: StepBuilder, lane: str, max_chunk: int, reserved_tokens: int) -> bool:
        """Starts a lane's requests in their order, while `reserved_tokens` stay unspent.

        Returns False if it stopped for want of tokens or attachments, which leaves a static batch open.
        """
        admission = self._admission
        spare_blocks = None
        running = self._running.values()
        passed: set[RequestState] = set()
        waits_for_slot = False
        while not self._batch_is_closed:
            ready = (other for other in admission.ready(lane) if not (waits_for_slot and other.attachments.adapter))
            request = next((other for other in ready if other not in passed), None)
            if request is None:
                return not waits_for_slot
            if builder.tokens_left <= reserved_tokens:
                return False
            if len(self._running) >= self._limits.running:
                break
            if request.pace is not None and not self._pacer.tokens_left(request.pace):
                passed.add(request)
                continue
            if self._fairness.is_needed and not self._limits.on_trial:
                spare_blocks = admission.spare_blocks(running) if spare_blocks is None else spare_blocks
                if self._fairness.must_yield(request, spare_blocks):
                    break
            if not self._residency.attachments.make_room(request):
                if self._residency.attachments.is_loading(request):
                    continue
                if not self._residency.attachments.needs_slot(request):
                    return False
                # Only requests without an adapter may pass one that waits for a slot, or no slot might ever be free.
                waits_for_slot = True
                continue
            sequences = request.unfinished
            if not admission.has_rows(request) or self.static_batch_size + len(sequences) > self._max_batch_size:
                break
            prefix = self._residency.find_prefix(request)
            num_new_tokens = sequences[0].length - prefix.num_full_blocks * self._kv.block_tokens
            # A preempted sequence may have outgrown the budget, so it is recomputed in chunks even without chunking.
            if num_new_tokens > builder.tokens_left and not self._policy.chunking and not request.num_preemptions:
                return False
            spare_blocks = admission.spare_blocks(running) if spare_blocks is None else spare_blocks
            needed = admission.blocks_needed(request, prefix)
            if needed > spare_blocks:
                if not admission.may_be_passed(request, prefix, running):
                    break
                passed.add(request)
                continue
            spare_blocks -= needed
            self._start(builder, request, prefix)
            self._add_chunk(builder, sequences[0], min(max_chunk, builder.tokens_left - reserved_tokens), is_new=True)
        return True

    def _start(self, builder: StepBuilder, request: RequestState, prefix: PrefixHit) -> None:
        self._waiting.serve(request)
        self._running[request.params.id] = request
        if self._policy.static:
            self.static_batch_size += len(request.unfinished)
        if request.started_at is None:
            builder.started.append(request)
        request.record_event("scheduled")
        self._fairness.note_start(request)
        self._residency.admit(request, prefix)


def _keeping_images_whole(sequence: Sequence, num_tokens: int, room: int) -> int:
    """A chunk cannot end among tokens that see each other. It takes the rest of them if there is room, or none."""
    start = sequence.num_computed_tokens
    for span_start, span_end in sequence.request.params.bidirectional_spans:
        if span_start < start + num_tokens < span_end:
            return span_end - start if span_end - start <= room else max(span_start - start, 0)
    return num_tokens
