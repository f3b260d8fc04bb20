"""The private folder where front ends, a supervisor and its engine find each other.

Liveness rests on file locks, which the system releases however a process ends: each front end shares one,
and the supervisor holds another.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO, Self

from headrace.config import ExecutorConfig
from headrace.errors import StartupError
from headrace.models.files import stamp_of
from headrace.service.engine_files import files_read

_LONGEST_BASE = 60  # the whole path of a Unix socket may have 107 bytes


class Rendezvous:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.socket = folder / "engine.sock"
        self.address = f"ipc://{self.socket}"
        self._failure = folder / "failure"
        self._pulse = folder / "pulse"
        self._front_ends = folder / "front-ends.lock"

    @classmethod
    def of(cls, owner: int, checkpoint: Path, config: ExecutorConfig) -> Self:
        """The same owner, files, options and devices lead to the same folder, and so to one engine."""
        identity = stamp_of(files_read(checkpoint, config))
        # Containers that share a temporary folder may use the same process ids.
        namespace = os.stat("/proc/self/ns/pid").st_ino
        key = namespace, owner, str(checkpoint), identity, config.changed(), os.environ.get("CUDA_VISIBLE_DEVICES")
        base = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_BASE else "/tmp"
        return cls(Path(base, f"headrace-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]}"))

    def join(self) -> BinaryIO:
        """Keeps the engine running until the result is closed."""
        while True:
            with contextlib.suppress(FileNotFoundError):  # the last supervisor is removing the folder
                self._make_folder()
                lock = self._front_ends.open("ab")
                fcntl.flock(lock, fcntl.LOCK_SH)
                if self._front_ends.exists() and os.path.samestat(self._front_ends.stat(), os.fstat(lock.fileno())):
                    return lock
                lock.close()

    def _make_folder(self) -> None:
        with contextlib.suppress(FileExistsError):
            self.folder.mkdir(mode=0o700)
        status = self.folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise StartupError(f"{self.folder} is not a folder of this user alone; remove it, or set TMPDIR")

    def claim_supervision(self) -> BinaryIO | None:
        """None if there is a supervisor. Otherwise, the lock that a new one must keep open."""
        lock = (self.folder / "supervisor.lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def await_desertion(self) -> BinaryIO:
        """Waits until the last front end has gone. New ones then wait until the result is closed."""
        lock = self._front_ends.open("ab")
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def remove(self) -> None:
        # In one step, so that a new front end never joins half a folder.
        shutil.rmtree(self.folder.rename(self.folder.with_suffix(f".{os.getpid()}")))

    def clear(self) -> None:
        """Forgets the last engine."""
        self.socket.unlink(missing_ok=True)
        self._failure.unlink(missing_ok=True)
        self._pulse.unlink(missing_ok=True)

    def beat(self) -> None:
        """Tells the supervisor that the engine makes progress."""
        with contextlib.suppress(OSError):
            self._pulse.touch()

    def last_beat(self) -> int | None:
        """None while the engine is starting."""
        with contextlib.suppress(OSError):
            return self._pulse.stat().st_mtime_ns
        return None

    def report_failure(self, message: str) -> None:
        draft = self._failure.with_suffix(".draft")
        draft.write_bytes(message.encode(errors="backslashreplace"))
        draft.replace(self._failure)

    def failure(self) -> str | None:
        """Why the engine could not start."""
        with contextlib.suppress(FileNotFoundError):
            return self._failure.read_bytes().decode()
        return None
