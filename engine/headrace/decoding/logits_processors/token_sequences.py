"""Bans each token that would complete a bad sequence of ids, or repeat an n-gram."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.base.gil import paced
from headrace.decoding.logits_processors.base import LogitsProcessor, bans, to_array
from headrace.decoding.logits_processors.suffixes import SuffixHasher, SuffixTable, symbols
from headrace.scheduling.step import Ban, LogitsEdit

_MODULUS = 2**64


class BadSequences(LogitsProcessor[None]):
    """Bans the last id of each sequence whose other ids have just come."""

    def __init__(self, sequences: Iterable[tuple[int, ...]]) -> None:
        sequences = list(sequences)
        self._always_banned = [sequence[0] for sequence in sequences if len(sequence) == 1]
        longer = [sequence for sequence in sequences if len(sequence) > 1]
        self._triggers = {sequence[-2] for sequence in longer}
        self._hasher = SuffixHasher(max(map(len, sequences), default=1) - 1)
        hashes = [self._hasher.hash(symbols(sequence[-2::-1])) for sequence in paced(longer)]
        self._table = SuffixTable(
            np.array(hashes, np.uint64), np.array([sequence[-1] for sequence in longer], np.int64)
        )

    def edits(self, state: None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        if self._always_banned:
            yield Ban(self._always_banned)
        if token_ids[-1] in self._triggers:
            tail = symbols(token_ids[: -self._hasher.max_length - 1 : -1])
            yield from bans(self._table.find(self._hasher.hash_suffixes(tail)))


@dataclass(slots=True)
class _Ngrams:
    """The output tokens, each with the hash of the tokens before it. States of different lengths share it."""

    hashes: np.ndarray
    token_ids: np.ndarray
    length: int = 0

    def extended(self, length: int, context: int, token_id: int) -> "_Ngrams":
        """Returns the first `length` entries and one more. It copies them only if they are full, or at a branch."""
        ngrams = self
        if length < self.length or length == len(self.hashes):
            capacity = length + length // 4 + 16
            ngrams = _Ngrams(np.empty(capacity, np.uint64), np.empty(capacity, np.int32))
            ngrams.hashes[:length] = self.hashes[:length]
            ngrams.token_ids[:length] = self.token_ids[:length]
        ngrams.hashes[length] = context
        ngrams.token_ids[length] = token_id
        ngrams.length = length + 1
        return ngrams


@dataclass(slots=True)
class _History:
    ngrams: _Ngrams
    length: int
    """The number of output tokens."""
    context: int
    """The hash of the last n - 1 tokens."""


class NoRepeatNgrams(LogitsProcessor[_History]):
    """Keeps a rolling hash of the last n - 1 tokens, so a token's cost depends on neither n nor the prompt."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._window = size - 1
        self._prompt = prompt
        self._base = secrets.randbits(64) | 3
        self._weight_of_leaving = pow(self._base, self._window, _MODULUS)
        token_ids = to_array(prompt, len(prompt), np.int64)
        contexts = self._contexts(token_ids)
        hashes = contexts[self._window : -1]
        following = token_ids[self._window :]
        _, distinct = np.unique(hashes * np.uint64(self._base) + symbols(following), return_index=True)
        self._in_prompt = SuffixTable(hashes[distinct], following[distinct])
        self.start = _History(_Ngrams(np.empty(0, np.uint64), np.empty(0, np.int32)), 0, int(contexts[-1]))

    def _contexts(self, token_ids: np.ndarray) -> np.ndarray:
        """Hashes the up to n - 1 tokens before each position, including the position after the last token."""
        powers = np.full(len(token_ids), self._base, np.uint64).cumprod()
        inverses = np.full(len(token_ids), pow(self._base, -1, _MODULUS), np.uint64).cumprod()
        prefixes = np.zeros(len(token_ids) + 1, np.uint64)
        prefixes[1:] = (symbols(token_ids) * inverses).cumsum() * powers
        leaving = prefixes[: max(len(prefixes) - self._window, 0)] * np.uint64(self._weight_of_leaving)
        prefixes[self._window :] -= leaving
        return prefixes

    def advance(self, state: _History, token_id: int) -> _History:
        ngrams = state.ngrams.extended(state.length, state.context, token_id)
        context = state.context * self._base + token_id + 1
        position = len(self._prompt) + state.length - self._window
        if position >= 0:
            is_in_prompt = position < len(self._prompt)
            leaving = self._prompt[position] if is_in_prompt else int(ngrams.token_ids[position - len(self._prompt)])
            context -= (leaving + 1) * self._weight_of_leaving
        return _History(ngrams, state.length + 1, context % _MODULUS)

    def edits(self, state: _History, token_ids: list[int]) -> Iterable[LogitsEdit]:
        context = np.array([state.context], np.uint64)
        in_output = state.ngrams.token_ids[: state.length][state.ngrams.hashes[: state.length] == context]
        return bans(self._in_prompt.find(context), in_output)
