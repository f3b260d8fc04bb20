"""Turns a client's grammar into an llguidance matcher. Only grammar workers import this."""

import functools
import json

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from tokenizers import Tokenizer

from headrace.api.chat_formats import TOOL_FORMATS
from headrace.decoding.grammar_workers.wire import Spec, Variant
from headrace.decoding.logits_processors.tool_grammar import JSON_LAYOUT, LarkWriter
from headrace.text.parsers.schemas import closed

_PADDING = r"/[ \n]{1,4}/?"
# llguidance does not know T5's decoder, but knows this way of spelling the same.
_SPACES = {
    "type": "Sequence",
    "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}],
}
# The defaults suit a parser inside the step loop. A worker can afford wide objects and long enums, and the limit on
# Earley items for one mask, which is what stops an ambiguous grammar, stays as it is.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000, verbose_errors=False
)


class GrammarCompiler:
    def __init__(self, serialized: str, vocab_size: int, eos_ids: list[int]) -> None:
        self._serialized = serialized
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        described = json.loads(serialized)
        self._added_tokens = described["added_tokens"]
        self._drops_first_space = (described.get("decoder") or {}).get("type") == "Metaspace"
        if self._drops_first_space:
            self._serialized = json.dumps(described | {"decoder": _SPACES})

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        """Raises `ValueError` if llguidance does not know this kind of tokenizer."""
        # Either the model or its tokenizer may know more ids than the other.
        size = max(self._vocab_size, Tokenizer.from_str(self._serialized).get_vocab_size())
        return LLTokenizer(self._serialized, n_vocab=size, eos_token=self._eos_ids or None)

    def compile(self, spec: Spec, variant: Variant) -> LLMatcher:
        """Raises `ValueError` if the grammar cannot be used."""
        matcher = LLMatcher(self.tokenizer, self._source(spec, variant), log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only here.
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _source(self, spec: Spec, variant: Variant) -> str:
        """The reply is `resume`, perhaps some whitespace, and then calls, or `header` and an answer."""
        grammar = spec.grammar
        lead = ""
        if variant.may_pad:
            lead = _PADDING
        elif spec.starts_text and self._drops_first_space:
            lead = '" "?'  # T5's model begins each word with a space, and the text leaves out the first.
        answer = _answer_source(grammar.kind, grammar.text) if grammar.kind else ""
        if not (grammar.calls or variant.resume or lead or variant.header):
            return answer
        special = (token for token in self._added_tokens if self.tokenizer.is_special_token(token["id"]))
        writer = LarkWriter({token["content"]: token["id"] for token in special})
        choices = []
        others = []
        if answer:
            is_lark = not answer.lstrip().startswith("{")
            first, *others = [{"lark_grammar": answer}] if is_lark else json.loads(answer)["grammars"]
            others.insert(0, first | {"name": "answer"})
            choices.append(f"{writer.literal(variant.header)} @answer")
        if grammar.calls:
            format = TOOL_FORMATS[grammar.calls.format]
            several = format.allows_several and bool(answer)
            choices.append(writer.calls(format, json.loads(grammar.calls.schemas), several))
        lark = writer.grammar(f"{writer.literal(variant.resume)} {lead} ({' | '.join(choices)})")
        return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})


def _answer_source(kind: str, text: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(json.dumps(closed(json.loads(text))), defaults=JSON_LAYOUT)
    return grammar_from(kind, text)  # type: ignore[arg-type]
