"""`headrace serve`: runs Triton in the foreground until it is told to stop, and leaves nothing behind."""

import ctypes
import dataclasses
import json
import logging
import os
import shlex
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import StartupError
from headrace.models.files import find_checkpoint, has_chat_template, has_tokenizer
from headrace_triton.launch.endpoints import Endpoints, triton_option
from headrace_triton.launch.installation import find_installation
from headrace_triton.launch.output import ServerOutput
from headrace_triton.model_config import Deployment
from headrace_triton.repository import Layout, check_name, write_repository

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3
_ORPHAN_SECONDS = 20  # for the processes that Triton started to notice that it has gone
_SECOND_SIGNAL_SECONDS = 0.5  # make and the terminal may both pass on one Ctrl-C
_PR_SET_PDEATHSIG = 1


def serve(deployment: Deployment, name: str, endpoints: Endpoints, extra: Sequence[str], verbose: bool) -> None:
    check_name(name)
    installation = find_installation()
    endpoints.check_free()
    # Here, where a download's progress can be seen.
    checkpoint = find_checkpoint(deployment.model, deployment.config.revision)
    resolved = Deployment(str(checkpoint), dataclasses.replace(deployment.config, revision=None))
    if triton_option(extra, "--model-control-mode") == "explicit" and triton_option(extra, "--load-model") != "*":
        extra = [f"--load-model={name}", *extra]

    with tempfile.TemporaryDirectory(prefix="headrace-serve-") as folder:
        layout = Layout(Path(folder))
        write_repository(layout, name, resolved)
        installation.add_backends(layout)
        command = [*installation.command(layout), *endpoints.arguments(), *extra]
        server = _Server(command, os.environ | installation.environment(), verbose)
        try:
            if server.await_ready(endpoints):
                print(_ready_message(deployment.model, resolved, name, endpoints), flush=True)
                server.await_stop(patience=float(triton_option(extra, "--exit-timeout-secs") or 30))
        finally:
            server.clean_up()
        server.raise_if_failed()


class _Server:
    def __init__(self, command: list[str], environment: dict[str, str], verbose: bool) -> None:
        self._signals: list[float] = []
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, lambda *_: self._signals.append(time.monotonic()))
        self._shared_memory = f"headrace_{uuid.uuid4().hex}_"
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [*command, f"--backend-config=python,shm-region-prefix-name={self._shared_memory}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # If this process is killed, the server still shuts down in order, though nobody reads its output.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            restore_signals=False,
        )
        assert self._process.stdout is not None
        self._output = ServerOutput(self._process.stdout, verbose)

    def _carries_on(self) -> bool:
        time.sleep(_POLL_SECONDS)
        return self._is_running() and not self._signals

    def _is_running(self) -> bool:
        # Leaves it a zombie, so that its id still names its process group and no other.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def await_ready(self, endpoints: Endpoints) -> bool:
        while self._carries_on():
            if endpoints.are_listening():
                self._output.serving = True
                break
        return self._output.serving

    def await_stop(self, patience: float) -> None:
        while self._carries_on():
            pass
        if self._signals:
            logger.info("stopping once open requests and gRPC streams have ended; press Ctrl-C again to stop at once")
            os.kill(self._process.pid, signal.SIGTERM)
            # Past its own timeout, Triton may still wait for a client to close an idle gRPC stream.
            deadline = time.monotonic() + patience + _EXIT_SECONDS
            while self._is_running() and time.monotonic() < deadline and not self._is_hurried():
                time.sleep(_POLL_SECONDS)

    def _is_hurried(self) -> bool:
        return self._signals[-1] - self._signals[0] > _SECOND_SIGNAL_SECONDS

    def clean_up(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)  # the supervisor is outside the group, and ends the engine
        self._process.wait()
        self._output.wait(_ORPHAN_SECONDS)
        for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            region.unlink(missing_ok=True)

    def raise_if_failed(self) -> None:
        status = self._process.returncode
        if self._signals or (status == 0 and self._output.serving):
            return
        if self._output.explained and not self._output.serving:
            raise SystemExit(1)
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        complaint = "" if self._output.serving else f"\n{self._output.complaint()}"
        raise StartupError(f"tritonserver {ending}; --verbose shows its log{complaint}")


def _ready_message(model: str, resolved: Deployment, name: str, endpoints: Endpoints) -> str:
    host, ports = endpoints.reachable_at, endpoints.ports
    labels = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
    where = ", ".join(f"{labels[service]} {endpoints.address}:{port}" for service, port in ports.items())
    message = f"Headrace is ready: {model} is the model {name!r} ({where})"
    if "http" not in ports:
        return message
    body = json.dumps(_sample_prompt(resolved) | {"max_tokens": 64, "stream": True})
    return f"{message}\n\n  curl -N {host}:{ports['http']}/v2/models/{name}/generate_stream -d {shlex.quote(body)}\n"


def _sample_prompt(resolved: Deployment) -> dict[str, object]:
    checkpoint, config = Path(resolved.model), resolved.config
    if not config.tokenizer and not has_tokenizer(checkpoint):
        return {"input_ids": [1, 2, 3]}
    if config.chat_template or (not config.tokenizer and has_chat_template(checkpoint)):
        return {"messages": json.dumps([{"role": "user", "content": "What is a headrace?"}])}
    return {"text_input": "Once upon a time"}
