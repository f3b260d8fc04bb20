"""Finds a tokenizer's control tokens, and tokenizes a rendered chat so that only the genuine ones become ids.

`escaping.py` puts a mark behind a character of each spelling that came from the client. A spelling with a mark in it
or right behind it is text, and any other is genuine.
"""

import functools
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

from headrace.text.formats import REASONING_FORMATS, TOOL_FORMATS
from headrace.text.pieces import Pieces
from headrace.text.tokenizer_info import TokenizerInfo
from headrace.text.tokenizing import TokenLimit, require_utf8, sharing_model

# A search holds the GIL, so a long text is searched in windows. No token is as long as their overlap.
_WINDOW = 2**16
_WINDOW_OVERLAP = 1024
# An added token without one of these characters is an ordinary word, even where a template spells it.
_FRAMING = re.compile(r"[<>\[\]|#◁▷\N{FULLWIDTH VERTICAL LINE}]")
_CONTROL_SHAPE = re.compile(
    r"<[|\N{FULLWIDTH VERTICAL LINE}].+>|[<\[](.*[\W_])?(think|thinking|tool|tools)([\W_].*)?[>\]]", re.IGNORECASE
)
_KNOWN_MARKERS = [marker for reasoning_format in REASONING_FORMATS.values() for marker in reasoning_format.markers]
_KNOWN_MARKERS += [marker for tool_format in TOOL_FORMATS.values() for marker in tool_format.markers]


def any_of(words: Iterable[str], or_beginnings: bool = False) -> str:
    """Returns a pattern for the longest of the words, in the shape of a trie, so that many words cost little."""
    tree: dict[str, Any] = {}
    for word in words:
        node = tree
        for character in word:
            node = node.setdefault(character, {})
        node[""] = {}

    def branches(node: Mapping[str, Any]) -> str:
        return "|".join(re.escape(character) + rest(child) for character, child in node.items() if character)

    def rest(node: Mapping[str, Any]) -> str:
        if node.keys() == {""}:
            return ""
        if or_beginnings or "" in node:
            return f"(?:{branches(node)})?"
        return branches(node) if len(node) == 1 else f"(?:{branches(node)})"

    return f"(?:{branches(tree) or '(?!)'})"


def find_all(pattern: re.Pattern[str], text: str, overlapped: bool = False) -> Iterator[re.Match[str]]:
    position = 0
    while position < len(text):
        window_end = position + _WINDOW
        match = pattern.search(text, position, window_end + _WINDOW_OVERLAP)
        if match is None or match.start() >= window_end:
            position = window_end
        else:
            yield match
            position = match.start() + 1 if overlapped else match.end()


