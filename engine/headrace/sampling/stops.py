"""Where an answer ends. The engine decides this token by token, so counts never depend on timing."""

import copy
from collections.abc import Iterable

from headrace.core.protocol import Ending, Job
from headrace.guides.scripted import forced_eos_id
from headrace.text.pieces import ByteStream, Pieces


class StopWatcher:
    """Follows one sequence. Stop strings match on bytes, so it does not matter how the text was tokenised."""

    def __init__(self, job: Job, pieces: Pieces | None) -> None:
        self._stopping = job.stopping
        self._forces_eos = forced_eos_id(job) is not None
        self._stream = ByteStream(pieces, job.rendering) if pieces and job.stopping.strings else None
        self._strings = [string.encode() for string in job.stopping.strings]
        self._text = bytearray()
        self._sequences: dict[int, list[list[int]]] = {}
        for run in job.stopping.sequences:
            self._sequences.setdefault(run[-1], []).append(list(run))

    def __copy__(self) -> "StopWatcher":
        """For a beam that branches."""
        twin = object.__new__(StopWatcher)
        twin.__dict__ = self.__dict__ | {"_stream": copy.copy(self._stream), "_text": self._text.copy()}
        return twin

    def skip(self, answer: Iterable[int]) -> None:
        """Tokens that are known not to end it."""
        if self._stream is not None:
            self._text += b"".join(map(self._stream.step, answer))

    def see(self, token_ids: list[int], num_generated: int) -> Ending | None:
        """`token_ids` is the whole sequence, which has grown by one."""
        stopping, token_id = self._stopping, token_ids[-1]
        may_match = num_generated > stopping.words_after
        if token_id in stopping.token_ids:
            was_cut = self._forces_eos and num_generated >= stopping.max_tokens
            return Ending("length" if was_cut else "stop", token_id)
        if self._stream is not None:
            known = len(self._text)
            self._text += self._stream.step(token_id)
            if may_match and (ending := self._match(known)):
                return ending
        if may_match and any(token_ids[-len(run) :] == run for run in self._sequences.get(token_id, ())):
            return Ending("stop")
        return Ending("length") if num_generated >= stopping.max_tokens else None

    def _match(self, known: int) -> Ending | None:
        """Of the strings that end in the new bytes, the one that ends first."""
        starts = ((self._text.find(string, max(0, known - len(string) + 1)), string) for string in self._strings)
        matches = [(start + len(string), start, string) for start, string in starts if start >= 0]
        if not matches:
            return None
        end, start, string = min(matches)
        return Ending("stop", string.decode(), end if self._stopping.keep_stop_text else start)
