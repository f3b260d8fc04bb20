"""Structured output, through llguidance. It is imported only when a request needs it."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from headrace.core.model_info import ModelInfo
from headrace.core.protocol import Grammar, Job
from headrace.errors import RequestError
from headrace.guides.simple import Guide
from headrace.scheduling.step import Edit, Mask

# With free whitespace, a small model may pad for ever.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LONGEST_ERROR = 300
# llguidance does not know T5's decoder, but knows this way of spelling the same.
_SPACES = {
    "type": "Sequence",
    "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}],
}


class GrammarCompiler:
    """Slow, so it runs beside the step loop."""

    def __init__(self, model: ModelInfo) -> None:
        self._model, self.vocab_size = model, model.vocab_size
        self.compile = functools.lru_cache(maxsize=64)(self._compile)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        assert self._model.tokenizer is not None
        eos = self._model.eos_token_ids or None
        serialised = self._model.tokenizer.serialised
        if self._drops_first_space:
            serialised = json.dumps(json.loads(serialised) | {"decoder": _SPACES})
        # Either may know more ids than the other.
        size = max(self._model.vocab_size, Tokenizer.from_str(serialised).get_vocab_size())
        return LLTokenizer(serialised, n_vocab=size, eos_token=eos)

    @functools.cached_property
    def _drops_first_space(self) -> bool:
        assert self._model.tokenizer is not None
        return bool((json.loads(self._model.tokenizer.serialised).get("decoder") or {}).get("type") == "Metaspace")

    def _compile(self, kind: str, text: str, starts_text: bool) -> Any:
        from llguidance import LLMatcher, grammar_from

        try:
            if kind == "json":
                source = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_LAYOUT)
            else:
                source = grammar_from(kind, text)  # type: ignore[arg-type]
            if starts_text and self._drops_first_space:
                source = _after_a_space(source)
            matcher = LLMatcher(self.tokenizer, source, log_level=0)
            matcher.compute_bitmask()  # some faults show only here
        except (ValueError, RecursionError) as error:
            raise _refusal(kind, str(error)) from None
        if matcher.is_error():
            raise _refusal(kind, matcher.get_error())
        return matcher


def _after_a_space(source: str) -> str:
    """The model begins each word with a space, and the text leaves out the first."""
    first, *others = json.loads(source)["grammars"] if source.lstrip().startswith("{") else [{"lark_grammar": source}]
    return json.dumps({"grammars": [{"lark_grammar": 'start: " "? @answer'}, first | {"name": "answer"}, *others]})


def _refusal(kind: str, cause: str) -> RequestError:
    return RequestError(
        f"structured_outputs has a {kind} that cannot be used: {' '.join(cause.split())[:_LONGEST_ERROR]}"
    )


class GrammarGuide(Guide):
    """Keeps one matcher, and rolls it back when it is shown tokens that differ from the last."""

    def __init__(self, job: Job, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self._matcher = compiler.compile(grammar.kind, grammar.text, job.rendering.starts_text).deep_copy()
        self._kind, self._starts_after, self._prompt_length = grammar.kind, grammar.starts_after, len(job.prompt)
        self._vocab_size, self._eos_ids = compiler.vocab_size, compiler.tokenizer.eos_tokens
        self._stop_ids = list(job.stopping.token_ids)
        self._consumed: list[int] = []

    def _follow(self, token_ids: list[int]) -> bool:
        """False while the model still reasons, or if the tokens end in a draft that does not fit."""
        answer = token_ids[self._prompt_length :]
        if self._starts_after is not None:
            if self._starts_after not in answer:
                return False
            answer = answer[answer.index(self._starts_after) + 1 :]
        kept = min(len(answer), len(self._consumed))
        if answer[:kept] != self._consumed[:kept]:
            kept = next(place for place in range(kept) if answer[place] != self._consumed[place])
        if kept < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - kept)
        fitting = self._matcher.validate_tokens(answer[kept:]) if kept < len(answer) else 0
        if fitting:
            self._matcher.consume_tokens(answer[kept : kept + fitting])
        self._consumed = answer[: kept + fitting]
        return len(self._consumed) == len(answer)

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        if not self._follow(token_ids):
            return []
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._kind, self._matcher.get_error())
        banned = np.unpackbits(~bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        banned[self._eos_ids] = True
        banned[self._stop_ids] = not self._matcher.is_accepting()
        return [Mask(banned)]

    def is_complete(self, token_ids: list[int]) -> bool:
        """Nothing more could follow, so no step is spent on an EOS."""
        return self._follow(token_ids) and self._matcher.is_stopped() and not self._matcher.is_error()
