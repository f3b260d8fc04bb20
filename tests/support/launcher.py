"""Starts `headrace serve` on free loopback ports, and keeps its log."""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEADRACE = (sys.executable, "-m", "headrace_triton")
SUPPORT_ON_PATH = {"PYTHONPATH": str(Path(__file__).parents[1])}
"""With this environment, a server can import the logits processors and the faults of this package."""

_READY_MESSAGE = "Headrace is ready"
_STOP_SECONDS = 60
_PORTS_PER_WORKER = 1000


def _own_ports():
    """Each worker has a range of its own, below the ports that the system hands out to other sockets."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 12000 + worker % 20 * _PORTS_PER_WORKER
    ports = itertools.cycle(range(first, first + _PORTS_PER_WORKER))
    # Two runs of the tests on one machine start at different ports.
    return itertools.islice(ports, os.getpid() * 101 % _PORTS_PER_WORKER, None)


_PORTS = _own_ports()


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_ports(count):
    """A server may bind these some seconds later, so no other socket must get them meanwhile."""
    return list(itertools.islice(filter(_is_free, _PORTS), count))


class ServerProcess:
    """The process starts at once. Entering the context waits until it serves, and leaving the context stops it."""

    def __init__(self, *arguments, environment=None, program=HEADRACE, openai=False):
        """The gateway takes a second of CPU time to start, so it is off by default. None leaves it to the server."""
        http_port, grpc_port, metrics_port, openai_port = free_ports(4)
        self.openai = f"127.0.0.1:{openai_port}"
        self.http = f"127.0.0.1:{http_port}"
        self.grpc = f"127.0.0.1:{grpc_port}"
        self.metrics = f"127.0.0.1:{metrics_port}"
        ports = [f"--http-port={http_port}", f"--grpc-port={grpc_port}", f"--metrics-port={metrics_port}"]
        if openai is not None:
            ports.append(f"--openai-port={openai_port}" if openai else "--no-openai")
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115 (tests read the log after the server has stopped)
        self.process = subprocess.Popen(
            [*program, "serve", *ports, *map(str, arguments)],
            env=os.environ | (environment or {}),
            cwd=tempfile.gettempdir(),
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        try:
            self._await_ready()
        except BaseException:  # The test's time-out is no `Exception`, and it must not leave a server behind.
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        """The server shares the file's offset, so reading must not move it."""
        descriptor = self._log_file.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self):
        """Sends SIGTERM and returns the exit status. A server that does not stop is killed, and fails the test."""
        self.process.terminate()
        try:
            return self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def _await_ready(self):
        """The test's own time-out bounds this wait."""
        while _READY_MESSAGE not in self.log:
            if self.process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
