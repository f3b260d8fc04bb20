"""Notices that Triton is unloading this model or stopping, of which it tells a model only once it is idle."""

import math
import time

import triton_python_backend_utils as pb_utils

_POLL_SECONDS = 0.5
_LINGER_SECONDS = 2.0


class Draining:
    def __init__(self, name: str, version: str, seconds: float) -> None:
        self._name, self._version, self.seconds = name, version, seconds
        self._asked_at, self._since = 0.0, math.inf

    def is_over(self, now: float) -> bool:
        """Called while requests are open."""
        if now - self._asked_at >= _POLL_SECONDS:
            self._asked_at, self._since = now, math.inf if self._is_ready() else min(self._since, now)
        return now - self._since >= self.seconds

    def linger(self) -> None:
        """Triton drops what it has not yet written once its last model has gone, the final responses too."""
        if self._since < math.inf:
            time.sleep(max(self._asked_at + _POLL_SECONDS + _LINGER_SECONDS - time.monotonic(), 0))

    def _is_ready(self) -> bool:
        try:
            return bool(pb_utils.is_model_ready(self._name, self._version))
        except pb_utils.TritonModelException:  # the server is stopping
            return False
