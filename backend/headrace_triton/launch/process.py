"""The `tritonserver` process, from its start to the removal of all that it left."""

import contextlib
import ctypes
import logging
import os
import resource
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import FrameType

import psutil

from headrace.base.errors import HeadraceError, StartupError
from headrace_triton.launch.output import ServerOutput

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.05
_DEAD_MODEL_SECONDS = 2
_HOUSEKEEPING_SECONDS = 0.5
_EXIT_SECONDS = 3
_ORPHAN_SECONDS = 20  # The processes that Triton started get this long to notice that it has gone.
_SECOND_SIGNAL_SECONDS = 0.5  # Both `make` and the terminal may pass on one Ctrl-C.
_PR_SET_PDEATHSIG = 1
_STACK_BYTES = 2**24
_FIRST_NOTICE_SECONDS = 20
_NOTICE_SECONDS = 30
_DEAD_MODEL = "a model's process has died, and Triton would go on reporting it as ready"


def _make_room_on_stacks() -> None:
    """Triton takes 16 bytes of a thread's stack for each 4 KiB of an HTTP body. Without a limit, a thread has 2 MiB."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft == resource.RLIM_INFINITY or soft < _STACK_BYTES:
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard))


class ServerProcess:
    """Starts Triton, and takes over this process's signals to stop it in order."""

    def __init__(
        self, command: list[str], environment: dict[str, str], verbose: bool, inherited: Sequence[int]
    ) -> None:
        """`inherited` has the descriptors that Triton keeps."""
        _make_room_on_stacks()
        self._signal_times: list[float] = []
        for number in STOP_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._on_signal)
        self._shm_prefix = f"headrace_{uuid.uuid4().hex}_"
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [*command, f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            pass_fds=inherited,
            # If this process is killed, the server still shuts down in order, though nobody reads its output.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            restore_signals=False,
        )
        assert self._process.stdout is not None
        self._output = ServerOutput(self._process.stdout, verbose)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal_times.append(time.monotonic())

    def _poll(self) -> bool:
        """Sleeps for a moment, and says whether Triton still runs and no signal has come."""
        time.sleep(_POLL_SECONDS)
        return self._is_running() and not self._signal_times

    def _is_running(self) -> bool:
        # This leaves a dead Triton a zombie, so that its id still names its process group and no other.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def await_ready(self, is_listening: Callable[[], bool], models: Collection[str]) -> bool:
        """Returns False if Triton ends, or a signal comes, before it listens. `models` are those that it may load."""
        started_at = time.monotonic()
        next_notice = _FIRST_NOTICE_SECONDS
        while self._poll():
            if is_listening():
                self._output.serving = True
                break
            if time.monotonic() - started_at > next_notice:
                waiting = ", ".join(name for name in sorted(models) if name not in self._output.settled_models)
                subject = f"load {waiting}" if waiting else "listen"
                logger.info("waiting for Triton to %s, for %d s so far; --verbose shows its log", subject, next_notice)
                next_notice += _NOTICE_SECONDS
        return self._output.serving

    def await_signal(self, has_lost_a_model: Callable[[], bool], housekeeping: Callable[[], None]) -> bool:
        """Returns False if Triton ends first, and raises if a model's process does."""
        dead: set[int] = set()
        checked_at = time.monotonic()
        housekeeping_at = checked_at
        while self._poll():
            # When Triton itself ends, its models go a moment earlier or later.
            if has_lost_a_model() and self._poll():
                raise HeadraceError(_DEAD_MODEL)
            now = time.monotonic()
            if now - housekeeping_at > _HOUSEKEEPING_SECONDS:
                housekeeping_at = now
                housekeeping()
            if now - checked_at > _DEAD_MODEL_SECONDS:
                checked_at = now
                earlier = dead
                dead = self._zombie_children()
                if earlier & dead:
                    raise HeadraceError(_DEAD_MODEL)
        return bool(self._signal_times)

    def stop(self, timeout: float) -> None:
        logger.info("stopping once open requests and gRPC streams have ended; press Ctrl-C again to stop at once")
        os.kill(self._process.pid, signal.SIGTERM)
        # Past its own timeout, Triton may still wait for a client to close an idle gRPC stream.
        deadline = time.monotonic() + timeout + _EXIT_SECONDS
        while self._is_running() and time.monotonic() < deadline and not self._got_second_signal():
            time.sleep(_POLL_SECONDS)

    def _zombie_children(self) -> set[int]:
        """Finds dead models that are not Headrace's, and so have no link. Triton collects only those it unloads."""
        try:
            children = psutil.Process(self._process.pid).children()
            return {child.pid for child in children if child.status() == psutil.STATUS_ZOMBIE}
        except psutil.Error:
            return set()

    def _got_second_signal(self) -> bool:
        return self._signal_times[-1] - self._signal_times[0] > _SECOND_SIGNAL_SECONDS

    def clean_up(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)  # The supervisor is outside the group, and ends the engine.
        self._process.wait()
        self._output.wait(_ORPHAN_SECONDS)
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)

    def raise_if_failed(self) -> None:
        status = self._process.returncode
        if self._signal_times or (status == 0 and self._output.serving):
            return
        if self._output.explained and not self._output.serving:
            raise SystemExit(1)
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        complaint = "" if self._output.serving else f"\n{self._output.complaint()}"
        raise StartupError(f"tritonserver {how}; --verbose shows its log{complaint}")
