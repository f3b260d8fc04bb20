"""The open sessions. A request in a session waits here until the turn that it continues has ended."""

import secrets
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace

from headrace.base.errors import RequestError, UnavailableError
from headrace.base.tenants import Tenant
from headrace.base.timers import Timers
from headrace.engine.session_turns import Turn, with_history
from headrace.frontend.output_collector import OutputCollector, OutputOptions
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput, Finish, RequestSummary, SessionInfo
from headrace.protocol.request import EngineRequest, Retention, SessionParams

_RETENTION_PRIORITY = 50
_MAX_TURNS = 4096


@dataclass(frozen=True)
class SessionLimits:
    max_sessions: int
    max_tokens: int
    idle_seconds: float


@dataclass(eq=False)
class _Session:
    id: str
    tenant: Tenant
    turns: dict[int, Turn] = field(default_factory=lambda: {0: Turn(0)})
    """The turns are in the order of their numbers. Turn 0 is the empty root."""
    num_turns: int = 0
    num_tokens: int = 0
    num_open: int = 0


@dataclass(eq=False)
class _OpenTurn:
    session: _Session
    turn: Turn
    request: EngineRequest
    params: SessionParams
    arrived_at: float
    collector: OutputCollector | None = None
    """It is None until the turn has started."""
    followers: list["_OpenTurn"] = field(default_factory=list)
    """The turns that continue this one, and wait for its end."""


