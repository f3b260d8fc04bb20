"""Starts the gateway's workers, restarts any that dies, and stops them."""

import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import msgspec

from headrace.base.errors import StartupError
from headrace_triton.gateway.settings import GatewaySettings
from headrace_triton.gateway.store import ResponseStore

logger = logging.getLogger(__name__)

_WORKER_MODULE = "headrace_triton.gateway.worker"
_RESTART_SECONDS = 0.2
_RETRY_SECONDS = 5
"""A worker that died before it served is started again after this long."""


class Gateway:
    """Supervises the workers. It keeps the listening socket, so that new connections wait while a worker restarts."""

    def __init__(
        self, listener: socket.socket, settings: GatewaySettings, num_workers: int, environment: Mapping[str, str]
    ) -> None:
        self._listener = listener
        self._settings = settings
        self._environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment}
        self._store = ResponseStore()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._have_served: set[int] = set()
        self._has_failed = False
        self._threads = [
            threading.Thread(target=self._keep_running, args=[index], name="headrace-gateway", daemon=True)
            for index in range(num_workers)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def is_ready(self) -> bool:
        """Says whether every worker has begun to serve. Raises `StartupError` if one could not."""
        if self._has_failed:
            raise StartupError("the OpenAI gateway could not start; its error is above")
        return len(self._have_served) == len(self._threads)

    def drain(self) -> None:
        """Closes the port. Each worker exits once it has answered its open requests."""
        with self._lock:
            self._stopping.set()
            self._listener.close()
            for process in self._processes.values():
                assert process.stdin is not None
                process.stdin.close()

    def has_ended(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def close(self, seconds: float) -> None:
        """Kills the workers that are still draining after `seconds`."""
        self.drain()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _keep_running(self, index: int) -> None:
        while not self._stopping.is_set():
            has_served = threading.Event()
            status = self._run_worker(index, has_served)
            if index not in self._have_served:
                self._has_failed = True
                return
            if self._stopping.wait(_RESTART_SECONDS if has_served.is_set() else _RETRY_SECONDS):
                return
            logger.warning("a worker of the OpenAI gateway ended with status %s, and is restarting", status)

    def _run_worker(self, index: int, has_served: threading.Event) -> int | None:
        def on_ready() -> None:
            has_served.set()
            self._have_served.add(index)

        ours, theirs = multiprocessing.Pipe()
        with ours:
            with theirs, self._lock:
                if self._stopping.is_set():
                    return None
                descriptors = [self._listener.fileno(), theirs.fileno()]
                arguments = [msgspec.json.encode(self._settings).decode(), *map(str, descriptors)]
                # A worker stops when its standard input closes, so it also ends if this process is killed.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", _WORKER_MODULE, *arguments],
                    env=self._environment,
                    stdin=subprocess.PIPE,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
                self._processes[index] = process
            self._store.serve(ours, on_ready)
        status = process.wait()
        with self._lock:
            assert process.stdin is not None
            process.stdin.close()
        return status
