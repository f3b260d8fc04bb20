"""The step loop's body: plan a step, launch it, and commit the tokens of one that has run."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.base.errors import RequestError, UnavailableError, first_line
from headrace.decoding.base import Decoding
from headrace.decoding.beam_search import BeamSearch
from headrace.decoding.logits_processors.chain import GuideMaker, Guides
from headrace.decoding.pooled import Pooled
from headrace.decoding.sampled import SampledDecoding
from headrace.engine.preparation import Preparer
from headrace.engine.recovery import Recovery
from headrace.engine.stats_recorder import Recorder
from headrace.engine.summary import summarise
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import FIRST_VERSION, Delta, Ending, Summary
from headrace.protocol.request import Job
from headrace.scheduling.plan import Plan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import NOTHING_ATTACHED, Attached, RequestState
from headrace.scheduling.step import Outcome, StepRunner
from headrace.text.vocabulary import Pieces

if TYPE_CHECKING:
    from headrace.models.checkpoint.weight_source import WeightSource
    from headrace.runner.worker import Device

logger = logging.getLogger(__name__)

ABORTED = Ending("abort")
_SAVING_SECONDS = 10
# While other requests could run, a step waits for masks for this share of a step's time, within these bounds.
_MASK_WAIT_SHARE = 0.3
_MIN_MASK_WAIT_SECONDS = 0.0003
_MAX_MASK_WAIT_SECONDS = 0.02


class _StepError(Exception):
    """The runner raised its argument, and the scheduler's state is sound."""


@dataclass(frozen=True, slots=True)
class _Flight:
    plan: Plan
    outcome: Callable[[], Outcome]
    launched_at: float


@dataclass(frozen=True, slots=True)
class _Compiling:
    """A job that gets no place in the scheduler until its grammar has compiled."""

    job: Job
    arrived_at: float
    guides: Guides
    attached: Attached


