"""A model's link to `headrace serve`, which tells it what Triton does not: of a stop, and of clients that have left."""

import contextlib
import logging
import os
import socket
import struct
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

CLIENT_PARAMETER = "headrace_client"
"""The request parameter in which `serve` names the client that waits for a request."""
LINK_VARIABLE = "HEADRACE_LAUNCHER_LINK"
"""It holds the name of an abstract socket, which no cleaner of temporary files can delete."""

# Each packet is one message. `DISCONNECT` is followed by tokens, with spaces between.
STOP = b"stop"
DISCONNECT = b"disconnect"
GOODBYE = b"goodbye"
MAX_PACKET_BYTES = 65536

_CREDENTIALS = struct.Struct("iII")


def is_same_user(connection: socket.socket) -> bool:
    """An abstract socket has no file permissions, so each side checks who the other is."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


class LauncherLink:
    """A model's end of the link. If it breaks before `close`, `serve` concludes that the model's process has died."""

    def __init__(
        self, connection: socket.socket, on_stop: Callable[[], None], on_disconnect: Callable[[str], None]
    ) -> None:
        self._connection = connection
        self._on_stop = on_stop
        self._on_disconnect = on_disconnect
        self._is_closing = False
        self._thread = threading.Thread(target=self._listen, name="headrace-launcher-link", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Says goodbye. No callback runs after it has returned."""
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._connection.send(GOODBYE, socket.MSG_NOSIGNAL)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._connection.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while packet := self._connection.recv(MAX_PACKET_BYTES):
                self._handle(packet)
        if not self._is_closing:
            # `serve` has been killed, and Triton is stopping because of that.
            self._handle(STOP)

    def _handle(self, packet: bytes) -> None:
        kind, *tokens = packet.split()
        try:
            if kind == STOP:
                self._on_stop()
            for token in tokens:
                self._on_disconnect(token.decode())
        except Exception:
            logger.exception("cannot act on a message from `headrace serve`")


def connect_to_launcher(on_stop: Callable[[], None], on_disconnect: Callable[[str], None]) -> LauncherLink | None:
    """Returns None unless `headrace serve` runs this Triton. Call it once nothing can fail the model's loading.

    The callbacks run on the link's own thread. `on_disconnect` gets the `CLIENT_PARAMETER` of a request whose client
    has left. All requests of a gRPC stream share one token, and a token may come before its request does.
    """
    name = os.environ.get(LINK_VARIABLE)
    if not name:
        return None
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(OSError):
        connection.connect(f"\0{name}")
        if is_same_user(connection):
            return LauncherLink(connection, on_stop, on_disconnect)
    connection.close()
    return None
