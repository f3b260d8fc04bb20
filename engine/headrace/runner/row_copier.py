"""Copies rows of a buffer between the host and the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from headrace_kernels.batch import Batch


class RowCopier:
    def __init__(self, batch: Batch, through_numpy: bool) -> None:
        """`through_numpy` is for CPU kernels with their own threads, with which torch's threads would compete."""
        self._batch = batch
        self._through_numpy = through_numpy

    def read(self, buffer: torch.Tensor, rows: ArrayLike) -> np.ndarray:
        """Returns a copy of these rows. On a GPU, it is filled only once the step has ended."""
        if self._through_numpy:
            return buffer.numpy()[np.asarray(rows)]
        return buffer[self._batch.upload(rows, np.int64)].float().to("cpu", non_blocking=True).numpy()

    def copy(self, source: torch.Tensor, target: torch.Tensor, rows: list[int]) -> None:
        """Copies these rows from one buffer of the device into the same rows of another."""
        if self._through_numpy:
            for row in rows:
                target.numpy()[row] = source.numpy()[row]
        else:
            indices = self._batch.upload(rows, np.int64)
            target.index_copy_(0, indices, source.index_select(0, indices))

    def write(self, buffer: torch.Tensor, rows: np.ndarray, values: np.ndarray | torch.Tensor) -> None:
        if isinstance(values, torch.Tensor):
            # A tower's stream has allocated them, and must not reuse their memory before this copy has run.
            values.record_stream(torch.cuda.current_stream(values.device))
            buffer[self._batch.upload(rows, np.int64)] = values.to(buffer.dtype)
        elif self._through_numpy:
            buffer.numpy()[rows] = values
        else:
            buffer[self._batch.upload(rows, np.int64)] = self._batch.upload(values, np.float32).to(buffer.dtype)

    def clear(self, buffer: torch.Tensor, num_rows: int) -> None:
        if self._through_numpy:
            buffer.numpy()[:num_rows] = 0
        else:
            buffer[:num_rows].zero_()