class Sessions:
    """It is not thread-safe. Its caller must empty the lists `ready`, `ended`, `replaced` and `closed`."""

    def __init__(self, model: ModelInfo, limits: SessionLimits) -> None:
        self._model = model
        self._limits = limits
        self.open: dict[str, _Session] = {}
        self._counts = Counter[Tenant]()
        self._turns: dict[int, _OpenTurn] = {}
        self._idle_timers = Timers[str]()
        self.ready: list[tuple[EngineRequest, float]] = []
        """The requests that can go to the engine, each with its time of arrival."""
        self.ended: list[EngineOutput] = []
        """The last outputs of the requests that have ended without reaching the engine."""
        self.replaced: list[int] = []
        """The ids of the requests to cancel, since other turns have replaced theirs."""
        self.closed: list[str] = []
        """The ids of the sessions whose blocks need not be kept any more."""

    def add(self, request: EngineRequest, params: SessionParams, arrived_at: float) -> None:
        """Raises `UnavailableError` if there is no room for another session."""
        for session_id in self._idle_timers.take_due(time.monotonic()):
            self._close(self.open[session_id])
        try:
            session = self._find_or_open(params, request.tenant)
            only_opens_or_closes = not request.prompt_token_ids and (params.id is None or params.closes)
            if only_opens_or_closes:
                summary = RequestSummary(session=SessionInfo(session.id))
                self.ended.append(EngineOutput(request.id, 0, [], Finish("stop"), summary))
            else:
                self._add_turn(session, request, params, arrived_at)
            if params.closes and (only_opens_or_closes or request.id in self._turns):
                self._close(session)
        except RequestError as error:
            self.ended.append(EngineOutput(request.id, 0, [], _refusal(error), RequestSummary()))

    def _check_room(self, tenant: Tenant) -> None:
        count = self._counts[tenant]
        if count < tenant.share_of(self._limits.max_sessions):
            return
        if tenant.num_tenants == 1:
            raise UnavailableError(f"{count} sessions are open, which is the limit (max_sessions)")
        raise UnavailableError(f"{count} sessions of this API key are open, which is its share of max_sessions")

    def _find_or_open(self, params: SessionParams, tenant: Tenant) -> _Session:
        if params.id is None:
            self._check_room(tenant)
            session = _Session(secrets.token_hex(16), tenant)
            self.open[session.id] = session
            self._counts[tenant] += 1
            self._idle_timers.set(session.id, time.monotonic() + self._limits.idle_seconds)
            return session
        if params.id not in self.open or self.open[params.id].tenant != tenant:
            raise RequestError(
                f"session_id is unknown: it was closed, it was idle for {self._limits.idle_seconds:g} s "
                "(session_timeout), or the engine has restarted"
            )
        return self.open[params.id]

    def _close(self, session: _Session) -> None:
        """Closes a session to new turns. Its open turns still run."""
        if self.open.pop(session.id, None):
            self._counts[session.tenant] -= 1
        self._idle_timers.cancel(session.id)
        if not session.num_open:
            self.closed.append(session.id)

    def _add_turn(self, session: _Session, request: EngineRequest, params: SessionParams, arrived_at: float) -> None:
        parent = _parent_turn(session, params)
        if len(session.turns) > _MAX_TURNS and not params.replaces:
            raise RequestError(f"the session has {_MAX_TURNS} turns, which is the limit")
        session.num_turns += 1
        session.num_open += 1
        turn = Turn(session.num_turns, parent, request_id=request.id)
        session.turns[turn.number] = turn
        entry = _OpenTurn(session, turn, request, params, arrived_at)
        self._turns[request.id] = entry
        self._idle_timers.cancel(session.id)
        if parent.request_id is None:
            self._start_turns([entry])
        else:
            self._turns[parent.request_id].followers.append(entry)

    def _start_turns(self, entries: list[_OpenTurn]) -> None:
        while entries:
            entry = entries.pop(0)
            if entry.turn.request_id is not None:
                try:
                    self._start(entry)
                except RequestError as error:
                    entries += self._drop(entry, _refusal(error))

    def _start(self, entry: _OpenTurn) -> None:
        """Puts a turn's request into `ready`. If it raises `RequestError`, it has changed nothing."""
        session = entry.session
        turn = entry.turn
        params = entry.params
        assert turn.parent is not None
        if turn.parent.number not in session.turns:
            raise RequestError(f"this request continues turn {turn.parent.number}, which has failed or was replaced")
        request = with_history(entry.request, params, turn.parent, self._model)
        replaced_turns = _turns_replaced_by(session, turn, params) if params.replaces else []
        new_token_ids = request.prompt_token_ids[request.history_length :]
        num_held = session.num_tokens - sum(len(replaced.token_ids) for replaced in replaced_turns)
        room = self._limits.max_tokens - num_held - len(new_token_ids)
        if room < min(request.stopping.max_tokens, max(request.stopping.words_after, 1)):
            raise RequestError(
                f"the session holds {num_held} tokens, and this request adds {len(new_token_ids)} and its answer; "
                f"the limit is {self._limits.max_tokens} (max_session_tokens)"
            )
        for replaced in replaced_turns:
            self._forget(session, replaced)
            if replaced.request_id is not None:
                self.replaced.append(replaced.request_id)
        turn.num_inherited = request.history_length
        turn.token_ids = array("i", new_token_ids)
        session.num_tokens += len(new_token_ids)
        session_retention = Retention(0, None, _RETENTION_PRIORITY, self._limits.idle_seconds, session.id)
        request = replace(
            request,
            stopping=replace(request.stopping, max_tokens=min(request.stopping.max_tokens, room)),
            session=replace(params, id=session.id),
            retention=request.retention if params.closes else (*request.retention, session_retention),
        )
        entry.collector = OutputCollector(request, OutputOptions(num_returned=params.num_returned), None)
        self.ready.append((request, entry.arrived_at))

    def _forget(self, session: _Session, turn: Turn) -> None:
        if session.turns.pop(turn.number, None):
            session.num_tokens -= len(turn.token_ids)

    def cancel(self, request_id: int, finish: Finish) -> None:
        """Does nothing unless the request is waiting here."""
        entry = self._turns.get(request_id)
        if entry is not None and entry.collector is None:
            self._start_turns(self._drop(entry, finish))

    def _drop(self, entry: _OpenTurn, finish: Finish) -> list[_OpenTurn]:
        self.ended.append(EngineOutput(entry.request.id, 0, [], finish, RequestSummary()))
        return self._end_turn(entry, None)

    def observe(self, outputs: list[EngineOutput]) -> None:
        """Collects the turns' output tokens, and adds the `SessionInfo` to their summaries."""
        if not self._turns:
            return
        for output in outputs:
            entry = self._turns.get(output.request_id)
            if entry is None or entry.collector is None:
                continue
            entry.collector.add(output)
            info = SessionInfo(entry.session.id, entry.turn.number, len(entry.collector.request.prompt_token_ids))
            if output.first_summary is not None:
                output.first_summary = replace(output.first_summary, session=info)
            if output.summary is not None:
                output.summary = replace(output.summary, session=info)
                result = entry.collector.take()
                self._start_turns(self._end_turn(entry, result.token_ids if result else None))

    def _end_turn(self, entry: _OpenTurn, output_token_ids: list[int] | None) -> list[_OpenTurn]:
        """Ends a turn, which has failed if `output_token_ids` is None. Returns the turns that waited for it."""
        session = entry.session
        turn = entry.turn
        del self._turns[entry.request.id]
        turn.request_id = None
        session.num_open -= 1
        if output_token_ids is None:
            self._forget(session, turn)
        elif turn.number in session.turns:
            turn.token_ids.extend(output_token_ids)
            turn.num_output_tokens = len(output_token_ids)
            session.num_tokens += len(output_token_ids)
        # Nobody learns the id of a session whose opening request fails.
        if session.id not in self.open or (output_token_ids is None and entry.params.id is None):
            self._close(session)
        elif not session.num_open:
            self._idle_timers.set(session.id, time.monotonic() + self._limits.idle_seconds)
        return entry.followers


def _parent_turn(session: _Session, params: SessionParams) -> Turn:
    """Finds the turn that a new one continues."""
    if params.continue_from is not None:
        if params.continue_from not in session.turns:
            raise RequestError(
                f"continue_from is {params.continue_from}, but that turn was replaced, has failed or never was"
            )
        return session.turns[params.continue_from]
    latest = next(reversed(session.turns.values()))
    if params.replaces and latest.parent is not None:
        return latest.parent
    return latest


def _turns_replaced_by(session: _Session, turn: Turn, params: SessionParams) -> list[Turn]:
    """Lists the turn's latest earlier sibling, or all of them if it names its parent, with their descendants."""
    siblings = [other for other in session.turns.values() if other.parent is turn.parent and other.number < turn.number]
    replaced = dict.fromkeys(siblings if params.continue_from is not None else siblings[-1:])
    for other in session.turns.values():
        if other.parent in replaced:
            replaced[other] = None
    return list(replaced)


def _refusal(error: RequestError) -> Finish:
    return Finish("error", error=str(error), is_request_error=True)
