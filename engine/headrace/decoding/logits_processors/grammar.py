"""Enforces structured outputs. These processors track a reply's position in its grammar, and workers compute masks."""

from collections.abc import Iterable

from headrace.decoding.grammar_workers.session import GrammarPosition, GrammarSession
from headrace.decoding.grammar_workers.wire import GrammarSpec, MatchStatus, Variant
from headrace.decoding.logits_processors.base import LogitsProcessor, State, set_allowed
from headrace.decoding.logits_processors.trail import Trail
from headrace.protocol.request import EngineRequest, Grammar
from headrace.scheduling.step import LogitsEdit, Mask, bitmask_bytes


class GrammarMasks:
    """Turns the workers' results for one request's grammar into masks."""

    def __init__(
        self, request: EngineRequest, grammar: Grammar, variants: tuple[Variant, ...], vocab_size: int
    ) -> None:
        self.session = GrammarSession(request, GrammarSpec(grammar, request.detokenizer.starts_text, variants))
        self.starts = [GrammarPosition(variant, Trail()) for variant in range(len(variants))]
        """The position before any token, for each variant."""
        self._num_bytes = bitmask_bytes(vocab_size)
        self._stop_ids = request.stopping.token_ids

    def allowed(self, position: GrammarPosition) -> bytearray | None:
        """Returns the bitmask of the next token, or None if the tokens so far do not match, as a draft's may not."""
        assert position.status is not None
        if position.status is MatchStatus.ERROR:
            raise self.session.refusal(position.error)
        if position.bitmask is None:
            return None
        bitmask = bytearray(position.bitmask[: self._num_bytes])
        for token_id in self.session.eos_ids:
            set_allowed(bitmask, token_id, False)
        for token_id in self._stop_ids:
            set_allowed(bitmask, token_id, position.status is not MatchStatus.OPEN)
        return bitmask


class ReplyProcessor(LogitsProcessor[State]):
    """A logits processor that may hold a reply to a grammar."""

    masks: GrammarMasks | None = None

    def position(self, state: State) -> GrammarPosition | None:
        """Returns the position whose mask `edits` needs, or None while no grammar applies."""
        raise NotImplementedError

    def owes_answer(self, state: State) -> bool:
        """Whether the grammar has yet to be met because the model is still reasoning."""
        return False


class GrammarProcessor(ReplyProcessor[GrammarPosition | None]):
    """Holds a grammar for a model that does not reason. Its state is None until the grammar starts."""

    masks: GrammarMasks

    def __init__(self, request: EngineRequest, grammar: Grammar, vocab_size: int) -> None:
        self.masks = GrammarMasks(request, grammar, (Variant(),), vocab_size)
        self._starts_after = grammar.starts_after
        self.start = self.masks.starts[0] if grammar.starts_after is None else None

    def advance(self, state: GrammarPosition | None, token_id: int) -> GrammarPosition | None:
        if state is not None:
            return state.after(token_id)
        return self.masks.starts[0] if token_id == self._starts_after else None

    def position(self, state: GrammarPosition | None) -> GrammarPosition | None:
        return state

    def edits(self, state: GrammarPosition | None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        if state is None:
            return []
        bitmask = self.masks.allowed(state)
        return [] if bitmask is None else [Mask(bitmask)]
