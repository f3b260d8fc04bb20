"""Integer tables on a device that the host writes to before each step."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

# Compiled CUDA kernels assume that a table starts at a multiple of 16 bytes.
_ALIGNMENT = 4


class Tables:
    """The tables lie in one int32 buffer, and start as zeros. Indices count through a table as if it were flat.

    On a CPU, writes take effect at once. On a GPU they are collected, and `flush` delivers all with one copy and one
    scatter, without a wait. Between two flushes, writes must not overlap, except that a run replaces an earlier one
    with the same start.
    """

    def __init__(self, device: torch.device, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = dict(shapes)
        self._offsets: dict[str, int] = {}
        size = 0
        for name, shape in shapes.items():
            self._offsets[name] = size
            size += math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT
        # After a step has flushed the caches, each call into torch takes tens of microseconds. NumPy's take fewer,
        # and its zeros take memory only where they are written.
        self._on_host = np.zeros(size, np.int32) if device.type == "cpu" else None
        if self._on_host is None:
            self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        else:
            self._buffer = torch.from_numpy(self._on_host)
        self._runs: dict[int, NDArray[np.int32]] = {}
        self._indices: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.integer]] = []

    def __getitem__(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        return self._buffer.narrow(0, self._offsets[name], math.prod(shape)).view(shape)

    def write(self, name: str, start: int, values: ArrayLike) -> None:
        """Writes a run of values from the index `start` on."""
        run = np.array(values, np.int32).ravel()
        start += self._offsets[name]
        if self._on_host is None:
            self._runs[start] = run
        else:
            self._on_host[start : start + len(run)] = run

    def scatter(self, name: str, indices: NDArray[np.int64], values: NDArray[np.integer]) -> None:
        """Writes each value at its index. The caller must not change the values before the next flush."""
        if self._on_host is None:
            self._indices.append(indices + self._offsets[name])
            self._values.append(values)
        else:
            self._on_host[indices + self._offsets[name]] = values

    def flush(self) -> None:
        if not (self._runs or self._indices):
            return
        indices = self._indices
        values = self._values
        for start, run in self._runs.items():
            values.append(run)
            indices.append(np.arange(start, start + len(run)))
        self._runs = {}
        self._indices = []
        self._values = []

        # The packet holds the indices, which take two words each, and then the values.
        count = sum(map(len, indices))
        packet = torch.empty(3 * count, dtype=torch.int32, pin_memory=True)
        words = packet.numpy()
        np.concatenate(indices, out=words[: 2 * count].view(np.int64))
        np.concatenate(values, out=words[2 * count :], casting="unsafe")
        # torch keeps a pinned buffer out of use until its copy is done.
        index_words, new_values = packet.to(self._buffer.device, non_blocking=True).split_with_sizes([2 * count, count])
        self._buffer.index_copy_(0, index_words.view(torch.int64), new_values)

    def read(self, name: str, start: int, count: int) -> NDArray[np.int32]:
        """Returns a copy of a run on the host. From a GPU, it is filled only once the work queued so far has ended."""
        start += self._offsets[name]
        if self._on_host is None:
            return self._buffer.narrow(0, start, count).to("cpu", non_blocking=True).numpy()
        return self._on_host[start : start + count].copy()
