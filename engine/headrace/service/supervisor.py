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

from headrace.config import ExecutorConfig
from headrace.logs import log_to_stderr
from headrace.service.rendezvous import Rendezvous

logger = logging.getLogger("headrace.supervisor")

STOPPING_SECONDS = 15
"""For an engine to save its cache."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_WATCH_SECONDS = 0.25
_HEALTHY_SECONDS = 60  # an engine that lasted this long starts the back-off anew


def _command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", f"headrace.service.{module}", *arguments]


def start_supervisor(
    rendezvous: Rendezvous, lock: BinaryIO, checkpoint: Path, config: ExecutorConfig
) -> subprocess.Popen[bytes]:
    command = _command("supervisor", str(rendezvous.folder), str(checkpoint), json.dumps(config.changed()))
    # In its own session, so that Ctrl-C leaves the engine running while the server drains.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()], start_new_session=True)


def _dismiss(engine: subprocess.Popen[bytes]) -> None:
    assert engine.stdin is not None
    engine.stdin.close()
    try:
        engine.wait(STOPPING_SECONDS)
    except subprocess.TimeoutExpired:
        engine.kill()


class _Supervisor:
    def __init__(self, rendezvous: Rendezvous, engine_command: list[str], patience: float) -> None:
        self._patience = patience
        self._rendezvous = rendezvous
        self._command = engine_command
        self._deserted = threading.Event()
        self._starting = threading.Lock()
        self._engine: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        keeper = threading.Thread(target=self._keep_engine)
        keeper.start()
        with self._rendezvous.await_desertion():
            with self._starting:
                self._deserted.set()
                if self._engine is not None:
                    _dismiss(self._engine)
            keeper.join()
            self._rendezvous.remove()

    def _keep_engine(self) -> None:
        pause, has_served = _FIRST_PAUSE, False
        while True:
            started = time.monotonic()
            ending = self._run_engine()
            if self._deserted.is_set():
                return
            cause = self._rendezvous.failure() or f"the engine {ending}"
            if self._rendezvous.socket.exists():
                has_served = True
            else:
                self._rendezvous.report_failure(cause)  # for the front ends that wait for their first engine
            pause = _FIRST_PAUSE if time.monotonic() - started > _HEALTHY_SECONDS else pause
            if has_served:
                logger.warning("%s; restarting it in %.1f s", cause, pause)
            self._deserted.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _run_engine(self) -> str:
        with self._starting:
            if self._deserted.is_set():
                return "was not started"
            self._rendezvous.clear()
            # The engine exits when this pipe closes, so it cannot outlive the supervisor.
            self._engine = engine = subprocess.Popen(self._command, stdin=subprocess.PIPE)
        if self._watch(engine):
            return f"made no progress for {self._patience:g} s (watchdog_timeout), and was killed"
        status = engine.returncode
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"

    def _watch(self, engine: subprocess.Popen[bytes]) -> bool:
        """Waits for its end, and says whether it had to be killed."""
        seen, missed = None, 0
        # Counts its own rounds rather than seconds, so that a machine that was frozen as a whole kills nothing.
        while missed * _WATCH_SECONDS <= self._patience and engine.poll() is None:
            time.sleep(_WATCH_SECONDS)
            earlier, seen = seen, self._rendezvous.last_beat()
            missed = missed + 1 if seen is not None and seen == earlier else 0
        engine.kill()
        engine.wait()
        return missed * _WATCH_SECONDS > self._patience


if __name__ == "__main__":
    log_to_stderr()
    # A service manager signals every process at once. Open requests need the engine until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    patience = ExecutorConfig(**json.loads(sys.argv[3])).watchdog_timeout
    _Supervisor(Rendezvous(Path(sys.argv[1])), _command("server", *sys.argv[1:]), patience).run()
