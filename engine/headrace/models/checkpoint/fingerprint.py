"""Tells whether files still hold what they held when they were opened. It imports no torch."""

import functools
import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

_READ_BYTES = 2**22
_hashing_threads = threading.Semaphore(8)

Digests = list[str | None]
"""The SHA-256 of each file, in their order. It is None for a file that is absent, or that changed while it was read."""

_Stamp = tuple[int, ...] | None


class Fingerprint:
    """A file whose status has changed is compared by content, so a touch or an identical copy is no change."""

    def __init__(self, paths: Iterable[Path], hashes: bool = True) -> None:
        """Hashing starts at once, on other threads. Without `hashes`, any change of status counts as a change."""
        self._stamps = {path: _stamp(path) for path in paths}
        self._digests: dict[Path, Future[str | None]] = {}
        if hashes:
            self.start_hashing()

    def digests(self) -> Digests:
        """Waits until the files are hashed."""
        self.start_hashing()
        return [digest.result() for digest in self._digests.values()]

    def start_hashing(self) -> None:
        """Starts the hashing, if it has not started yet."""
        if not self._digests:
            self._digests = {path: _start_hashing(path, stamp) for path, stamp in self._stamps.items()}

    @property
    def num_bytes(self) -> int:
        return sum(stamp[2] for stamp in self._stamps.values() if stamp)

    def has_changed(self) -> bool:
        return any(map(self._differs, self._stamps))

    def _differs(self, path: Path) -> bool:
        stamp = _stamp(path)
        if stamp == self._stamps[path]:
            return False
        digest = self._digests[path].result() if path in self._digests else None
        return digest is None or digest != _start_hashing(path, stamp).result()


def _stamp(path: Path) -> _Stamp:
    """A writer can preserve a file's size and modification time, but not the time of its last change of status."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=1024)
def _start_hashing(path: Path, stamp: _Stamp) -> Future[str | None]:
    result = Future[str | None]()

    def work() -> None:
        digest = None
        try:
            with _hashing_threads:
                digest = _hash(path)
        finally:
            result.set_result(digest if _stamp(path) == stamp else None)

    # A daemon thread does not delay the exit of a process that has opened a large checkpoint.
    threading.Thread(target=work, name="headrace-hashing", daemon=True).start()
    return result


def _hash(path: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_READ_BYTES):
                digest.update(chunk)
    except OSError:
        return None
    return digest.hexdigest()
