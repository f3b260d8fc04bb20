"""Stores entries as files. Several servers may share the folder, since a file appears whole or not at all."""

import contextlib
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

_OWN_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.part)")
_CHECKS_PER_LIMIT = 16
"""Other servers write too, so the folder is measured this many times while as many bytes as its limit are written."""


class DirectoryStore:
    def __init__(self, folder: Path, limit: int) -> None:
        # The folder is private, since KV gives away the text that it was computed from.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._limit = limit
        self._bytes_until_check = 0

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [self._path(key).is_file() for key in keys]

    def get(self, key: str, max_bytes: int) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                with contextlib.suppress(OSError):  # The folder may be read-only.
                    os.utime(file.fileno())
                return file.read(max_bytes)
        except FileNotFoundError:
            return None

    def put(self, key: str, entry: bytes) -> None:
        if self._bytes_until_check < len(entry):
            self._bytes_until_check = max(self._limit // _CHECKS_PER_LIMIT, len(entry))
            self._shrink_to(self._limit - self._bytes_until_check)
        self._bytes_until_check -= len(entry)
        path = self._path(key)
        path.parent.mkdir(exist_ok=True)
        partial_path = path.with_suffix(f".{secrets.token_hex(8)}.part")
        try:
            partial_path.write_bytes(entry)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)

    def clear(self) -> None:
        self._shrink_to(0)

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.kv"

    def _shrink_to(self, max_bytes: int) -> None:
        """Removes the entries that were used longest ago, and never a file of another kind."""
        files = []
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if _OWN_FILE_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = 0
        for _, size, path in sorted(files, reverse=True):
            total_bytes += size
            if total_bytes > max_bytes:
                path.unlink(missing_ok=True)
