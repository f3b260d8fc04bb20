"""The ids that a sequence's next token must not be."""

import functools
from collections import abc, defaultdict

from headrace.core.protocol import Bans, Rendering
from headrace.scheduling.state import Sequence
from headrace.text.pieces import ByteStream, Pieces


class BanWatcher:
    """Follows one sequence. A token is banned if its bytes would complete a bad word, however that began."""

    def __init__(self, sequence: Sequence, pieces: Pieces | None) -> None:
        job = sequence.request.job
        self._sequence, self._stopping = sequence, job.stopping
        bans = job.bans or Bans()
        self._words = _BadWords(bans.strings, pieces, job.rendering) if pieces and bans.strings else None
        self._num_seen = len(job.prompt)
        # The last ids of runs, by the length and the ids of what precedes them.
        self._runs: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for run in bans.sequences:
            self._runs[len(run) - 1].setdefault(run[:-1], []).append(run[-1])

    def now(self) -> list[abc.Sequence[int]]:
        """For the token that is being planned."""
        sequence, banned = self._sequence, list[abc.Sequence[int]]()
        token_ids = sequence.token_ids
        if sequence.num_generated + sequence.num_pending <= self._stopping.min_tokens:
            banned.append(list(self._stopping.token_ids))
        for length, endings in self._runs.items():
            banned.append(endings.get(tuple(token_ids[-length:] if length else ()), []))
        if self._words is not None:
            banned += self._words.after(token_ids[self._num_seen :])
            self._num_seen = len(token_ids)
        return [ids for ids in banned if ids]


class _BadWords:
    def __init__(self, words: abc.Sequence[str], pieces: Pieces, rendering: Rendering) -> None:
        self._words = [word.encode() for word in words]
        self._index, self._stream = pieces.index, ByteStream(pieces, rendering)
        self._always = _holders(pieces, tuple(self._words))
        self._rests: set[bytes] = set()
        """What is missing of each word that the text has begun."""

    def after(self, new_ids: list[int]) -> list[abc.Sequence[int]]:
        for byte in b"".join(map(self._stream.step, new_ids)):
            self._rests = {rest[1:] for rest in (*self._rests, *self._words) if rest[0] == byte and len(rest) > 1}
        return [self._always, *map(self._index.starting_with, self._rests)]


@functools.lru_cache(maxsize=16)  # an application sends the same list every time
def _holders(pieces: Pieces, words: tuple[bytes, ...]) -> list[int]:
    return pieces.index.holding_any(words)
