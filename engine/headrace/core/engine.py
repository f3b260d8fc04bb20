"""The step loop's body: plan a step, launch it, and commit the tokens of one that has run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from headrace.core.protocol import Delta, Ending, Job, ModelInfo, Summary
from headrace.core.recorder import Recorder
from headrace.decoding.beams import BeamSearch
from headrace.decoding.decoding import Decoding
from headrace.decoding.sampled import SampledDecoding
from headrace.errors import RequestError
from headrace.guides.guides import GuideMaker, Guides
from headrace.scheduling.plan import Plan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState
from headrace.scheduling.step import Outcome, Step
from headrace.text.pieces import Pieces


class StepRunner(Protocol):
    def launch(self, step: Step) -> Callable[[], Outcome]:
        """Starts a step. Calling the result waits for it."""

    def close(self) -> None: ...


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
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.recorder = recorder
        self.guides = GuideMaker(model, pieces)
        self._overlap = overlap
        self._flight: _Flight | None = None
        self._decodings: dict[RequestState, Decoding] = {}
        self._unannounced: set[RequestState] = set()

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.scheduler.running or self.scheduler.waiting)

    def add(self, job: Job, arrived_at: float, guides: list[Guides] | None = None) -> None:
        """The caller may have made the guides beforehand."""
        guides = guides or self.guides.make(job)
        request = self.scheduler.add(job, arrived_at)
        parts = request, self.scheduler, guides, self.guides.pieces
        self._decodings[request] = BeamSearch(*parts, job.beams) if job.beams else SampledDecoding(*parts)
        self._unannounced.add(request)

    def cancel(self, job_id: int) -> list[Delta]:
        request = self.scheduler.find(job_id)
        return self._conclude(request, self._decodings[request].end(Ending("abort"))) if request else []

    def step(self) -> list[Delta]:
        self.recorder.begin_step()
        refusals: list[Delta] = []
        flight = self._launch(refusals)
        if self._overlap:
            flight, self._flight = self._flight, flight
        return refusals + self._commit(flight) if flight else refusals

    def close(self) -> None:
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
                except RequestError as error:
                    ending = Ending("error", error=str(error), refused=True)
                    refusals += self._conclude(decoding.request, decoding.end(ending))
        return _Flight(plan, self.runner.launch(plan.step))

    def _commit(self, flight: _Flight) -> list[Delta]:
        outcome, deltas = flight.outcome(), []
        self.scheduler.retire(flight.plan)
        for share in flight.plan.shares:
            # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
            if share.sequence.ending is None:
                request = share.sequence.request
                deltas += self._conclude(request, self._decodings[request].commit(share, outcome))
        self.recorder.end_step(flight.plan, deltas)
        return deltas

    def _conclude(self, request: RequestState, deltas: list[Delta]) -> list[Delta]:
        if deltas and request in self._unannounced:
            self._unannounced.remove(request)
            deltas[0].opening = _summarise(request)
        if deltas and deltas[-1].ending is not None and not request.unfinished:
            deltas[-1].summary = _summarise(request)
            del self._decodings[request]
            self.recorder.note_finished(request)
        return deltas


def _summarise(request: RequestState) -> Summary:
    queue_seconds = None if request.started_at is None else request.started_at - request.arrived_at
    return Summary(request.num_cached_tokens, queue_seconds)
