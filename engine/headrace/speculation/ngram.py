"""Prompt lookup: what followed the sequence's last tokens when they came before."""

import weakref

from headrace.scheduling.state import Sequence
from headrace.speculation.proposer import Branches, Proposer

_MATCH_LENGTHS = (8, 5, 3)


class NgramProposer(Proposer):
    is_cheap = True

    def __init__(self) -> None:
        # A character for each token, which `rfind` searches at memory speed.
        self._texts = weakref.WeakKeyDictionary[Sequence, str]()

    def _find(self, sequence: Sequence, length: int) -> int:
        text = self._texts.get(sequence, "")
        if len(text) < len(sequence.token_ids):
            text = self._texts[sequence] = text + "".join(map(chr, sequence.token_ids[len(text) :]))
        return text.rfind(text[-length:], 0, -1)

    def would_draft(self, sequence: Sequence) -> bool:
        return self._find(sequence, _MATCH_LENGTHS[-1]) >= 0

    def is_sure(self, sequence: Sequence) -> bool:
        return self._find(sequence, _MATCH_LENGTHS[0]) >= 0

    def propose(self, sequence: Sequence, most: int) -> Branches:
        for length in _MATCH_LENGTHS:
            if (start := self._find(sequence, length)) >= 0:
                count = most if length == _MATCH_LENGTHS[0] else min(most, length)  # a longer match is surer
                following = sequence.token_ids[start + length : start + length + count]
                return [(following * count)[:count]]  # a match that runs into the end is a loop
        return []
