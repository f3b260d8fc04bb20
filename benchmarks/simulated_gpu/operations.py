"""Intercepts torch's functions, and puts those that involve a GPU on its current stream."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from simulated_gpu import memory, streams
from simulated_gpu.memory import gpu_of
from simulated_gpu.monitor import is_called_from, monitor
from simulated_gpu.primitives import STAND_INS
from simulated_gpu.streams import Moment, current_stream, gpu_index

# These touch no data, so they need no stream. Other views are recognized by their results, which is slower.
_METADATA = frozenset(
    """__len__ __set__ _has_compatible_shallow_copy_type _parse_to as_strided data_ptr detach device dim expand narrow
    numel permute requires_grad_ size split split_with_sizes stride transpose unbind unflatten unsqueeze
    untyped_storage view""".split()  # noqa: SIM905
)
_READS = frozenset("__bool__ __float__ __index__ __int__ __repr__ __format__ equal item tolist".split())  # noqa: SIM905
# The host must know the size of these results.
_SIZED_BY_DATA = frozenset({"bincount", "masked_select", "nonzero", "unique", "unique_consecutive"})
_IN_PLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__"}
)
_INDEXING = ("__getitem__", "__setitem__")
_DELIBERATELY_UNORDERED = "ModelRunner.expert_load"
"""This function reads counters while steps add to them."""


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member)


def _gpu_named_by(device: Any) -> int | None:
    is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return gpu_index(device) if is_gpu else None


def _wrong_device(message: str) -> RuntimeError:
    monitor.report(message)
    return RuntimeError(message)


def _spoil(target: torch.Tensor) -> None:
    """Fills the host's target of a copy with what it holds until the copy has ended. From a stub, it never does."""
    if monitor.computes:
        memory.poison(target)
    else:
        target.zero_()


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    target_gpu = gpu_of(target)
    source_gpu = gpu_of(source)
    if target_gpu is None and source_gpu is None:
        return target.copy_(source)
    stream = current_stream(source_gpu if target_gpu is None else target_gpu)
    is_checked = monitor.computes and not is_called_from(_DELIBERATELY_UNORDERED)

    def work(moment: Moment) -> None:
        if is_checked:
            memory.touch(moment, "a copy", [source], [target])
        if target_gpu is None:
            memory.copy_to_host(moment, target, source)
        else:
            memory.copy_from_host(moment, target, source)

    if target_gpu is not None and source_gpu is not None:
        streams.count("torch operations")
    else:
        streams.count("copies")
        streams.count("bytes to the host" if target_gpu is None else "bytes to the device", target.nbytes)
    if target_gpu is None:
        _spoil(target)
    stream.submit(work if monitor.computes else lambda _: None)
    host_side = target if target_gpu is None else source if source_gpu is None else None
    if host_side is not None and not non_blocking:
        stream.synchronize("a blocking copy")
    elif host_side is not None and not memory.is_pinned(host_side):
        stream.synchronize("a copy with memory that is not pinned")
    return target


def _to(tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    gpu = gpu_of(tensor)
    if args and isinstance(args[0], torch.Tensor):
        target_gpu = gpu_of(args[0])
    else:
        target_gpu = gpu if device is None else _gpu_named_by(device)
    if gpu is None and target_gpu is None:
        return tensor.to(device, dtype, copy=copy)
    if gpu == target_gpu and dtype in (None, tensor.dtype) and not copy:
        return tensor
    target = torch.empty_like(tensor, dtype=dtype)
    if target_gpu is not None:
        memory.place(target, target_gpu)
    elif non_blocking:
        memory.pin(target)
    return _copy(target, tensor.detach(), non_blocking)


def _numpy(tensor: torch.Tensor) -> Any:
    if gpu_of(tensor) is not None:
        raise _wrong_device("a GPU's tensor cannot be converted to NumPy")
    return tensor.numpy()


_TRANSFERS: dict[str, Callable[..., Any]] = {
    "copy_": _copy,
    "to": _to,
    "cpu": lambda tensor: _to(tensor, "cpu"),
    "cuda": lambda tensor, device=None: _to(tensor, torch.device("cuda", gpu_index(device))),
    "numpy": _numpy,
    "pin_memory": lambda tensor: memory.pin(tensor.clone()),
    "is_pinned": memory.is_pinned,
}


def _attribute(getter: Any, tensor: torch.Tensor) -> Any:
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and (gpu := gpu_of(tensor)) is not None:
        return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"
    return getter(tensor)


def _index_waits(index: Any) -> bool:
    """Whether indexing a GPU's tensor so makes the host wait: for a mask, for a number, or to upload indices."""
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, torch.Tensor):
            if part.dtype == torch.bool or not part.ndim or gpu_of(part) is None:
                return True
        elif not (part is None or part is Ellipsis or isinstance(part, slice) or not hasattr(part, "__len__")):
            return True
    return False


