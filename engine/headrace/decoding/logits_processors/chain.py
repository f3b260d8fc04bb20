"""Chains the logits processors of one request, and tracks the state of each of its sequences in them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from headrace.base.gil import paced
from headrace.decoding.grammar_workers.pool import GrammarWorkerPool
from headrace.decoding.grammar_workers.session import GrammarPosition
from headrace.decoding.grammar_workers.wire import MatchStatus
from headrace.decoding.logits_processors import base
from headrace.decoding.logits_processors.bad_words import BadWords
from headrace.decoding.logits_processors.generation_config import GenerationConfigProcessors
from headrace.decoding.logits_processors.grammar import GrammarProcessor, ReplyProcessor
from headrace.decoding.logits_processors.reasoning import ReasoningProcessor
from headrace.decoding.logits_processors.token_sequences import BadSequences, NoRepeatNgrams
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest, LogitsParams
from headrace.scheduling.step import Ban, LogitsEdit
from headrace.text.vocabulary import Vocabulary

# Sizes are counted in ids, of which about 20 are converted in a microsecond.
_MAX_INLINE_SIZE = 2_000
_MAX_SMALL_SIZE = 100_000
_MAX_MEDIUM_SIZE = 2_000_000
_SIZE_OF_A_SEQUENCE = 100
_SIZE_OF_A_CHARACTER = 100


class ProcessorFactory:
    """Builds each request's chain, and owns the grammar workers that the chains share."""

    def __init__(self, model: ModelInfo, vocabulary: Vocabulary | None) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.workers = GrammarWorkerPool(model)
        by_adapter = model.adapters.vocabularies if model.adapters else {}
        self._adapter_vocabularies = {
            name: Vocabulary(own.tokenizer.load()) for name, own in by_adapter.items() if own.tokenizer
        }

    def vocabulary_of(self, request: EngineRequest) -> Vocabulary | None:
        """Returns the vocabulary of the request's adapter if that adds tokens, and otherwise the model's."""
        if request.lora is None:
            return self.vocabulary
        return self._adapter_vocabularies.get(request.lora.name or str(request.lora.task_id), self.vocabulary)

    def lane(self, request: EngineRequest) -> str | None:
        """Names the threads that should build the chain, or returns None if it is quick enough for the loop's lock."""
        params = request.logits_params
        if params is None:
            return None
        size = _estimated_size(request, params)
        if size > _MAX_MEDIUM_SIZE:
            return "large-processors"
        if size > _MAX_SMALL_SIZE:
            return "medium-processors"
        needs_index = bool(params.bad_words or (params.grammar and request.detokenizer.reasoning))
        return "small-processors" if needs_index or size > _MAX_INLINE_SIZE else None

    def make(self, request: EngineRequest) -> "ProcessorChain":
        """Builds the request's chain. It may be called from any thread."""
        params = request.logits_params
        if params is None:
            return ProcessorChain(request, self.workers, [])
        processors: list[base.LogitsProcessor[Any]] = []
        constraints = None
        if params.constraints:
            constraints = GenerationConfigProcessors(request, params.constraints, self.model)
            processors += constraints.history_processors
        if params.logit_bias:
            processors.append(base.logit_bias(params.logit_bias, self.model.logits_size))
        if params.allowed_token_ids:
            processors.append(base.ConstantEdit(base.allow_only(params.allowed_token_ids, self.model.logits_size)))
        if params.bad_sequences:
            processors.append(BadSequences(params.bad_sequences))
        if params.bad_words and (vocabulary := self.vocabulary_of(request)):
            processors.append(BadWords(request, params.bad_words, vocabulary))
        if params.no_repeat_ngram_size:
            processors.append(NoRepeatNgrams(params.no_repeat_ngram_size, request.prompt_token_ids))
        if params.processors:
            processors.append(base.CustomProcessors(params.processors))
        return ProcessorChain(request, self.workers, processors, self._reply_processor(request, params), constraints)

    def _reply_processor(self, request: EngineRequest, params: LogitsParams) -> ReplyProcessor[Any] | None:
        if (
            request.detokenizer.reasoning
            and (vocabulary := self.vocabulary_of(request))
            and (params.grammar or params.thinking_token_budget is not None)
        ):
            return ReasoningProcessor(request, vocabulary, self.model.logits_size)
        if params.grammar:
            return GrammarProcessor(request, params.grammar, self.model.logits_size)
        return None


def _estimated_size(request: EngineRequest, params: LogitsParams) -> int:
    """Estimates the work of building a request's chain, as a number of ids to convert."""
    size = 2 * len(params.logit_bias) + len(params.allowed_token_ids)
    size += sum(map(len, params.bad_sequences)) + _SIZE_OF_A_SEQUENCE * len(params.bad_sequences)
    size += _SIZE_OF_A_CHARACTER * sum(map(len, params.bad_words))
    size += _SIZE_OF_A_SEQUENCE * sum(len(token_ids or ()) for token_ids in request.resumed_token_ids)
    if params.no_repeat_ngram_size or (params.constraints and params.constraints.reads_history):
        size += 4 * request.num_input_tokens
    return size


