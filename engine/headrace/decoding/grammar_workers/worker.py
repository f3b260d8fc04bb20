"""Tracks a grammar worker on the engine's side: its requests, and the queries that it has yet to answer."""

import time
from enum import Enum, auto
from typing import Any

from headrace.decoding.grammar_workers import wire
from headrace.decoding.grammar_workers.processes import Connection
from headrace.decoding.grammar_workers.session import GrammarSession, MaskQuery
from headrace.decoding.grammar_workers.wire import GrammarSpec, MatchStatus

WorkerKey = tuple[str, GrammarSpec, int | None]
"""A key has a tenant, a grammar, and the id of the session that has the worker to itself, if one does."""

_STATUSES = list(MatchStatus)


class WorkerState(Enum):
    QUEUED = auto()
    COMPILING = auto()
    READY = auto()


class GrammarWorker:
    def __init__(self, worker_id: int, key: WorkerKey, is_slow: bool) -> None:
        self.id = worker_id
        self.key = key
        self.is_slow = is_slow
        """Whether its masks have proved slow. It then runs at low priority, and no step waits for it."""
        self.num_turns = 0
        """How many of the turns in `COMPILE_TURN_SECONDS` its compile is known to outlast."""
        self.state = WorkerState.QUEUED
        self.connection: Connection | None = None
        self.sessions: set[GrammarSession] = set()
        self.pending_sessions: dict[GrammarSession, None] = {}
        """The sessions that have unsent queries, in order."""
        self.closed_sessions: list[int] = []
        """The ids of the sessions whose matchers it may drop. They are sent with the next batch."""
        self.eos_ids: list[int] = []
        self.memory_bytes = 0
        self.used_at = 0.0
        """The time at which it was last given work."""
        self.expected_seconds = 0.0
        """How long it has lately needed for a batch of queries."""
        self.in_flight: list[tuple[GrammarSession, MaskQuery, int]] = []
        """Each query that it is working on, with the number of tokens that were sent for it."""

    @property
    def tenant(self) -> str:
        return self.key[0]

    @property
    def spec(self) -> GrammarSpec:
        return self.key[1]

    @property
    def has_matchers(self) -> bool:
        """Whether any of its requests is running. A request that is still queued has asked only for first masks."""
        return any(session.has_matchers for session in self.sessions)

    def send_queries(self) -> None:
        assert self.connection is not None
        encoded = []
        for session in self.pending_sessions:
            for query in session.unsent:
                encoded_query = session.encode(query)
                token_ids = encoded_query[-1]
                encoded.append(encoded_query)
                self.in_flight.append((session, query, len(token_ids)))
            session.unsent.clear()
        self.connection.send(wire.pack([self.closed_sessions, encoded]))
        self.pending_sessions.clear()
        self.closed_sessions.clear()
        self.used_at = time.monotonic()

    def take_results(self, results: list[Any], payload: bytes) -> set[GrammarSession]:
        """Fills in the positions that were queried, and returns their sessions."""
        num_bitmasks = sum(result[0] <= MatchStatus.COMPLETE for result in results)
        bitmask_bytes = len(payload) // max(num_bitmasks, 1)
        rest = memoryview(payload)
        sessions = set()
        total_seconds = 0.0
        for (session, (_, position), num_tokens), (status, seconds, error, forced_ids) in zip(
            self.in_flight, results, strict=True
        ):
            position.status = _STATUSES[status]
            position.error = error
            position.forced_ids = forced_ids
            if status <= MatchStatus.COMPLETE:
                # A first mask may wait long in the queue, where a view would keep the whole payload in memory.
                position.bitmask = rest[:bitmask_bytes] if num_tokens else memoryview(bytes(rest[:bitmask_bytes]))
                rest = rest[bitmask_bytes:]
            session.eos_ids = self.eos_ids
            session.charge(seconds, num_tokens)
            sessions.add(session)
            total_seconds += seconds
        self.in_flight = []
        self.expected_seconds = max(total_seconds, self.expected_seconds / 2)
        return sessions & self.sessions
