"""Performs the frontends' operations. Each gets a thread, so that one that waits holds up no other."""

import json
import logging
import threading
from collections.abc import Callable

from headrace.api.control_methods import Report
from headrace.api.operations import INTERNAL_OPERATIONS, Operation, parse_operation
from headrace.base.errors import HeadraceError, RequestError, UnavailableError, first_line
from headrace.service.messages import Control, Reply

logger = logging.getLogger(__name__)

_MAX_OPEN_OPERATIONS = 64


class ControlDispatcher:
    def __init__(self, perform: Callable[[Operation], Report] | None, reply: Callable[[bytes, Reply], None]) -> None:
        """`perform` is None if the engine takes no operations."""
        self._perform = perform
        self._send_reply = reply
        self._free_slots = threading.Semaphore(_MAX_OPEN_OPERATIONS)

    def dispatch(self, frontend: bytes, message: Control) -> None:
        if not self._free_slots.acquire(blocking=False):
            self._send_reply(
                frontend, Reply(message.id, f"{_MAX_OPEN_OPERATIONS} operations are open, the limit", "unavailable")
            )
            return
        threading.Thread(target=self._serve, args=(frontend, message), name="headrace-control", daemon=True).start()

    def _serve(self, frontend: bytes, message: Control) -> None:
        try:
            reply = Reply(message.id, json.dumps(self._parse_and_perform(message)))
        except Exception as error:
            if not isinstance(error, HeadraceError):
                logger.exception("%s failed", message.op)
            reply = _error_reply(message.id, error)
        self._free_slots.release()
        self._send_reply(frontend, reply)

    def _parse_and_perform(self, message: Control) -> Report:
        if self._perform is None:
            raise RequestError("this engine takes no operations; see enable_control")
        arguments = json.loads(message.arguments)
        if message.tensors is not None:
            arguments["tensors"] = message.tensors
        if message.op in INTERNAL_OPERATIONS:
            return self._perform(INTERNAL_OPERATIONS[message.op](**arguments))
        return self._perform(parse_operation(message.op, arguments))


def _error_reply(control_id: int, error: Exception) -> Reply:
    text = str(error) if isinstance(error, HeadraceError) else first_line(error)
    text = text.encode(errors="replace").decode()  # MessagePack cannot carry lone surrogates.
    if isinstance(error, RequestError):
        return Reply(control_id, text, "request")
    if isinstance(error, UnavailableError):
        return Reply(control_id, text, "unavailable")
    return Reply(control_id, text, "engine")
