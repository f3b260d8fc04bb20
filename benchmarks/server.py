"""Runs `headrace serve` on free loopback ports for the benchmarks."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Self

SERVICES = ("http", "grpc", "metrics", "openai")
HEADRACE = (sys.executable, "-m", "headrace_triton")
# A first start downloads the model and compiles the kernels.
_START_SECONDS = 600


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(
        self, *arguments: object, environment: Mapping[str, str] | None = None, program: Sequence[str] = HEADRACE
    ) -> None:
        ports = free_ports(len(SERVICES))
        self.http, self.grpc, self.metrics, self.openai = (f"127.0.0.1:{port}" for port in ports)
        flags = [f"--{service}-port={port}" for service, port in zip(SERVICES, ports, strict=True)]
        # Greedy answers to random ids repeat themselves, which would flatter a drafter.
        flags.append("--speculation=none")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (outlives the process, for its last words)
        self.started_at = time.monotonic()
        self.process = subprocess.Popen(
            [*program, "serve", *flags, *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **(environment or {})},
            cwd=tempfile.gettempdir(),
        )

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def __enter__(self) -> Self:
        """Waits for the ready message."""
        while "Headrace is ready" not in self.log:
            if self.process.poll() is not None or time.monotonic() - self.started_at > _START_SECONDS:
                self.stop()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
