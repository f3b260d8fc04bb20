"""A cache of compiled kernels that Numba uses in place of its own.

Numba's own cache fails on a damaged file or a full disk, and ignores a folder that it cannot write to. Here each
kernel is one file that starts with its checksum. A file that cannot be read is a miss, and one that cannot be
written is left out.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

logger = logging.getLogger("headrace.kernels")

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DiskCache(NullCache):
    """Holds the overloads of one function. The folder's name must cover the source code and the processor."""

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder = folder
        self._function = function

    def _path(self, signature: Any) -> Path:
        function = self._function
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        key = hashlib.sha256(repr((sys.implementation.cache_tag, place, str(signature))).encode())
        key.update(dumps([cell.cell_contents for cell in function.__closure__ or ()]))
        return self._folder / f"{function.__name__}-{key.hexdigest()[:32]}.kernel"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        path = self._path(sig)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(path, payload):
            logger.warning("%s is damaged, so that kernel is compiled again", path)
            return None
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:
            return  # The code holds addresses that are valid only in this process.
        path = self._path(sig)
        payload = dumps(cres._reduce())
        draft = path.with_suffix(f".{secrets.token_hex(8)}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(path, payload) + payload)
            draft.replace(path)
        except OSError as error:
            _warn_once(self._folder, error.strerror)
            with contextlib.suppress(OSError):
                draft.unlink()


def _checksum(path: Path, payload: bytes) -> bytes:
    """The name is covered too, so that one kernel's content is never taken for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logger.warning("kernels cannot be saved in %s (%s), so the next start compiles them again", folder, cause)
