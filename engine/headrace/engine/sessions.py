"""The open sessions. A job in one waits here until the turn that it continues has ended."""

import secrets
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace

from headrace.base.errors import RequestError, UnavailableError
from headrace.base.tenants import Tenant
from headrace.base.timers import Timers
from headrace.engine.session_turns import Turn, continued
from headrace.frontend.output_collector import OutputCollector, OutputOptions
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput, Finish, RequestSummary, SessionInfo
from headrace.protocol.request import EngineRequest, Retention, SessionParams

_RETENTION = 50
_MOST_TURNS = 4096


@dataclass(frozen=True)
class SessionLimits:
    count: int
    tokens: int
    idle_seconds: float


@dataclass(eq=False)
class _Session:
    id: str
    tenant: Tenant
    turns: dict[int, Turn] = field(default_factory=lambda: {0: Turn(0)})
    """In the order of their numbers. Turn 0 is the empty root."""
    num_turns: int = 0
    num_tokens: int = 0
    num_open: int = 0


@dataclass(eq=False)
class _OpenTurn:
    session: _Session
    turn: Turn
    job: EngineRequest
    use: SessionParams
    arrived_at: float
    answer: OutputCollector | None = None
    """Once it has been let through."""
    followers: list["_OpenTurn"] = field(default_factory=list)


