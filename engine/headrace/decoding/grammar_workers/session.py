"""One request's dealings with the grammar workers. It knows all that is needed to go on in a new worker."""

import itertools
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import HeadraceError, RequestError
from headrace.decoding.grammar_workers.wire import Spec, Status
from headrace.decoding.logits_processors.trail import Trail
from headrace.protocol.request import EngineRequest

# A request is slow once its masks have taken this much more than their allowance.
_ALLOWANCE_SECONDS = 0.002
_MAX_DEBT_SECONDS = 0.1
_ids = itertools.count()


@dataclass(slots=True, eq=False)
class Position:
    """A place in a grammar. The worker's answer fills in the fields after `trail`."""

    variant: int
    trail: Trail
    """The tokens that lead here."""
    is_asked: bool = False
    status: Status | None = None
    bitmask: memoryview | None = None
    error: str = ""

    def after(self, token_id: int) -> "Position":
        position = Position(self.variant, self.trail.after(token_id))
        if self.status is Status.MISFIT:
            position.is_asked = True
            position.status = Status.MISFIT
        return position


Question = tuple[int, Position]
"""The index of the sequence whose matcher is to go to a position, and that position."""


class GrammarSession:
    def __init__(self, request: EngineRequest, spec: Spec) -> None:
        self.id = next(_ids)
        self.job_id = request.id
        self.tenant = request.tenant.name
        self.spec = spec
        self.eos_ids: list[int] = []
        self.unsent: list[Question] = []
        self.failure: HeadraceError | None = None
        self.is_alone = False
        """It shares its worker with no other request, because it is slow or may have ended a worker."""
        self.num_losses = 0
        """Workers that it has lost through no fault of its own since its last answer."""
        self._debt = 0.0
        self.is_slow = False
        self._matchers: dict[tuple[int, int], Trail] = {}
        """Where its matchers in the current worker are, by sequence and variant."""

    def encode(self, question: Question) -> list[Any]:
        """The question as the worker reads it, with only the tokens that its matcher has not seen."""
        index, position = question
        if not position.trail.length:
            return [self.id, index, position.variant, 0, []]
        kept, token_ids = position.trail.since(self._matchers.get((index, position.variant)))
        self._matchers[index, position.variant] = position.trail
        return [self.id, index, position.variant, kept, token_ids]

    @property
    def has_matchers(self) -> bool:
        return bool(self._matchers)

    def forget_matchers(self) -> None:
        self._matchers.clear()

    def charge(self, seconds: float, num_tokens: int) -> None:
        """Counts the CPU time of one answer."""
        self.num_losses = 0
        self._debt = max(self._debt + seconds - _ALLOWANCE_SECONDS * max(num_tokens, 1), 0)
        if self._debt > _MAX_DEBT_SECONDS:
            self.is_slow = True

    def refusal(self, cause: str) -> RequestError:
        grammar = self.spec.grammar
        subjects = [f"structured_outputs has a {grammar.kind}"] if grammar.kind else []
        if grammar.calls:
            subjects.append("tools has a schema")
        return RequestError(f"{' or '.join(subjects)} that cannot be used: {cause}")
