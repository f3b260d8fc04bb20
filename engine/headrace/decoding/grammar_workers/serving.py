"""Runs in a grammar worker's process. It compiles one grammar, and then answers queries for its masks.

The kernel enforces its limits. Too much CPU time ends it with SIGPROF, too much memory with SIGABRT, and too deep a
recursion with SIGSEGV. The engine reads the cause from that signal.
"""

import contextlib
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from headrace.decoding.grammar_workers import limits, wire
from headrace.decoding.grammar_workers.compiler import GrammarCompiler
from headrace.decoding.grammar_workers.wire import GrammarSpec, MatchStatus
from headrace_kernels import MAX_TREE_NODES

_RECURSION_LIMIT = 20_000
# Replaying this many tokens may take as much CPU time as one mask.
_TOKENS_PER_MASK_TIME = 64
_WATCH_SECONDS = 0.02
_ERROR_HEAD_CHARACTERS = 200
_ERROR_TAIL_CHARACTERS = 100


def serve(connection: socket.socket, compiler: GrammarCompiler, is_slow: bool) -> None:
    """Returns when the engine has closed the connection. If `is_slow`, all work is done at low priority."""
    address_space = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _lower_limit(resource.RLIMIT_AS, address_space + 2 * limits.STACK_BYTES + limits.MEMORY_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If the machine lacks memory, the engine is spared.
    if is_slow:
        os.nice(limits.SLOW_NICENESS)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    threading.stack_size(limits.STACK_BYTES)
    _start_thread(_Worker(connection, compiler).run).join()


def _lower_limit(kind: int, value: int) -> None:
    current, _ = resource.getrlimit(kind)
    if current == resource.RLIM_INFINITY or value < current:
        resource.setrlimit(kind, (value, value))


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _allow_cpu_time(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _shortened(error: str) -> str:
    """Keeps both ends of an error, since llguidance may name the fault before or after it quotes the grammar."""
    text = " ".join(error.replace("<non-verbose/>", "").split())
    text = re.sub(r"(.)\1{20,}", r"\1\1\1...", text)
    if len(text) <= _ERROR_HEAD_CHARACTERS + _ERROR_TAIL_CHARACTERS:
        return text
    # The fault of a regular expression has a line of its own, between two quotations.
    fault = re.search(r"(?m)^error: .*", error)
    tail = fault[0][:_ERROR_TAIL_CHARACTERS] if fault else text[-_ERROR_TAIL_CHARACTERS:]
    return f"{text[:_ERROR_HEAD_CHARACTERS]} ... {tail}"


class _Matcher:
    """Follows one sequence, and rolls back when it is asked about a draft or another beam."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._compiled = compiled
        self.native = compiled.deep_copy()
        self._token_ids: list[int] = []
        self._num_consumed = 0

    def follow(self, num_kept: int, token_ids: list[int]) -> bool:
        """Replaces the tokens after the first `num_kept`, and returns whether all of them match the grammar."""
        self._token_ids[num_kept:] = token_ids
        if num_kept < self._num_consumed:
            if self.native.rollback(self._num_consumed - num_kept):
                self._num_consumed = num_kept
            else:  # Some grammars cannot be rolled back.
                self.native = self._compiled.deep_copy()
                self._num_consumed = 0
        while chunk := self._token_ids[self._num_consumed : self._num_consumed + _TOKENS_PER_MASK_TIME]:
            num_fitting = self.native.validate_tokens(chunk)
            if num_fitting:
                self.native.consume_tokens(chunk[:num_fitting])
            self._num_consumed += num_fitting
            if num_fitting < len(chunk):
                return False
            if len(chunk) == _TOKENS_PER_MASK_TIME:  # A long output is being replayed in a new worker.
                _allow_cpu_time(limits.MASK_SECONDS)
        return True


class _Worker:
    def __init__(self, connection: socket.socket, compiler: GrammarCompiler) -> None:
        self._connection = connection
        self._compiler = compiler
        self._received = bytearray()
        self._memory_at_start = _peak_memory()
        self._compiled: list[LLMatcher] = []
        self._error: str | None = None
        self._sessions: dict[int, dict[tuple[int, int], _Matcher]] = defaultdict(dict)

    def run(self) -> None:
        try:
            self._compile_watched(GrammarSpec.from_header(self._receive()))
            if self._error is not None:
                self._send([wire.REFUSED, _shortened(self._error)])
                self._receive()  # The engine ends this worker once it has read the refusal.
            self._send([wire.COMPILED, self._memory_bytes(), self._compiler.tokenizer.eos_tokens])
            while True:
                self._answer_all(*self._receive())
        except (EOFError, ConnectionError):
            return
        except MemoryError:
            os.abort()

    def _compile_watched(self, spec: GrammarSpec) -> None:
        """Compiles in a separate thread, since a lowered priority cannot be raised again and masks must stay quick."""
        _allow_cpu_time(limits.COMPILE_SECONDS)
        thread = _start_thread(lambda: self._compile(spec))
        niceness = os.nice(0) + limits.SLOW_NICENESS
        for num_turns, seconds in enumerate(limits.COMPILE_TURN_SECONDS, 1):
            while thread.is_alive() and time.process_time() < seconds:
                thread.join(max(seconds - time.process_time(), _WATCH_SECONDS))
            if thread.is_alive():
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread.native_id or 0, niceness)
                self._send([wire.SLOW, num_turns])
        thread.join()

    def _compile(self, spec: GrammarSpec) -> None:
        try:
            self._compiled = [self._compiler.compile(spec, variant) for variant in spec.variants]
        except MemoryError:
            os.abort()
        except RecursionError:
            self._error = "it is nested too deeply"
        except BaseException as error:  # A panic in Rust is no `Exception`.
            self._error = str(error) or type(error).__name__

    def _answer_all(self, closed_sessions: list[int], queries: list[list[Any]]) -> None:
        results = []
        bitmasks: list[bytes] = []
        for query in queries:
            _allow_cpu_time(limits.MASK_SECONDS)
            started_at = time.thread_time()
            status, error, forced_ids = self._answer(bitmasks, *query)
            results.append((int(status), round(time.thread_time() - started_at, 6), error, forced_ids))
        self._send([wire.RESULTS, self._memory_bytes(), results], b"".join(bitmasks))
        for session_id in closed_sessions:
            self._sessions.pop(session_id, None)

    def _answer(
        self, bitmasks: list[bytes], session_id: int, index: int, variant: int, num_kept: int, token_ids: list[int]
    ) -> tuple[MatchStatus, str, list[int]]:
        """Returns the status, any error, and any forced tokens. A status that has a bitmask adds it to `bitmasks`."""
        native = self._compiled[variant]
        # A request that is still queued asks only for its first mask, and needs no matcher.
        if num_kept or token_ids:
            matchers = self._sessions[session_id]
            if (index, variant) not in matchers:
                matchers[index, variant] = _Matcher(native)
            fits = matchers[index, variant].follow(num_kept, token_ids)
            native = matchers[index, variant].native
            if not fits and not native.is_error():
                return MatchStatus.MISMATCH, "", []
        is_complete = native.is_stopped() and not native.is_error()
        bitmask = native.compute_bitmask()
        if native.is_error():
            return MatchStatus.ERROR, _shortened(native.get_error()), []
        bitmasks.append(bitmask)
        if is_complete:
            return MatchStatus.COMPLETE, "", []
        if native.is_accepting():
            return MatchStatus.ACCEPTING, "", []
        return MatchStatus.OPEN, "", native.compute_ff_tokens()[:MAX_TREE_NODES]

    def _memory_bytes(self) -> int:
        return _peak_memory() - self._memory_at_start

    def _send(self, header: list[Any], payload: bytes = b"") -> None:
        self._connection.sendall(wire.pack(header, payload))

    def _receive(self) -> Any:
        while (frame := wire.unpack(self._received)) is None:
            data = self._connection.recv(2**16)
            if not data:
                raise EOFError
            self._received += data
        header, _ = frame
        return header
