"""Memory for weights, buffers and the KV pool."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)
_HUGE_PAGE = 2 * 2**20
_CHUNK = 32 * _HUGE_PAGE


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns zeros that are page-aligned, resident only where touched, and on huge pages where the system allows."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


class Arena:
    """Lays small matrices end to end, since a mapping of their own would be too short for a huge page."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _CHUNK // 4:
            return lazy_zeros(shape, dtype)
        if size > len(self._room):
            self._room = lazy_zeros([_CHUNK], torch.uint8)
        taken = self._room[:size]
        self._room = self._room[-(-size // 64) * 64 :]
        return taken.view(dtype).view(*shape)
