"""Turns a client's grammar into an llguidance matcher. Only grammar workers import this."""

import functools
import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, gbnf_to_lark, grammar_from
from tokenizers import Tokenizer

from headrace.api.chat_formats import TOOL_FORMATS
from headrace.decoding.grammar_workers.wire import GrammarSpec, Variant
from headrace.decoding.logits_processors.tool_grammar import JSON_LAYOUT, LarkWriter
from headrace.text.parsers.schemas import close_schema

_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_PADDING = r"/[ \n]{1,4}/?"
# llguidance does not know T5's decoder, but knows this way of spelling the same.
_SPACE_DECODER = {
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
        config = json.loads(serialized)
        self._added_tokens = config["added_tokens"]
        self._drops_first_space = (config.get("decoder") or {}).get("type") == "Metaspace"
        if self._drops_first_space:
            self._serialized = json.dumps(config | {"decoder": _SPACE_DECODER})

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        """Raises `ValueError` if llguidance does not know this kind of tokenizer."""
        # Either the model or its tokenizer may know more ids than the other.
        size = max(self._vocab_size, Tokenizer.from_str(self._serialized).get_vocab_size())
        return LLTokenizer(self._serialized, n_vocab=size, eos_token=self._eos_ids or None)

    def compile(self, spec: GrammarSpec, variant: Variant) -> LLMatcher:
        """Raises `ValueError` if the grammar cannot be used."""
        matcher = LLMatcher(self.tokenizer, self._source(spec, variant), log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only here.
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _source(self, spec: GrammarSpec, variant: Variant) -> str:
        """Writes the grammar of a reply: `resume`, perhaps whitespace, and then calls, or `header` and an answer."""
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
        subgrammars = []
        if answer:
            subgrammars = _subgrammars(answer)
            choices.append(f"{writer.literal(variant.header)} @answer")
        if grammar.calls:
            format = TOOL_FORMATS[grammar.calls.format]
            allows_several = format.allows_several and bool(answer)
            choices.append(writer.calls(format, json.loads(grammar.calls.schemas), allows_several))
        lark = writer.grammar(f"{writer.literal(variant.resume)} {lead} ({' | '.join(choices)})")
        return json.dumps({"grammars": [{"lark_grammar": lark}, *subgrammars]})


def _subgrammars(source: str) -> list[dict[str, Any]]:
    """Lists the grammars in a source, and names the first so that another grammar can refer to it as `@answer`."""
    if not source.lstrip().startswith("{"):
        return [{"lark_grammar": source, "name": "answer"}]
    first, *subgrammars = json.loads(source)["grammars"]
    return [first | {"name": "answer"}, *subgrammars]


def _answer_source(kind: str, text: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(json.dumps(close_schema(json.loads(text))), defaults=JSON_LAYOUT)
    if kind == "grammar" and not gbnf_to_lark.is_lark_syntax(text):
        return LLMatcher.grammar_from_lark(_lark_from_gbnf(text))
    return grammar_from(kind, text)  # type: ignore[arg-type]


def _without_unicode_escape(escape: re.Match[str]) -> str:
    """llguidance's converter drops the leading zeros of a Unicode escape, which its Lark parser then refuses."""
    digits = escape[1] or escape[2]
    if digits is None:
        return escape[0]
    code_point = int(digits, 16)
    return f"\\x{code_point:02x}" if code_point < 0x80 else chr(code_point)


def _lark_from_gbnf(text: str) -> str:
    """Converts as llguidance does, except that a repetition of a repetition keeps its parentheses.

    llguidance's own converter writes `("a"+)?` as `"a"+?`, which its Lark parser then refuses.
    """
    try:
        rules = gbnf_to_lark.GrammarParser().parse(_GBNF_ESCAPE.sub(_without_unicode_escape, text))
        gbnf_to_lark.resolve(rules)
    except RecursionError:
        raise
    except Exception as error:  # The converter reports some faults as a plain `Exception`.
        raise ValueError(f"Failed to convert the grammar from GBNF to Lark: {error}") from None
    nodes: list[gbnf_to_lark.ASTNode] = list(rules.values())
    while nodes:
        node = nodes.pop()
        if isinstance(node, gbnf_to_lark.RepetitionNode) and isinstance(node.node, gbnf_to_lark.RepetitionNode):
            node.node = gbnf_to_lark.SequenceNode([node.node])  # A repeated sequence is written in parentheses.
        nodes += node.children()
    lines = [str(rule) for rule in sorted(rules.values(), key=lambda rule: rule.order)]
    return "\n".join(["%llguidance {}", *lines])
