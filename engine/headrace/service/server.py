"""The engine's own process: serves the front ends that attach to its socket."""

import dataclasses
import gc
import itertools
import json
import logging
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import zmq

from headrace.config import LIBRARY_ONLY, ExecutorConfig
from headrace.core.engine import Engine
from headrace.core.loop import EngineLoop
from headrace.core.protocol import Delta, Job, Load
from headrace.errors import HeadraceError
from headrace.host import release_freed_memory
from headrace.logs import log_to_stderr
from headrace.service import messages
from headrace.service.channel import Channel
from headrace.service.desk import Desk
from headrace.service.rendezvous import Rendezvous
from headrace.service.supervisor import STOPPING_SECONDS

logger = logging.getLogger("headrace.server")

_LOAD_SECONDS, _STEADY_LOAD_SECONDS, _PULSE_SECONDS = 0.1, 1.0, 0.5


class EngineServer:
    """Steps run on one thread. Another listens, so that a full queue is answered during a long step."""

    def __init__(self, engine: Engine, config: ExecutorConfig, rendezvous: Rendezvous) -> None:
        self._model, self._rendezvous = engine.model, rendezvous
        self.loop = EngineLoop(engine, config, self._deliver)
        self._desk = Desk(self.loop, config, self._reply)
        self._lock = threading.RLock()
        self._ids = itertools.count()
        # Front ends number their jobs independently, so the engine has numbers of its own.
        self._front_ends: dict[bytes, dict[int, int]] = {}
        self._origins: dict[int, tuple[bytes, int]] = {}
        self._ranks: dict[bytes, int] = {}
        self._recorder = engine.recorder
        self._counted = Load()
        self._announced: tuple[Load, list[bytes]] = Load(), []
        self._announced_at = 0.0
        self._channel = Channel(zmq.ROUTER, copies=False)
        self._channel.socket.router_mandatory = True
        self._channel.socket.bind(rendezvous.address)

    def listen(self) -> None:
        due, pulse_due = 0.0, 0.0
        while True:
            for front_end, payload in self._channel.receive(max(due - time.monotonic(), 0)):
                with self._lock:
                    self._handle(front_end.bytes, messages.decode_to_engine(payload.buffer))
            if time.monotonic() >= due:
                load = self._recorder.load()
                with self._lock:
                    self._announce(load)
                due = time.monotonic() + _LOAD_SECONDS
            if (now := time.monotonic()) >= pulse_due:
                self._pulse(now)
                pulse_due = now + _PULSE_SECONDS

    def _pulse(self, now: float) -> None:
        if (since := self.loop.working_since) is None or now - since < _PULSE_SECONDS:
            self._rendezvous.beat()
        # A front end whose jobs only wait is sent nothing else, so its death would go unseen.
        if self.loop.is_paused or self._announced[0].requests_waiting:
            with self._lock:
                for front_end in [one for one, jobs in self._front_ends.items() if jobs]:
                    self._send(front_end, messages.Ping())

    def _reply(self, front_end: bytes, reply: messages.Reply) -> None:
        with self._lock:
            self._send(front_end, reply)

    def _handle(self, front_end: bytes, message: messages.ToEngine) -> None:
        match message:
            case messages.Hello(rank):
                self._front_ends[front_end] = {}
                if rank is not None:
                    self._ranks[front_end] = rank
                self._send(front_end, messages.Welcome(self._model))
            case messages.Submit(jobs) if front_end in self._front_ends:
                self._submit(front_end, jobs)
            case messages.Cancel(job_id) if job_id in self._front_ends.get(front_end, {}):
                self.loop.cancel(self._front_ends[front_end][job_id])
            case messages.Control():
                self._desk.take(front_end, message)
            case messages.Goodbye():
                self._drop(front_end)

    def _submit(self, front_end: bytes, jobs: list[Job]) -> None:
        renumbered = [dataclasses.replace(job, id=next(self._ids)) for job in jobs]
        refusals = self.loop.submit(renumbered)
        for job, own in zip(jobs, renumbered, strict=True):
            if own.id not in refusals:
                self._front_ends[front_end][job.id] = own.id
                self._origins[own.id] = front_end, job.id
        for job, own in zip(jobs, renumbered, strict=True):
            if own.id in refusals:
                self._send(front_end, messages.Refusal(job.id, str(refusals[own.id])))

    def _deliver(self, deltas: list[Delta]) -> None:
        news: dict[bytes, messages.Report] = defaultdict(messages.Report)
        with self._lock:
            for delta in deltas:
                origin = self._origins.pop(delta.job_id) if delta.summary else self._origins[delta.job_id]
                front_end, delta.job_id = origin
                if front_end in self._front_ends:
                    news[front_end].add(delta)
                    if delta.summary:
                        del self._front_ends[front_end][delta.job_id]
            for front_end, report in news.items():
                self._send(front_end, report)

    def _announce(self, load: Load) -> None:
        """On a timer, since waking every front end at every step would take cores from the kernels."""
        audience = sorted(self._ranks, key=self._ranks.__getitem__)
        (earlier, told), now = self._announced, time.monotonic()
        is_steady = load.requests_running and _requests_of(load) == _requests_of(earlier)
        if told == audience and (load == earlier or (is_steady and now < self._announced_at + _STEADY_LOAD_SECONDS)):
            return
        self._announced, self._announced_at = (load, audience), now
        growth: Load | None = load.since(self._counted)
        for front_end in audience:
            if self._send(front_end, messages.LoadReport(load, growth)):
                growth, self._counted = None, load

    def _send(self, front_end: bytes, message: messages.FromEngine) -> bool:
        try:
            self._channel.send(front_end, messages.encode(message))
        except zmq.ZMQError:  # its process has died
            self._drop(front_end)
            return False
        return True

    def _drop(self, front_end: bytes) -> None:
        self._ranks.pop(front_end, None)
        for job_id in self._front_ends.pop(front_end, {}).values():
            self.loop.cancel(job_id)


