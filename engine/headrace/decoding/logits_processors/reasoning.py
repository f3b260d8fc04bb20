"""Holds a grammar and a budget of thinking tokens for a model that may reason before it answers."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

from headrace.api.chat_formats import Phase
from headrace.decoding.grammar_workers.session import GrammarPosition
from headrace.decoding.grammar_workers.wire import Variant
from headrace.decoding.logits_processors.base import allow_only, is_allowed, set_allowed
from headrace.decoding.logits_processors.grammar import GrammarMasks, ReplyProcessor
from headrace.protocol.request import EngineRequest
from headrace.scheduling.step import Ban, BanUnlessLikeliest, LogitsEdit, Mask, Redirect
from headrace.text.parsers.reasoning import ReasoningSplitter
from headrace.text.vocabulary import ByteStream, Vocabulary

# These are the indices of the grammar's two variants, for an answer with no reasoning before it and for one with.
_DIRECT = 0
_AFTER_REASONING = 1


@dataclass(frozen=True, slots=True)
class _State:
    """The state of a reply after some of its tokens."""

    splitter: ReasoningSplitter
    position: GrammarPosition | None
    """The reply's position in the grammar, if there is one."""
    openings: tuple[tuple[int, ...], ...] = ()
    """The remaining ids of each way to open the reasoning that the tokens so far have followed."""
    num_thinking_tokens: int = 0
    has_tried_to_stop: bool = False
    """Whether the model has written a stop token inside its reasoning."""


class ReasoningProcessor(ReplyProcessor[_State]):
    def __init__(self, request: EngineRequest, vocabulary: Vocabulary, vocab_size: int) -> None:
        format = request.detokenizer.reasoning
        assert format is not None
        assert request.logits_params is not None
        phase = request.detokenizer.phase
        self._budget = request.logits_params.thinking_token_budget
        self._vocab_size = vocab_size
        self._vocabulary = vocabulary
        self._stream = ByteStream(vocabulary, replace(request.detokenizer, starts_text=False))
        self._close = format.close.encode()
        self._close_ids = vocabulary.encode(format.close)
        self._next_close_ids = _next_ids(self._close_ids, vocabulary)
        self._stop_ids = sorted(request.stopping.token_ids - {self._close_ids[-1]})
        self.start = _State(ReasoningSplitter(format, phase), None)

        grammar = request.logits_params.grammar
        if grammar is None:
            return
        self._index = vocabulary.index
        direct = Variant(header=format.header if phase is Phase.START else "")
        after_reasoning = Variant(format.resume, format.header, may_pad=True)
        self.masks = GrammarMasks(request, grammar, (direct, after_reasoning), vocab_size)
        position = self.masks.starts[_AFTER_REASONING if phase is Phase.CLOSED else _DIRECT]
        texts = {format.open, format.lead + format.open} if phase is Phase.START else set()
        openings = tuple(tuple(vocabulary.encode(text)) for text in texts)
        self.start = replace(self.start, position=position, openings=tuple(filter(None, openings)))

    def position(self, state: _State) -> GrammarPosition | None:
        return None if state.splitter.phase is Phase.REASONING else state.position

    def owes_answer(self, state: _State) -> bool:
        return self.masks is not None and state.splitter.phase is Phase.REASONING

    def edits(self, state: _State, token_ids: list[int]) -> Iterator[LogitsEdit]:
        if state.splitter.phase is Phase.REASONING:
            yield from self._edits_in_reasoning(state)
        elif self.masks is not None and state.position is not None:
            opening_ids = [opening[0] for opening in state.openings]
            yield from self._edits_in_answer(self.masks.allowed(state.position), opening_ids)

    def _edits_in_answer(self, bitmask: bytearray | None, opening_ids: list[int]) -> Iterator[LogitsEdit]:
        """The model may begin to reason, but only of its own accord. Once it has left the grammar, it must."""
        if bitmask is None:
            if opening_ids:
                yield allow_only(opening_ids, self._vocab_size)
            return
        for token_id in opening_ids:
            if not is_allowed(bitmask, token_id):
                set_allowed(bitmask, token_id, True)
                yield BanUnlessLikeliest(token_id)
        yield Mask(bitmask)

    def _edits_in_reasoning(self, state: _State) -> Iterator[LogitsEdit]:
        if state.has_tried_to_stop or (self._budget is not None and state.num_thinking_tokens >= self._budget):
            yield allow_only([self._next_close_ids.get(state.splitter.held, self._close_ids[0])], self._vocab_size)
            return
        if self.masks is None:
            return
        if self._stop_ids and len(self._close_ids) == 1:
            # A model that wants to stop has not answered yet, so it ends its reasoning instead. The first token of a
            # longer marker would not show that wish, so there the stop token is kept and the marker is forced after it.
            yield Redirect(self._stop_ids, self._close_ids[0])
        if state.splitter.held:
            # A token that ends the marker must not go on into the answer, where the grammar has not seen it.
            rest = self._close.removeprefix(state.splitter.held)
            closing_ids = self._index.starting_with(rest)
            overshooting = [
                token_id for token_id in closing_ids if self._vocabulary.token_bytes(token_id, False).rstrip() != rest
            ]
            if overshooting:
                yield Ban(overshooting)

    def advance(self, state: _State, token_id: int) -> _State:
        splitter = copy.copy(state.splitter)
        splitter.feed(self._stream.step(token_id))
        if state.splitter.phase is not Phase.REASONING:
            position = state.position.after(token_id) if state.position else None
            openings = tuple(ids[1:] for ids in state.openings if ids[0] == token_id and len(ids) > 1)
            return _State(splitter, position, openings, state.num_thinking_tokens, state.has_tried_to_stop)
        if splitter.num_closed > state.splitter.num_closed:
            position = self.masks.starts[_AFTER_REASONING] if self.masks else None
            return _State(splitter, position, num_thinking_tokens=state.num_thinking_tokens)
        has_tried_to_stop = state.has_tried_to_stop or token_id in self._stop_ids
        return _State(splitter, None, (), state.num_thinking_tokens + 1, has_tried_to_stop)


def _next_ids(marker_ids: list[int], vocabulary: Vocabulary) -> dict[bytes, int]:
    """Maps the bytes of a marker that have been written to the token that continues it."""
    next_ids = {}
    written = b""
    for token_id in marker_ids:
        next_ids[written.lstrip()] = token_id
        written += vocabulary.token_bytes(token_id, False)
    return next_ids
