"""Proposes tokens for the verifier: the client's draft, or else what followed the same tokens earlier."""

import weakref

from headrace.decoding.sampled import follows_draft
from headrace.scheduling.state import Sequence

_MATCH_LENGTHS = (8, 5, 3)
_FIRST_DRAFT = 3


class Drafting:
    def __init__(self, max_draft_tokens: int, free_tokens: int) -> None:
        """A step of `free_tokens` takes little longer than a step of one. 0 leaves only the clients' drafts."""
        self._longest, self._free_tokens = max_draft_tokens, free_tokens
        self._lookups = weakref.WeakKeyDictionary[Sequence, _Lookup]()

    def room(self, num_running: int) -> int:
        return max(self._free_tokens - num_running, 0)

    def propose(self, sequence: Sequence, most: int, room: int) -> list[int]:
        job = sequence.request.job
        # Beams have no one continuation, a step has one top-p for each row, and a processor may keep state.
        if job.beams or job.sampling.top_p_decay < 1 or (job.guidance and job.guidance.processors):
            return []
        if job.draft and follows_draft(sequence, job.draft) and sequence.num_generated < len(job.draft.token_ids):
            return job.draft.token_ids[sequence.num_generated :][:most]
        if not room or (job.draft and job.draft.ends_answer):
            return []
        if sequence not in self._lookups:
            self._lookups[sequence] = _Lookup()
        return self._lookups[sequence].propose(sequence, min(most, room, self._longest))


class _Lookup:
    """Drafts more after a success. After failures, it sits out twice as many chances each time."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which `rfind` searches at memory speed
        self._length, self._pause, self._paused = _FIRST_DRAFT, 0, 0

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        if sequence.last_verified is not None:
            (drafted, accepted), sequence.last_verified = sequence.last_verified, None
            self._length = max(self._length, 2 * drafted + 1) if accepted == drafted else max(accepted, _FIRST_DRAFT)
            self._pause = self._paused = 0 if accepted else min(2 * self._pause + 1, 15)
        text = self._text = self._text + "".join(map(chr, sequence.token_ids[len(self._text) :]))
        for length in _MATCH_LENGTHS:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                break
        else:
            return []
        if self._paused and length != _MATCH_LENGTHS[0]:
            self._paused -= 1
            return []
        count = min(most, max(self._length, length))
        following = sequence.token_ids[start + length : start + length + count]
        return (following * count)[:count]  # a match that runs into the end is a loop
