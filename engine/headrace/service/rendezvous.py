"""Lets frontends, a supervisor and its engine find each other, with no file that a cleaner could delete.

The first frontend opens the registry, a Unix socket whose abstract name follows from the engine's key. Each frontend
stays connected to it, and the supervisor ends the engine when the last has hung up. All of them hold the same few
descriptors, so the sockets' names and the operator's settings outlive any one process.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import secrets
import socket
import struct
import tempfile
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.control.engine_files import files_read
from headrace.control.saved_state import Manifest
from headrace.models.checkpoint.files import stamp_of

MAX_MESSAGE_BYTES = 2**14
GREETING = b"\0"
"""The supervisor's first message, which carries the descriptors. Any other says why the engine did not start."""

_BACKLOG = 1024
_RETRY_SECONDS = 0.02
_MAX_REFUSALS = 500
_CREDENTIALS = struct.Struct("iII")


class Descriptors(NamedTuple):
    registry: int
    engine: int
    """The socket on which each start of the engine accepts the frontends."""
    manifest: int
    spool: int


def registry_name(owner: int, checkpoint: Path, config: ExecutorConfig) -> str:
    """The same owner, files, options and devices lead to the same name, and so to one engine."""
    identity = stamp_of(files_read(checkpoint, config))
    # Containers that share a network may use the same process ids.
    namespace = os.stat("/proc/self/ns/pid").st_ino
    key = namespace, owner, str(checkpoint), identity, config.changed(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"\0headrace-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"


def engine_address(descriptor: int) -> str:
    """Returns the ZeroMQ address of a listening socket."""
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        return f"ipc://@{listener.getsockname()[1:].decode()}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract name has no file mode, so each side checks who is at the other end."""
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


class Registration:
    """A frontend's connection to the registry. It keeps the engine running until it is closed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.failure: str | None = None
        """Why the engine's last start failed."""
        refusals = 0
        while True:
            try:
                self._join()
                return
            except ConnectionResetError:
                pass  # The last supervisor has just ended its engine.
            except ConnectionRefusedError:
                refusals += 1
            if refusals > _MAX_REFUSALS:
                raise StartupError(f"another program holds the socket @{name[1:]}")
            time.sleep(_RETRY_SECONDS)

    def _join(self) -> None:
        created = _create_descriptors(self._name)
        self._connection = self._connect()
        if created is not None:
            self.descriptors = created
            return
        try:
            _, received, _, _ = socket.recv_fds(self._connection, len(GREETING), len(Descriptors._fields))
            if not received:
                raise ConnectionResetError
        except BaseException:
            self._connection.close()
            raise
        for descriptor in received:
            os.set_inheritable(descriptor, False)
        self.descriptors = Descriptors(*received)

    def _connect(self) -> socket.socket:
        with contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            connection.connect(self._name)
            if not is_own_user(connection):
                raise StartupError(f"another user holds the socket @{self._name[1:]}")
            on_error.pop_all()
        return connection

    def poll(self) -> None:
        """Reads what the supervisor has sent. If it has died, this queues up for the next one."""
        while True:
            try:
                message = self._connection.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionResetError:
                message = b""
            if not message:
                self._connection.close()
                self._connection = self._connect()
            elif message != GREETING:
                self.failure = message.decode(errors="replace")

    def claim_supervision(self) -> BinaryIO | None:
        """Returns None if there is a supervisor. Otherwise it returns the lock that a new one must keep open."""
        # A lock belongs to an open file, which all holders of a descriptor share. So the file is opened anew.
        lock = Path(f"/proc/self/fd/{self.descriptors.manifest}").open("rb")  # noqa: SIM115 (the caller closes it)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def close(self) -> None:
        # The descriptors go first, so that nothing holds the registry's name once the supervisor has left.
        for descriptor in self.descriptors:
            os.close(descriptor)
        self._connection.close()


def _create_descriptors(name: str) -> Descriptors | None:
    """Opens the registry and all else that is shared, unless another frontend has done so."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as registry, socket.socket(socket.AF_UNIX) as engine:
        try:
            registry.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        registry.listen(_BACKLOG)
        engine.bind(f"\0headrace-engine-{secrets.token_hex(16)}")
        engine.listen(_BACKLOG)
        return Descriptors(registry.detach(), engine.detach(), Manifest.create(), _create_spool())


def _create_spool() -> int:
    try:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    except OSError:
        return os.memfd_create("headrace-spool")
