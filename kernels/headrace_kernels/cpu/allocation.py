"""Memory for weights, buffers and the KV pool."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Page-aligned, resident only where it is touched, and on huge pages where the system allows."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)
