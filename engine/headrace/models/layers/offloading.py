"""Keeps part of the layers' matrices in host memory. Each is copied to the device just before its product."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from headrace_kernels import ops


class Streaming:
    def __init__(self, resident_share: float) -> None:
        self._streamed_share, self._owed = 1 - resident_share, 0.0
        self._landings: dict[tuple[object, ...], torch.Tensor] = {}

    def place(self, weights: Sequence[ops.Weight]) -> tuple[Sequence[ops.Weight], list[ops.Fetch]]:
        """Takes one matrix, or a stack of them. The streamed ones are spread evenly over the layers."""
        size = sum(one.data.nbytes for one in weights)
        self._owed += self._streamed_share * size
        if not self._streamed_share or self._owed < size / 2:
            return weights, []
        self._owed -= size
        stacked = torch.stack([one.data for one in weights])
        landing = self._landings.setdefault((stacked.shape, stacked.dtype), stacked)
        source = torch.empty(stacked.shape, dtype=stacked.dtype, pin_memory=stacked.is_cuda).copy_(stacked)
        return [replace(one, data=own) for one, own in zip(weights, landing, strict=True)], [ops.Fetch(source, landing)]