class Engine:
    """Not thread-safe. Every job that is added ends with exactly one delta that has a summary."""

    def __init__(
        self,
        model: ModelInfo,
        scheduler: Scheduler,
        runner: StepRunner,
        recorder: Recorder,
        pieces: Pieces | None,
        overlap: bool,
        preparer: Preparer | None = None,
        device: "Device | None" = None,
    ) -> None:
        self.device, self.weight_version = device, FIRST_VERSION
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self._recovery, self._launched = Recovery(scheduler), list[Plan]()
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.recorder = recorder
        self.guides = GuideMaker(model, pieces)
        self.workers = self.guides.workers
        self._compiling: dict[int, _Compiling] = {}
        self._step_seconds = 0.0
        self.preparer = preparer or Preparer(model)
        self._most_ahead = max(int(overlap), scheduler.stages - 1)
        self._flights: deque[_Flight] = deque()
        self._decodings: dict[RequestState, Decoding] = {}
        self._unannounced: set[RequestState] = set()
        self._unanswered: set[RequestState] = set()
        self.is_stalled = False
        """The last call of `step` could do nothing, since all wait for storage, adapters or masks."""

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        has_requests = scheduler.running or scheduler.waiting or self._compiling
        return bool(self._flights or has_requests or scheduler.kv.tiers.has_work)

    @property
    def awaits_only_masks(self) -> bool:
        """Whether no step can run until a grammar worker answers or a request arrives."""
        scheduler = self.scheduler
        if self._flights or scheduler.kv.tiers.has_work:
            return False
        return all(request.is_blocked for request in itertools.chain(scheduler.running.values(), scheduler.waiting))

    @property
    def has_memory(self) -> bool:
        return self.device is None or self.device.runner is not None

    def set_weight_version(self, version: str) -> None:
        self.weight_version, self.scheduler.kv.version = version, version.encode() * (version != FIRST_VERSION)

    def load_weights(self, source: "WeightSource") -> None:
        self._rebuild(lambda device: device.load_weights(source))

    def resume_memory(self, tags: Collection[str]) -> None:
        self._rebuild(lambda device: device.resume(tags))

    def _rebuild(self, change: Callable[["Device"], None]) -> None:
        assert self.device is not None
        try:
            change(self.device)
        finally:
            self.runner, self.preparer.tower = self.device.runner or self.runner, self.device.tower

    def add(
        self, job: Job, arrived_at: float, guides: Guides | None = None, attached: Attached = NOTHING_ATTACHED
    ) -> None:
        """The caller may have made the guides beforehand."""
        guides = guides or self.guides.make(job)
        if guides.session is None:
            self._schedule(job, arrived_at, guides, attached)
        else:
            guides.ask_first_masks()
            self._compiling[job.id] = _Compiling(job, arrived_at, guides, attached)

    def _schedule(self, job: Job, arrived_at: float, guides: Guides, attached: Attached) -> None:
        request = self.scheduler.add(job, arrived_at, attached)
        parts = request, self.scheduler, guides, self.guides.pieces
        kind = Pooled if job.pooling else SampledDecoding
        self._decodings[request] = BeamSearch(*parts, job.beams) if job.beams else kind(*parts)
        self._unannounced.add(request)
        self._unanswered.add(request)

    def cancel(self, job_id: int, ending: Ending = ABORTED) -> list[Delta]:
        if (compiling := self._compiling.pop(job_id, None)) is not None:
            compiling.guides.close()
            return [Delta(job_id, 0, [], ending, Summary())]
        request = self.scheduler.find(job_id)
        return self._conclude(request, self._decodings[request].end(ending)) if request else []

    def step(self) -> list[Delta]:
        if self.workers.is_busy and (late := self._take_masks(0.0)):
            # These are due now, so they do not wait for another step.
            self.is_stalled = False
            self.recorder.count_tokens(late)
            return late
        self.recorder.begin_step()
        deltas: list[Delta] = []
        try:
            flight = self._launch(deltas)
            self._flights += [flight] if flight else []
            self.is_stalled = not self._flights
            if len(self._flights) > (self._most_ahead if flight and not self.scheduler.limits.suspects else 0):
                deltas += self._commit(self._flights.popleft())
        except _StepError as failure:
            return deltas + self._recover(failure.args[0])
        if self._recovery.is_active:
            self._recovery.observe(deltas)
        return deltas

    def settle(self) -> list[Delta]:
        """Ends the steps in flight."""
        deltas: list[Delta] = []
        try:
            while self._flights:
                deltas += self._commit(self._flights.popleft())
        except _StepError as failure:
            deltas += self._recover(failure.args[0])
        return deltas

    def _mask_patience(self) -> float:
        """How long to wait for the masks that have just been asked for."""
        return min(max(_MASK_WAIT_SHARE * self._step_seconds, _MIN_MASK_WAIT_SECONDS), _MAX_MASK_WAIT_SECONDS)

    def _take_masks(self, patience: float) -> list[Delta]:
        """Lets the requests go on for which the grammar workers have answers."""
        self.workers.exchange(patience)
        deltas: list[Delta] = []
        for session in self.workers.take_news():
            if session.failure is not None:
                deltas += self.cancel(session.job_id, _ending_of(session.failure))
            elif (compiling := self._compiling.get(session.job_id)) is not None:
                if compiling.guides.has_first_masks:
                    del self._compiling[session.job_id]
                    self._schedule(compiling.job, compiling.arrived_at, compiling.guides, compiling.attached)
            elif (request := self.scheduler.find(session.job_id)) is not None:
                deltas += self._resume(self._decodings[request])
        return deltas

    def _resume(self, decoding: Decoding) -> list[Delta]:
        try:
            deltas = decoding.resume()
        except Exception as error:
            return self._blame(decoding.request, error)
        decoding.request.is_blocked = decoding.is_waiting
        return self._conclude(decoding.request, deltas)

    def _ask_for_drafts(self, plan: Plan) -> None:
        has_asked = False
        for share in plan.shares:
            if share.draft and (decoding := self._decodings.get(share.sequence.request)):
                has_asked |= decoding.ask_for_draft(share)
        if has_asked:
            is_alone = len(self.scheduler.running) == 1
            self.workers.exchange(_MAX_MASK_WAIT_SECONDS if is_alone else self._mask_patience())

    def _recover(self, error: Exception) -> list[Delta]:
        """Raises if the device is at fault, and not a request."""
        plans, self._launched, self._flights = self._launched, [], deque()
        try:
            self.runner.probe()
        except Exception:
            raise error from None
        self.on_failure(error)
        culprit = self._recovery.recover(error, plans)
        return self._fail(culprit, error) if culprit else []

    def _fail(self, request: RequestState, error: Exception) -> list[Delta]:
        ending = _ending_of(error)
        return self._conclude(request, self._decodings[request].end(ending) or [Delta(request.job.id, 0, [], ending)])

    def _blame(self, request: RequestState, error: Exception) -> list[Delta]:
        """For a fault in the host's work on one request."""
        if not isinstance(error, RequestError):
            logger.error("a request failed in the engine", exc_info=error)
            self.on_failure(error)
        return self._fail(request, error)

    def save_cache(self) -> None:
        """Before a stop, gives storage some seconds to take what it has not got yet."""
        tiers, deadline = self.scheduler.kv.tiers, time.monotonic() + _SAVING_SECONDS
        if tiers.storage is None or not self.has_memory:
            return
        names, count = tiers.owed_to_storage(), tiers.storage.most_backlog
        while tiers.storage.drain(deadline) and names and time.monotonic() < deadline:
            tiers.save_later(names[:count])
            del names[:count]
            while self.busy:
                self.step()

    def close(self) -> None:
        if storage := self.scheduler.kv.tiers.storage:
            storage.close()
        self.scheduler.kv.tiers.pages.clear()
        self.workers.close()
        self.preparer.close()
        if self.device is not None:
            self.device.close()
        self.runner.close()
        if self.scheduler.drafter is not None:
            self.scheduler.drafter.close()

    def _launch(self, refusals: list[Delta]) -> _Flight | None:
        plan = self.scheduler.plan()
        if plan is None:
            return None
        if self.scheduler.drafter is not None:
            self._ask_for_drafts(plan)
        for share in plan.shares:
            if decoding := self._decodings.get(share.sequence.request):
                try:
                    decoding.prepare(share, plan.step)
                except Exception as error:
                    refusals += self._blame(decoding.request, error)
        self._launched.append(plan)
        launched_at = time.monotonic()
        try:
            return _Flight(plan, self.runner.launch(plan.step), launched_at)
        except Exception as error:
            raise _StepError(error) from None

    def _commit(self, flight: _Flight) -> list[Delta]:
        try:
            outcome, deltas = flight.outcome(), list[Delta]()
        except Exception as error:
            raise _StepError(error) from None
        self._step_seconds = time.monotonic() - flight.launched_at
        del self._launched[0]
        self.scheduler.retire(flight.plan)
        for job_id, output in outcome.encoded.items():
            if asking := self.scheduler.find(job_id):
                self._decodings[asking].arrays["encoder_output"] = output
        # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
        for sequence, token_id in zip(flight.plan.coasting, outcome.sampled, strict=False):
            if sequence.ending is None:
                try:
                    deltas.append(delta := self._decodings[sequence.request].commit_coasting(sequence, token_id))
                except Exception as error:
                    deltas += self._blame(sequence.request, error)
                    continue
                if delta.ending is not None:
                    self._conclude(sequence.request, [delta])
        for share in flight.plan.shares:
            if share.sequence.ending is None:
                request = share.sequence.request
                if share.samples and request in self._unanswered:
                    self._unanswered.remove(request)
                    request.note("first_token")
                try:
                    decoding = self._decodings[request]
                    own = decoding.commit(share, outcome)
                except Exception as error:
                    deltas += self._blame(request, error)
                    continue
                request.is_blocked = decoding.is_waiting
                deltas += self._conclude(request, own)
        if self.workers.is_busy:
            deltas += self._take_masks(self._mask_patience())
        if flight.plan.step.rows:
            self.recorder.end_step(flight.plan, deltas)
        else:
            self.recorder.count_tokens(deltas)
        return deltas

    def _conclude(self, request: RequestState, deltas: list[Delta]) -> list[Delta]:
        if deltas and request in self._unannounced:
            self._unannounced.remove(request)
            deltas[0].opening = summarise(request, self.weight_version)
        if deltas and deltas[-1].ending is not None and not request.unfinished:
            request.note("finished")
            decoding = self._decodings.pop(request)
            decoding.guides.close()
            deltas[-1].summary = summarise(request, self.weight_version)
            deltas[-1].arrays = decoding.final_arrays()
            self._unanswered.discard(request)
            self.recorder.note_finished(request)
        return deltas


def _ending_of(error: Exception) -> Ending:
    if isinstance(error, RequestError):
        return Ending("error", error=str(error), refused=True)
    message = f"the engine failed on this request: {first_line(error)}"
    return Ending("error", error=message, unavailable=isinstance(error, UnavailableError))
