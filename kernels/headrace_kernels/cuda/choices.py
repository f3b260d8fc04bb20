"""Remembers which of a kernel's candidates was fastest on a GPU, in a file that later starts read."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
import triton

from headrace_kernels.cache import cache_folder
from headrace_kernels.cuda.disk_cache import write_atomically
from headrace_kernels.cuda.gpu import Gpu

_Candidate = TypeVar("_Candidate")


class Choices:
    """A key names a kernel and the sizes that its speed depends on. Until it is timed, the first candidate runs."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        """Without a GPU, there is no file."""
        self._path = _path_for(gpu) if gpu else None
        self.fastest = self._read()

    def pick(self, key: str, candidates: Mapping[str, _Candidate]) -> _Candidate:
        return candidates.get(self.fastest.get(key, ""), next(iter(candidates.values())))

    def save(self) -> None:
        """Adds the choices to the file. If that cannot be written, the next start times them again."""
        if self._path is not None:
            with contextlib.suppress(OSError):
                write_atomically(self._path, json.dumps(self._read() | self.fastest, indent=1).encode())

    def _read(self) -> dict[str, str]:
        """A file that is missing or damaged holds no choices."""
        try:
            stored = json.loads(self._path.read_bytes()) if self._path else {}
            return {key: name for key, name in stored.items() if isinstance(name, str)}
        except (OSError, ValueError, AttributeError):
            return {}


def _path_for(gpu: Gpu) -> Path:
    """The name covers the GPU's model, the libraries and the kernels' source, since each changes the timings."""
    digest = hashlib.sha256(f"{gpu} {torch.__version__} {triton.__version__} {_source_digest()}".encode())
    return cache_folder("tuning") / f"{digest.hexdigest()[:16]}.json"


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
