"""The step loop's body: plan a step, launch it, and commit the tokens of one that has run."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from headrace.core.model_info import ModelInfo
from headrace.core.preparing import Preparer
from headrace.core.protocol import FIRST_VERSION, Delta, Ending, Job
from headrace.core.recorder import Recorder
from headrace.core.recovery import Recovery
from headrace.core.summary import summarise
from headrace.decoding.beams import BeamSearch
from headrace.decoding.decoding import Decoding
from headrace.decoding.pooled import Pooled
from headrace.decoding.sampled import SampledDecoding
from headrace.errors import RequestError, first_line
from headrace.guides.guides import GuideMaker, Guides
from headrace.scheduling.plan import Plan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import NOTHING_ATTACHED, Attached, RequestState
from headrace.scheduling.step import Outcome, Step
from headrace.text.pieces import Pieces

if TYPE_CHECKING:
    from headrace.core.device import Device
    from headrace.models.source import WeightSource

logger = logging.getLogger(__name__)

ABORTED = Ending("abort")
_SAVING_SECONDS = 10


class StepRunner(Protocol):
    def launch(self, step: Step) -> Callable[[], Outcome]:
        """Starts a step. Calling the result waits for it."""

    def probe(self) -> None: ...

    def close(self) -> None: ...


class _StepError(Exception):
    """The runner raised its argument, and the scheduler's state is sound."""


@dataclass(frozen=True, slots=True)
class _Flight:
    plan: Plan
    outcome: Callable[[], Outcome]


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
        self.preparer = preparer or Preparer(model)
        self._most_ahead = max(int(overlap), scheduler.stages - 1)
        self._flights: deque[_Flight] = deque()
        self._decodings: dict[RequestState, Decoding] = {}
        self._unannounced: set[RequestState] = set()
        self._unanswered: set[RequestState] = set()
        self.is_stalled = False
        """The last call of `step` could do nothing, since all wait for storage or for adapters."""

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        return bool(self._flights or scheduler.running or scheduler.waiting or scheduler.kv.tiers.has_work)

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
        self, job: Job, arrived_at: float, guides: list[Guides] | None = None, attached: Attached = NOTHING_ATTACHED
    ) -> None:
        """The caller may have made the guides beforehand."""
        guides = guides or self.guides.make(job)
        request = self.scheduler.add(job, arrived_at, attached)
        parts = request, self.scheduler, guides, self.guides.pieces
        kind = Pooled if job.pooling else SampledDecoding
        self._decodings[request] = BeamSearch(*parts, job.beams) if job.beams else kind(*parts)
        self._unannounced.add(request)
        self._unanswered.add(request)

    def cancel(self, job_id: int, ending: Ending = ABORTED) -> list[Delta]:
        request = self.scheduler.find(job_id)
        return self._conclude(request, self._decodings[request].end(ending)) if request else []

    def step(self) -> list[Delta]:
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
        is_refusal = isinstance(error, RequestError)
        message = str(error) if is_refusal else f"the engine failed on this request: {first_line(error)}"
        ending = Ending("error", error=message, refused=is_refusal)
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
        for share in plan.shares:
            if decoding := self._decodings.get(share.sequence.request):
                try:
                    decoding.prepare(share, plan.step)
                except Exception as error:
                    refusals += self._blame(decoding.request, error)
        self._launched.append(plan)
        try:
            return _Flight(plan, self.runner.launch(plan.step))
        except Exception as error:
            raise _StepError(error) from None

    def _commit(self, flight: _Flight) -> list[Delta]:
        try:
            outcome, deltas = flight.outcome(), list[Delta]()
        except Exception as error:
            raise _StepError(error) from None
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
                    own = self._decodings[request].commit(share, outcome)
                except Exception as error:
                    deltas += self._blame(request, error)
                    continue
                deltas += self._conclude(request, own)
        if flight.plan.step.rows:
            self.recorder.end_step(flight.plan, deltas)
        return deltas

    def _conclude(self, request: RequestState, deltas: list[Delta]) -> list[Delta]:
        if deltas and request in self._unannounced:
            self._unannounced.remove(request)
            deltas[0].opening = summarise(request, self.weight_version)
        if deltas and deltas[-1].ending is not None and not request.unfinished:
            request.note("finished")
            deltas[-1].summary, deltas[-1].arrays = (
                summarise(request, self.weight_version),
                self._decodings.pop(request).final_arrays(),
            )
            self._unanswered.discard(request)
            self.recorder.note_finished(request)
        return deltas
