"""The temporary folder of `serve`, which outlasts a cleaner of temporary files."""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)


class ScratchFolder:
    """Triton reads the folder's files again whenever it loads a model, so what goes missing is written again."""

    def __init__(self, write: Callable[[Path], None]) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="headrace-serve-"))
        self.descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self._write = write
        self._files: list[str] = []
        self._lock = threading.Lock()
        self._was_damaged = False

    def fill(self) -> None:
        self._write(self.path)
        self._files = [
            os.path.join(folder, name) for folder, links, files in os.walk(self.path) for name in links + files
        ]

    def check(self) -> None:
        """It is called regularly. It repairs on the second sight of damage, so as not to race with the cleaner."""
        is_damaged = self._is_damaged()
        if is_damaged and self._was_damaged:
            self.repair()
        self._was_damaged = is_damaged

    def repair(self) -> None:
        """Any thread may call it. If the disk is full, a later call tries again."""
        with self._lock, contextlib.suppress(OSError):
            if self._is_damaged():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                if self.path.lstat().st_uid == os.geteuid():
                    self._write(self.path)
                    logger.warning("files in %s had been deleted, and have been written again", self.path)

    def close(self) -> None:
        os.close(self.descriptor)
        shutil.rmtree(self.path, ignore_errors=True)

    def _is_damaged(self) -> bool:
        return not all(map(os.path.lexists, self._files))
