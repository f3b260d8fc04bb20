"""Holds a grammar and a budget of thinking tokens for a model that may reason before it answers."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from headrace.core.protocol import Job
from headrace.guides.grammar import GrammarCompiler, Matcher, common_length
from headrace.guides.simple import Guide, allow_only
from headrace.scheduling.step import Ban, BanUnlessLikeliest, Edit, Mask, Redirect
from headrace.text.pieces import ByteStream, Pieces
from headrace.text.reasoning import Phase, ReasoningSplitter


@dataclass(frozen=True, slots=True)
class _State:
    """Where a reply stands after some of its tokens."""

    splitter: ReasoningSplitter
    num_thought: int = 0
    has_tried_to_stop: bool = False
    """The model has written a stop token inside its reasoning."""
    closed_at: int | None = None
    """The number of tokens up to the end of the reasoning."""


class ReasoningGuide(Guide):
    """Keeps a state for each token, so it can be shown a draft or another beam."""

    def __init__(self, job: Job, pieces: Pieces, compiler: GrammarCompiler) -> None:
        format = job.rendering.reasoning
        assert format is not None
        assert job.guidance is not None
        phase = job.rendering.phase
        self._prompt_length = len(job.prompt)
        self._budget = job.guidance.thinking_budget
        self._vocab_size = compiler.vocab_size
        self._pieces = pieces
        self._stream = ByteStream(pieces, replace(job.rendering, starts_text=False))
        self._close = format.close.encode()
        self._close_ids = pieces.encode(format.close)
        self._next_close_ids = _next_ids(self._close_ids, pieces)
        self._stop_ids = sorted(job.stopping.token_ids - {self._close_ids[-1]})
        self._seen: list[int] = []
        self._states = [_State(ReasoningSplitter(format, phase), closed_at=0 if phase is Phase.CLOSED else None)]

        self._openings: list[list[int]] = []
        self._direct: Matcher | None = None
        self._after_reasoning: Matcher | None = None
        grammar = job.guidance.grammar
        if grammar is None:
            return
        self._index = pieces.index
        self._after_reasoning = Matcher(job, grammar, compiler, format.resume, format.header, may_pad=True)
        self._direct = Matcher(job, grammar, compiler, header=format.header if phase is Phase.START else "")
        if phase is Phase.START:
            self._openings = [pieces.encode(text) for text in {format.open, format.lead + format.open}]

    def edits(self, token_ids: list[int]) -> Iterator[Edit]:
        answer = token_ids[self._prompt_length :]
        state = self._state_after(answer)
        if state.splitter.phase is Phase.REASONING:
            yield from self._edits_in_reasoning(state)
        elif self._after_reasoning is not None and state.closed_at is not None:
            if self._after_reasoning.follow(answer[state.closed_at :]):
                yield Mask(self._after_reasoning.banned())
        elif self._direct is not None:
            yield from self._edits_before_reasoning(self._direct, answer)

    def is_complete(self, token_ids: list[int]) -> bool:
        if self._direct is None or self._after_reasoning is None:
            return False
        answer = token_ids[self._prompt_length :]
        state = self._state_after(answer)
        if state.splitter.phase is Phase.REASONING:
            return False
        if state.closed_at is None:
            return self._direct.is_complete(answer)
        return self._after_reasoning.is_complete(answer[state.closed_at :])

    def owes_answer(self, token_ids: list[int]) -> bool:
        """Whether the grammar has yet to be met because the model is still reasoning."""
        if self._after_reasoning is None:
            return False
        return self._state_after(token_ids[self._prompt_length :]).splitter.phase is Phase.REASONING

    def _edits_before_reasoning(self, matcher: Matcher, answer: list[int]) -> Iterator[Edit]:
        """The model may begin to reason, but only of its own accord. Once it has left the grammar, it must."""
        count = len(answer)
        next_ids = [opening[count] for opening in self._openings if len(opening) > count and opening[:count] == answer]
        if not matcher.follow(answer):
            yield from allow_only(next_ids, self._vocab_size).edits(answer) if next_ids else ()
            return
        banned = matcher.banned()
        for token_id in next_ids:
            if banned[token_id]:
                banned[token_id] = False
                yield BanUnlessLikeliest(token_id)
        yield Mask(banned)

    def _edits_in_reasoning(self, state: _State) -> Iterator[Edit]:
        if state.has_tried_to_stop or (self._budget is not None and state.num_thought >= self._budget):
            banned = np.ones(self._vocab_size, np.bool_)
            banned[self._next_close_ids.get(state.splitter.held, self._close_ids[0])] = False
            yield Mask(banned)
            return
        if self._after_reasoning is None:
            return
        if self._stop_ids and len(self._close_ids) == 1:
            # A model that wants to stop has not answered yet, so it ends its reasoning instead. The first token of a
            # longer marker would not show that wish, so there the stop token is kept and the marker is forced after it.
            yield Redirect(self._stop_ids, self._close_ids[0])
        if state.splitter.held:
            # A token that ends the marker must not go on into the answer, where the grammar has not seen it.
            rest = self._close.removeprefix(state.splitter.held)
            ending = self._index.starting_with(rest)
            overshooting = [one for one in ending if self._pieces.of(one, False).rstrip() != rest]
            if overshooting:
                yield Ban(overshooting)

    def _state_after(self, answer: list[int]) -> _State:
        kept = common_length(answer, self._seen)
        del self._seen[kept:]
        del self._states[kept + 1 :]
        for token_id in answer[kept:]:
            self._seen.append(token_id)
            self._states.append(self._next_state(self._states[-1], token_id))
        return self._states[-1]

    def _next_state(self, state: _State, token_id: int) -> _State:
        splitter = copy.copy(state.splitter)
        splitter.feed(self._stream.step(token_id))
        if state.splitter.phase is not Phase.REASONING:
            return replace(state, splitter=splitter)
        if splitter.num_closed > state.splitter.num_closed:
            return _State(splitter, state.num_thought, closed_at=len(self._seen))
        return _State(splitter, state.num_thought + 1, state.has_tried_to_stop or token_id in self._stop_ids)


def _next_ids(marker_ids: list[int], pieces: Pieces) -> dict[bytes, int]:
    """The token that continues a marker, by the bytes of the marker that have been written."""
    next_ids = {}
    written = b""
    for token_id in marker_ids:
        next_ids[written.lstrip()] = token_id
        written += pieces.of(token_id, False)
    return next_ids
