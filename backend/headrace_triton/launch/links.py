"""The launcher's end of its links to the models' processes. `launcher_link` has the models' end."""

import asyncio
import contextlib
import secrets
import socket

from headrace_triton.launcher_link import DISCONNECT, GOODBYE, LINK_VARIABLE, MAX_PACKET_BYTES, STOP, is_same_user

_TOKENS_PER_PACKET = 1024
_BATCHING_SECONDS = 0.01


class ModelLinks:
    """Its methods run on the proxy's event loop. Any thread may read its attributes."""

    def __init__(self) -> None:
        name = f"headrace-{secrets.token_hex(16)}"
        self.environment = {LINK_VARIABLE: name}
        self.has_lost_a_model = False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._links: set[socket.socket] = set()
        self._tokens: list[bytes] = []
        self._is_stopping = False

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def report_stop(self) -> None:
        self._is_stopping = True
        self._broadcast(STOP)

    def report_disconnect(self, token: str) -> None:
        """Clients that leave at about the same time are reported together, since a model's socket holds few packets."""
        if not self._tokens:
            asyncio.get_running_loop().call_later(_BATCHING_SECONDS, self._send_tokens)
        self._tokens.append(token.encode())

    def close(self) -> None:
        for link in [self._listener, *self._links]:
            self._drop(link)

    def _send_tokens(self) -> None:
        for start in range(0, len(self._tokens), _TOKENS_PER_PACKET):
            self._broadcast(b" ".join([DISCONNECT, *self._tokens[start : start + _TOKENS_PER_PACKET]]))
        self._tokens.clear()

    def _broadcast(self, packet: bytes) -> None:
        for link in self._links:
            # A model that has died or is frozen must not hold up the loop.
            with contextlib.suppress(OSError):
                link.send(packet, socket.MSG_NOSIGNAL)

    def _accept(self) -> None:
        try:
            link, _ = self._listener.accept()
        except OSError:
            return
        if not is_same_user(link):
            link.close()
            return
        link.setblocking(False)
        self._links.add(link)
        asyncio.get_running_loop().add_reader(link, self._read, link)
        if self._is_stopping:
            self._broadcast(STOP)

    def _read(self, link: socket.socket) -> None:
        try:
            packet = link.recv(MAX_PACKET_BYTES)
        except (BlockingIOError, ConnectionResetError):
            # A reset means that the model left packets unread. Its goodbye, or the link's end, can still be read.
            return
        if packet != GOODBYE:
            self.has_lost_a_model = True
        self._drop(link)

    def _drop(self, link: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(link)
        self._links.discard(link)
        link.close()
