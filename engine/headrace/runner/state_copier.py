"""Copies recurrent states between the rows of the batch, and between a row and a snapshot in the KV pool."""

from typing import Any

import numpy as np
import torch

from headrace.scheduling.step import StateCopy
from headrace_kernels.batch import Batch


class StateCopier:
    def __init__(self, states: torch.Tensor, pool: torch.Tensor, batch: Batch, through_numpy: bool) -> None:
        """`through_numpy` is for CPU kernels with their own threads, with which torch's threads would compete."""
        blocks = pool.flatten(1).view(torch.uint8)
        parts = states.view(torch.uint8).unflatten(1, (-1, blocks.shape[1]))
        self._blocks: Any = blocks.numpy() if through_numpy else blocks
        self._parts: Any = parts.numpy() if through_numpy else parts
        """Each row's state, cut into the size of blocks."""
        self._batch = batch
        self._through_numpy = through_numpy

    def copy(self, copy: StateCopy) -> None:
        sources, targets = (
            list(indices) if self._through_numpy else self._batch.upload(indices, np.int64)
            for indices in (copy.sources, copy.targets)
        )
        match copy.kind:
            case "load":
                self._parts[copy.targets[0]] = self._blocks[sources]
            case "save":
                self._blocks[targets] = self._parts[copy.sources[0]]
            case "fork":
                self._parts[targets] = self._parts[sources]
