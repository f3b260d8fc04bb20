"""Streams, events and graphs.

Work runs as soon as it is queued, unless its stream waits for a collective. Order is judged apart from that, by vector
clocks: work happens after whatever its clock covers.
"""

import random
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from simulated_gpu.monitor import is_called_from, monitor

NUM_GPUS = 4

Clock = dict["Stream", int]
"""For each stream, how many of its items are known to have ended."""


class Moment(NamedTuple):
    stream: "Stream"
    clock: Clock

    def is_before(self, clock: Clock) -> bool:
        return self.clock[self.stream] <= clock.get(self.stream, 0)


Work = Callable[[Moment], object]

progress = threading.Condition()
"""This condition's reentrant lock guards all state of the simulation, and lets one kernel run at a time."""
host_clock: Clock = {}
"""What some thread of the host has waited for."""
after_wait: list[Callable[[], None]] = []
"""These are called whenever the host's clock has advanced."""
_timings = random.Random(0)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.gpu = 0
        self.streams: dict[int, Stream] = {}
        self.capture: Graph | None = None


this_thread = _ThreadState()


def gpu_index(device: Any) -> int:
    """Resolves anything that `torch.cuda` accepts as a device."""
    if isinstance(device, str):
        device = torch.device(device)
    index = device if device is None or isinstance(device, int) else device.index
    return this_thread.gpu if index is None else int(index)


def _merge(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        if count > clock.get(stream, 0):
            clock[stream] = count


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.gpu = gpu_index(device)
        self.device = torch.device("cuda", self.gpu)
        self.clock: Clock = {self: 0}
        self.num_ended = 0
        self.capture: Graph | None = None
        self._queue: deque[tuple[Work, Moment, bool]] = deque()

    @property
    def runs_at_once(self) -> bool:
        return self.capture is None and not self._queue

    def submit(self, work: Work, may_block: bool = False) -> None:
        """Work that `may_block` holds up the stream, and not the host."""
        monitor.contexts.add(self.gpu)
        if self.capture is not None:
            self.capture.nodes.append((work, may_block))
            return
        if this_thread.capture is not None:
            monitor.report(f"work on GPU {self.gpu} escapes a capture on GPU {this_thread.capture.stream.gpu}")
        with progress:
            _merge(self.clock, host_clock)
            self.clock[self] += 1
            moment = Moment(self, dict(self.clock))
            if not (self._queue or may_block):
                self._run(work, moment)
                return
            self._queue.append((work, moment, may_block))
            if len(self._queue) == 1:
                threading.Thread(target=self._drain, name="simulated-stream", daemon=True).start()

    def _run(self, work: Work, moment: Moment) -> None:
        try:
            with torch._C.DisableTorchFunction():
                work(moment)
        finally:
            self.num_ended = moment.clock[self]

    def _drain(self) -> None:
        while True:
            work, moment, may_block = self._queue[0]
            try:
                if may_block:
                    self._run(work, moment)
                else:
                    with progress:
                        self._run(work, moment)
            except Exception as error:
                monitor.report(f"queued work has failed: {error!r}")
            with progress:
                self._queue.popleft()
                progress.notify_all()
                if not self._queue:
                    return

    def record_event(self) -> "Event":
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        with progress:
            _merge(self.clock, event.clock)
            if not event.query():
                self.submit(lambda _: event.wait_until_done(), may_block=True)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self, reason: str = "a stream") -> None:
        """The step loop must not do this, since it would also wait for the next step, which is queued already."""
        if is_called_from("EngineCore.step"):
            monitor.report(f"the step loop waits for {reason}")
        self.record_event().synchronize()


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        with progress:
            self.clock = dict((stream or current_stream()).clock)

    def query(self) -> bool:
        return all(stream.num_ended >= count for stream, count in self.clock.items())

    def wait_until_done(self, timeout: float | None = None) -> bool:
        with progress:
            return progress.wait_for(self.query, timeout)

    def synchronize(self) -> None:
        if this_thread.capture is not None:
            monitor.report("the host waits during a capture")
        monitor.counts["waits"] += 1
        with progress, torch._C.DisableTorchFunction():
            self.wait_until_done()
            _merge(host_clock, self.clock)
            for callback in after_wait:
                callback()

    def elapsed_time(self, end: "Event") -> float:
        """Times are random, so that any candidate of a kernel may win."""
        return _timings.uniform(1, 2)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[tuple[Work, bool]] = []
        self.stream = current_stream()

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        self.stream = current_stream()
        if self.stream in _default_streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self.stream.capture = self
        this_thread.capture = self

    def capture_end(self) -> None:
        self.stream.capture = None
        this_thread.capture = None

    def replay(self) -> None:
        monitor.counts["graph replays"] += 1
        stream = current_stream(self.stream.gpu)
        for work, may_block in self.nodes if monitor.computes else ():
            stream.submit(work, may_block)


_default_streams = [Stream(gpu) for gpu in range(NUM_GPUS)]


def current_stream(device: Any = None) -> Stream:
    gpu = gpu_index(device)
    return this_thread.streams.get(gpu, _default_streams[gpu])


def count(what: str, amount: int = 1) -> None:
    if this_thread.capture is None:
        monitor.counts[what] += amount
