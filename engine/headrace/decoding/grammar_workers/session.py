"""Holds one request's state in the grammar workers, with all that is needed to go on in a new worker."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from headrace.base.errors import HeadraceError, RequestError
from headrace.decoding.grammar_workers.wire import GrammarSpec, MatchStatus
from headrace.decoding.logits_processors.trail import Trail
from headrace.protocol.request import EngineRequest

# Each token has an allowance of CPU time. A request is slow once its masks have overdrawn that by the maximum debt.
_ALLOWANCE_SECONDS = 0.002
_MAX_DEBT_SECONDS = 0.1
_session_ids = itertools.count()


@dataclass(slots=True, eq=False)
class GrammarPosition:
    """A position in a grammar. The worker's result fills in the fields from `status` on."""

    variant: int
    trail: Trail
    """The tokens that lead here."""
    is_requested: bool = False
    """Whether a query for this position has been submitted, or is not needed."""
    status: MatchStatus | None = None
    bitmask: memoryview | None = None
    error: str = ""
    forced_ids: list[int] = field(default_factory=list)
    """The usual tokens for the text that must come next. The mask also allows other ways to spell it."""

    def after(self, token_id: int) -> "GrammarPosition":
        position = GrammarPosition(self.variant, self.trail.after(token_id))
        if self.status is MatchStatus.MISMATCH:
            position.is_requested = True
            position.status = MatchStatus.MISMATCH
        return position


MaskQuery = tuple[int, GrammarPosition]
"""A query has the index of the sequence whose matcher is to move, and the position whose mask is wanted."""


class GrammarSession:
    def __init__(self, request: EngineRequest, spec: GrammarSpec) -> None:
        self.id = next(_session_ids)
        self.request_id = request.id
        self.tenant = request.tenant.name
        self.spec = spec
        self.eos_ids: list[int] = []
        self.unsent: list[MaskQuery] = []
        self.failure: HeadraceError | None = None
        self.is_isolated = False
        """Whether it needs a worker to itself, because it is slow or may have crashed a worker."""
        self.num_losses = 0
        """How many workers it has lost through no fault of its own since its last result."""
        self._debt_seconds = 0.0
        self.is_slow = False
        self._matchers: dict[tuple[int, int], Trail] = {}
        """The tokens that each of its matchers in the current worker has seen, by sequence index and variant."""

    def encode(self, query: MaskQuery) -> list[Any]:
        """Returns the query as the worker reads it, with only the tokens that its matcher has not seen."""
        index, position = query
        if not position.trail.length:
            return [self.id, index, position.variant, 0, []]
        num_kept, token_ids = position.trail.since(self._matchers.get((index, position.variant)))
        self._matchers[index, position.variant] = position.trail
        return [self.id, index, position.variant, num_kept, token_ids]

    @property
    def has_matchers(self) -> bool:
        return bool(self._matchers)

    def forget_matchers(self) -> None:
        self._matchers.clear()

    def charge(self, seconds: float, num_tokens: int) -> None:
        """Counts the CPU time of one query."""
        self.num_losses = 0
        self._debt_seconds = max(self._debt_seconds + seconds - _ALLOWANCE_SECONDS * max(num_tokens, 1), 0)
        if self._debt_seconds > _MAX_DEBT_SECONDS:
            self.is_slow = True

    def refusal(self, cause: str) -> RequestError:
        grammar = self.spec.grammar
        subjects = []
        if grammar.kind:
            subjects.append(f"structured_outputs has a {grammar.kind}")
        if grammar.calls:
            subjects.append("tools has a schema")
        return RequestError(f"{' or '.join(subjects)} that cannot be used: {cause}")
