"""Functions that other threads want run between two steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[[], Any]
    after_running: bool = False
    """Whether the call waits until the running requests have finished. No others start meanwhile."""
    is_slow: bool = False
    """Whether the watchdog must not time the call, as when it loads weights."""
    result: Future[Any] = field(default_factory=Future)

    def run(self) -> None:
        if self.result.set_running_or_notify_cancel():
            try:
                self.result.set_result(self.function())
            except Exception as error:  # The caller's thread raises it again.
                self.result.set_exception(error)

    def refuse(self, error: Exception) -> None:
        if not self.result.done() and self.result.set_running_or_notify_cancel():
            self.result.set_exception(error)
