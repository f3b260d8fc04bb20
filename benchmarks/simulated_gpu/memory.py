"""Which GPU holds a storage, which host memory is pinned, and who has touched what."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from simulated_gpu import streams
from simulated_gpu.monitor import monitor
from simulated_gpu.streams import Moment

Span = tuple[int, int]
"""The first address of some bytes, and the one after the last."""


class _PendingCopy(NamedTuple):
    """A copy to the host that has not been waited for. Until then, its target holds poison."""

    moment: Moment
    target: torch.Tensor
    values: torch.Tensor


_pinned = weakref.WeakSet[torch.UntypedStorage]()
_pending_copies: list[_PendingCopy] = []


def gpu_of(tensor: torch.Tensor) -> int | None:
    gpu: int | None = getattr(tensor.untyped_storage(), "simulated_gpu", None)
    return gpu


def place(tensor: torch.Tensor, gpu: int) -> torch.Tensor:
    storage: Any = tensor.untyped_storage()
    storage.simulated_gpu = gpu
    storage.accesses = {}
    monitor.contexts.add(gpu)
    return tensor


def pin(tensor: torch.Tensor) -> torch.Tensor:
    with streams.progress:
        _pinned.add(tensor.untyped_storage())
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    """Memory stays pinned on its way through NumPy, where it gets another storage."""
    if tensor.untyped_storage() in _pinned or not tensor.numel():
        return True
    with streams.progress:
        return any(0 <= tensor.data_ptr() - storage.data_ptr() < storage.nbytes() for storage in _pinned)


def poison(tensor: torch.Tensor) -> None:
    """These bytes are a NaN in every floating-point type, and -1 in every signed integer."""
    if tensor.is_contiguous() and tensor.dtype != torch.bool:
        tensor.view(-1).view(torch.uint8).fill_(255)


def span_of(tensor: torch.Tensor) -> Span:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


def _overlap(first: Span, second: Span) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def touch(moment: Moment, name: str, reads: Iterable[torch.Tensor], writes: Iterable[torch.Tensor]) -> None:
    for tensors, is_write in ((reads, False), (writes, True)):
        for tensor in tensors:
            if gpu_of(tensor) is not None:
                touch_spans(moment, name, tensor.untyped_storage(), [span_of(tensor)], is_write)


def touch_spans(moment: Moment, name: str, storage: Any, spans: Iterable[Span], is_write: bool) -> None:
    """Notes accesses to a GPU's storage, and reports those that have no order with another stream's."""
    with streams.progress:
        earlier = {key: value for key, value in storage.accesses.items() if not value[0].is_before(streams.host_clock)}
        storage.accesses = earlier
        unordered = [
            (span, other_name)
            for (_, span, was_write), (other_moment, other_name) in earlier.items()
            if (is_write or was_write) and not other_moment.is_before(moment.clock)
        ]
        for span in spans:
            for other_span, other_name in unordered:
                if _overlap(span, other_span):
                    monitor.report(f"{name} is unordered with {other_name} on another stream")
            earlier[moment.stream, span, is_write] = moment, name


def copy_to_host(moment: Moment, target: torch.Tensor, source: torch.Tensor) -> None:
    _pending_copies.append(_PendingCopy(moment, target, source.clone()))


def copy_from_host(moment: Moment, target: torch.Tensor, source: torch.Tensor) -> None:
    """A stream that is ordered after a copy to the host sees its values, though the host has not waited."""
    for copy in _pending_copies:
        if copy.moment.is_before(moment.clock) and _overlap(span_of(copy.target), span_of(source)):
            copy.target.copy_(copy.values)
    target.copy_(source)


def _deliver_copies() -> None:
    for copy in _pending_copies:
        if copy.moment.is_before(streams.host_clock):
            copy.target.copy_(copy.values)
    _pending_copies[:] = [copy for copy in _pending_copies if not copy.moment.is_before(streams.host_clock)]


streams.after_wait.append(_deliver_copies)
