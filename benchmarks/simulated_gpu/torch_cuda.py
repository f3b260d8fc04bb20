"""Replaces the parts of `torch.cuda` that need a driver."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch

from simulated_gpu import streams
from simulated_gpu.monitor import monitor
from simulated_gpu.streams import NUM_GPUS, Stream, gpu_index, this_thread

_CONTEXT_BYTES = 2**29
# A GPU that computes is a very small Hopper, since each of its programs takes milliseconds. A stub is an H100.
_PROPERTIES = SimpleNamespace(
    name="Simulated GPU",
    major=9,
    minor=0,
    multi_processor_count=4 if monitor.computes else 132,
    L2_cache_size=2**12 if monitor.computes else 50 * 2**20,
    total_memory=2**31 if monitor.computes else 80 * 2**30,
)


def _set_device(device: Any) -> None:
    gpu = gpu_index(device)
    if gpu >= 0:
        this_thread.gpu = gpu
        monitor.contexts.add(gpu)


def _set_stream(stream: Stream) -> None:
    if stream.gpu != this_thread.gpu:
        _set_device(stream.gpu)
    this_thread.streams[stream.gpu] = stream


class _Device:
    """As in torch, going back to the earlier device makes no context there."""

    def __init__(self, device: Any) -> None:
        self._gpu = gpu_index(device)

    def __enter__(self) -> None:
        self._earlier = this_thread.gpu
        _set_device(self._gpu)

    def __exit__(self, *_: object) -> None:
        this_thread.gpu = self._earlier


class _Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> "_Generator":
        return super().__new__(cls, "cpu")  # type: ignore[call-arg]


def install() -> None:
    # These must see no GPU while they are imported.
    for module in ("torch._dynamo", "transformers.modeling_utils"):
        importlib.import_module(module)
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: NUM_GPUS,
        "current_device": lambda: this_thread.gpu,
        "set_device": _set_device,
        "device": _Device,
        "get_device_properties": lambda device=None: _PROPERTIES,
        "get_device_name": lambda device=None: _PROPERTIES.name,
        "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        "mem_get_info": lambda device=None: (_PROPERTIES.total_memory - _CONTEXT_BYTES, _PROPERTIES.total_memory),
        "memory_reserved": lambda device=None: 0,
        "Stream": Stream,
        "Event": streams.Event,
        "CUDAGraph": streams.Graph,
        "current_stream": streams.current_stream,
        "set_stream": _set_stream,
        "synchronize": lambda device=None: streams.current_stream(device).synchronize("the whole device"),
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": lambda: this_thread.capture is not None,
    }
    vars(torch.cuda).update(replacements)
    vars(torch)["Generator"] = _Generator