class _Operation:
    """One call of a torch function on a GPU."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], gpu: int) -> None:
        self._name = function.__name__
        self._function = STAND_INS.get(self._name, function)
        self._args = args
        self._kwargs = kwargs
        self._tensors = tensors
        self._gpu = gpu
        self._stream = current_stream(gpu)

    def run(self) -> Any:
        name = self._name
        strays = [tensor for tensor in self._tensors if gpu_of(tensor) != self._gpu and tensor.ndim]
        if name in _INDEXING and gpu_of(self._args[0]) is not None:
            if strays or _index_waits(self._args[1]):
                self._stream.synchronize("an index or a value")
        elif strays:
            raise _wrong_device(f"the tensors of {name} are on different devices")
        if name in _READS or name in _SIZED_BY_DATA:
            self._stream.synchronize(name)
            if name == "__bool__" and not monitor.computes:
                return True
            return self._run_at_once()
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if self._kwargs.get("out") is not None:
            return self._run_in_place(self._kwargs["out"])
        if is_in_place or self._kwargs.get("inplace"):
            return self._run_in_place(self._args[0])
        with streams.progress:
            if monitor.computes and self._stream.runs_at_once:
                return self._run_at_once()
        return self._run_later()

    def _call(self) -> Any:
        return self._function(*self._args, **self._kwargs)

    def _submit(self, compute: Callable[[], object], writes: list[torch.Tensor]) -> None:
        def work(moment: Moment) -> None:
            if monitor.computes:
                memory.touch(moment, self._name, self._tensors, writes)
                compute()

        streams.count("torch operations")
        self._stream.submit(work)

    def _run_in_place(self, target: torch.Tensor) -> torch.Tensor | None:
        written = target
        if self._name == "__setitem__" and not list(_tensors_in(self._args[1])) and not _index_waits(self._args[1]):
            written = target[self._args[1]]
            self._tensors = self._tensors[1:]
        self._submit(self._call, [written])
        return None if self._name == "__setitem__" else target

    def _run_at_once(self) -> Any:
        result = self._call()
        fresh = [memory.place(tensor, self._gpu) for tensor in _tensors_in(result) if gpu_of(tensor) is None]
        if "empty" in self._name:
            memory.poison(result)
        elif fresh:
            self._submit(lambda: None, fresh)
        return result

    def _run_later(self) -> Any:
        """The results' shapes come from the meta device. Their values follow when the stream gets there."""

        def as_meta(tensor: torch.Tensor) -> torch.Tensor:
            if gpu_of(tensor) is None:
                return tensor
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        args, kwargs = tree_map_only(torch.Tensor, as_meta, (self._args, self._kwargs))
        if "device" in kwargs:
            kwargs["device"] = "meta"
        shapes = self._function(*args, **kwargs)
        inputs = {tensor.untyped_storage() for tensor in _tensors_in([args, list(kwargs.values())])}
        if all(tensor.untyped_storage() in inputs for tensor in _tensors_in(shapes)):
            return self._call()

        def allocate(shape: torch.Tensor) -> torch.Tensor:
            return memory.place(torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype), self._gpu)

        result = tree_map_only(torch.Tensor, allocate, shapes)
        fresh = list(_tensors_in(result))

        def compute() -> None:
            for target, values in zip(fresh, _tensors_in(self._call()), strict=True):
                target.copy_(values)

        if "empty" not in self._name:
            self._submit(compute, fresh)
        return result


class _GpuMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.perf_counter()
        result = self._dispatch(function, args, dict(kwargs or {}))
        monitor.torch_seconds += time.perf_counter() - began
        return result

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _METADATA:
            return function(*args, **kwargs)
        if name in _TRANSFERS:
            return _TRANSFERS[name](*args, **kwargs)

        tensors = list(_tensors_in([args, list(kwargs.values())]))
        gpu = next((gpu for gpu in map(gpu_of, tensors) if gpu is not None), None)
        if kwargs.get("device") is not None:
            gpu = _gpu_named_by(kwargs["device"])
            if gpu is not None:
                kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor") and gpu is not None:
            return _to(function(*args, **kwargs), torch.device("cuda", gpu))
        if name.endswith("_like") or name.startswith("new_"):
            tensors = []  # Such a function reads only the shape or the type of its first argument.
        if gpu is None:
            is_pinned = kwargs.pop("pin_memory", False)
            result = function(*args, **kwargs)
            return memory.pin(result) if is_pinned else result
        if name == "__getitem__" and len(tensors) == 1 and not _index_waits(args[1]):
            return function(*args)
        return _Operation(function, args, kwargs, tensors, gpu).run()


def install() -> None:
    """A mode belongs to a thread, so each new thread enters it too."""
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def bootstrap_in_mode(thread: threading.Thread) -> None:
        with _GpuMode():
            bootstrap(thread)

    thread_class._bootstrap_inner = bootstrap_in_mode
    _GpuMode().__enter__()
    # This method takes only real streams. It has nothing to do here, since no memory is ever reused.
    tensor_class: Any = torch.Tensor
    tensor_class.record_stream = lambda tensor, stream: None
