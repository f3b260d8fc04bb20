"""Holds the engine's ends of its connections to the fork server and the workers. Nothing here waits for a reply."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from typing import Any

from headrace.decoding.grammar_workers import wire
from headrace.ipc.processes import module_command
from headrace.protocol.model_info import ModelInfo

FORK_SERVER = "headrace.decoding.grammar_workers.fork_server"

# A process that forks must have no other threads, and each further malloc arena would count against a worker's memory.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_ARENA_MAX": "1",
    "RUST_BACKTRACE": "0",
}
_MAX_READ_BYTES = 2**16


class ForkServer:
    """Starts the process that forks the workers. The constructor raises `OSError` if that is not possible."""

    def __init__(self, model: ModelInfo) -> None:
        assert model.tokenizer is not None
        self._control, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with child_end, open(os.memfd_create("tokenizer"), "w+b") as file:
            file.write(model.tokenizer.serialized.encode())
            file.seek(0)
            arguments = json.dumps([file.fileno(), model.logits_size, list(model.eos_token_ids)])
            python_path = os.pathsep.join(filter(None, map(str, sys.path)))
            self._process = subprocess.Popen(
                module_command(FORK_SERVER, [arguments]),
                stdin=child_end.fileno(),
                pass_fds=[file.fileno()],
                env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": python_path},
                # Ctrl-C must not reach it. In a session of its own, its niceness would not count against the engine.
                process_group=0,
            )
        self._control.setblocking(False)
        self.descriptor = self._control.fileno()

    def start(self, worker_id: int, is_slow: bool) -> "Connection":
        engine_end, child_end = socket.socketpair()
        with child_end:
            self._send(["start", worker_id, is_slow], [child_end.fileno()])
        return Connection(engine_end)

    def kill(self, worker_id: int) -> None:
        self._send(["kill", worker_id], [])

    def _send(self, message: list[Any], descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._control, [json.dumps(message).encode()], descriptors)
        except OSError:
            self._process.kill()  # It has died or stopped reading. `exits` reports its end.

    def exits(self) -> list[tuple[int, int]] | None:
        """Returns the id and exit status of each worker that has ended by itself, or None if the fork server has."""
        exits: list[tuple[int, int]] = []
        try:
            while packet := self._control.recv(_MAX_READ_BYTES):
                worker_id, status = json.loads(packet)
                exits.append((worker_id, status))
        except BlockingIOError:
            return exits
        except ConnectionError:
            pass
        return None

    def close(self) -> None:
        """Ends the fork server, and with it all workers."""
        self._control.close()
        self._process.kill()
        self._process.wait()


class Connection:
    """Sends frames to one worker and receives its frames, without blocking."""

    def __init__(self, engine_end: socket.socket) -> None:
        engine_end.setblocking(False)
        self._socket = engine_end
        self.descriptor = engine_end.fileno()
        self._received = bytearray()
        self.unsent = b""
        self.has_ended = False

    def send(self, frame: bytes = b"") -> None:
        """Sends what the socket has room for, and keeps the rest for the next call."""
        self.unsent += frame
        try:
            num_sent = self._socket.send(self.unsent, socket.MSG_NOSIGNAL)
            self.unsent = self.unsent[num_sent:]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent = b""

    def receive(self) -> list[tuple[Any, bytes]]:
        """Returns the frames that have fully arrived."""
        with contextlib.suppress(BlockingIOError):
            data = self._read()
            while len(data) == _MAX_READ_BYTES:
                data = self._read()
        frames = []
        while (frame := wire.unpack(self._received)) is not None:
            frames.append(frame)
        return frames

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(_MAX_READ_BYTES)
        except ConnectionError:
            data = b""
        self.has_ended = not data
        self._received += data
        return data

    def close(self) -> None:
        self._socket.close()
