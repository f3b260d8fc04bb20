"""The supervisor's registry of the frontends that use its engine. Each keeps a connection to it open."""

import contextlib
import selectors
import socket
import threading

from headrace.service.rendezvous import GREETING, MAX_MESSAGE_BYTES, Descriptors, is_own_user


class FrontendRegistry:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._listener = socket.socket(fileno=descriptors.registry)
        self._connections: set[socket.socket] = set()
        self._lock = threading.Lock()

    def serve_until_empty(self) -> None:
        """Admits frontends until the last has gone. One that comes later waits until this process has ended."""
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while events := selector.select(None if self._connections else 0):
            with self._lock:
                for key, _ in events:
                    if key.fileobj is self._listener:
                        self._accept(selector)
                    else:
                        # A frontend sends nothing, so its socket is readable only when it has hung up.
                        selector.unregister(key.fileobj)
                        self._connections.remove(key.data)
                        key.data.close()

    def _accept(self, selector: selectors.BaseSelector) -> None:
        connection, _ = self._listener.accept()
        if not is_own_user(connection):
            connection.close()
            return
        connection.setblocking(False)
        with contextlib.suppress(OSError):
            socket.send_fds(connection, [GREETING], self._descriptors)
        self._connections.add(connection)
        selector.register(connection, selectors.EVENT_READ, connection)

    def report_failure(self, message: str) -> None:
        """Tells the frontends why the engine did not start. Any thread may call it."""
        with self._lock:
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.send(message.encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES])
