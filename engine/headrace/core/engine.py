"""The step loop's body: plan a step, launch it, and commit the tokens of one that has run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from headrace.core.protocol import Delta, Ending, Job, ModelInfo, Summary
from headrace.core.recorder import Recorder
from headrace.sampling.bans import BanWatcher
from headrace.sampling.stops import StopWatcher
from headrace.scheduling.scheduler import Plan, Scheduler
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import Step
from headrace.text.pieces import Pieces
from headrace_kernels import NO_TOKEN

_NOT_FINITE = Ending(
    "error", error="every token is banned, or the model gave NaN or infinite logits; in float16, try bfloat16"
)


class StepRunner(Protocol):
    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Starts a step. Calling the result waits for the sampled ids."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class _Flight:
    plan: Plan
    sampled: Callable[[], list[int]]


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
        self._pieces = pieces
        self._overlap = overlap
        self._flight: _Flight | None = None
        self._watchers: dict[Sequence, StopWatcher] = {}
        self._bans: dict[Sequence, BanWatcher] = {}

    @property
    def busy(self) -> bool:
        return bool(self._flight or self.scheduler.running or self.scheduler.waiting)

    def add(self, job: Job, arrived_at: float) -> None:
        for sequence in self.scheduler.add(job, arrived_at).sequences:
            self._watchers[sequence] = StopWatcher(job, self._pieces)
            self._bans[sequence] = BanWatcher(sequence, self._pieces)

    def cancel(self, job_id: int) -> list[Delta]:
        request = self.scheduler.find(job_id)
        return [self._finish(sequence, [], Ending("abort")) for sequence in request.unfinished] if request else []

    def step(self) -> list[Delta]:
        self.recorder.begin_step()
        flight = self._launch()
        if self._overlap:
            flight, self._flight = self._flight, flight
        return self._commit(flight) if flight else []

    def _launch(self) -> _Flight | None:
        plan = self.scheduler.plan()
        if plan is None:
            return None
        plan.step.banned = [(index, ids) for index, one in enumerate(plan.sampling) for ids in self._bans[one].now()]
        return _Flight(plan, self.runner.launch(plan.step))

    def _commit(self, flight: _Flight) -> list[Delta]:
        sampled = flight.sampled()
        self.scheduler.retire(flight.plan)
        # With overlap, a sequence that has stopped or was cancelled has one more token in flight. It is dropped.
        pairs = zip(flight.plan.sampling, sampled, strict=True)
        deltas = [self._append(sequence, token_id) for sequence, token_id in pairs if sequence.ending is None]
        self.recorder.end_step(flight.plan, deltas)
        return deltas

    def _append(self, sequence: Sequence, token_id: int) -> Delta:
        if token_id == NO_TOKEN:
            return self._finish(sequence, [], _NOT_FINITE)
        sequence.token_ids.append(token_id)
        if ending := self._watchers[sequence].see(sequence.token_ids, sequence.num_generated):
            return self._finish(sequence, [token_id], ending)
        opening = _summarise(sequence.request) if sequence.num_generated == 1 else None
        return Delta(sequence.request.job.id, sequence.index, [token_id], opening=opening)

    def _finish(self, sequence: Sequence, token_ids: list[int], ending: Ending) -> Delta:
        request = sequence.request
        self.scheduler.finish(sequence, ending)
        del self._watchers[sequence], self._bans[sequence]
        summary = None
        if not request.unfinished:
            summary = _summarise(request)
            self.recorder.note_finished(request)
        return Delta(request.job.id, sequence.index, token_ids, ending, summary)


def _summarise(request: RequestState) -> Summary:
    queue_seconds = None if request.started_at is None else request.started_at - request.arrived_at
    return Summary(request.num_cached_tokens, queue_seconds)
