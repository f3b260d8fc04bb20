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

_HEARTBEAT_MS, _SILENCE_MS = 1000, 8000


class Channel:
    def __init__(self, kind: int, copies: bool = True, secret: str | None = None) -> None:
        """Without `copies`, received frames are buffers, which suits large ones. TCP needs a `secret`."""
        self._copies = copies
        self._context = zmq.Context()
        self.socket = self._context.socket(kind)
        # The limit on open requests already bounds the backlog, and a step must never wait for a front end.
        self.socket.hwm = 0
        if kind == zmq.ROUTER:
            self.socket.router_mandatory = True
        if secret is not None:
            self._secure(secret, listens=kind == zmq.ROUTER)
        self._monitor: zmq.Socket[bytes] | None = None
        self._lock = threading.Lock()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self.socket.fileno(), select.POLLIN)
        self._poll.register(self._wake, select.POLLIN)

    def _secure(self, secret: str, listens: bool) -> None:
        """A machine that vanishes closes no connection, so silence also ends one."""
        socket, (public, private) = self.socket, server_keys(secret)
        if listens:
            socket.curve_server, socket.curve_secretkey = True, private
        else:
            socket.curve_serverkey, (socket.curve_publickey, socket.curve_secretkey) = public, zmq.curve_keypair()
        socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS

    def listen(self, address: str, port: int | None) -> int:
        """Returns the port, which is a free one if none is given."""
        try:
            self.socket.bind(f"tcp://{address}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(f"cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}") from None
        return int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect(self, address: str, waits: bool = True) -> None:
        """If it `waits`, messages do so until the peer is there. `broken` tells when it has gone."""
        self._monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED * (not waits))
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
