"""A ZeroMQ socket that one thread reads while others write.

Writers use the socket themselves, under a lock. Handing messages to the reader's thread instead would add a
thread switch to every token.
"""

import os
import select
import threading
from typing import Any

import zmq

from headrace.base.errors import StartupError
from headrace.ipc.auth import server_keys

_HEARTBEAT_INTERVAL_MS = 1000
_HEARTBEAT_TIMEOUT_MS = 8000
_RECONNECT_INTERVAL_MS = 50


class Channel:
    def __init__(self, kind: int, copies: bool = True, secret: str | None = None) -> None:
        """With `copies` off, frames are received as zero-copy buffers, which suits large ones. TCP needs a `secret`."""
        self._copies = copies
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        # The limit on open requests already bounds the backlog, and a step must never wait for a frontend.
        self.socket.hwm = 0
        if kind == zmq.ROUTER:
            self.socket.router_mandatory = True
        if secret is not None:
            self._secure(secret, listens=kind == zmq.ROUTER)
        self._monitor: zmq.Socket[bytes] | None = None
        self._lock = threading.Lock()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self.socket.fileno(), select.POLLIN)
        self._poll.register(self._wake_fd, select.POLLIN)

    def _secure(self, secret: str, listens: bool) -> None:
        public_key, private_key = server_keys(secret)
        if listens:
            self.socket.curve_server = True
            self.socket.curve_secretkey = private_key
        else:
            self.socket.curve_serverkey = public_key
            self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        # A machine that vanishes closes no connection, so missing heartbeats also end one.
        self.socket.heartbeat_ivl = _HEARTBEAT_INTERVAL_MS
        self.socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS

    def listen(self, address: str, port: int | None) -> int:
        """Binds to the port, or to a free one if none is given, and returns its number."""
        try:
            self.socket.bind(f"tcp://{address}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(f"cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}") from None
        return int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, address: str, waits: bool = True) -> None:
        """With `waits`, messages queue until the peer is there. Without it, a refused connection counts as broken."""
        events = zmq.EVENT_DISCONNECTED
        if not waits:
            events |= zmq.EVENT_CONNECT_RETRIED
        self._monitor = self.socket.get_monitor_socket(events)
        self._poll.register(self._monitor.fileno(), select.POLLIN)
        self.socket.reconnect_ivl = _RECONNECT_INTERVAL_MS
        self.socket.connect(address)

    @property
    def is_broken(self) -> bool:
        """Whether the peer that `connect` named has gone."""
        return self._monitor is not None and _is_readable(self._monitor)

    def send(self, *frames: bytes) -> None:
        with self._lock:
            try:
                self.socket.send_multipart(frames, zmq.DONTWAIT)
            finally:
                # The socket's descriptor signals only edges, and any call on the socket may swallow one.
                if _is_readable(self.socket):
                    self.wake()

    def wake(self) -> None:
        """Makes `receive` return."""
        os.eventfd_write(self._wake_fd, 1)

    def receive(self, timeout: float | None) -> list[list[Any]]:
        """Returns all messages that are waiting. It may return none before the timeout has passed."""
        messages = self._drain()
        if messages or self.is_broken:
            return messages
        for descriptor, _ in self._poll.poll(None if timeout is None else timeout * 1000):
            if descriptor == self._wake_fd:
                os.eventfd_read(self._wake_fd)
        return self._drain()

    def _drain(self) -> list[list[Any]]:
        messages: list[list[Any]] = []
        with self._lock:
            while _is_readable(self.socket):
                messages.append(self.socket.recv_multipart(0, self._copies))
        return messages

    def close(self, linger_seconds: float = 0) -> None:
        with self._lock:
            self._context.destroy(int(linger_seconds * 1000))
        os.close(self._wake_fd)


def _is_readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)
