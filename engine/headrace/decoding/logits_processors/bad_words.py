"""Bans each token whose bytes would complete a bad word, however that word began."""

import functools
from collections.abc import Iterable

import numpy as np

from headrace.base.gil import paced
from headrace.decoding.logits_processors.base import LogitsProcessor, bans
from headrace.decoding.logits_processors.suffixes import SuffixHasher, SuffixTable, spans, symbols
from headrace.protocol.request import EngineRequest
from headrace.scheduling.step import LogitsEdit
from headrace.text.vocabulary import Vocabulary
from headrace.text.vocabulary_index import VocabularyIndex


class BadWords(LogitsProcessor[bytes]):
    """Bans words in the text. Its state is the last bytes of the output, in reverse order."""

    start = b""

    def __init__(self, request: EngineRequest, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._skipped_ids = vocabulary.special_ids if request.detokenizer.skip_special_tokens else set()
        self._table = _word_table(vocabulary.index, tuple(words))

    def advance(self, state: bytes, token_id: int) -> bytes:
        if token_id in self._skipped_ids:
            return state
        backward = self._vocabulary.token_bytes(token_id, False)[::-1] + state
        return backward[: self._table.hasher.max_length]

    def edits(self, state: bytes, token_ids: list[int]) -> Iterable[LogitsEdit]:
        return bans(self._table.always_banned, self._table.completing(state))


class _WordTable:
    """Splits each word, in every way, into a head that the output may end with and a rest that begins some tokens."""

    def __init__(self, index: VocabularyIndex, words: Iterable[str]) -> None:
        encoded = {word.encode() for word in paced(words)}
        self._index = index
        self.always_banned = index.containing_any(paced(encoded))
        """The tokens that hold a whole word, and so are always banned."""
        self.hasher = SuffixHasher(max(map(len, encoded)) - 1)
        self._last_bytes: set[int] = set()
        hashes = [np.empty(0, np.uint64)]
        span_indices = [np.empty(0, np.int32)]
        index_of_span: dict[tuple[int, int], int] = {}
        for word in paced(encoded):
            backward = symbols(np.frombuffer(word[::-1], np.uint8))
            splits = list(index.splits(word))
            self._last_bytes.update(word[length - 1] for length, _ in splits)
            hashes.append(np.array([self.hasher.hash(backward[-length:]) for length, _ in splits], np.uint64))
            span_indices.append(
                np.array([index_of_span.setdefault(span, len(index_of_span)) for _, span in splits], np.int32)
            )
        self._heads = SuffixTable(np.concatenate(hashes), np.concatenate(span_indices))
        self._spans = np.array(list(index_of_span), np.int64).reshape(-1, 2)

    def completing(self, backward: bytes) -> np.ndarray:
        """Returns the tokens that would complete a word that has begun in these bytes. Ids may repeat."""
        if not backward or backward[0] not in self._last_bytes:
            return self.always_banned[:0]
        found = self._heads.find(self.hasher.hash_suffixes(symbols(np.frombuffer(backward, np.uint8))))
        if not len(found):
            return self.always_banned[:0]
        starts, ends = self._spans[np.flatnonzero(np.bincount(found))].T
        token_ids: np.ndarray = self._index.token_ids[spans(starts, ends)]
        return token_ids


_word_table = functools.lru_cache(maxsize=16)(_WordTable)  # An application sends the same list every time.
