"""After a failed step, finds the request at fault by giving each suspect steps of its own."""

from collections.abc import Mapping

from headrace.scheduling.limits import Limits
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.state import RequestState


class Trials:
    """A suspect is cleared once it has sampled a token for each of its sequences, whether or not its client sees it.

    Suspects take turns, and every other step belongs to the remaining requests. So a suspect with a long prompt or a
    slow mask holds nobody up.
    """

    def __init__(self, limits: Limits, running: Mapping[int, RequestState]) -> None:
        self._suspects = limits.suspects
        self._running = running
        self._others_are_next = False

    def parties(self) -> list[RequestState | None]:
        """Lists whom the next step is offered to, in order. None stands for all requests that are no suspects."""
        if not self._suspects:
            return [None]
        # Suspects get their room back before new requests can take it.
        waiting = [suspect for suspect in self._suspects if suspect.params.id not in self._running]
        running = [suspect for suspect in self._suspects if suspect.params.id in self._running]
        return [*waiting, None, *running] if self._others_are_next else [*waiting, *running, None]

    def note_success(self, plan: StepPlan) -> None:
        sequences = plan.sequences
        self._others_are_next = bool(sequences) and sequences[0].request in self._suspects
        if self._others_are_next:
            suspect = sequences[0].request
            num_sampled = self._suspects.pop(suspect) + sum(plan.step.samples)
            if num_sampled < len(suspect.unfinished):
                self._suspects[suspect] = num_sampled
