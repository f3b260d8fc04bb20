"""Notices that Triton is unloading this model or stopping, of which it tells a model only once it is idle."""

import math
import time

import numpy as np
import triton_python_backend_utils as pb_utils

_POLL_SECONDS = 0.5


class Draining:
    def __init__(self, name: str, version: str, seconds: float) -> None:
        self._name, self._version, self.seconds = name, int(version), seconds
        self._asked_at, self._since = 0.0, math.inf
        self._stopping_since: float | None = None

    def begin(self) -> None:
        """Starts the clock for good, because the server is stopping. Any thread may call it."""
        if self._stopping_since is None:
            self._stopping_since = time.monotonic()

    def is_over(self, now: float) -> bool:
        """Called while requests are open."""
        if self._stopping_since is not None:
            return now - min(self._since, self._stopping_since) >= self.seconds
        if now - self._asked_at >= _POLL_SECONDS:
            self._asked_at, self._since = now, math.inf if self._is_ready() else min(self._since, now)
        return now - self._since >= self.seconds

    def _is_ready(self) -> bool:
        """Not by `is_model_ready`: while the server stops, that reads a freed error, and can crash this process.

        Triton checks readiness before it builds a request. With one input twice, it never gets to send or count it.
        """
        twice = [pb_utils.Tensor("probe", np.zeros(1, np.int8)) for _ in range(2)]
        probe = pb_utils.InferenceRequest(
            model_name=self._name, model_version=self._version, inputs=twice, requested_output_names=[]
        )
        try:
            return "not ready" not in probe.exec().error().message()
        except pb_utils.TritonModelException:  # the model is being finalised
            return False
