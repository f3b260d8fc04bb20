"""Bans each token whose bytes would complete a bad word, however that word began."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from headrace.core.protocol import Job
from headrace.guides.simple import Guide
from headrace.scheduling.step import Ban, Edit
from headrace.text.pieces import Pieces


class BadWords(Guide):
    def __init__(self, job: Job, words: Iterable[str], pieces: Pieces) -> None:
        self._pieces, self._prompt_length = pieces, len(job.prompt)
        self._skipped = pieces.special_ids if job.rendering.skip_special_tokens else set()
        self._words = tuple(word.encode() for word in words)
        self._by_first_byte: dict[int, list[bytes]] = defaultdict(list)
        for word in self._words:
            self._by_first_byte[word[0]].append(word)
        self._longest = max(map(len, self._words))
        self._always = _holders(pieces, self._words)

    def edits(self, token_ids: list[int]) -> Iterable[Edit]:
        tail, index = b"", len(token_ids)
        while len(tail) < self._longest and index > self._prompt_length:
            index -= 1
            if token_ids[index] not in self._skipped:
                tail = self._pieces.of(token_ids[index], False) + tail
        rests = {
            word[len(tail) - start :]
            for start, byte in enumerate(tail)
            for word in self._by_first_byte.get(byte, ())
            if word.startswith(tail[start:])
        }
        lists = [self._always, *map(self._pieces.index.starting_with, rests - {b""})]
        return [Ban(banned) for banned in lists if banned]


@functools.lru_cache(maxsize=16)  # an application sends the same list every time
def _holders(pieces: Pieces, words: tuple[bytes, ...]) -> list[int]:
    return pieces.index.holding_any(words)
