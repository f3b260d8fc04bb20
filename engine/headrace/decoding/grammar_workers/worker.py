"""A grammar worker as the engine sees it: its requests, and the questions that it has yet to answer."""

import time
from enum import Enum, auto
from typing import Any

from headrace.decoding.grammar_workers import wire
from headrace.decoding.grammar_workers.processes import Connection
from headrace.decoding.grammar_workers.session import GrammarSession, Question
from headrace.decoding.grammar_workers.wire import Spec, Status

WorkerKey = tuple[str, Spec, int | None]
"""A tenant, a grammar, and the id of a request that has the worker to itself."""

_STATUSES = list(Status)


class Stage(Enum):
    QUEUED = auto()
    COMPILING = auto()
    READY = auto()


class GrammarWorker:
    def __init__(self, worker_id: int, key: WorkerKey, is_slow: bool) -> None:
        self.id = worker_id
        self.key = key
        self.is_slow = is_slow
        """Its masks have proved slow, so it runs at low priority and no step waits for it."""
        self.num_turns = 0
        """How many of the turns in `COMPILE_TURN_SECONDS` its compile is known to outlast."""
        self.stage = Stage.QUEUED
        self.connection: Connection | None = None
        self.sessions: set[GrammarSession] = set()
        self.asking: dict[GrammarSession, None] = {}
        """The sessions that have unsent questions, in order."""
        self.closed_sessions: list[int] = []
        self.eos_ids: list[int] = []
        self.memory = 0
        self.used_at = 0.0
        """When it was last given work."""
        self.expected_seconds = 0.0
        """How long it has lately needed for a batch of questions."""
        self.in_flight: list[tuple[GrammarSession, Question, int]] = []
        """Each question that it is working on, with the number of tokens that were sent for it."""

    @property
    def tenant(self) -> str:
        return self.key[0]

    def send_questions(self) -> None:
        assert self.connection is not None
        encoded = []
        for session in self.asking:
            for question in session.unsent:
                encoded.append(session.encode(question))
                self.in_flight.append((session, question, len(encoded[-1][-1])))
            session.unsent.clear()
        self.connection.send(wire.pack([self.closed_sessions, encoded]))
        self.asking.clear()
        self.closed_sessions.clear()
        self.used_at = time.monotonic()

    def take_answers(self, answers: list[Any], payload: bytes) -> set[GrammarSession]:
        """Fills in the positions that were asked about, and returns their sessions."""
        num_bitmasks = sum(answer[0] <= Status.COMPLETE for answer in answers)
        size = len(payload) // max(num_bitmasks, 1)
        rest = memoryview(payload)
        sessions = set()
        total_seconds = 0.0
        for (session, (_, position), num_tokens), (status, seconds, error) in zip(self.in_flight, answers, strict=True):
            position.status = _STATUSES[status]
            position.error = error
            if status <= Status.COMPLETE:
                # A first mask may wait long in the queue, where a view would keep the whole payload in memory.
                position.bitmask = rest[:size] if num_tokens else memoryview(bytes(rest[:size]))
                rest = rest[size:]
            session.eos_ids = self.eos_ids
            session.charge(seconds, num_tokens)
            sessions.add(session)
            total_seconds += seconds
        self.in_flight = []
        self.expected_seconds = max(total_seconds, self.expected_seconds / 2)
        return sessions & self.sessions