@dataclass(slots=True, eq=False)
class ChainState:
    """The state of a sequence in all its logits processors, after some tokens."""

    processor_states: list[Any]
    """The state of each logits processor, in the chain's order."""
    position: GrammarPosition | None = None
    """The sequence's position in the grammar, if one applies to the next token."""
    children: dict[int, "ChainState"] = field(default_factory=dict)
    """The states that have been tried for a draft or a beam, by their last token."""

    @property
    def is_ready(self) -> bool:
        """Whether the next mask and `is_complete` are at hand."""
        return self.position is None or self.position.status is not None

    @property
    def is_complete(self) -> bool:
        return self.position is not None and self.position.status is MatchStatus.COMPLETE


class ProcessorChain:
    """The logits processors of one request. The one that holds a grammar or a thinking budget comes last."""

    def __init__(
        self,
        request: EngineRequest,
        workers: GrammarWorkerPool,
        processors: list[base.LogitsProcessor[Any]],
        reply: ReplyProcessor[Any] | None = None,
        constraints: GenerationConfigProcessors | None = None,
    ) -> None:
        self._stopping = request.stopping
        self._workers = workers
        self._reply = reply
        self._processors = processors if reply is None else [*processors, reply]
        self._masks = reply.masks if reply else None
        self.session = self._masks.session if self._masks else None
        self.constraints = constraints
        start = self._state([processor.start for processor in self._processors])
        self.states = [start] * request.num_sequences
        """The state of each sequence. The decoding keeps this in step with their tokens."""
        if self._processors:
            self._replay(request)

    def _replay(self, request: EngineRequest) -> None:
        """Advances the states through the tokens that another replica has already generated."""
        for index, token_ids in enumerate(request.resumed_token_ids):
            for token_id in paced(token_ids or ()):
                self.states[index] = self._advance(self.states[index], token_id)

    def after(self, state: ChainState, token_id: int) -> ChainState:
        """Returns the state after one more token. It is kept, so a draft's mask is reused if the draft is accepted."""
        if not self._processors:
            return state
        if token_id not in state.children:
            state.children[token_id] = self._advance(state, token_id)
        return state.children[token_id]

    def _advance(self, state: ChainState, token_id: int) -> ChainState:
        return self._state(
            [
                processor.advance(processor_state, token_id)
                for processor, processor_state in zip(self._processors, state.processor_states, strict=True)
            ]
        )

    def _state(self, processor_states: list[Any]) -> ChainState:
        return ChainState(processor_states, self._reply.position(processor_states[-1]) if self._reply else None)

    def request_mask(self, index: int, state: ChainState) -> None:
        """Has a worker compute the state's mask, with the matcher of this sequence, unless that has been asked for."""
        if self.session is not None and state.position is not None and not state.position.is_requested:
            self._workers.submit(self.session, index, state.position)

    def request_first_masks(self) -> None:
        if self._masks is not None:
            for position in self._masks.starts:
                self._workers.submit(self._masks.session, 0, position)
            for index, state in enumerate(self.states):
                self.request_mask(index, state)

    @property
    def has_first_masks(self) -> bool:
        starts = self._masks.starts if self._masks else []
        return all(position.status is not None for position in starts) and all(state.is_ready for state in self.states)

    def edits(self, state: ChainState, token_ids: list[int], num_generated: int) -> Iterator[LogitsEdit]:
        """Yields the edits for the next token. It raises `RequestError` if the grammar has failed.

        With overlapped scheduling, `token_ids` lacks the last token, unless a logits processor reads it.
        """
        if self.constraints is not None:
            yield from self.constraints.edits(num_generated)
            if self.constraints.is_forced(num_generated):
                return
        if num_generated < self._stopping.min_tokens and self._stopping.token_ids:
            yield Ban(list(self._stopping.token_ids))
        for processor, processor_state in zip(self._processors, state.processor_states, strict=True):
            yield from processor.edits(processor_state, token_ids)

    def forced_tokens(self, index: int) -> list[int]:
        """Returns the tokens of the text with which the grammar says that this sequence must go on."""
        position = self.states[index].position
        return position.forced_ids if position else []

    def owes_answer(self, state: ChainState) -> bool:
        """Whether the model is still reasoning and has a grammar to meet. A stop token then ends only the reasoning."""
        return self._reply is not None and self._reply.owes_answer(state.processor_states[-1])

    def close(self) -> None:
        if self.session is not None:
            self._workers.release(self.session)
