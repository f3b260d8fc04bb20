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
from headrace.guides.calls import JSON_LAYOUT, LarkWriter
from headrace.guides.simple import Guide
from headrace.scheduling.step import Edit, Mask
from headrace.text.formats import TOOL_FORMATS
from headrace.text.schemas import closed

_PADDING = r"/[ \n]{1,4}/?"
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

    @functools.cached_property
    def _special_ids(self) -> dict[str, int]:
        assert self._model.tokenizer is not None
        added = json.loads(self._model.tokenizer.serialised)["added_tokens"]
        return {token["content"]: token["id"] for token in added if self.tokenizer.is_special_token(token["id"])}

    def _compile(self, grammar: Grammar, starts_text: bool, resume: str, header: str, may_pad: bool) -> Any:
        from llguidance import LLMatcher

        try:
            # T5's model begins each word with a space, and the text leaves out the first.
            lead = _PADDING if may_pad else '" "?' if starts_text and self._drops_first_space else ""
            matcher = LLMatcher(self.tokenizer, self._source(grammar, resume, lead, header), log_level=0)
            matcher.compute_bitmask()  # some faults show only here
        except (ValueError, RecursionError) as error:
            raise _refusal(grammar, str(error)) from None
        if matcher.is_error():
            raise _refusal(grammar, matcher.get_error())
        return matcher

    def _source(self, grammar: Grammar, resume: str, lead: str, header: str) -> str:
        """The reply is `resume`, what the Lark expression `lead` allows, and then calls, or `header` and an answer."""
        answer = _answer_source(grammar.kind, grammar.text) if grammar.kind else ""
        if not (grammar.calls or resume or lead or header):
            return answer
        writer = LarkWriter(self._special_ids)
        choices = []
        others = []
        if answer:
            is_lark = not answer.lstrip().startswith("{")
            first, *others = [{"lark_grammar": answer}] if is_lark else json.loads(answer)["grammars"]
            others.insert(0, first | {"name": "answer"})
            choices.append(f"{writer.literal(header)} @answer")
        if grammar.calls:
            format = TOOL_FORMATS[grammar.calls.format]
            several = format.allows_several and bool(answer)
            choices.append(writer.calls(format, json.loads(grammar.calls.schemas), several))
        lark = writer.grammar(f"{writer.literal(resume)} {lead} ({' | '.join(choices)})")
        return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})


def _answer_source(kind: str, text: str) -> str:
    from llguidance import LLMatcher, grammar_from

    if kind == "json":
        return LLMatcher.grammar_from_json_schema(json.dumps(closed(json.loads(text))), defaults=JSON_LAYOUT)
    return grammar_from(kind, text)  # type: ignore[arg-type]


def _refusal(grammar: Grammar, cause: str) -> RequestError:
    answer = [f"structured_outputs has a {grammar.kind}"] if grammar.kind else []
    calls = ["tools has a schema"] if grammar.calls else []
    cause = " ".join(cause.split())[:_LONGEST_ERROR]
    return RequestError(f"{' or '.join(answer + calls)} that cannot be used: {cause}")


def common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(place for place in range(length) if first[place] != second[place])


class Matcher:
    """Follows the tokens that a grammar governs, and rolls back when it is shown tokens that differ from the last."""

    def __init__(
        self,
        job: Job,
        grammar: Grammar,
        compiler: GrammarCompiler,
        resume: str = "",
        header: str = "",
        may_pad: bool = False,
    ) -> None:
        """`resume` and `header` are those of a reasoning format. If the model `may_pad`, whitespace may come first."""
        self._matcher = compiler.compile(grammar, job.rendering.starts_text, resume, header, may_pad).deep_copy()
        self._grammar = grammar
        self._vocab_size = compiler.vocab_size
        self._eos_ids = compiler.tokenizer.eos_tokens
        self._stop_ids = list(job.stopping.token_ids)
        self._consumed: list[int] = []

    def follow(self, token_ids: list[int]) -> bool:
        """Returns whether the tokens fit the grammar. Those of a draft may not."""
        kept = common_length(token_ids, self._consumed)
        if kept < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - kept)
        fitting = self._matcher.validate_tokens(token_ids[kept:]) if kept < len(token_ids) else 0
        if fitting:
            self._matcher.consume_tokens(token_ids[kept : kept + fitting])
        self._consumed = token_ids[: kept + fitting]
        return len(self._consumed) == len(token_ids)

    def banned(self) -> np.ndarray:
        """A flag for each id that cannot come after the tokens last followed."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal(self._grammar, self._matcher.get_error())
        banned = np.unpackbits(~bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        banned[self._eos_ids] = True
        banned[self._stop_ids] = not self._matcher.is_accepting()
        return banned

    def is_complete(self, token_ids: list[int]) -> bool:
        """Nothing more could follow, so no step is spent on an EOS."""
        return self.follow(token_ids) and self._matcher.is_stopped() and not self._matcher.is_error()


class GrammarGuide(Guide):
    """Holds a grammar for a model that does not reason."""

    def __init__(self, job: Job, grammar: Grammar, compiler: GrammarCompiler) -> None:
        self._matcher = Matcher(job, grammar, compiler)
        self._starts_after = grammar.starts_after
        self._prompt_length = len(job.prompt)

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        governed = self._governed(token_ids)
        return [Mask(self._matcher.banned())] if governed is not None and self._matcher.follow(governed) else []

    def is_complete(self, token_ids: list[int]) -> bool:
        governed = self._governed(token_ids)
        return governed is not None and self._matcher.is_complete(governed)

    def _governed(self, token_ids: list[int]) -> list[int] | None:
        """The tokens that must fit the grammar, or None if it has not started."""
        answer = token_ids[self._prompt_length :]
        if self._starts_after is None:
            return answer
        return answer[answer.index(self._starts_after) + 1 :] if self._starts_after in answer else None
