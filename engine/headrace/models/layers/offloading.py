"""Keeps part of the layers' matrices in host memory. Each is copied to the device just before it is used."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from headrace_kernels import ops


class WeightOffloader:
    """Chooses the matrices to offload as they load, so that they are spread evenly over the layers."""

    def __init__(self, resident_share: float) -> None:
        self._offloaded_share = 1 - resident_share
        self._bytes_to_offload = 0.0
        self._device_buffers: dict[tuple[object, ...], torch.Tensor] = {}
        """Offloaded weights of the same shape and dtype take turns in one buffer on the device."""

    def place(self, weights: Sequence[ops.Weight]) -> tuple[Sequence[ops.Weight], list[ops.Fetch]]:
        """Takes one matrix or a stack of them. Returns the weights to compute with, and the copies that fill them."""
        num_bytes = sum(weight.data.nbytes for weight in weights)
        self._bytes_to_offload += self._offloaded_share * num_bytes
        if not self._offloaded_share or self._bytes_to_offload < num_bytes / 2:
            return weights, []
        self._bytes_to_offload -= num_bytes
        stacked = torch.stack([weight.data for weight in weights])
        on_device = self._device_buffers.setdefault((stacked.shape, stacked.dtype), stacked)
        on_host = torch.empty(stacked.shape, dtype=stacked.dtype, pin_memory=stacked.is_cuda).copy_(stacked)
        placed = [replace(weight, data=data) for weight, data in zip(weights, on_device, strict=True)]
        return placed, [ops.Fetch(on_host, on_device)]
