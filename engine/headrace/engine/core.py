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
from headrace.decoding.logits_processors.chain import ProcessorChain, ProcessorFactory
from headrace.decoding.pooled import Pooled
from headrace.decoding.sampled import SampledDecoding
from headrace.engine.preparation import Preparer
from headrace.engine.recovery import Recovery
from headrace.engine.stats_recorder import StatsRecorder
from headrace.engine.summary import summarize
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import FIRST_VERSION, EngineOutput, Finish, RequestSummary
from headrace.protocol.request import EngineRequest
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments, RequestState
from headrace.scheduling.step import StepOutput, StepRunner
from headrace.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from headrace.models.checkpoint.weight_source import WeightSource
    from headrace.runner.worker import Worker

logger = logging.getLogger(__name__)

ABORTED = Finish("abort")
_SAVING_SECONDS = 10
# While other requests could run, a step waits for masks for this share of a step's time, within these bounds.
_MASK_WAIT_SHARE = 0.3
_MIN_MASK_WAIT_SECONDS = 0.0003
_MAX_MASK_WAIT_SECONDS = 0.02


class _StepError(Exception):
    """The runner raised its argument, and the scheduler's state is sound."""


@dataclass(frozen=True, slots=True)
class _Flight:
    plan: StepPlan
    outcome: Callable[[], StepOutput]
    launched_at: float


@dataclass(frozen=True, slots=True)
class _Compiling:
    """A job that gets no place in the scheduler until its grammar has compiled."""

    job: EngineRequest
    arrived_at: float
    guides: ProcessorChain
    attached: RequestAttachments


