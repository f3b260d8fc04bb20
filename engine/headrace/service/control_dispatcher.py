"""Takes operations from front ends. Each has a thread, so that one that waits holds up no other."""

import json
import logging
import threading
from collections.abc import Callable

from headrace.api.control_methods import Report
from headrace.api.operations import INTERNAL_OPERATIONS, Operation, parse_operation
from headrace.base.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.service.messages import Control, Reply

logger = logging.getLogger(__name__)

_MOST_OPEN = 64


class ControlDispatcher:
    def __init__(self, perform: Callable[[Operation], Report] | None, reply: Callable[[bytes, Reply], None]) -> None:
        self._perform, self._reply, self._room = perform, reply, threading.Semaphore(_MOST_OPEN)

    def take(self, front_end: bytes, message: Control) -> None:
        if self._room.acquire(blocking=False):
            threading.Thread(
                target=self._serve, args=(front_end, message), name="headrace-control", daemon=True
            ).start()
        else:
            self._reply(front_end, Reply(message.id, f"{_MOST_OPEN} operations are open, the limit", "unavailable"))

    def _serve(self, front_end: bytes, message: Control) -> None:
        try:
            reply = Reply(message.id, self._report(message))
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.exception("%s failed", message.op)
            text = (
                (str(error) if isinstance(error, HeadraceError) else first_line(error))
                .encode(errors="replace")
                .decode()
            )
            is_passing = isinstance(error, UnavailableError)
            reply = Reply(
                message.id,
                text,
                "request" if isinstance(error, RequestError) else "unavailable" if is_passing else "engine",
            )
        self._room.release()
        self._reply(front_end, reply)

    def _report(self, message: Control) -> str:
        if self._perform is None:
            raise RequestError("this engine takes no operations; see enable_control")
        tensors = {} if message.tensors is None else {"tensors": message.tensors}
        arguments = json.loads(message.arguments) | tensors
        if message.op in INTERNAL_OPERATIONS:
            return json.dumps(self._perform(INTERNAL_OPERATIONS[message.op](**arguments)))
        return json.dumps(self._perform(parse_operation(message.op, arguments)))
