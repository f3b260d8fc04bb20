"""A child process that answers one call at a time, so that a crash in its work fails only that call."""

import contextlib
import multiprocessing
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from headrace.base.errors import HeadraceError, RequestError, first_line
from headrace.ipc.codec import decoder, encode
from headrace.ipc.processes import ChildProcess, end_with_parent

_ERRORS: dict[bytes, type[HeadraceError]] = {b"request": RequestError, b"other": HeadraceError}
_ANSWER = b"answer"
_EXIT_SECONDS = 5


class ChildDiedError(HeadraceError):
    def __init__(self, reason: str, status: int | None) -> None:
        super().__init__(reason)
        self.status = status


class RpcProcess:
    """Runs a module that calls `serve`. The process ends when this object is garbage. It is not thread-safe."""

    def __init__(
        self, name: str, module: str, environment: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()
    ) -> None:
        self._name = name
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = ChildProcess(module, [str(theirs.fileno())], environment, [theirs.fileno(), *descriptors])
        weakref.finalize(self, self._process.stop, 0)

    @property
    def is_alive(self) -> bool:
        return self._process.status is None

    def call(self, message: object, answer_type: Any) -> Any:
        """Returns the child's answer, or raises its error."""
        try:
            self._connection.send_bytes(encode(message))
            kind = self._connection.recv_bytes()
            content = self._connection.recv_bytes()
        except (EOFError, OSError):
            deadline = time.monotonic() + _EXIT_SECONDS
            while self.is_alive and time.monotonic() < deadline:
                time.sleep(0.01)
            self._process.stop(0)
            raise ChildDiedError(str(self._process.exit_reason(self._name)), self._process.status) from None
        if kind != _ANSWER:
            raise _ERRORS[kind](content.decode())
        return decoder(answer_type)(content)


def serve(message_type: Any, answer: Callable[[Any], object]) -> None:
    """Answers the parent's calls until it is gone."""
    end_with_parent()
    connection = Connection(int(sys.argv[1]))
    decode = decoder(message_type)

    def answer_next() -> None:
        message = connection.recv_bytes()
        try:
            reply = _ANSWER, encode(answer(decode(message)))
        except Exception as error:
            kind = b"request" if isinstance(error, RequestError) else b"other"
            reply = kind, first_line(error).encode(errors="backslashreplace")
        for part in reply:
            connection.send_bytes(part)

    with contextlib.suppress(EOFError, OSError):
        while True:
            answer_next()
    os._exit(0)