class EngineCore:
    """Not thread-safe. Every job that is added ends with exactly one delta that has a summary."""

    def __init__(
        self,
        model: ModelInfo,
        scheduler: Scheduler,
        runner: StepRunner,
        recorder: StatsRecorder,
        vocabulary: Vocabulary | None,
        overlap: bool,
        preparer: Preparer | None = None,
        device: "Worker | None" = None,
    ) -> None:
        self.worker, self.weight_version = device, FIRST_VERSION
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self._recovery, self._launched = Recovery(scheduler), list[StepPlan]()
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.recorder = recorder
        self.processor_factory = ProcessorFactory(model, vocabulary)
        self.grammar_workers = self.processor_factory.workers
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
        return self.worker is None or self.worker.runner is not None

    def set_weight_version(self, version: str) -> None:
        self.weight_version, self.scheduler.kv.version = version, version.encode() * (version != FIRST_VERSION)

    def load_weights(self, source: "WeightSource") -> None:
        self._rebuild(lambda device: device.load_weights(source))

    def resume_memory(self, tags: Collection[str]) -> None:
        self._rebuild(lambda device: device.resume(tags))

    def _rebuild(self, change: Callable[["Worker"], None]) -> None:
        assert self.worker is not None
        try:
            change(self.worker)
        finally:
            self.runner, self.preparer.tower = self.worker.runner or self.runner, self.worker.tower

    def add(
        self,
        request: EngineRequest,
        arrived_at: float,
        processors: ProcessorChain | None = None,
        attached: RequestAttachments = NO_ATTACHMENTS,
    ) -> None:
        """The caller may have made the guides beforehand."""
        processors = processors or self.processor_factory.make(request)
        if processors.session is None:
            self._schedule(request, arrived_at, processors, attached)
        else:
            processors.ask_first_masks()
            self._compiling[request.id] = _Compiling(request, arrived_at, processors, attached)

    def _schedule(
        self, engine_request: EngineRequest, arrived_at: float, processors: ProcessorChain, attached: RequestAttachments
    ) -> None:
        request = self.scheduler.add(engine_request, arrived_at, attached)
        parts = request, self.scheduler, processors, self.processor_factory.vocabulary
        kind = Pooled if engine_request.pooling else SampledDecoding
        self._decodings[request] = (
            BeamSearch(*parts, engine_request.beam_search) if engine_request.beam_search else kind(*parts)
        )
        self._unannounced.add(request)
        self._unanswered.add(request)

    def cancel(self, request_id: int, finish: Finish = ABORTED) -> list[EngineOutput]:
        if (compiling := self._compiling.pop(request_id, None)) is not None:
            compiling.guides.close()
            return [EngineOutput(request_id, 0, [], finish, RequestSummary())]
        request = self.scheduler.find(request_id)
        return self._conclude(request, self._decodings[request].end(finish)) if request else []

    def step(self) -> list[EngineOutput]:
        if self.grammar_workers.is_busy and (late := self._take_masks(0.0)):
            # These are due now, so they do not wait for another step.
            self.is_stalled = False
            self.recorder.count_tokens(late)
            return late
        self.recorder.begin_step()
        outputs: list[EngineOutput] = []
        try:
            flight = self._launch(outputs)
            self._flights += [flight] if flight else []
            self.is_stalled = not self._flights
            if len(self._flights) > (self._most_ahead if flight and not self.scheduler.limits.suspects else 0):
                outputs += self._commit(self._flights.popleft())
        except _StepError as failure:
            return outputs + self._recover(failure.args[0])
        if self._recovery.is_active:
            self._recovery.observe(outputs)
        return outputs

    def settle(self) -> list[EngineOutput]:
        """Ends the steps in flight."""
        outputs: list[EngineOutput] = []
        try:
            while self._flights:
                outputs += self._commit(self._flights.popleft())
        except _StepError as failure:
            outputs += self._recover(failure.args[0])
        return outputs

    def _mask_patience(self) -> float:
        """How long to wait for the masks that have just been asked for."""
        return min(max(_MASK_WAIT_SHARE * self._step_seconds, _MIN_MASK_WAIT_SECONDS), _MAX_MASK_WAIT_SECONDS)

    def _take_masks(self, patience: float) -> list[EngineOutput]:
        """Lets the requests go on for which the grammar workers have answers."""
        self.grammar_workers.exchange(patience)
        outputs: list[EngineOutput] = []
        for session in self.grammar_workers.take_news():
            if session.failure is not None:
                outputs += self.cancel(session.job_id, _ending_of(session.failure))
            elif (compiling := self._compiling.get(session.job_id)) is not None:
                if compiling.guides.has_first_masks:
                    del self._compiling[session.job_id]
                    self._schedule(compiling.job, compiling.arrived_at, compiling.guides, compiling.attached)
            elif (request := self.scheduler.find(session.job_id)) is not None:
                outputs += self._resume(self._decodings[request])
        return outputs

    def _resume(self, decoding: Decoding) -> list[EngineOutput]:
        try:
            outputs = decoding.resume()
        except Exception as error:
            return self._blame(decoding.request, error)
        decoding.request.is_blocked = decoding.is_waiting
        return self._conclude(decoding.request, outputs)

    def _ask_for_drafts(self, plan: StepPlan) -> None:
        has_asked = False
        for scheduled in plan.scheduled:
            if scheduled.draft and (decoding := self._decodings.get(scheduled.sequence.request)):
                has_asked |= decoding.ask_for_draft(scheduled)
        if has_asked:
            is_alone = len(self.scheduler.running) == 1
            self.grammar_workers.exchange(_MAX_MASK_WAIT_SECONDS if is_alone else self._mask_patience())

    def _recover(self, error: Exception) -> list[EngineOutput]:
        """Raises if the device is at fault, and not a request."""
        plans, self._launched, self._flights = self._launched, [], deque()
        try:
            self.runner.probe()
        except Exception:
            raise error from None
        self.on_failure(error)
        culprit = self._recovery.recover(error, plans)
        return self._fail(culprit, error) if culprit else []

    def _fail(self, request: RequestState, error: Exception) -> list[EngineOutput]:
        finish = _ending_of(error)
        return self._conclude(
            request, self._decodings[request].end(finish) or [EngineOutput(request.params.id, 0, [], finish)]
        )

    def _blame(self, request: RequestState, error: Exception) -> list[EngineOutput]:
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
        names, count = tiers.owed_to_storage(), tiers.storage.max_backlog
        while tiers.storage.drain(deadline) and names and time.monotonic() < deadline:
            tiers.save_later(names[:count])
            del names[:count]
            while self.busy:
                self.step()

    def close(self) -> None:
        if storage := self.scheduler.kv.tiers.storage:
            storage.close()
        self.scheduler.kv.tiers.pages.clear()
        self.grammar_workers.close()
        self.preparer.close()
        if self.worker is not None:
            self.worker.close()
        self.runner.close()
        if self.scheduler.drafter is not None:
            self.scheduler.drafter.close()

    def _launch(self, refusals: list[EngineOutput]) -> _Flight | None:
        plan = self.scheduler.plan()
        if plan is None:
            return None
        if self.scheduler.drafter is not None:
            self._ask_for_drafts(plan)
        for scheduled in plan.scheduled:
            if decoding := self._decodings.get(scheduled.sequence.request):
                try:
                    decoding.prepare(scheduled, plan.step)
                except Exception as error:
                    refusals += self._blame(decoding.request, error)
        self._launched.append(plan)
        launched_at = time.monotonic()
        try:
            return _Flight(plan, self.runner.launch(plan.step), launched_at)
        except Exception as error:
            raise _StepError(error) from None

    def _commit(self, flight: _Flight) -> list[EngineOutput]:
        try:
            step_output, outputs = flight.outcome(), list[EngineOutput]()
        except Exception as error:
            raise _StepError(error) from None
        self._step_seconds = time.monotonic() - flight.launched_at
        del self._launched[0]
        self.scheduler.retire(flight.plan)
        for request_id, output in step_output.encoded.items():
            if asking := self.scheduler.find(request_id):
                self._decodings[asking].arrays["encoder_output"] = output
        # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
        for sequence, token_id in zip(flight.plan.coasting, step_output.sampled, strict=False):
            if sequence.finish is None:
                try:
                    outputs.append(
                        engine_output := self._decodings[sequence.request].commit_coasting(sequence, token_id)
                    )
                except Exception as error:
                    outputs += self._blame(sequence.request, error)
                    continue
                if engine_output.finish is not None:
                    self._conclude(sequence.request, [engine_output])
        for scheduled in flight.plan.scheduled:
            if scheduled.sequence.finish is None:
                request = scheduled.sequence.request
                if scheduled.samples and request in self._unanswered:
                    self._unanswered.remove(request)
                    request.note("first_token")
                try:
                    decoding = self._decodings[request]
                    own = decoding.commit(scheduled, step_output)
                except Exception as error:
                    outputs += self._blame(request, error)
                    continue
                request.is_blocked = decoding.is_waiting
                outputs += self._conclude(request, own)
        if self.grammar_workers.is_busy:
            outputs += self._take_masks(self._mask_patience())
        if flight.plan.step.rows:
            self.recorder.end_step(flight.plan, outputs)
        else:
            self.recorder.count_tokens(outputs)
        return outputs

    def _conclude(self, request: RequestState, outputs: list[EngineOutput]) -> list[EngineOutput]:
        if outputs and request in self._unannounced:
            self._unannounced.remove(request)
            outputs[0].first_summary = summarize(request, self.weight_version)
        if outputs and outputs[-1].finish is not None and not request.unfinished:
            request.note("finished")
            decoding = self._decodings.pop(request)
            decoding.processors.close()
            outputs[-1].summary = summarize(request, self.weight_version)
            outputs[-1].arrays = decoding.final_arrays()
            self._unanswered.discard(request)
            self.recorder.note_finished(request)
        return outputs


def _ending_of(error: Exception) -> Finish:
    if isinstance(error, RequestError):
        return Finish("error", error=str(error), refused=True)
    message = f"the engine failed on this request: {first_line(error)}"
    return Finish("error", error=message, unavailable=isinstance(error, UnavailableError))
