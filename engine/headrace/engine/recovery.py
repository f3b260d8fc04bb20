"""After a step has failed on a device that still works, finds the request at fault and lets the others go on."""

import logging
import time

from headrace.base.errors import first_line
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState

logger = logging.getLogger(__name__)

_CALM_STEPS = 256
"""After so many steps without a failure, the limits that a lack of memory has lowered are doubled."""
_MAX_UNEXPLAINED_FAILURES = 3
_REMEMBERED_SECONDS = 60


def is_out_of_memory(error: BaseException) -> bool:
    """Goes by the error's name, so as to need no torch. Torch's CPU allocator raises a plain `RuntimeError`."""
    named = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return named or isinstance(error, MemoryError)


class Recovery:
    """Nothing that a failed step wrote is trusted, so all requests start again from their tokens.

    For lack of memory they do so in smaller steps. Otherwise the step's requests are suspects, and each gets steps
    of its own until it has a new token.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._calm_steps = 0
        self._unexplained: list[float] = []

    @property
    def is_active(self) -> bool:
        return self._scheduler.limits.are_lowered

    def recover(self, error: Exception, plans: list[StepPlan]) -> RequestState | None:
        """Returns the request at fault, if that is known now. Raises the error if it never will be."""
        scheduler = self._scheduler
        limits = self._scheduler.limits
        involved = list(
            dict.fromkeys(sequence.request for plan in plans for sequence in plan.sequences if sequence.finish is None)
        )
        num_tokens = max(sum(plan.step.counts) for plan in plans)
        scheduler.abandon(plans)
        is_divisible = len(involved) > 1 or (scheduler.policy.chunking and min(num_tokens, limits.step_tokens) > 1)
        if is_divisible and is_out_of_memory(error):
            limits.halve(len(involved), num_tokens if scheduler.policy.chunking else None)
            self._calm_steps = 0
            logger.warning("a step ran out of memory, so its requests go on in smaller ones: %s", first_line(error))
            return None
        logger.error("a step of %d requests failed", len(involved), exc_info=error)
        # A request that was cancelled while the step ran may have been at fault, too.
        if len(involved) == 1 and all(sequence.request is involved[0] for plan in plans for sequence in plan.sequences):
            self._unexplained.clear()
            return involved[0]
        now = time.monotonic()
        self._unexplained = [moment for moment in self._unexplained if moment > now - _REMEMBERED_SECONDS] + [now]
        if len(self._unexplained) > _MAX_UNEXPLAINED_FAILURES:
            raise error
        limits.suspects |= dict.fromkeys(involved, 0)
        return None

    def note_success(self) -> None:
        """Counts a step that went well while the limits are lowered."""
        self._calm_steps += 1
        if self._calm_steps >= _CALM_STEPS:
            self._calm_steps = 0
            self._scheduler.limits.double()
