"""A small process that belongs to no front end. It restarts the engine, and ends it when the last one has gone."""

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
from headrace.service.lobby import Lobby
from headrace.service.rendezvous import Descriptors

logger = logging.getLogger("headrace.supervisor")

_WATCH_SECONDS = 0.25


def start_supervisor(
    descriptors: Descriptors, lock: BinaryIO, checkpoint: Path, config: ExecutorConfig
) -> subprocess.Popen[bytes]:
    command = module_command(__name__, [str(checkpoint), json.dumps(config.changed()), *map(str, descriptors)])
    inherited = [lock.fileno(), *descriptors]
    # In its own session, so that Ctrl-C leaves the engine running while the server drains.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=inherited, start_new_session=True)


class _Supervisor:
    def __init__(self, descriptors: Descriptors, arguments: list[str], patience: float) -> None:
        self._patience = patience
        self._lobby = Lobby(descriptors)
        self._pulse = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._inherited = [descriptors.engine, descriptors.manifest, descriptors.spool, self._pulse]
        self._arguments = [*arguments, *map(str, self._inherited)]
        self._has_started = False
        """Whether the present engine has begun to serve."""
        self._deserted = threading.Event()
        self._starting = threading.Lock()
        self._engine: ChildProcess | None = None

    def run(self) -> None:
        keeper = threading.Thread(target=self._keep_engine)
        keeper.start()
        try:
            self._lobby.await_desertion()
        finally:
            with self._starting:
                self._deserted.set()
                if self._engine is not None:
                    self._engine.dismiss()
            keeper.join()

    def _keep_engine(self) -> None:
        backoff, has_served = Backoff(), False
        while True:
            cause = self._run_engine()
            if self._deserted.is_set():
                return
            if self._has_started:
                has_served = True
            else:
                self._lobby.report_failure(cause)
            pause = backoff.next_pause()
            if has_served:
                logger.warning("%s; restarting it in %.1f s", cause, pause)
            self._deserted.wait(pause)

    def _run_engine(self) -> str:
        with self._starting:
            if self._deserted.is_set():
                return "the engine was not started"
            self._has_started = False
            self._engine = engine = ChildProcess("headrace.service.main", self._arguments, descriptors=self._inherited)
        if self._watch(engine):
            return f"the engine made no progress for {self._patience:g} s (watchdog_timeout), and was killed"
        return str(engine.ending("the engine"))

    def _watch(self, engine: ChildProcess) -> bool:
        """Waits for its end, and says whether it had to be killed."""
        missed = 0
        # Counts its own rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        while missed * _WATCH_SECONDS <= self._patience and engine.status is None:
            time.sleep(_WATCH_SECONDS)
            missed = 0 if self._take_beats() or not self._has_started else missed + 1
        engine.dismiss(0)
        self._take_beats()
        return missed * _WATCH_SECONDS > self._patience

    def _take_beats(self) -> bool:
        """Says whether the engine has made progress since the last call."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._pulse)
            self._has_started = True
            return True
        return False


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once. Open requests need the engine until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    patience = ExecutorConfig(**json.loads(sys.argv[2])).watchdog_timeout
    _Supervisor(Descriptors(*map(int, sys.argv[3:])), sys.argv[1:3], patience).run()
