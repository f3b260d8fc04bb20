"""Makes Triton language's cache of compiled kernels safe against damaged files and a full or read-only disk."""

import contextlib
import functools
import hashlib
import json
import logging
import secrets
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

logger = logging.getLogger("headrace.kernels")


class CheckedCacheManager(FileCacheManager):
    """Each file has its checksum beside it, and is a miss unless the two agree.

    The compiler reads its results back by path, so what cannot be written to the cache goes to a temporary folder.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_for_debugging = override or dump
        if self._is_for_debugging:
            super().__init__(key, override, dump)
        else:
            self.key = key
            self.cache_dir = str(Path(knobs.cache.dir, key))

    def get_file(self, filename: str) -> str | None:
        if self._is_for_debugging:
            found: str | None = super().get_file(filename)
            return found
        path = Path(self.cache_dir, filename)
        with contextlib.suppress(OSError):
            if _checksum_path(path).read_bytes() == _checksum(path.read_bytes()):
                return str(path)
        return None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The members are found by name, so a cache that was copied elsewhere still serves."""
        index = self.get_file(f"__grp__{filename}")
        if index is None:
            return None
        group = {}
        for name in json.loads(Path(index).read_bytes())["child_paths"]:
            path = self.get_file(name)
            if path is None:
                return None
            group[name] = path
        return group

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        path = Path(self.cache_dir, filename)
        try:
            write_atomically(path, content)
            write_atomically(_checksum_path(path), _checksum(content))
        except OSError as error:
            _warn_once(knobs.cache.dir, error.strerror)
            return str(_write_elsewhere(Path(self.key, filename), content))
        return str(path)


def install() -> None:
    """A manager that the user has chosen with TRITON_CACHE_MANAGER stays."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = CheckedCacheManager


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{secrets.token_hex(8)}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_elsewhere(name: Path, content: bytes) -> Path:
    """The temporary folder may be on the same full disk as the cache. Shared memory is then the last resort."""
    try:
        path = Path(_spare_folder(None).name, name)
        write_atomically(path, content)
    except OSError:
        path = Path(_spare_folder("/dev/shm").name, name)
        write_atomically(path, content)
    return path


@functools.cache
def _spare_folder(parent: str | None) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="headrace-kernels-", dir=parent, ignore_cleanup_errors=True)


@functools.cache
def _warn_once(folder: str, cause: str | None) -> None:
    logger.warning("kernels cannot be saved in %s (%s), so the next start compiles them again", folder, cause)
