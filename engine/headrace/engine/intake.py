"""Prepares arriving requests for the engine. Slow preparations run on thread pools, so that no step waits for them."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from headrace.base.errors import RequestError, UnavailableError, first_line
from headrace.decoding.logits_processors.chain import ProcessorChain
from headrace.engine.core import EngineCore
from headrace.engine.preparation import Preparation
from headrace.engine.transcription import Transcription
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import EngineRequest
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments

# The threads of each pool. Logits processors have pools by size, so that large word lists hold up no small ones.
_PROCESSOR_POOLS = {"small-processors": 1, "medium-processors": 1, "large-processors": 1}
# A thread for media mostly waits, for a process that decodes or for the tower's own thread.
_TORCH_POOLS = {"tensors": 2, "media": 4, "transfers": 4}


@dataclass(frozen=True)
class PreparedRequest:
    request: EngineRequest
    arrived_at: float
    processors: ProcessorChain | None = None
    attachments: RequestAttachments = NO_ATTACHMENTS
    failure: Finish | None = None
    """It is set if the preparation has failed. The request then never reaches the engine."""


class RequestIntake:
    """It shares the engine loop's lock. Hold that to call any method but `close`, and to use `prepared`."""

    def __init__(self, engine: EngineCore, lock: threading.Condition, notify: Callable[[], None]) -> None:
        """`notify` is called, with the lock held, when a pool's thread has added to `prepared`."""
        self._engine = engine
        self._lock = lock
        self._notify = notify
        self._pools = {
            name: ThreadPoolExecutor(num_threads, f"headrace-{name}")
            for name, num_threads in (_PROCESSOR_POOLS | _TORCH_POOLS).items()
        }
        self._preparing: set[int] = set()
        """The ids of the requests that are in a pool, and have not been cancelled."""
        self.prepared: list[PreparedRequest] = []
        """The requests that the loop has yet to take."""
        self._transcriptions: dict[int, Transcription] = {}

    def add(self, request: EngineRequest, arrived_at: float) -> None:
        if request.recording is not None and request.id not in self._transcriptions:
            self._transcriptions[request.id] = Transcription(request, self._engine.model)
        preparation = self._engine.preparer.begin(request, self._transcriptions.get(request.id))
        pool_name = preparation.lane or self._engine.processor_factory.lane(request)
        if pool_name:
            self._preparing.add(request.id)
            self._pools[pool_name].submit(self._prepare_in_pool, request, arrived_at, preparation)
        else:
            self.prepared.append(self._prepare(request, arrived_at, preparation))

    def follow_transcriptions(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Turns the outputs of windows into those of their recordings, and prepares the windows that come next."""
        if not self._transcriptions:
            return outputs
        passed_on = []
        for output in outputs:
            transcription = self._transcriptions.get(output.request_id)
            if transcription is None:
                passed_on.append(output)
                continue
            own, goes_on = transcription.add(output)
            passed_on += own
            if goes_on:
                self.add(transcription.request, time.monotonic())
            elif output.summary is not None:
                del self._transcriptions[output.request_id]
        return passed_on

    def cancel(self, request_ids: Iterable[int]) -> set[int]:
        """Drops those of the requests that are still in a pool, and returns their ids."""
        dropped = self._preparing.intersection(request_ids)
        self._preparing -= dropped
        return dropped

    def close(self) -> None:
        for name, pool in self._pools.items():
            # Torch must not run while Python exits.
            pool.shutdown(wait=name in _TORCH_POOLS, cancel_futures=True)

    def _prepare(self, request: EngineRequest, arrived_at: float, preparation: Preparation) -> PreparedRequest:
        try:
            request, attachments = preparation.finish()
            return PreparedRequest(request, arrived_at, self._engine.processor_factory.make(request), attachments)
        except BaseException as error:  # A panic in a Rust library is no Exception, and must fail only this request.
            failure = Finish(
                "error",
                error=first_line(error),
                is_request_error=isinstance(error, RequestError),
                is_retryable=isinstance(error, UnavailableError),
            )
            return PreparedRequest(request, arrived_at, failure=failure)

    def _prepare_in_pool(self, request: EngineRequest, arrived_at: float, preparation: Preparation) -> None:
        if request.id not in self._preparing:
            return
        prepared = self._prepare(request, arrived_at, preparation)
        with self._lock:
            if request.id in self._preparing:
                self._preparing.remove(request.id)
                self.prepared.append(prepared)
                self._notify()
