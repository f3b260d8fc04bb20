"""A process of ours, seen from its parent and from within. It cannot outlive its parent."""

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
"""For an engine to save its cache."""

_LAST_WORDS_VARIABLE = "HEADRACE_LAST_WORDS"
_SCRATCH_VARIABLE = "HEADRACE_SCRATCH_FOLDER"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_HEALTHY_SECONDS = 60  # a process that lasted this long starts the back-off anew


def module_command(module: str, arguments: Sequence[str]) -> list[str]:
    # -P keeps the working directory off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def _new_scratch_path() -> Path:
    """Its name starts with that of this process's own, so whoever removes one can remove those of its children."""
    own = os.environ.get(_SCRATCH_VARIABLE) or os.path.abspath(Path(os.environ.get("TMPDIR") or "/tmp", "headrace"))
    return Path(f"{own}-{secrets.token_hex(8)}")


def make_scratch_folder() -> Path:
    """Makes a private folder, which the parent removes however this process ends."""
    folder = _new_scratch_path()
    folder.mkdir(mode=0o700, parents=True)
    return folder


class ChildProcess:
    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        # It is in memory, so that a child can start when the temporary folder is gone or full.
        self._last_words = os.fdopen(os.memfd_create("headrace-last-words"), "rb")
        descriptor = self._last_words.fileno()
        self._scratch = _new_scratch_path()
        own_variables = {_LAST_WORDS_VARIABLE: str(descriptor), _SCRATCH_VARIABLE: str(self._scratch)}
        self._process = subprocess.Popen(
            module_command(module, arguments),
            stdin=subprocess.PIPE,  # it exits when this closes
            pass_fds=[descriptor, *descriptors],
            env={**os.environ, **(environment or {}), **own_variables},
            start_new_session=True,  # Ctrl-C must leave it running while the server drains
        )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def ending(self, name: str) -> str | None:
        """Why it has ended, if it has."""
        if (status := self.status) is None:
            return None
        if last_words := os.pread(self._last_words.fileno(), 2**16, 0):
            return last_words.decode()
        if status == -signal.SIGKILL:
            return f"{name} was killed, perhaps for lack of memory"
        return f"{name} was ended by signal {-status}" if status < 0 else f"{name} exited with status {status}"

    def dismiss(self, seconds: float = STOPPING_SECONDS) -> None:
        """Waits for its end, and after so long, kills it."""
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
    def __init__(self) -> None:
        self._pause, self._restarted_at = 0.0, time.monotonic()

    def next_pause(self) -> float:
        """Called when the process has ended."""
        was_healthy = time.monotonic() - self._restarted_at > _HEALTHY_SECONDS
        self._pause = _FIRST_PAUSE if was_healthy else min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._restarted_at = time.monotonic() + self._pause
        return self._pause


def die(last_words: str) -> NoReturn:
    """From any thread. The parent tells the user."""
    with contextlib.suppress(KeyError, OSError):
        os.write(int(os.environ.pop(_LAST_WORDS_VARIABLE)), last_words.encode(errors="backslashreplace"))
    os._exit(1)


def run_or_exit(work: Callable[[], object]) -> NoReturn:
    """The process is of no use without any one of its threads."""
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
    """What `closers` holds by then is called, and the process gets some seconds to exit by itself."""

    def await_dismissal() -> None:
        os.read(0, 1)  # not `sys.stdin`, whose lock a library's fork would copy while this thread holds it
        for close in closers:
            close()
            time.sleep(STOPPING_SECONDS)

    # A service manager signals every process at once. Open requests need this one until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_vital_thread(await_dismissal)
