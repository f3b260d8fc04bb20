"""A small process that belongs to no frontend. It restarts the engine, and ends it when the last one has gone."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

from headrace.api.config import ExecutorConfig
from headrace.base.logs import log_to_stderr
from headrace.ipc.processes import Backoff, ChildProcess, module_command
from headrace.service.registry import FrontendRegistry
from headrace.service.rendezvous import Descriptors

logger = logging.getLogger("headrace.supervisor")

_SUPERVISOR_MODULE = "headrace.service.supervisor"
_ENGINE_MODULE = "headrace.service.main"
_WATCH_SECONDS = 0.25


def start_supervisor(
    descriptors: Descriptors, lock: BinaryIO, checkpoint: Path, config: ExecutorConfig
) -> subprocess.Popen[bytes]:
    arguments = [str(checkpoint), json.dumps(config.changed()), *map(str, descriptors)]
    command = module_command(_SUPERVISOR_MODULE, arguments)
    inherited = [lock.fileno(), *descriptors]
    # It gets its own session, so that Ctrl-C leaves the engine running while the server drains.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True)


class _Supervisor:
    def __init__(self, descriptors: Descriptors, arguments: list[str], watchdog_timeout: float) -> None:
        self._watchdog_timeout = watchdog_timeout
        self._registry = FrontendRegistry(descriptors)
        self._heartbeat_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._inherited = [descriptors.engine, descriptors.manifest, descriptors.spool, self._heartbeat_fd]
        self._arguments = [*arguments, *map(str, self._inherited)]
        self._has_started = False
        """Whether the present engine has begun to serve."""
        self._stopping = threading.Event()
        self._start_lock = threading.Lock()
        self._engine: ChildProcess | None = None

    def run(self) -> None:
        restarter = threading.Thread(target=self._keep_engine_running)
        restarter.start()
        try:
            self._registry.serve_until_empty()
        finally:
            with self._start_lock:
                self._stopping.set()
                if self._engine is not None:
                    self._engine.stop()
            restarter.join()

    def _keep_engine_running(self) -> None:
        backoff = Backoff()
        has_served = False
        while True:
            cause = self._run_engine()
            if self._stopping.is_set():
                return
            if self._has_started:
                has_served = True
            else:
                self._registry.report_failure(cause)
            pause = backoff.next_pause()
            if has_served:
                logger.warning("%s; restarting it in %.1f s", cause, pause)
            self._stopping.wait(pause)

    def _run_engine(self) -> str:
        """Starts the engine, waits for its end, and says why it ended."""
        with self._start_lock:
            if self._stopping.is_set():
                return "the engine was not started"
            self._has_started = False
            engine = ChildProcess(_ENGINE_MODULE, self._arguments, descriptors=self._inherited)
            self._engine = engine
        if self._watch(engine):
            return f"the engine made no progress for {self._watchdog_timeout:g} s (watchdog_timeout), and was killed"
        return str(engine.exit_reason("the engine"))

    def _watch(self, engine: ChildProcess) -> bool:
        """Waits for the engine's end, and says whether it had to be killed."""
        missed_rounds = 0
        # This counts rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        while missed_rounds * _WATCH_SECONDS <= self._watchdog_timeout and engine.status is None:
            time.sleep(_WATCH_SECONDS)
            if self._take_heartbeats() or not self._has_started:
                missed_rounds = 0
            else:
                missed_rounds += 1
        engine.stop(0)
        self._take_heartbeats()
        return missed_rounds * _WATCH_SECONDS > self._watchdog_timeout

    def _take_heartbeats(self) -> bool:
        """Says whether the engine has made progress since the last call."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._heartbeat_fd)
            self._has_started = True
            return True
        return False


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once. Open requests need the engine until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    watchdog_timeout = ExecutorConfig(**json.loads(sys.argv[2])).watchdog_timeout
    _Supervisor(Descriptors(*map(int, sys.argv[3:])), sys.argv[1:3], watchdog_timeout).run()
