"""Moves rows of a buffer between the host and the device."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from headrace_kernels.batch import Batch


class Rows:
    def __init__(self, batch: Batch, through_numpy: bool) -> None:
        self._batch, self._through_numpy = batch, through_numpy

    def read(self, buffer: torch.Tensor, rows: ArrayLike) -> np.ndarray:
        """On a GPU, the array is filled once the step has ended."""
        if self._through_numpy:
            return buffer.numpy()[np.asarray(rows)]
        return buffer[self._batch.upload(rows, np.int64)].float().to("cpu", non_blocking=True).numpy()

    def write(self, buffer: torch.Tensor, rows: np.ndarray, values: np.ndarray) -> None:
        if self._through_numpy:
            buffer.numpy()[rows] = values
        else:
            buffer[self._batch.upload(rows, np.int64)] = self._batch.upload(values, np.float32).to(buffer.dtype)
