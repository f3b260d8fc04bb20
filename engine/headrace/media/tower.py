"""The device, dtype and stream on which the image and audio towers compute."""

import contextlib
from collections.abc import Iterator

import torch

from headrace_kernels.interface import Kernels
from headrace_kernels.streams import on_side_stream


class TowerStream:
    """On a GPU a tower has its own stream, so that steps need not queue behind it."""

    def __init__(self, kernels: Kernels) -> None:
        on_gpu = kernels.device.type == "cuda"
        self.device = kernels.device
        self.dtype = kernels.activation_dtype if on_gpu else torch.float32
        self._stream = torch.cuda.Stream(kernels.device) if on_gpu else None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), on_side_stream(self._stream):
            yield
