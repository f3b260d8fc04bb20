"""A stand-in for NCCL that moves its data with Gloo, on loopback.

As with NCCL, a collective runs on the group's own stream, `wait()` only orders the current stream after it, and a
collective whose peer has gone never ends unless the group is aborted.
"""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from simulated_gpu import memory, streams
from simulated_gpu.monitor import monitor
from simulated_gpu.streams import Event, Moment, Stream

_ABORT_POLL_SECONDS = 0.02
_MODES_THAT_END_THE_PROCESS = ("1", "3")


class _Started(NamedTuple):
    group: "_Group"
    thread: int
    end: Event


_latest_by_gpu: dict[int, _Started] = {}


class _Work(NamedTuple):
    group: "_Group"
    stream: Stream
    end: Event | None
    """The event that marks the collective's end, or None if the collective was captured in a graph."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.end is None:
            return True
        streams.current_stream(self.stream.gpu).wait_event(self.end)
        if timeout is not None:
            if not self.end.wait_until_done(timeout.total_seconds()):
                self.group.time_out()
                raise distributed.DistBackendError("the collective has timed out")
            self.end.synchronize()
        return True


class _Group:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._ends_process = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in _MODES_THAT_END_THE_PROCESS
        self._is_aborted = False
        self._gloo: Any = None
        self._stream: Stream | None = None

    def name(self) -> str:
        return "nccl"

    def size(self) -> int:
        return self._size

    def abort(self) -> None:
        self._is_aborted = True

    def time_out(self) -> None:
        if self._ends_process:
            monitor.report("torch's watchdog would end the process for a collective that has timed out")
        self.abort()

    def allreduce(self, tensor: torch.Tensor) -> _Work:
        return self._start(lambda: self._gloo.allreduce(tensor), [], [tensor])

    def allgather(self, gathered: list[torch.Tensor], tensor: torch.Tensor) -> _Work:
        return self._start(lambda: self._gloo.allgather(gathered, tensor), [tensor], gathered)

    def broadcast(self, tensor: torch.Tensor, root: int) -> _Work:
        reads, writes = ([tensor], []) if root == self._rank else ([], [tensor])
        return self._start(lambda: self._gloo.broadcast(tensor, root), reads, writes)

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int) -> _Work:
        return self._start(lambda: self._gloo.send(tensors, peer, tag), tensors, [])

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int) -> _Work:
        return self._start(lambda: self._gloo.recv(tensors, peer, tag), [], tensors)

    def _connect(self, gpu: int) -> Stream:
        """The host waits here for the other ranks, at the first collective."""
        if self._stream is None:
            gloo: Any = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._timeout = self._timeout
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            self._gloo = gloo(self._store, self._rank, self._size, options)
            self._stream = Stream(gpu)
        return self._stream

    def _start(self, start: Callable[[], Any], reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor]) -> _Work:
        if self._is_aborted:
            raise distributed.DistBackendError("the NCCL communicator was aborted")
        gpu = memory.gpu_of([*reads, *writes][0])
        if gpu is None:
            raise RuntimeError("NCCL takes only tensors that are on a GPU")
        own_stream = self._connect(gpu)
        current = streams.current_stream(gpu)
        streams.count("collectives")

        def work(moment: Moment) -> None:
            if monitor.computes:
                memory.touch(moment, "a collective", reads, writes)
                self._run_until_done_or_aborted(start)

        if current.capture is not None:
            current.submit(work, may_block=True)
            return _Work(self, own_stream, None)
        latest = _latest_by_gpu.get(gpu)
        if latest and latest.group is not self and latest.thread != threading.get_ident() and not latest.end.query():
            monitor.report("two NCCL groups run on one GPU at once, from two threads")
        own_stream.wait_stream(current)
        own_stream.submit(work, may_block=True)
        end = own_stream.record_event()
        _latest_by_gpu[gpu] = _Started(self, threading.get_ident(), end)
        return _Work(self, own_stream, end)

    def _run_until_done_or_aborted(self, start: Callable[[], Any]) -> None:
        done = threading.Event()

        def run() -> None:
            try:
                start().wait()
            except RuntimeError:
                return  # Gloo notices that a peer has gone, but NCCL does not.
            done.set()

        if not self._is_aborted:
            threading.Thread(target=run, name="simulated-collective", daemon=True).start()
        while not (self._is_aborted or done.wait(_ABORT_POLL_SECONDS)):
            pass


def install() -> None:
    vars(distributed)["ProcessGroupNCCL"] = _Group
