"""Gives each grammar a worker process, and keeps requests going when a worker ends.

The requests of one tenant with the same grammar share a worker, and their queries travel together. A matcher is a
function of its grammar and its tokens, so any worker may be ended at any time, and its requests go on in a new one.
"""

import contextlib
import itertools
import logging
import math
import os
import select
import signal
import threading
import time
from typing import Any

from headrace.base.errors import HeadraceError, UnavailableError, first_line
from headrace.decoding.grammar_workers import limits, wire
from headrace.decoding.grammar_workers.compile_queue import CompileQueue
from headrace.decoding.grammar_workers.processes import ForkServer
from headrace.decoding.grammar_workers.session import GrammarPosition, GrammarSession
from headrace.decoding.grammar_workers.worker import GrammarWorker, WorkerKey, WorkerState
from headrace.protocol.model_info import ModelInfo

logger = logging.getLogger(__name__)

_MAX_SPARE_WORKERS = 16
"""This many workers are kept beyond those of the running requests, as the cache of compiled grammars."""
_MAX_SLOW_BATCHES = 2
"""Only this many slow workers may be computing masks at once."""
_MAX_LOSSES = 3
"""A request fails if it loses more workers than this in a row."""
_SILENT_SECONDS = 120
"""A worker that owes a result for this long has been stopped, since it would otherwise have run out of CPU time."""


