"""Notices that Triton is unloading this model or stopping, of which it tells a model only once that is idle."""

import math
import time

import numpy as np
import triton_python_backend_utils as pb_utils

_POLL_SECONDS = 0.5


class DrainTimer:
    """Says when the open requests of a model that is going away have had their `drain_timeout`."""

    def __init__(self, model_name: str, version: str, timeout: float) -> None:
        self.timeout = timeout
        self._model_name = model_name
        self._version = int(version)
        self._polled_at = 0.0
        self._unready_since = math.inf
        self._stopping_since: float | None = None

    def start(self) -> None:
        """Starts the clock for good, because the server is stopping. Any thread may call it."""
        if self._stopping_since is None:
            self._stopping_since = time.monotonic()

    def has_expired(self, now: float) -> bool:
        """It must be called regularly while requests are open, since it also polls Triton."""
        if self._stopping_since is not None:
            return now - min(self._unready_since, self._stopping_since) >= self.timeout
        if now - self._polled_at >= _POLL_SECONDS:
            self._polled_at = now
            self._unready_since = math.inf if self._is_ready() else min(self._unready_since, now)
        return now - self._unready_since >= self.timeout

    def _is_ready(self) -> bool:
        """Probes with a request, because `is_model_ready` reads a freed error while the server stops, and can crash.

        Triton checks readiness before it builds a request. With one input twice, it never gets to send or count it.
        """
        inputs = [pb_utils.Tensor("probe", np.zeros(1, np.int8)) for _ in range(2)]
        probe = pb_utils.InferenceRequest(
            model_name=self._model_name, model_version=self._version, inputs=inputs, requested_output_names=[]
        )
        try:
            return "not ready" not in probe.exec().error().message()
        except pb_utils.TritonModelException:  # The model is being finalized.
            return False
