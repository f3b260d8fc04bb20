"""Gives each grammar a worker process, and keeps requests going when a worker ends.

The requests of one tenant with the same grammar share a worker, and their questions travel together. A matcher is a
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
from operator import attrgetter
from typing import Any

from headrace.base.errors import HeadraceError, UnavailableError, first_line
from headrace.decoding.grammar_workers import limits, wire
from headrace.decoding.grammar_workers.compile_queue import CompileQueue
from headrace.decoding.grammar_workers.processes import ForkServer
from headrace.decoding.grammar_workers.session import GrammarSession, Position
from headrace.decoding.grammar_workers.worker import GrammarWorker, Stage, WorkerKey
from headrace.protocol.model_info import ModelInfo

logger = logging.getLogger(__name__)

_MAX_SPARE_WORKERS = 16
"""Workers that are kept, as the cache of compiled grammars, beyond those of the running requests."""
_MAX_SLOW_BATCHES = 2
_MAX_LOSSES = 3
_SILENT_SECONDS = 120
"""A worker that owes an answer for this long has been stopped, since it would else have run out of CPU time."""


class GrammarWorkerPool:
    """Starts no process until it is asked something. Only `wake` may be called from another thread."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._fork_server: ForkServer | None = None
        self._ids = itertools.count()
        self._workers: dict[WorkerKey, GrammarWorker] = {}
        self._worker_of: dict[GrammarSession, GrammarWorker] = {}
        self._live: dict[int, GrammarWorker] = {}
        """The workers that have a process, by the descriptor of their connection."""
        self._compiles = CompileQueue()
        self._asked: dict[GrammarWorker, None] = {}
        """The workers that have unsent questions, in order."""
        self._working: set[GrammarWorker] = set()
        self._news: set[GrammarSession] = set()
        self._poller = select.poll()
        self._bell: int | None = None
        self._bell_lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool(self._working or self._asked or self._news or self._compiles.has_waiting)

    def ask(self, session: GrammarSession, index: int, position: Position) -> None:
        """Queues a question for the next `exchange`."""
        position.is_asked = True
        session.unsent.append((index, position))
        self._queue(session)

    def release(self, session: GrammarSession) -> None:
        """Forgets a request, and stops costly work that nobody else waits for."""
        self._news.discard(session)
        if (worker := self._detach(session)) is None or worker.sessions:
            return
        if session.is_alone or worker.stage is not Stage.READY:
            self._remove(worker)
        self._trim()

    def exchange(self, patience: float = 0.0) -> None:
        """Sends the questions and reads the answers. It waits only for those that should take at most `patience`."""
        self._dispatch()
        while self._working:
            quick = (one for one in self._working if self._is_quick(one, patience))
            timeout = max((one.used_at + patience for one in quick), default=0.0) - time.monotonic()
            if not self._poll(max(timeout, 0.0)) or timeout <= 0:
                break

    def wait(self, timeout: float) -> None:
        """Returns when there is news of a request, when `wake` is called, or after the timeout."""
        self._dispatch()
        if not self._news:
            self._poll(timeout)

    def wake(self) -> None:
        with self._bell_lock:
            if self._bell is not None:
                os.eventfd_write(self._bell, 1)

    def take_news(self) -> list[GrammarSession]:
        """The sessions that have got answers, or have failed, since the last call."""
        news = sorted(self._news, key=attrgetter("id"))
        self._news.clear()
        return news

    def close(self) -> None:
        for worker in list(self._workers.values()):
            self._remove(worker)
        self._close_fork_server()
        with self._bell_lock:
            if self._bell is not None:
                os.close(self._bell)
            self._bell = None

    @staticmethod
    def _is_quick(worker: GrammarWorker, patience: float) -> bool:
        return worker.stage is Stage.READY and not worker.is_slow and worker.expected_seconds < patience

    def _queue(self, session: GrammarSession) -> None:
        worker = self._worker_of.get(session)
        if worker is None:
            key = (session.tenant, session.spec, session.id if session.is_alone else None)
            if key not in self._workers:
                self._workers[key] = GrammarWorker(next(self._ids), key, session.is_slow)
                self._compiles.add(self._workers[key])
            worker = self._workers[key]
            worker.sessions.add(session)
            self._worker_of[session] = worker
        worker.asking[session] = None
        if worker.stage is Stage.READY:
            self._asked[worker] = None

    def _dispatch(self) -> None:
        """Each worker has one batch of questions at a time, and only a few slow workers have one."""
        self._start_compiles()
        for worker in list(self._asked):
            if worker.in_flight:
                continue
            if worker.is_slow and self._num_slow_batches() >= _MAX_SLOW_BATCHES:
                continue
            del self._asked[worker]
            if worker.asking:
                worker.send_questions()
                self._working.add(worker)
                self._watch_for_room(worker)

    def _num_slow_batches(self) -> int:
        return sum(worker.is_slow and bool(worker.in_flight) for worker in self._working)

    def _start_compiles(self) -> None:
        while (worker := self._compiles.take()) is not None:
            try:
                worker.connection = self._open_fork_server().start(worker.id, worker.is_slow)
            except OSError as error:
                self._fail_all(worker, UnavailableError(f"no grammar worker could be started: {first_line(error)}"))
                continue
            worker.stage = Stage.COMPILING
            worker.used_at = time.monotonic()
            self._live[worker.connection.descriptor] = worker
            self._working.add(worker)
            self._poller.register(worker.connection.descriptor, select.POLLIN)
            worker.connection.send(wire.pack(worker.key[1].to_header()))
            self._watch_for_room(worker)

    def _open_fork_server(self) -> ForkServer:
        if self._bell is None:
            self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._poller.register(self._bell, select.POLLIN)
        if self._fork_server is None:
            self._fork_server = ForkServer(self._model)
            self._poller.register(self._fork_server.descriptor, select.POLLIN)
        return self._fork_server

    def _close_fork_server(self) -> None:
        if self._fork_server is not None:
            self._poller.unregister(self._fork_server.descriptor)
            self._fork_server.close()
            self._fork_server = None

    def _watch_for_room(self, worker: GrammarWorker) -> None:
        connection = worker.connection
        if connection is not None and connection.unsent:
            self._poller.register(connection.descriptor, select.POLLIN | select.POLLOUT)

    def _poll(self, timeout: float) -> bool:
        """Returns whether anything has happened."""
        events = dict(self._poller.poll(math.ceil(timeout * 1000)))
        have_workers_ended = self._fork_server is not None and self._fork_server.descriptor in events
        for worker, flags in [(self._live[one], flags) for one, flags in events.items() if one in self._live]:
            self._serve(worker, flags)
        if self._bell is not None and self._bell in events:
            os.eventfd_read(self._bell)
        if have_workers_ended:
            self._read_exits()
        if not events:
            overdue = time.monotonic() - _SILENT_SECONDS
            for worker in [one for one in self._working if one.used_at < overdue]:
                self._recover(worker, None)
        self._dispatch()
        return bool(events)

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
            case [wire.ANSWERS, memory, answers]:
                self._working.discard(worker)
                answered = worker.take_answers(answers, payload)
                self._news |= answered
                for session in answered:
                    if session.is_slow and not worker.is_slow:
                        self._isolate(session, worker)
                if memory > worker.memory:
                    worker.memory = memory
                    self._limit_memory()
            case [wire.COMPILED, memory, eos_ids]:
                worker.stage = Stage.READY
                worker.memory = memory
                worker.eos_ids = eos_ids
                self._compiles.discard(worker)
                self._working.discard(worker)
                self._asked[worker] = None
                self._trim()
                self._limit_memory()
            case [wire.REFUSED, cause]:
                self._refuse_all(worker, cause)
            case [wire.SLOW, num_turns] if not self._compiles.demote(worker, num_turns):
                self._stop(worker)
                worker.id = next(self._ids)
                self._compiles.add(worker)

    def _isolate(self, session: GrammarSession, worker: GrammarWorker) -> None:
        self._detach(session)
        if session.is_alone:
            self._remove(worker)
        session.is_alone = True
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
                self._recover(workers[worker_id], _cause_of(status, workers[worker_id].stage))

    def _recover(self, worker: GrammarWorker, cause: str | None) -> None:
        """Follows a worker's end. `cause` is the limit that it ran into, or None if no grammar is at fault."""
        if cause is not None and worker.stage is Stage.COMPILING:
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
                session.is_alone |= session in suspects and (cause is not None or session.num_losses > 1)
                if session.unsent:
                    self._queue(session)

    def _trim(self) -> None:
        """Ends the workers that have gone unused for longest, beyond those that running requests could need."""
        unused = [worker for worker in self._live.values() if not worker.sessions]
        for worker in sorted(unused, key=attrgetter("used_at"))[:-_MAX_SPARE_WORKERS]:
            self._remove(worker)
        if (excess := len(self._live) - self._model.max_batch_size - _MAX_SPARE_WORKERS) > 0:
            resting = [worker for worker in self._live.values() if not (worker.asking or worker in self._working)]
            # A worker that has only given first masks belongs to requests that are still queued.
            resting.sort(key=lambda one: (any(session.has_matchers for session in one.sessions), one.used_at))
            for worker in resting[:excess]:
                self._remove(worker)

    def _limit_memory(self) -> None:
        """Ends the workers of requests that are not running, and then refuses the grammar that holds the most."""
        while (
            sum(max(one.memory - limits.UNCOUNTED_BYTES, 0) for one in self._live.values()) > limits.TOTAL_MEMORY_BYTES
        ):
            spare = [one for one in self._live.values() if not (one.asking or one in self._working)]
            spare = [one for one in spare if not any(session.has_matchers for session in one.sessions)]
            worker = max(spare or self._live.values(), key=attrgetter("memory"))
            if spare:
                self._remove(worker)
            else:
                total = limits.TOTAL_MEMORY_BYTES >> 20
                self._refuse_all(worker, f"it needs the most memory, and all grammars together may have {total} MiB")

    def _refuse_all(self, worker: GrammarWorker, cause: str) -> None:
        for session in self._remove(worker):
            self._fail(session, session.refusal(cause))

    def _fail_all(self, worker: GrammarWorker, error: HeadraceError) -> None:
        for session in self._remove(worker):
            self._fail(session, error)

    def _fail(self, session: GrammarSession, error: HeadraceError) -> None:
        session.failure = error
        self._news.add(session)

    def _detach(self, session: GrammarSession) -> GrammarWorker | None:
        if (worker := self._worker_of.pop(session, None)) is not None:
            worker.sessions.remove(session)
            worker.asking.pop(session, None)
            if session.has_matchers:
                worker.closed_sessions.append(session.id)
            session.forget_matchers()
        return worker

    def _remove(self, worker: GrammarWorker) -> list[GrammarSession]:
        """Ends a worker. Its sessions, which are returned, get back the questions that it has not answered."""
        for session, question, _ in reversed(worker.in_flight):
            session.unsent.insert(0, question)
        sessions = sorted(worker.sessions, key=attrgetter("id"))
        for session in sessions:
            self._detach(session)
        self._stop(worker)
        self._compiles.discard(worker)
        self._asked.pop(worker, None)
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
        worker.stage = Stage.QUEUED
        self._working.discard(worker)


def _cause_of(exit_status: int, stage: Stage) -> str | None:
    """The limit that a worker has run into, or None if something else has ended it."""
    if exit_status == -signal.SIGPROF and stage is Stage.COMPILING:
        return f"compiling it takes more than the limit of {limits.COMPILE_SECONDS} s of CPU time"
    if exit_status == -signal.SIGPROF:
        return f"one of its masks takes more than the limit of {limits.MASK_SECONDS} s of CPU time"
    if exit_status == -signal.SIGABRT:
        return f"it needs more than the limit of {limits.MEMORY_BYTES >> 20} MiB of memory"
    if exit_status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL):
        return f"it is nested too deeply for a stack of {limits.STACK_BYTES >> 20} MiB"
    return None
