"""All the guides of one request, and where each of its sequences stands in them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from headrace.base.gil import paced
from headrace.decoding.grammar_workers.pool import GrammarWorkerPool
from headrace.decoding.grammar_workers.session import Position
from headrace.decoding.grammar_workers.wire import Status
from headrace.decoding.logits_processors import base
from headrace.decoding.logits_processors.bad_words import BadWords
from headrace.decoding.logits_processors.generation_config import GenerationConfigProcessors
from headrace.decoding.logits_processors.grammar import GrammarProcessor, ReplyProcessor
from headrace.decoding.logits_processors.reasoning import ReasoningProcessor
from headrace.decoding.logits_processors.token_sequences import BadSequences, NoRepeats
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, LogitsParams
from headrace.scheduling.step import Ban, LogitsEdit
from headrace.text.vocabulary import Vocabulary

# Sizes are counted in ids, of which about 20 are converted in a microsecond.
_MAX_INLINE_SIZE = 2_000
_MAX_SMALL_SIZE = 100_000
_MAX_MEDIUM_SIZE = 2_000_000
_SIZE_OF_A_RUN = 100
_SIZE_OF_A_CHARACTER = 100


class ProcessorFactory:
    def __init__(self, model: ModelInfo, vocabulary: Vocabulary | None) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.workers = GrammarWorkerPool(model)

    def lane(self, request: EngineRequest) -> str | None:
        """The threads that should call `make`, or None if it is quick enough for the step loop's lock."""
        wanted = request.logits_params
        if wanted is None:
            return None
        size = 2 * len(wanted.bias) + len(wanted.allowed_ids)
        size += sum(map(len, wanted.bad_sequences)) + _SIZE_OF_A_RUN * len(wanted.bad_sequences)
        size += _SIZE_OF_A_CHARACTER * sum(map(len, wanted.bad_strings))
        size += _SIZE_OF_A_RUN * sum(len(answer or ()) for answer in request.resumed_token_ids)
        if wanted.no_repeat_ngram_size or (wanted.script and wanted.script.reads_history):
            size += 4 * request.num_input_tokens
        if size > _MAX_MEDIUM_SIZE:
            return "large-guides"
        if size > _MAX_SMALL_SIZE:
            return "medium-guides"
        needs_index = bool(wanted.bad_strings or (wanted.grammar and request.detokenizer.reasoning))
        return "small-guides" if needs_index or size > _MAX_INLINE_SIZE else None

    def make(self, request: EngineRequest) -> "ProcessorChain":
        """May be called from any thread."""
        wanted = request.logits_params
        if wanted is None:
            return ProcessorChain(request, self.workers, [])
        script = GenerationConfigProcessors(request, wanted.script, self.model) if wanted.script else None
        processors: list[base.LogitsProcessor[Any]] = list(script.guides) if script else []
        if wanted.bias:
            processors.append(base.bias(wanted.bias, self.model.vocab_size))
        if wanted.allowed_ids:
            processors.append(base.Constant(base.allow_only(wanted.allowed_ids, self.model.vocab_size)))
        if wanted.bad_sequences:
            processors.append(BadSequences(wanted.bad_sequences))
        if wanted.bad_strings and self.vocabulary:
            processors.append(BadWords(request, wanted.bad_strings, self.vocabulary))
        if wanted.no_repeat_ngram_size:
            processors.append(NoRepeats(wanted.no_repeat_ngram_size, request.prompt_token_ids))
        if wanted.processors:
            processors.append(base.Processors(wanted.processors))
        return ProcessorChain(request, self.workers, processors, self._reply_guide(request, wanted), script)

    def _reply_guide(self, request: EngineRequest, wanted: LogitsParams) -> ReplyProcessor[Any] | None:
        if request.detokenizer.reasoning and self.vocabulary and (wanted.grammar or wanted.thinking_budget is not None):
            return ReasoningProcessor(request, self.vocabulary, self.model.vocab_size)
        return GrammarProcessor(request, wanted.grammar, self.model.vocab_size) if wanted.grammar else None


@dataclass(slots=True, eq=False)
class ChainState:
    """Where a sequence stands in all its guides after some tokens."""

    parts: list[Any]
    """The state of each guide."""
    position: Position | None = None
    """Its place in the grammar, if one applies to the next token."""
    children: dict[int, "ChainState"] = field(default_factory=dict)
    """The states that have been tried for a draft or a beam, by their last token."""

    @property
    def is_known(self) -> bool:
        """Whether the next mask and `is_complete` are at hand."""
        return self.position is None or self.position.status is not None

    @property
    def is_complete(self) -> bool:
        return self.position is not None and self.position.status is Status.COMPLETE


class ProcessorChain:
    def __init__(
        self,
        request: EngineRequest,
        workers: GrammarWorkerPool,
        processors: list[base.LogitsProcessor[Any]],
        reply: ReplyProcessor[Any] | None = None,
        script: GenerationConfigProcessors | None = None,
    ) -> None:
        self._stopping = request.stopping
        self._workers = workers
        self._reply = reply
        self._all = processors if reply is None else [*processors, reply]
        self._masks = reply.masks if reply else None
        self.session = self._masks.session if self._masks else None
        self.script = script
        self.states = [self._state([processor.start for processor in self._all])] * request.num_sequences
        """The state of each sequence. The decoding keeps this in step with their tokens."""
        for index, answer in enumerate(request.resumed_token_ids if self._all else ()):
            for token_id in paced(answer or ()):
                self.states[index] = self._advance(self.states[index], token_id)

    def after(self, state: ChainState, token_id: int) -> ChainState:
        if not self._all:
            return state
        if token_id not in state.children:
            state.children[token_id] = self._advance(state, token_id)
        return state.children[token_id]

    def _advance(self, state: ChainState, token_id: int) -> ChainState:
        return self._state(
            [processor.advance(part, token_id) for processor, part in zip(self._all, state.parts, strict=True)]
        )

    def _state(self, parts: list[Any]) -> ChainState:
        return ChainState(parts, self._reply.position(parts[-1]) if self._reply else None)

    def ask(self, index: int, state: ChainState) -> None:
        """Has a worker compute the state's mask, with the matcher of this sequence, unless that has been asked for."""
        if self.session is not None and state.position is not None and not state.position.is_asked:
            self._workers.ask(self.session, index, state.position)

    def ask_first_masks(self) -> None:
        if self._masks is not None:
            for position in self._masks.starts:
                self._workers.ask(self._masks.session, 0, position)
            for index, state in enumerate(self.states):
                self.ask(index, state)

    @property
    def has_first_masks(self) -> bool:
        starts = self._masks.starts if self._masks else []
        return all(position.status is not None for position in starts) and all(one.is_known for one in self.states)

    def edits(self, state: ChainState, token_ids: list[int], num_generated: int) -> Iterator[LogitsEdit]:
        """With overlap, `token_ids` lacks the last token, unless a guide reads it. May raise `RequestError`."""
        if self.script is not None:
            yield from self.script.edits(num_generated)
            if self.script.is_forced(num_generated):
                return
        if num_generated < self._stopping.min_tokens and self._stopping.token_ids:
            yield Ban(list(self._stopping.token_ids))
        for processor, part in zip(self._all, state.parts, strict=True):
            yield from processor.edits(part, token_ids)

    def owes_answer(self, state: ChainState) -> bool:
        """If so, a stop token ends only the reasoning."""
        return self._reply is not None and self._reply.owes_answer(state.parts[-1])

    def close(self) -> None:
        if self.session is not None:
            self._workers.release(self.session)
