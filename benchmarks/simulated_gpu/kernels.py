"""Puts the launches of Headrace's kernels on a stream: into the interpreter, or through the real JIT into a stub."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.compiler
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from headrace_kernels.cuda.launch import Launch
from simulated_gpu import memory, streams
from simulated_gpu.memory import Span
from simulated_gpu.monitor import monitor
from simulated_gpu.streams import Moment, this_thread

_MAX_GRID = (2**31 - 1, 65535, 65535)
_run_kernel = Launch.__call__
_accesses: set[tuple[Span, bool]] = set()
"""What the running kernel has touched so far, and whether it has written there."""


class _StubDriver:
    def get_current_device(self) -> int:
        return this_thread.gpu

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)


class _StubKernel:
    """Takes the place of what the compiler would build. `gpu_compile.py` runs the compiler itself."""

    function = None
    packed_metadata = None

    def __init__(self, source: Any, **_: Any) -> None:
        monitor.compiled.append(source.name)
        if this_thread.capture is not None:
            monitor.report(f"{source.name} compiles during a capture")

    def launch_metadata(self, *_: Any) -> None:
        pass

    def run(self, *_: Any) -> None:
        pass


def _launch(launch: Launch) -> None:
    name = launch.kernel.fn.__name__
    tensors = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)]
    with torch._C.DisableTorchFunction():
        if any(memory.gpu_of(tensor) != this_thread.gpu for tensor in tensors):
            monitor.report(f"{name} is launched on GPU {this_thread.gpu} with a tensor of another device")
        if not all(0 < size <= limit for size, limit in zip(launch.grid, _MAX_GRID, strict=False)):
            monitor.report(f"{name} has the grid {launch.grid}")
        streams.count("kernel launches")
        if monitor.computes:
            streams.current_stream().submit(functools.partial(_interpret, launch, tensors))
        else:
            _run_kernel(launch)
            streams.current_stream().submit(lambda _: None)


def _interpret(launch: Launch, tensors: list[torch.Tensor], moment: Moment) -> None:
    name = launch.kernel.fn.__name__
    _accesses.clear()
    _run_kernel(launch)
    storages = {tensor.untyped_storage() for tensor in tensors}
    bounds = [(storage, storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    touched = defaultdict[tuple[torch.UntypedStorage, bool], list[Span]](list)
    for (first, end), is_write in _accesses:
        owner = next((storage for storage, low, high in bounds if low <= first and end <= high), None)
        if owner is None:
            monitor.report(f"{name} touches memory outside its arguments")
        elif hasattr(owner, "accesses"):
            touched[owner, is_write].append((first, end))
    for (storage, is_write), spans in touched.items():
        memory.touch_spans(moment, name, storage, _merged(spans), is_write)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for first, end in sorted(spans):
        if merged and first <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((first, end))
    return merged


def _watch(method: str, pointer_index: int, mask_index: int, is_write: bool) -> None:
    """Has one of the interpreter's memory operations note the addresses that it touches."""
    builder = interpreter.interpreter_builder
    operation: Callable[..., Any] = getattr(builder, method)

    def watched(*arguments: Any) -> Any:
        pointers = arguments[pointer_index]
        addresses = pointers.data[arguments[mask_index].data.astype(bool, copy=False)]
        if addresses.size:
            itemsize = pointers.get_element_ty().primitive_bitwidth // 8
            _accesses.add(((int(addresses.min()), int(addresses.max()) + itemsize), is_write))
        return operation(*arguments)

    setattr(builder, method, watched)


def install() -> None:
    launch_class: Any = Launch
    launch_class.__call__ = _launch
    if monitor.computes:
        _watch("create_masked_load", pointer_index=0, mask_index=1, is_write=False)
        _watch("create_masked_store", pointer_index=0, mask_index=2, is_write=True)
        _watch("create_atomic_rmw", pointer_index=1, mask_index=3, is_write=True)
    else:
        triton.runtime.driver.set_active(_StubDriver())
        triton.compiler.compile = _StubKernel
