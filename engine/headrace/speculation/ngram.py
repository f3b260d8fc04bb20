"""Prompt lookup decoding. It proposes what followed the sequence's last tokens when they occurred before."""

import weakref

from headrace.scheduling.state import Sequence
from headrace.speculation.proposer import Branches, Proposer

_MATCH_LENGTHS = (8, 5, 3)


class NgramProposer(Proposer):
    is_cheap = True

    def __init__(self) -> None:
        # Each token is kept as one character, since `rfind` searches a string at the speed of memory.
        self._texts = weakref.WeakKeyDictionary[Sequence, str]()

    def _find(self, sequence: Sequence, length: int) -> int:
        """Returns where the last `length` tokens most recently occurred before, or -1."""
        text = self._texts.get(sequence, "")
        if len(text) < len(sequence.token_ids):
            text += "".join(map(chr, sequence.token_ids[len(text) :]))
            self._texts[sequence] = text
        return text.rfind(text[-length:], 0, -1)

    def would_draft(self, sequence: Sequence) -> bool:
        return self._find(sequence, _MATCH_LENGTHS[-1]) >= 0

    def is_sure(self, sequence: Sequence) -> bool:
        return self._find(sequence, _MATCH_LENGTHS[0]) >= 0

    def propose(self, sequence: Sequence, max_tokens: int) -> Branches:
        for length in _MATCH_LENGTHS:
            start = self._find(sequence, length)
            if start >= 0:
                # A longer match is surer, so it gets a longer draft.
                count = max_tokens if length == _MATCH_LENGTHS[0] else min(max_tokens, length)
                following = sequence.token_ids[start + length : start + length + count]
                # A match that runs into the sequence's end is a loop, so its tokens repeat.
                return [(following * count)[:count]]
        return []
