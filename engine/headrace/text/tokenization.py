"""Tokenizes text at a cost that the limit on tokens bounds, however long the text is."""

from tokenizers import Tokenizer

from headrace.base.errors import RequestError
from headrace.base.messages import show

_SLICE_CHARACTERS = 2**14
# A cut through a word or an added token makes fewer extra tokens than this.
_TOKENS_PER_CUT = 128


def max_characters(max_tokens: int) -> int:
    """Returns the length of the longest text to tokenize. Real text has about 4 characters for each token."""
    return min(128 * max_tokens, max(2**23, 16 * max_tokens))


def require_utf8(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid UTF-8: it has {show(text[error.start])} at {error.start}") from None


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call releases the GIL, so outputs keep streaming meanwhile.
    token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return token_ids


def without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer with the same pipeline and no added tokens. The vocabulary is shared, so this is quick."""
    bare = Tokenizer(tokenizer.model)
    if tokenizer.normalizer is not None:
        bare.normalizer = tokenizer.normalizer
    if tokenizer.pre_tokenizer is not None:
        bare.pre_tokenizer = tokenizer.pre_tokenizer
    if tokenizer.post_processor is not None:
        bare.post_processor = tokenizer.post_processor
    return bare


class TokenLimit:
    """Refuses a text that is clearly past a number of tokens, or cuts it to little more than that number."""

    def __init__(self, max_tokens: int, reason: str = "", truncation_side: str | None = None) -> None:
        """`reason` tells the client where the limit comes from. Without a `truncation_side`, long text is refused."""
        self.max_tokens = max_tokens
        self._reason = reason
        self._side = truncation_side

    def bounded(self, tokenizer: Tokenizer, text: str, name: str) -> str:
        """Returns the text that is worth tokenizing. The caller still checks or truncates the exact ids."""
        limit = max_characters(self.max_tokens)
        if len(text) > limit and self._side is None:
            raise RequestError(
                f"{name} has {len(text)} characters; the limit is {self.max_tokens} tokens, "
                f"in at most {limit} characters"
            )
        text = self.within_characters(text)
        require_utf8(text, name)
        return self.bounded_in_tokens(tokenizer, text, name)

    def within_characters(self, text: str) -> str:
        return self._truncated(text, max_characters(self.max_tokens))

    def bounded_in_tokens(self, tokenizer: Tokenizer, text: str, name: str) -> str:
        length = self._length_past_limit(tokenizer, text)
        if length is None:
            return text
        if self._side is None:
            raise self.refusal(name, f"more than {self.max_tokens}")
        return self._truncated(text, length)

    def refusal(self, name: str, count: int | str) -> RequestError:
        return RequestError(f"{name} has {count} tokens; the limit is {self.max_tokens} ({self._reason})")

    def _truncated(self, text: str, length: int) -> str:
        return text[-length:] if self._side == "left" else text[:length]

    def _length_past_limit(self, tokenizer: Tokenizer, text: str) -> int | None:
        """Returns a number of characters that surely hold too many tokens, or None if the text may fit."""
        if len(text) <= self.max_tokens:
            return None  # A character has only a few tokens, so tokenizing all of such a text is cheap enough.
        counts: dict[str, int] = {}
        total = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            start = len(text) - end if self._side == "left" else end - _SLICE_CHARACTERS
            chunk = text[start : start + _SLICE_CHARACTERS]
            if chunk not in counts:
                counts[chunk] = len(encode(tokenizer, chunk))
            total += max(0, counts[chunk] - _TOKENS_PER_CUT)
            if total > self.max_tokens:
                return end
        return None
