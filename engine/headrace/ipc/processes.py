"""Child processes that cannot outlive their parent: `ChildProcess` for the parent, and functions for the child."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from headrace.base.errors import HeadraceError

logger = logging.getLogger(__name__)

STOPPING_SECONDS = 15
"""How long a process may take to stop. An engine needs this time to save its KV cache to storage."""

_EXIT_MESSAGE_VARIABLE = "HEADRACE_LAST_WORDS"
_SCRATCH_VARIABLE = "HEADRACE_SCRATCH_FOLDER"
_MAX_EXIT_MESSAGE_BYTES = 2**16
_MIN_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30.0
_HEALTHY_SECONDS = 60  # A process that has lasted this long resets the backoff.


def module_command(module: str, arguments: Sequence[str]) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def _new_scratch_path() -> Path:
    """The path extends this process's own scratch path, so the parent can remove the folders of all descendants."""
    prefix = os.environ.get(_SCRATCH_VARIABLE) or os.path.abspath(Path(os.environ.get("TMPDIR") or "/tmp", "headrace"))
    return Path(f"{prefix}-{secrets.token_hex(8)}")


def make_scratch_folder() -> Path:
    """Makes a private folder, which the parent removes however this process ends."""
    folder = _new_scratch_path()
    folder.mkdir(mode=0o700, parents=True)
    return folder


class ChildProcess:
    """Runs a Python module as a process. The module must call `end_with_parent`."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        # This file is in memory, so that a child can start when the temporary folder is gone or full.
        self._exit_message_file = os.fdopen(os.memfd_create("headrace-last-words"), "rb")
        descriptor = self._exit_message_file.fileno()
        self._scratch = _new_scratch_path()
        variables = {_EXIT_MESSAGE_VARIABLE: str(descriptor), _SCRATCH_VARIABLE: str(self._scratch)}
        self._process = subprocess.Popen(
            module_command(module, arguments),
            stdin=subprocess.PIPE,  # The child exits when this pipe closes.
            pass_fds=[descriptor, *descriptors],
            env={**os.environ, **(environment or {}), **variables},
            start_new_session=True,  # Ctrl-C must leave the child running while the server drains.
        )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def exit_reason(self, name: str) -> str | None:
        """Says why the process has exited, calling it `name`. Returns None while it runs."""
        status = self.status
        if status is None:
            return None
        if message := os.pread(self._exit_message_file.fileno(), _MAX_EXIT_MESSAGE_BYTES, 0):
            return message.decode()
        if status == -signal.SIGKILL:
            return f"{name} was killed, perhaps for lack of memory"
        if status < 0:
            return f"{name} was ended by signal {-status}"
        return f"{name} exited with status {status}"

    def stop(self, seconds: float = STOPPING_SECONDS) -> None:
        """Asks the process to exit, kills it if it has not done so after `seconds`, and removes its scratch folders."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            for folder in self._scratch.parent.glob(f"{self._scratch.name}-*"):
                shutil.rmtree(folder, ignore_errors=True)


class Backoff:
    """Exponential backoff between the restarts of a process."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._restarted_at = time.monotonic()

    def next_pause(self) -> float:
        """Returns the seconds to wait before the restart. Call it when the process has ended."""
        if time.monotonic() - self._restarted_at > _HEALTHY_SECONDS:
            self._pause = _MIN_PAUSE_SECONDS
        else:
            self._pause = min(max(2 * self._pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        self._restarted_at = time.monotonic() + self._pause
        return self._pause


def die(message: str) -> NoReturn:
    """Exits at once, from any thread. The parent reports the message to the user."""
    with contextlib.suppress(KeyError, OSError):
        os.write(int(os.environ.pop(_EXIT_MESSAGE_VARIABLE)), message.encode(errors="backslashreplace"))
    os._exit(1)


def run_or_exit(work: Callable[[], object]) -> NoReturn:
    """Runs `work`, and then ends the process, which is of no use once any of its main threads has stopped."""
    try:
        work()
    except HeadraceError as error:
        die(str(error))
    except Exception:
        logger.exception("the engine failed")
    finally:
        os._exit(1)


def start_vital_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=run_or_exit, args=[work], daemon=True).start()


def end_with_parent(closers: Sequence[Callable[[], object]] = ()) -> None:
    """Ends this process when its parent stops it or dies.

    The functions that `closers` holds by then are called first, and each gives the process time to exit by itself.
    """

    def wait_for_parent() -> None:
        # This avoids `sys.stdin`, whose lock a library's fork would copy while this thread holds it.
        os.read(0, 1)
        for close in closers:
            close()
            time.sleep(STOPPING_SECONDS)

    # A service manager signals every process at once. Open requests need this one until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_vital_thread(wait_for_parent)
