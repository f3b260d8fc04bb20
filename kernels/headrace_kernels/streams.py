"""Work on a CUDA stream from a thread other than the step loop's."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def on_side_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Makes the stream current, or does nothing on a CPU, where there is none.

    A new thread's device is GPU 0. `torch.cuda.stream` alone would create a context there when it switches back.
    """
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