def _requests_of(load: Load) -> tuple[int, ...]:
    return load.requests_running, load.requests_waiting, load.context_requests


def _run_or_exit(work: Callable[[], object]) -> None:
    """The process is of no use without any one of its threads."""
    try:
        work()
    except Exception:
        logger.exception("the engine failed")
    finally:
        os._exit(1)


def _await_dismissal(loops: list[EngineLoop]) -> None:
    os.read(0, 1)  # not `sys.stdin`, whose lock a library's fork would copy while this thread holds it
    for loop in loops:
        loop.close()
        time.sleep(STOPPING_SECONDS)  # the process exits sooner, once storage has the cache


def main(rendezvous: Rendezvous, checkpoint: str, options: str) -> None:
    loops: list[EngineLoop] = []
    threading.Thread(target=_run_or_exit, args=[lambda: _await_dismissal(loops)], daemon=True).start()
    gc.disable()  # importing torch makes many objects and no garbage
    from headrace.core.startup import start_engine
    from headrace.models.loading import open_model

    gc.enable()
    config = ExecutorConfig(**json.loads(options) | dict.fromkeys(LIBRARY_ONLY, 0))
    try:
        server = EngineServer(start_engine(open_model(checkpoint, config), config), config, rendezvous)
    except HeadraceError as error:
        rendezvous.report_failure(str(error))
        return
    release_freed_memory()
    gc.freeze()  # a full collection would otherwise walk all of torch between two steps
    gc.collect()  # or the next would wait until the garbage is a quarter of all that
    threading.Thread(target=_run_or_exit, args=[server.listen], daemon=True).start()
    loops += [server.loop] * bool(config.storage or config.otlp_endpoint or config.enable_control)
    server.loop.run()


if __name__ == "__main__":
    log_to_stderr()
    _run_or_exit(lambda: main(Rendezvous(Path(sys.argv[1])), *sys.argv[2:]))
