"""The step loop's body: plan a step, launch it, and commit the tokens of one that has run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from headrace.core.preparing import Preparer
from headrace.core.protocol import Delta, Ending, Job, ModelInfo
from headrace.core.recorder import Recorder
from headrace.core.summary import summarise
from headrace.decoding.beams import BeamSearch
from headrace.decoding.decoding import Decoding
from headrace.decoding.pooled import Pooled
from headrace.decoding.sampled import SampledDecoding
from headrace.errors import RequestError
from headrace.guides.guides import GuideMaker, Guides
from headrace.scheduling.plan import Plan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import NOTHING_ATTACHED, Attached, RequestState
from headrace.scheduling.step import Outcome, Step
from headrace.text.pieces import Pieces

ABORTED = Ending("abort")
_SAVING_SECONDS = 10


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
        preparer: Preparer | None = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.runner = runner
        self.recorder = recorder
        self.guides = GuideMaker(model, pieces)
        self.preparer = preparer or Preparer(model)
        self._overlap = overlap
        self._flight: _Flight | None = None
        self._decodings: dict[RequestState, Decoding] = {}
        self._unannounced: set[RequestState] = set()
        self._unanswered: set[RequestState] = set()
        self.is_stalled = False
        """The last call of `step` could do nothing, since all wait for storage or for adapters."""

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        return bool(self._flight or scheduler.running or scheduler.waiting or scheduler.kv.tiers.has_work)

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
        refusals: list[Delta] = []
        flight = self._launch(refusals)
        self.is_stalled = not (flight or self._flight)
        if self._overlap:
            flight, self._flight = self._flight, flight
        return refusals + self._commit(flight) if flight else refusals

    def save_cache(self) -> None:
        """Before a stop, gives storage some seconds to take what it has not got yet."""
        tiers, deadline = self.scheduler.kv.tiers, time.monotonic() + _SAVING_SECONDS
        if tiers.storage is None:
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
        for job_id, output in outcome.encoded.items():
            if asking := self.scheduler.find(job_id):
                self._decodings[asking].arrays["encoder_output"] = output
        # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
        for sequence, token_id in zip(flight.plan.coasting, outcome.sampled, strict=False):
            if sequence.ending is None:
                deltas.append(delta := self._decodings[sequence.request].commit_coasting(sequence, token_id))
                if delta.ending is not None:
                    self._conclude(sequence.request, [delta])
        for share in flight.plan.shares:
            if share.sequence.ending is None:
                request = share.sequence.request
                if share.samples and request in self._unanswered:
                    self._unanswered.remove(request)
                    request.note("first_token")
                deltas += self._conclude(request, self._decodings[request].commit(share, outcome))
        if flight.plan.step.rows:
            self.recorder.end_step(flight.plan, deltas)
        return deltas

    def _conclude(self, request: RequestState, deltas: list[Delta]) -> list[Delta]:
        if deltas and request in self._unannounced:
            self._unannounced.remove(request)
            deltas[0].opening = summarise(request)
        if deltas and deltas[-1].ending is not None and not request.unfinished:
            request.note("finished")
            deltas[-1].summary, deltas[-1].arrays = summarise(request), self._decodings.pop(request).final_arrays()
            self._unanswered.discard(request)
            self.recorder.note_finished(request)
        return deltas
