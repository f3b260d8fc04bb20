"""Records launches as CUDA graphs."""

import functools
import threading
from collections.abc import Sequence

import torch

from headrace_kernels.cuda.launch import Action, perform

_capturing = threading.Lock()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands its streams out again and again. Those of high priority are a pool that no copying thread uses."""
    return torch.cuda.Stream(device, priority=-1)


class GraphRecorder:
    """Graphs from one recorder share their memory, so they must never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, actions: Sequence[Action]) -> Action:
        """The actions must have run before, since nothing may compile during a capture.

        `torch.cuda.graph` is not used, because it empties the cache of pinned memory, and captures on a stream of
        whichever GPU the process used first.
        """
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.stream(_capture_stream(self._device)):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                perform(actions)
            finally:
                graph.capture_end()
        return graph.replay
