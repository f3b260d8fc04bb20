"""The private sockets on which Triton serves."""

import asyncio
import os
import socket

from headrace_triton.launch.proxy.errors import unavailable
from headrace_triton.launch.proxy.relay import TRITON_LOST

_BACKLOG_SECONDS = 0.01


class Upstream:
    """A Unix socket in a folder that only this user can enter.

    It is reached through descriptors, so that the folder's path may be of any length, and may be deleted.
    """

    def __init__(self, folder_descriptor: int, service: str, port: int) -> None:
        path = f"/proc/self/fd/{folder_descriptor}/{service}"
        # Triton adds the port to gRPC's address, even if that is a path.
        self._path = f"{path}:{port}" if service == "grpc" else path
        self.address = f"unix:{path}"
        """It holds for a Triton that has inherited the folder's descriptor."""

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self._path) == 0

    def hold(self) -> None:
        """Keeps the socket reachable for the rest of this process's life, even if its file is deleted."""
        self._path = f"/proc/self/fd/{os.open(self._path, os.O_PATH)}"

    async def connect(self, relay: asyncio.Protocol) -> None:
        try:
            while (connection := self._try_to_connect()) is None:
                await asyncio.sleep(_BACKLOG_SECONDS)
            await asyncio.get_running_loop().create_unix_connection(lambda: relay, sock=connection)
        except OSError:
            raise unavailable(TRITON_LOST) from None

    def _try_to_connect(self) -> socket.socket | None:
        """Returns None while Triton's backlog is full."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(self._path)
        except OSError as error:
            connection.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return connection
