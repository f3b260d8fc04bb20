"""Loads the tokenizer once, and forks a worker for each grammar. It never reads a client's input itself.

Its standard input is a socket, on which each packet is a JSON list. The engine sends `["start", id, is_slow]` with the
worker's own socket, and `["kill", id]`. It is told `[id, exit status]` of each worker that ends by itself.
"""

import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from headrace.decoding.grammar_workers.compiler import GrammarCompiler
from headrace.decoding.grammar_workers.serving import serve

_PR_SET_PDEATHSIG = 1
_MAX_PACKET_BYTES = 256


class _ForkServer:
    def __init__(self, control: socket.socket, compiler: GrammarCompiler) -> None:
        self._control = control
        self._compiler = compiler
        self._server_pid = os.getpid()
        self._prctl = ctypes.CDLL(None).prctl
        self._pids: dict[int, int] = {}

    def run(self) -> None:
        """Returns when the engine has gone. The kernel then kills the workers."""
        signals, signals_writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(signals_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            readable, _, _ = select.select([self._control.fileno(), signals], [], [])
            if signals in readable:
                os.read(signals, 2**16)
                self._reap()
                continue
            packet, descriptors, _, _ = socket.recv_fds(self._control, _MAX_PACKET_BYTES, 1)
            if not packet:
                return
            match json.loads(packet):
                case ["start", worker_id, is_slow]:
                    self._start(worker_id, descriptors[0], is_slow)
                case ["kill", worker_id] if worker_id in self._pids:
                    os.kill(self._pids.pop(worker_id), signal.SIGKILL)

    def _start(self, worker_id: int, descriptor: int, is_slow: bool) -> None:
        try:
            pid = os.fork()
        except OSError:
            self._report(worker_id, 1)
        else:
            if pid == 0:
                self._become_worker(descriptor, is_slow)
            self._pids[worker_id] = pid
        os.close(descriptor)

    def _become_worker(self, descriptor: int, is_slow: bool) -> NoReturn:
        try:
            self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # A panic message from Rust would quote the client's grammar in the server's log.
            null = os.open(os.devnull, os.O_RDWR)
            for standard_stream in range(3):
                os.dup2(null, standard_stream)
            if os.getppid() == self._server_pid:
                serve(socket.socket(fileno=descriptor), self._compiler, is_slow)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                ended_pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not ended_pid:
                    return
                worker_id = next((worker_id for worker_id, pid in self._pids.items() if pid == ended_pid), None)
                if worker_id is not None:
                    del self._pids[worker_id]
                    self._report(worker_id, os.waitstatus_to_exitcode(wait_status))

    def _report(self, worker_id: int, status: int) -> None:
        self._control.send(json.dumps([worker_id, status]).encode())


def main(tokenizer_descriptor: int, vocab_size: int, eos_ids: list[int]) -> None:
    # A service manager signals every process at once. Open requests need their masks until the server has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF, signal.SIGCHLD])
    with open(tokenizer_descriptor, "rb") as file:
        compiler = GrammarCompiler(file.read().decode(), vocab_size, eos_ids)
    # If llguidance cannot load the tokenizer, each worker fails likewise, and refuses its grammar with the cause.
    with contextlib.suppress(ValueError):
        _ = compiler.tokenizer
    gc.freeze()  # A collection in a worker would copy the pages that it shares with this process.
    with contextlib.suppress(ConnectionError):
        _ForkServer(socket.socket(fileno=0), compiler).run()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
