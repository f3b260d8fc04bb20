"""Maps each token to the bytes that it stands for.

A tokenizer's own `decode` may rewrite earlier text when a token is added, which a stream cannot do. Bytes only
ever grow, so streamed and whole outputs agree, and the engine and a frontend count the same offsets.
"""

import functools
import json
import re

from tokenizers import Tokenizer

from headrace.protocol.request import DetokenizerParams
from headrace.text.vocabulary_index import VocabularyIndex

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level tokenizers spell visible Latin-1 bytes as themselves, and number the others from U+0100."""
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    visible = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return visible | {chr(0x100 + index): byte for index, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        decoder_types = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level = "ByteLevel" in decoder_types
        self._byte_fallback = "ByteFallback" in decoder_types
        added = tokenizer.get_added_tokens_decoder()
        self._special_texts = {token_id: token.content for token_id, token in added.items() if token.special}
        self.special_ids = set(self._special_texts)
        self._cache: dict[tuple[int, bool], bytes] = {}

    def token_bytes(self, token_id: int, starts_text: bool) -> bytes:
        """Returns a token's bytes. A token that starts the text may lack its leading space."""
        key = token_id, starts_text
        if key not in self._cache:
            self._cache[key] = self._decode_token(token_id, starts_text)
        return self._cache[key]

    def text(self, token_ids: list[int]) -> str:
        """Decodes the ids, without skipping special tokens."""
        return b"".join(self.token_bytes(token_id, False) for token_id in token_ids).decode(errors="replace")

    def encode(self, marker: str) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(marker, add_special_tokens=False).ids
        return token_ids

    def special_ids_in(self, *texts: str) -> frozenset[int]:
        """Returns the special tokens that these texts spell out."""
        joined = "\0".join(texts)
        return frozenset(token_id for token_id, text in self._special_texts.items() if text in joined)

    @functools.cached_property
    def index(self) -> VocabularyIndex:
        """An index of the tokens that are not special. It is built at its first use."""
        token_ids = set(range(self._tokenizer.get_vocab_size())) - self.special_ids
        return VocabularyIndex({token_id: self._decode_token(token_id, False) for token_id in token_ids})

    def _decode_token(self, token_id: int, starts_text: bool) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""  # A model's vocabulary is often padded past its tokenizer's.
        if self._byte_level:
            is_in_alphabet = all(letter in _ALPHABET for letter in token)
            return bytes(_ALPHABET[letter] for letter in token) if is_in_alphabet else token.encode()
        byte_token = _BYTE_TOKEN.fullmatch(token) if self._byte_fallback else None
        if byte_token:
            return bytes.fromhex(byte_token[1])
        decode = self._tokenizer.decoder.decode if self._tokenizer.decoder else " ".join
        # Decoders drop the space before a text's first word, so any other token is decoded after a word.
        text: str = decode([token]) if starts_text else decode(["a", token]).removeprefix(decode(["a"]))
        return text.encode()


class ByteStream:
    """Gives the bytes of one sequence, token by token, and skips the special tokens that the request does not want."""

    def __init__(self, vocabulary: Vocabulary, params: DetokenizerParams) -> None:
        self._vocabulary = vocabulary
        self._skipped_ids = vocabulary.special_ids - params.kept_ids if params.skip_special_tokens else set()
        self.starts_text = params.starts_text

    def step(self, token_id: int) -> bytes:
        if token_id in self._skipped_ids:
            return b""
        token_bytes = self._vocabulary.token_bytes(token_id, self.starts_text)
        self.starts_text = False
        return token_bytes