class ControlTokens:
    """Holds the special added tokens, and the other added tokens that frame a chat."""

    def __init__(self, info: TokenizerInfo, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        frames = "\0".join([*info.chat_templates.values(), *info.processor_templates.values(), *_KNOWN_MARKERS])
        self.ids = {
            token.content: token_id for token_id, token in self._added.items() if self._is_control(token, info, frames)
        }
        """The id of each control token, by its spelling."""
        self._id_set = frozenset(self.ids.values())
        self._pattern = re.compile(any_of(self.ids))
        unknown = getattr(tokenizer.model, "unk_token", None) or info.special_tokens.get("unk_token", "<unk>")
        self._unknown_id = self.ids.get(unknown)

    def _is_control(self, token: AddedToken, info: TokenizerInfo, frames: str) -> bool:
        text = token.content
        if text.isspace() or (len(text) == 1 and self.tokenizer.model.token_to_id(text) is not None):
            return False  # Ordinary text has no other way to spell such a token.
        if token.special:
            return not info.split_special_tokens
        if text in (info.chat_control_tokens or ()) or _CONTROL_SHAPE.fullmatch(text):
            return True
        return bool(_FRAMING.search(text)) and any(map(str.isalpha, text)) and text in frames

    def are_spelled(self, token_ids: Sequence[int], text: str) -> bool:
        """Whether the text spells each control token among its ids. A normalizer can make one of other text."""
        found = Counter(filter(self._id_set.__contains__, token_ids))
        found.subtract(map(self.ids.__getitem__, self._spellings_in(text)))
        return all(count <= 0 for token_id, count in found.items() if token_id != self._unknown_id)

    def has_idle_marks(self, marked_text: str, mark: str, text: str) -> bool:
        """Whether `text` is the marked text without its marks, and none of those touches a spelling."""
        return marked_text.replace(mark, "") == text and self._split(marked_text, mark)[1::2] == self._spellings_in(
            text
        )

    def encode(self, marked_text: str, mark: str, limit: TokenLimit, name: str) -> list[int]:
        """Returns ids in which all but the genuine spellings are ordinary text."""
        aliased = self._aliased
        parts = self._split(marked_text, mark)
        parts[1::2] = [aliased.aliases[spelling] for spelling in parts[1::2]]
        text = "".join(part.replace(mark, "") for part in parts)
        require_utf8(text, name)
        text = limit.bounded_in_tokens(aliased.tokenizer, text, name)
        encoding = aliased.tokenizer.encode_batch([text], add_special_tokens=False)[0]
        token_ids = []
        for place, token_id in enumerate(encoding.ids):
            if token_id in aliased.original_ids:
                token_ids.append(aliased.original_ids[token_id])
            elif token_id in self._id_set and not self._stands_for_unknown_text(token_id, text, encoding, place):
                token_ids += self._spelled_out(self._added[token_id].content)
            else:
                token_ids.append(token_id)
        return token_ids

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """What the tokenizer puts around one word, it puts around any text."""
        sample = self.tokenizer.encode("a")
        places = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: places[0]], *token_ids, *sample.ids[places[-1] + 1 :]]

    def text_for_parsers(self, token_ids: list[int], pieces: Pieces) -> str:
        """Returns the text of the ids, in which only a control token's own id gives its spelling."""
        texts = []
        for is_control, run in itertools.groupby(token_ids, self._id_set.__contains__):
            text = pieces.text(list(run))
            texts.append(text if is_control else self._pattern.sub("\ufffd", text))
        return "".join(texts)

    def _spellings_in(self, text: str) -> list[str]:
        return [match[0] for match in find_all(self._pattern, text)]

    def _split(self, marked_text: str, mark: str) -> list[str]:
        """Returns the text in parts, of which every second one is a genuine spelling."""
        parts = []
        start = 0
        for match in find_all(self._pattern, marked_text):
            if not marked_text.startswith(mark, match.end()):
                parts += [marked_text[start : match.start()], match[0]]
                start = match.end()
        return [*parts, marked_text[start:]]

    def _stands_for_unknown_text(self, token_id: int, text: str, encoding: Encoding, place: int) -> bool:
        if token_id != self._unknown_id:
            return False
        start, end = encoding.token_to_chars(place) or (0, 0)
        normalizer = self.tokenizer.normalizer
        spelled = normalizer.normalize_str(text[start:end]) if normalizer else text[start:end]
        return self._added[token_id].content not in spelled

    def _spelled_out(self, text: str) -> list[int]:
        """Returns ordinary ids for a spelling that the tokenizer's model itself knows as a control token."""
        token_ids: list[int] = []
        for part in (text[:1], text[1:]):
            own = [token.id for token in self.tokenizer.model.tokenize(part)]
            is_control = len(part) > 1 and not self._id_set.isdisjoint(own)
            token_ids += self._spelled_out(part) if is_control else own
        return token_ids

    @functools.cached_property
    def _aliased(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self.tokenizer, self._id_set)


class _AliasedTokenizer:
    """Knows each control token only by a secret alias, so it reads the token's usual spelling as ordinary text."""

    def __init__(self, original: Tokenizer, control_ids: frozenset[int]) -> None:
        secret = secrets.randbits(64)
        self.tokenizer = sharing_model(original)
        self.tokenizer.encode_special_tokens = original.encode_special_tokens
        self.aliases: dict[str, str] = {}
        tokens = original.get_added_tokens_decoder()
        for token_id in control_ids:
            token = tokens[token_id]
            alias = f"\ue000{secret}{token_id}\ue001"
            # A normalized token is not matched everywhere if the normalizer changes it, and an alias has to be.
            is_stable = original.normalizer is None or original.normalizer.normalize_str(alias) == alias
            self.aliases[token.content] = alias
            tokens[token_id] = AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized and is_stable
            )
        self.tokenizer.add_tokens(list(tokens.values()))
        self.original_ids = {self.tokenizer.token_to_id(token.content): key for key, token in tokens.items()}