class Sessions:
    """Not thread-safe. Its caller takes what is to be done from the four lists."""

    def __init__(self, model: ModelInfo, limits: SessionLimits) -> None:
        self._model, self._limits = model, limits
        self.open: dict[str, _Session] = {}
        self._counts = Counter[Tenant]()
        self._turns: dict[int, _OpenTurn] = {}
        self._idle = Timers[str]()
        self.ready: list[tuple[EngineRequest, float]] = []
        """With the moment of their arrival."""
        self.ended: list[EngineOutput] = []
        self.replaced: list[int] = []
        """Jobs to cancel."""
        self.closed: list[str] = []
        """Sessions whose blocks need not be kept any more."""

    def add(self, request: EngineRequest, use: SessionParams, arrived_at: float) -> None:
        """Raises `UnavailableError` if there is no room for another session."""
        for session_id in self._idle.take_due(time.monotonic()):
            self._close(self.open[session_id])
        try:
            session = self._find(use, request.tenant)
            if is_bare := not request.prompt_token_ids and (use.id is None or use.closes):
                self.ended.append(
                    EngineOutput(request.id, 0, [], Finish("stop"), RequestSummary(session=SessionInfo(session.id)))
                )
            else:
                self._add_turn(session, request, use, arrived_at)
            if use.closes and (is_bare or request.id in self._turns):
                self._close(session)
        except RequestError as error:
            self.ended.append(EngineOutput(request.id, 0, [], _refusal(error), RequestSummary()))

    def _check_room(self, tenant: Tenant) -> None:
        count = self._counts[tenant]
        if count < tenant.share_of(self._limits.count):
            return
        if tenant.num_tenants == 1:
            raise UnavailableError(f"{count} sessions are open, which is the limit (max_sessions)")
        raise UnavailableError(f"{count} sessions of this API key are open, which is its share of max_sessions")

    def _find(self, use: SessionParams, tenant: Tenant) -> _Session:
        if use.id is None:
            self._check_room(tenant)
            session = _Session(secrets.token_hex(16), tenant)
            self.open[session.id] = session
            self._counts[tenant] += 1
            self._idle.set(session.id, time.monotonic() + self._limits.idle_seconds)
            return session
        if use.id not in self.open or self.open[use.id].tenant != tenant:
            raise RequestError(
                f"session_id is unknown: it was closed, it was idle for {self._limits.idle_seconds:g} s "
                "(session_timeout), or the engine has restarted"
            )
        return self.open[use.id]

    def _close(self, session: _Session) -> None:
        """Its open turns still run."""
        if self.open.pop(session.id, None):
            self._counts[session.tenant] -= 1
        self._idle.cancel(session.id)
        if not session.num_open:
            self.closed.append(session.id)

    def _add_turn(self, session: _Session, request: EngineRequest, use: SessionParams, arrived_at: float) -> None:
        latest = next(reversed(session.turns.values()))
        parent = session.turns.get(use.parent) if use.parent is not None else latest.parent if use.replaces else latest
        if parent is None and use.parent is not None:
            raise RequestError(f"continue_from is {use.parent}, but that turn was replaced, has failed or never was")
        if len(session.turns) > _MOST_TURNS and not use.replaces:
            raise RequestError(f"the session has {_MOST_TURNS} turns, which is the limit")
        session.num_turns, session.num_open = session.num_turns + 1, session.num_open + 1
        turn = Turn(session.num_turns, parent := parent or latest, job_id=request.id)
        session.turns[turn.number] = turn
        self._turns[request.id] = entry = _OpenTurn(session, turn, request, use, arrived_at)
        self._idle.cancel(session.id)
        if parent.job_id is None:
            self._let_through([entry])
        else:
            self._turns[parent.job_id].followers.append(entry)

    def _let_through(self, entries: list[_OpenTurn]) -> None:
        while entries:
            if (entry := entries.pop(0)).turn.job_id is not None:
                try:
                    self._start(entry)
                except RequestError as error:
                    entries += self._drop(entry, _refusal(error))

    def _start(self, entry: _OpenTurn) -> None:
        """A turn that is refused changes nothing."""
        session, turn, use = entry.session, entry.turn, entry.use
        assert turn.parent is not None
        if turn.parent.number not in session.turns:
            raise RequestError(f"this request continues turn {turn.parent.number}, which has failed or was replaced")
        request = continued(entry.job, use, turn.parent, self._model)
        losers = self._replaced_by(session, turn, use) if use.replaces else []
        own = request.prompt_token_ids[request.history_length :]
        held = session.num_tokens - sum(len(one.own) for one in losers)
        if (room := self._limits.tokens - held - len(own)) < min(
            request.stopping.max_tokens, max(request.stopping.words_after, 1)
        ):
            raise RequestError(
                f"the session holds {held} tokens, and this request adds {len(own)} and its answer; "
                f"the limit is {self._limits.tokens} (max_session_tokens)"
            )
        for loser in losers:
            self._forget(session, loser)
        self.replaced += [loser.job_id for loser in losers if loser.job_id is not None]
        turn.num_inherited, turn.own = request.history_length, array("i", own)
        session.num_tokens += len(own)
        keep = Retention(0, None, _RETENTION, self._limits.idle_seconds, session.id)
        request = replace(
            request,
            stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
            session=replace(use, id=session.id),
            retention=request.retention if use.closes else (*request.retention, keep),
        )
        entry.answer = OutputCollector(request, OutputOptions(num_returned=use.num_returned), None)
        self.ready.append((request, entry.arrived_at))

    def _replaced_by(self, session: _Session, turn: Turn, use: SessionParams) -> list[Turn]:
        rivals = [one for one in session.turns.values() if one.parent is turn.parent and one.number < turn.number]
        losers = dict.fromkeys(rivals if use.parent is not None else rivals[-1:])
        for one in session.turns.values():
            if one.parent in losers:
                losers[one] = None
        return list(losers)

    def _forget(self, session: _Session, turn: Turn) -> None:
        if session.turns.pop(turn.number, None):
            session.num_tokens -= len(turn.own)

    def cancel(self, request_id: int, finish: Finish) -> None:
        """Does nothing unless the job is waiting here."""
        if (entry := self._turns.get(request_id)) is not None and entry.answer is None:
            self._let_through(self._drop(entry, finish))

    def _drop(self, entry: _OpenTurn, finish: Finish) -> list[_OpenTurn]:
        self.ended.append(EngineOutput(entry.job.id, 0, [], finish, RequestSummary()))
        return self._conclude(entry, None)

    def observe(self, outputs: list[EngineOutput]) -> None:
        """Learns the turns' answers, and adds what the session knows to their summaries."""
        for output in outputs if self._turns else ():
            if (entry := self._turns.get(output.request_id)) is None or entry.answer is None:
                continue
            entry.answer.add(output)
            facts = SessionInfo(entry.session.id, entry.turn.number, len(entry.answer.request.prompt_token_ids))
            output.first_summary = output.first_summary and replace(output.first_summary, session=facts)
            if output.summary is not None:
                output.summary, result = replace(output.summary, session=facts), entry.answer.take()
                self._let_through(self._conclude(entry, result.token_ids if result else None))

    def _conclude(self, entry: _OpenTurn, answer: list[int] | None) -> list[_OpenTurn]:
        """Returns the turns that waited for it."""
        session, turn = entry.session, entry.turn
        del self._turns[entry.job.id]
        turn.job_id, session.num_open = None, session.num_open - 1
        if answer is None:
            self._forget(session, turn)
        elif turn.number in session.turns:
            turn.own.extend(answer)
            turn.num_answered, session.num_tokens = len(answer), session.num_tokens + len(answer)
        # Nobody learns the id of a session whose opening request fails.
        if session.id not in self.open or (answer is None and entry.use.id is None):
            self._close(session)
        elif not session.num_open:
            self._idle.set(session.id, time.monotonic() + self._limits.idle_seconds)
        return entry.followers


def _refusal(error: RequestError) -> Finish:
    return Finish("error", error=str(error), refused=True)
