"""A ZeroMQ socket that one thread reads while others write.

Writers use the socket themselves, under a lock. Handing messages to the reader's thread instead would add a
thread switch to every token.
"""

import os
import select
import threading
from typing import Any

import zmq


class Channel:
    def __init__(self, kind: int, copies: bool = True) -> None:
        """Without `copies`, received frames are buffers, which suits large ones."""
        self._copies = copies
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        # The limit on open requests already bounds the backlog, and a step must never wait for a front end.
        self.socket.hwm = 0
        self._monitor: zmq.Socket[bytes] | None = None
        self._lock = threading.Lock()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self.socket.fileno(), select.POLLIN)
        self._poll.register(self._wake, select.POLLIN)

    def connect(self, address: str) -> None:
        """Messages wait until the peer is there. `broken` tells when it has gone again."""
        self._monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._poll.register(self._monitor.fileno(), select.POLLIN)
        self.socket.reconnect_ivl = 50
        self.socket.connect(address)

    @property
    def broken(self) -> bool:
        return self._monitor is not None and _readable(self._monitor)

    def send(self, *frames: bytes) -> None:
        with self._lock:
            try:
                self.socket.send_multipart(frames, zmq.DONTWAIT)
            finally:
                # The socket's descriptor signals only edges, and any call on the socket may swallow one.
                if _readable(self.socket):
                    self.wake()

    def wake(self) -> None:
        """Makes `receive` return."""
        os.eventfd_write(self._wake, 1)

    def receive(self, timeout: float | None) -> list[list[Any]]:
        """All messages that are waiting. May return none before the timeout."""
        if (messages := self._drain()) or self.broken:
            return messages
        for descriptor, _ in self._poll.poll(None if timeout is None else timeout * 1000):
            if descriptor == self._wake:
                os.eventfd_read(self._wake)
        return self._drain()

    def _drain(self) -> list[list[Any]]:
        messages: list[list[Any]] = []
        with self._lock:
            while _readable(self.socket):
                messages.append(self.socket.recv_multipart(0, self._copies))
        return messages

    def close(self, linger_seconds: float = 0) -> None:
        with self._lock:
            self._context.destroy(int(linger_seconds * 1000))
        os.close(self._wake)


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)
