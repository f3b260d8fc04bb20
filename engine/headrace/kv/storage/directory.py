"""Entries as files. Several servers may share the folder: a file appears whole or not at all."""

import contextlib
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

_OURS = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{16}\.part)")
_CHECKS_PER_LIMIT = 16  # other servers write too, so the folder is measured each time that this share was written


class DirectoryStore:
    def __init__(self, folder: Path, limit: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives away the text that it was made from
        self._folder, self._limit = folder, limit
        self._allowance = 0

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.kv"

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [self._path(key).is_file() for key in keys]

    def get(self, key: str, max_bytes: int) -> bytes | None:
        try:
            with self._path(key).open("rb") as file:
                with contextlib.suppress(OSError):  # the folder may be read-only
                    os.utime(file.fileno())
                return file.read(max_bytes)
        except FileNotFoundError:
            return None

    def put(self, key: str, entry: bytes) -> None:
        if self._allowance < len(entry):
            self._allowance = max(self._limit // _CHECKS_PER_LIMIT, len(entry))
            self._shrink_to(self._limit - self._allowance)
        self._allowance -= len(entry)
        path = self._path(key)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.part")
        try:
            draft.write_bytes(entry)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, size: int) -> None:
        """Removes the entries that were used longest ago, and never a file of another kind."""
        files = []
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, own_size, path in sorted(files, reverse=True):
            size -= own_size
            if size < 0:
                path.unlink(missing_ok=True)
