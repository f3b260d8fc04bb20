"""A logits processor that holds each step until `STEP_SECONDS` after the last, as a device's forward pass would."""

import os
import time


class _Pace:
    def __init__(self) -> None:
        self._seconds = float(os.environ.get("STEP_SECONDS", 0))
        self._due = 0.0

    def __call__(self, token_ids: object, logits: object) -> None:
        now = time.monotonic()
        self._due = max(self._due + self._seconds, now - self._seconds)
        time.sleep(max(self._due - now, 0))


pace = _Pace()
