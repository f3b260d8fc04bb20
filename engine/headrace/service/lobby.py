"""The supervisor's end of the front ends' memberships."""

import contextlib
import selectors
import socket
import threading

from headrace.service.rendezvous import GREETING, MAX_MESSAGE_BYTES, Descriptors, is_own_user


class Lobby:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._listener = socket.socket(fileno=descriptors.lobby)
        self._members: set[socket.socket] = set()
        self._lock = threading.Lock()

    def await_desertion(self) -> None:
        """Admits front ends until the last has gone. One that comes later waits until this process has ended."""
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while events := selector.select(None if self._members else 0):
            with self._lock:
                for key, _ in events:
                    if key.fileobj is self._listener:
                        self._admit(selector)
                    else:
                        # A member sends nothing, so its socket is readable only when it has hung up.
                        selector.unregister(key.fileobj)
                        self._members.remove(key.data)
                        key.data.close()

    def _admit(self, selector: selectors.BaseSelector) -> None:
        member, _ = self._listener.accept()
        if not is_own_user(member):
            member.close()
            return
        member.setblocking(False)
        with contextlib.suppress(OSError):
            socket.send_fds(member, [GREETING], self._descriptors)
        self._members.add(member)
        selector.register(member, selectors.EVENT_READ, member)

    def report_failure(self, message: str) -> None:
        """Tells the front ends why the engine did not start. Any thread may call it."""
        with self._lock:
            for member in self._members:
                with contextlib.suppress(OSError):
                    member.send(message.encode(errors="backslashreplace")[:MAX_MESSAGE_BYTES])
