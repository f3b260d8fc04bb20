"""A small process that belongs to no front end. It restarts the engine, and ends it when the last one has gone."""

import json
import logging
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

from headrace.cluster.child import Backoff, Child, module_command
from headrace.config import ExecutorConfig
from headrace.logs import log_to_stderr
from headrace.service.rendezvous import Rendezvous

logger = logging.getLogger("headrace.supervisor")

_WATCH_SECONDS = 0.25


def start_supervisor(
    rendezvous: Rendezvous, lock: BinaryIO, checkpoint: Path, config: ExecutorConfig
) -> subprocess.Popen[bytes]:
    command = module_command(__name__, [str(rendezvous.folder), str(checkpoint), json.dumps(config.changed())])
    # In its own session, so that Ctrl-C leaves the engine running while the server drains.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()], start_new_session=True)


class _Supervisor:
    def __init__(self, rendezvous: Rendezvous, arguments: list[str], patience: float) -> None:
        self._patience = patience
        self._rendezvous = rendezvous
        self._arguments = arguments
        self._deserted = threading.Event()
        self._starting = threading.Lock()
        self._engine: Child | None = None

    def run(self) -> None:
        keeper = threading.Thread(target=self._keep_engine)
        keeper.start()
        with self._rendezvous.await_desertion():
            with self._starting:
                self._deserted.set()
                if self._engine is not None:
                    self._engine.dismiss()
            keeper.join()
            self._rendezvous.remove()

    def _keep_engine(self) -> None:
        backoff, has_served = Backoff(), False
        while True:
            cause = self._run_engine()
            if self._deserted.is_set():
                return
            if self._rendezvous.socket.exists():
                has_served = True
            else:
                self._rendezvous.report_failure(cause)  # for the front ends that wait for their first engine
            pause = backoff.next_pause()
            if has_served:
                logger.warning("%s; restarting it in %.1f s", cause, pause)
            self._deserted.wait(pause)

    def _run_engine(self) -> str:
        with self._starting:
            if self._deserted.is_set():
                return "the engine was not started"
            self._rendezvous.clear()
            self._engine = engine = Child("headrace.service.server", self._arguments)
        if self._watch(engine):
            return f"the engine made no progress for {self._patience:g} s (watchdog_timeout), and was killed"
        return str(engine.ending("the engine"))

    def _watch(self, engine: Child) -> bool:
        """Waits for its end, and says whether it had to be killed."""
        seen, missed = None, 0
        # Counts its own rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        while missed * _WATCH_SECONDS <= self._patience and engine.status is None:
            time.sleep(_WATCH_SECONDS)
            earlier, seen = seen, self._rendezvous.last_beat()
            missed = missed + 1 if seen is not None and seen == earlier else 0
        engine.dismiss(0)
        return missed * _WATCH_SECONDS > self._patience


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once. Open requests need the engine until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    patience = ExecutorConfig(**json.loads(sys.argv[3])).watchdog_timeout
    _Supervisor(Rendezvous(Path(sys.argv[1])), sys.argv[1:], patience).run()
