"""What towers share."""

import contextlib
from collections.abc import Iterator

import torch

from headrace_kernels.interface import Kernels
from headrace_kernels.streams import on_side_stream


class TowerStream:
    """Where a tower computes. On a GPU it has its own stream, so that steps need not queue behind it."""

    def __init__(self, kernels: Kernels) -> None:
        on_gpu, self.device = kernels.device.type == "cuda", kernels.device
        self.dtype = kernels.activation_dtype if on_gpu else torch.float32
        self._stream = torch.cuda.Stream(kernels.device) if on_gpu else None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), on_side_stream(self._stream):
            yield