class GrammarWorkerPool:
    """Starts no process before the first query. Only `wake` may be called from another thread."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._fork_server: ForkServer | None = None
        self._worker_ids = itertools.count()
        self._workers: dict[WorkerKey, GrammarWorker] = {}
        self._worker_of: dict[GrammarSession, GrammarWorker] = {}
        self._live: dict[int, GrammarWorker] = {}
        """The workers that have a process, by the descriptor of their connection."""
        self._compiles = CompileQueue()
        self._pending: dict[GrammarWorker, None] = {}
        """The workers that have unsent queries, in order."""
        self._busy: set[GrammarWorker] = set()
        """The workers that are compiling, or that have a batch of queries."""
        self._updated: set[GrammarSession] = set()
        self._poller = select.poll()
        self._wakeup_fd: int | None = None
        self._wakeup_lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._busy or self._pending or self._updated or self._compiles.has_waiting)

    def submit(self, session: GrammarSession, index: int, position: GrammarPosition) -> None:
        """Queues a query for the next `exchange`."""
        position.is_requested = True
        session.unsent.append((index, position))
        self._queue(session)

    def release(self, session: GrammarSession) -> None:
        """Forgets a request, and stops costly work that nobody else waits for."""
        self._updated.discard(session)
        worker = self._detach(session)
        if worker is None or worker.sessions:
            return
        if session.is_isolated or worker.state is not WorkerState.READY:
            self._remove(worker)
        self._trim()

    def exchange(self, max_wait_seconds: float = 0.0) -> None:
        """Sends the queries and reads the results. It waits only for workers that should answer within the time."""
        self._dispatch()
        while self._busy:
            quick = (worker for worker in self._busy if self._is_quick(worker, max_wait_seconds))
            deadline = max((worker.used_at + max_wait_seconds for worker in quick), default=0.0)
            timeout = deadline - time.monotonic()
            if not self._poll(max(timeout, 0.0)) or timeout <= 0:
                break

    def wait(self, timeout: float) -> None:
        """Returns when a session has been updated, when `wake` is called, or after the timeout."""
        self._dispatch()
        if not self._updated:
            self._poll(timeout)

    def wake(self) -> None:
        with self._wakeup_lock:
            if self._wakeup_fd is not None:
                os.eventfd_write(self._wakeup_fd, 1)

    def take_updated_sessions(self) -> list[GrammarSession]:
        """Returns the sessions that have got results, or have failed, since the last call."""
        sessions = sorted(self._updated, key=lambda session: session.id)
        self._updated.clear()
        return sessions

    def close(self) -> None:
        for worker in list(self._workers.values()):
            self._remove(worker)
        self._close_fork_server()
        with self._wakeup_lock:
            if self._wakeup_fd is not None:
                os.close(self._wakeup_fd)
            self._wakeup_fd = None

    @staticmethod
    def _is_quick(worker: GrammarWorker, max_wait_seconds: float) -> bool:
        return worker.state is WorkerState.READY and not worker.is_slow and worker.expected_seconds < max_wait_seconds

    def _queue(self, session: GrammarSession) -> None:
        worker = self._worker_of.get(session)
        if worker is None:
            key = (session.tenant, session.spec, session.id if session.is_isolated else None)
            if key not in self._workers:
                self._workers[key] = GrammarWorker(next(self._worker_ids), key, session.is_slow)
                self._compiles.add(self._workers[key])
            worker = self._workers[key]
            worker.sessions.add(session)
            self._worker_of[session] = worker
        worker.pending_sessions[session] = None
        if worker.state is WorkerState.READY:
            self._pending[worker] = None

    def _dispatch(self) -> None:
        """Starts compiles and sends queries. A worker has one batch at a time, and only a few slow workers have one."""
        self._start_compiles()
        for worker in list(self._pending):
            if worker.in_flight:
                continue
            if worker.is_slow and self._num_slow_batches() >= _MAX_SLOW_BATCHES:
                continue
            del self._pending[worker]
            if worker.pending_sessions:
                worker.send_queries()
                self._busy.add(worker)
                self._watch_writable(worker)

    def _num_slow_batches(self) -> int:
        return sum(1 for worker in self._busy if worker.is_slow and worker.in_flight)

    def _start_compiles(self) -> None:
        while (worker := self._compiles.take()) is not None:
            try:
                worker.connection = self._open_fork_server().start(worker.id, worker.is_slow)
            except OSError as error:
                self._fail_all(worker, UnavailableError(f"no grammar worker could be started: {first_line(error)}"))
                continue
            worker.state = WorkerState.COMPILING
            worker.used_at = time.monotonic()
            self._live[worker.connection.descriptor] = worker
            self._busy.add(worker)
            self._poller.register(worker.connection.descriptor, select.POLLIN)
            worker.connection.send(wire.pack(worker.spec.to_header()))
            self._watch_writable(worker)

    def _open_fork_server(self) -> ForkServer:
        if self._wakeup_fd is None:
            self._wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._poller.register(self._wakeup_fd, select.POLLIN)
        if self._fork_server is None:
            self._fork_server = ForkServer(self._model)
            self._poller.register(self._fork_server.descriptor, select.POLLIN)
        return self._fork_server

    def _close_fork_server(self) -> None:
        if self._fork_server is not None:
            self._poller.unregister(self._fork_server.descriptor)
            self._fork_server.close()
            self._fork_server = None

    def _watch_writable(self, worker: GrammarWorker) -> None:
        connection = worker.connection
        if connection is not None and connection.unsent:
            self._poller.register(connection.descriptor, select.POLLIN | select.POLLOUT)

    def _poll(self, timeout: float) -> bool:
        """Handles the events that come within the timeout, and returns whether there were any."""
        events = dict(self._poller.poll(math.ceil(timeout * 1000)))
        have_workers_ended = self._fork_server is not None and self._fork_server.descriptor in events
        ready = [(self._live[descriptor], flags) for descriptor, flags in events.items() if descriptor in self._live]
        for worker, flags in ready:
            self._serve(worker, flags)
        if self._wakeup_fd is not None and self._wakeup_fd in events:
            os.eventfd_read(self._wakeup_fd)
        if have_workers_ended:
            self._read_exits()
        if not events:
            self._replace_silent_workers()
        self._dispatch()
        return bool(events)

    def _replace_silent_workers(self) -> None:
        overdue = time.monotonic() - _SILENT_SECONDS
        silent = [worker for worker in self._busy if worker.used_at < overdue]
        for worker in silent:
            self._recover(worker, None)

    def _serve(self, worker: GrammarWorker, flags: int) -> None:
        connection = worker.connection
        if connection is None:
            return
        if flags & select.POLLOUT:
            connection.send()
            if not connection.unsent:
                self._poller.register(connection.descriptor, select.POLLIN)
        for header, payload in connection.receive():
            if worker.connection is connection:
                self._handle(worker, header, payload)
        if worker.connection is connection and connection.has_ended:
            self._poller.unregister(connection.descriptor)  # The fork server is about to say why it has ended.

    def _handle(self, worker: GrammarWorker, header: list[Any], payload: bytes) -> None:
        match header:
            case [wire.RESULTS, memory_bytes, results]:
                self._busy.discard(worker)
                answered = worker.take_results(results, payload)
                self._updated |= answered
                for session in answered:
                    if session.is_slow and not worker.is_slow:
                        self._isolate(session, worker)
                if memory_bytes > worker.memory_bytes:
                    worker.memory_bytes = memory_bytes
                    self._limit_memory()
            case [wire.COMPILED, memory_bytes, eos_ids]:
                worker.state = WorkerState.READY
                worker.memory_bytes = memory_bytes
                worker.eos_ids = eos_ids
                self._compiles.discard(worker)
                self._busy.discard(worker)
                self._pending[worker] = None
                self._trim()
                self._limit_memory()
            case [wire.REFUSED, cause]:
                self._refuse_all(worker, cause)
            case [wire.SLOW, num_turns]:
                may_go_on = self._compiles.demote(worker, num_turns)
                if not may_go_on:
                    self._stop(worker)
                    worker.id = next(self._worker_ids)
                    self._compiles.add(worker)

    def _isolate(self, session: GrammarSession, worker: GrammarWorker) -> None:
        """Moves a session that has proved slow to a low-priority worker of its own."""
        self._detach(session)
        if session.is_isolated:
            self._remove(worker)
        session.is_isolated = True
        if session.unsent:
            self._queue(session)

    def _read_exits(self) -> None:
        assert self._fork_server is not None
        exits = self._fork_server.exits()
        workers = {worker.id: worker for worker in self._live.values()}
        if exits is None:
            logger.warning("the process that starts grammar workers has ended; a new one will take its place")
            self._close_fork_server()
            for worker in workers.values():
                self._recover(worker, None)
            return
        for worker_id, status in exits:
            if worker_id in workers:
                self._recover(workers[worker_id], _cause_of(status, workers[worker_id].state))

    def _recover(self, worker: GrammarWorker, cause: str | None) -> None:
        """Handles a worker's exit. `cause` is the limit that it ran into, or None if no grammar is at fault."""
        if cause is not None and worker.state is WorkerState.COMPILING:
            self._refuse_all(worker, cause)
            return
        suspects = {session for session, _, _ in worker.in_flight}
        was_shared = len(worker.sessions) > 1
        for session in self._remove(worker):
            if cause is None and session.unsent:
                session.num_losses += 1
            if session.num_losses > _MAX_LOSSES:
                self._fail(session, UnavailableError(f"its grammar worker was lost {session.num_losses} times"))
            elif cause is not None and suspects == {session} and not was_shared:
                self._fail(session, session.refusal(cause))
            else:
                # In a worker of its own, each suspect either goes on or is proved to be at fault.
                if session in suspects and (cause is not None or session.num_losses > 1):
                    session.is_isolated = True
                if session.unsent:
                    self._queue(session)

    def _trim(self) -> None:
        """Ends the workers that have gone unused for longest, beyond those that running requests could need."""
        unused = [worker for worker in self._live.values() if not worker.sessions]
        unused.sort(key=lambda worker: worker.used_at)
        for worker in unused[:-_MAX_SPARE_WORKERS]:
            self._remove(worker)
        excess = len(self._live) - self._model.max_batch_size - _MAX_SPARE_WORKERS
        if excess > 0:
            # The workers of requests that are still queued go first.
            idle = sorted(self._idle_workers(), key=lambda worker: (worker.has_matchers, worker.used_at))
            for worker in idle[:excess]:
                self._remove(worker)

    def _idle_workers(self) -> list[GrammarWorker]:
        return [worker for worker in self._live.values() if not (worker.pending_sessions or worker in self._busy)]

    def _counted_memory_bytes(self) -> int:
        return sum(max(worker.memory_bytes - limits.UNCOUNTED_BYTES, 0) for worker in self._live.values())

    def _limit_memory(self) -> None:
        """Ends the workers of requests that are not running, and then refuses the grammar that holds the most."""
        while self._counted_memory_bytes() > limits.TOTAL_MEMORY_BYTES:
            spare = [worker for worker in self._idle_workers() if not worker.has_matchers]
            largest = max(spare or self._live.values(), key=lambda worker: worker.memory_bytes)
            if spare:
                self._remove(largest)
            else:
                total = limits.TOTAL_MEMORY_BYTES >> 20
                self._refuse_all(largest, f"it needs the most memory, and all grammars together may have {total} MiB")

    def _refuse_all(self, worker: GrammarWorker, cause: str) -> None:
        for session in self._remove(worker):
            self._fail(session, session.refusal(cause))

    def _fail_all(self, worker: GrammarWorker, error: HeadraceError) -> None:
        for session in self._remove(worker):
            self._fail(session, error)

    def _fail(self, session: GrammarSession, error: HeadraceError) -> None:
        session.failure = error
        self._updated.add(session)

    def _detach(self, session: GrammarSession) -> GrammarWorker | None:
        worker = self._worker_of.pop(session, None)
        if worker is not None:
            worker.sessions.remove(session)
            worker.pending_sessions.pop(session, None)
            if session.has_matchers:
                worker.closed_sessions.append(session.id)
            session.forget_matchers()
        return worker

    def _remove(self, worker: GrammarWorker) -> list[GrammarSession]:
        """Ends a worker. Its sessions, which are returned, get back the queries that it has not answered."""
        for session, query, _ in reversed(worker.in_flight):
            session.unsent.insert(0, query)
        sessions = sorted(worker.sessions, key=lambda session: session.id)
        for session in sessions:
            self._detach(session)
        self._stop(worker)
        self._compiles.discard(worker)
        self._pending.pop(worker, None)
        if self._workers.get(worker.key) is worker:
            del self._workers[worker.key]
        return sessions

    def _stop(self, worker: GrammarWorker) -> None:
        connection = worker.connection
        if connection is None:
            return
        if self._fork_server is not None:
            self._fork_server.kill(worker.id)
        with contextlib.suppress(KeyError):
            self._poller.unregister(connection.descriptor)
        del self._live[connection.descriptor]
        connection.close()
        worker.connection = None
        worker.state = WorkerState.QUEUED
        self._busy.discard(worker)


def _cause_of(exit_status: int, state: WorkerState) -> str | None:
    """Names the limit that a worker has run into. Returns None if something else has ended it."""
    if exit_status == -signal.SIGPROF and state is WorkerState.COMPILING:
        return f"compiling it takes more than the limit of {limits.COMPILE_SECONDS} s of CPU time"
    if exit_status == -signal.SIGPROF:
        return f"one of its masks takes more than the limit of {limits.MASK_SECONDS} s of CPU time"
    if exit_status == -signal.SIGABRT:
        return f"it needs more than the limit of {limits.MEMORY_BYTES >> 20} MiB of memory"
    if exit_status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL):
        return f"it is nested too deeply for a stack of {limits.STACK_BYTES >> 20} MiB"
    return None
