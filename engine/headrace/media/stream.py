"""The device, dtype and stream on which the towers compute."""

import contextlib
from collections.abc import Iterator

import torch

from headrace_kernels.streams import on_side_stream


class TowerStream:
    """On a GPU a tower has its own stream, so that steps need not queue behind it. On a CPU it computes in float32."""

    def __init__(self, device: torch.device, gpu_dtype: torch.dtype) -> None:
        on_gpu = device.type == "cuda"
        self.device = device
        self.dtype = gpu_dtype if on_gpu else torch.float32
        self._stream = torch.cuda.Stream(device) if on_gpu else None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), on_side_stream(self._stream):
            yield

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
