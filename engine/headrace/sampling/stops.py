"""Where an answer ends. The engine decides this token by token, so counts never depend on timing."""

import copy
from collections.abc import Iterable

from headrace.core.protocol import Ending, Job
from headrace.guides.scripted import forced_eos_id
from headrace.text.pieces import ByteStream, Pieces
from headrace.text.reasoning import Phase, ReasoningSplitter


class StopWatcher:
    """Follows one sequence."""

    def __init__(self, job: Job, pieces: Pieces | None) -> None:
        self._stopping = job.stopping
        self._forces_eos = forced_eos_id(job) is not None
        self._strings = _StopStrings(job, pieces) if pieces and job.stopping.strings else None
        self._sequences: dict[int, list[list[int]]] = {}
        for run in job.stopping.sequences:
            self._sequences.setdefault(run[-1], []).append(list(run))

    def __copy__(self) -> "StopWatcher":
        """For a beam that branches."""
        twin = object.__new__(StopWatcher)
        twin.__dict__ = self.__dict__ | {"_strings": copy.copy(self._strings)}
        return twin

    def skip(self, answer: Iterable[int]) -> None:
        """Tokens that are known not to end it."""
        if self._strings is not None:
            for token_id in answer:
                self._strings.see(token_id, may_match=False)

    def see(self, token_ids: list[int], num_generated: int) -> Ending | None:
        """`token_ids` is the whole sequence, which has grown by one."""
        stopping, token_id = self._stopping, token_ids[-1]
        may_match = num_generated > stopping.words_after
        if token_id in stopping.token_ids:
            was_cut = self._forces_eos and num_generated >= stopping.max_tokens
            return Ending("length" if was_cut else "stop", token_id)
        if self._strings is not None and (ending := self._strings.see(token_id, may_match)):
            return ending
        if may_match and any(token_ids[-len(run) :] == run for run in self._sequences.get(token_id, ())):
            return Ending("stop")
        return Ending("length") if num_generated >= stopping.max_tokens else None


class _StopStrings:
    """Matches on the answer's bytes, so neither the reasoning nor the way the text was tokenised matters."""

    def __init__(self, job: Job, pieces: Pieces) -> None:
        rendering = job.rendering
        self._pieces = pieces
        self._stream = ByteStream(pieces, rendering)
        self._splitter = ReasoningSplitter(rendering.reasoning, rendering.phase) if rendering.reasoning else None
        self._strings = [string.encode() for string in job.stopping.strings]
        self._keeps_stop_text = job.stopping.keep_stop_text
        self._hidden_ids = rendering.stop_string_ids
        close = rendering.reasoning.close if rendering.reasoning else None
        self._reasoning_stop = close if close in job.stopping.strings else None
        self._text = bytearray()
        self._hidden: tuple[tuple[int, int], ...] = ()
        """The start and the length of each special token in `_text` that the returned text leaves out."""

    def __copy__(self) -> "_StopStrings":
        twin = object.__new__(_StopStrings)
        twin.__dict__ = self.__dict__ | {
            name: copy.copy(self.__dict__[name]) for name in ("_stream", "_splitter", "_text")
        }
        return twin

    def see(self, token_id: int, may_match: bool) -> Ending | None:
        known = len(self._text)
        data = self._stream.step(token_id)
        splitter = self._splitter
        if splitter is not None:
            num_closed = splitter.num_closed
            _, data = splitter.feed(data)
            if may_match and self._reasoning_stop and splitter.num_closed > num_closed:
                return Ending("stop", self._reasoning_stop, self._shown(known))
        if token_id in self._hidden_ids and (splitter is None or splitter.phase is not Phase.REASONING):
            data = self._pieces.of(token_id, False)
            self._hidden += ((known, len(data)),)
        self._text += data
        return self._match(known) if may_match else None

    def _match(self, known: int) -> Ending | None:
        """Of the strings that end in the new bytes, the one that ends first."""
        starts = ((self._text.find(string, max(0, known - len(string) + 1)), string) for string in self._strings)
        matches = [(start + len(string), start, string) for start, string in starts if start >= 0]
        if not matches:
            return None
        end, start, string = min(matches)
        return Ending("stop", string.decode(), self._shown(end if self._keeps_stop_text else start))

    def _shown(self, position: int) -> int:
        """How many of the bytes before this position the returned text has."""
        return position - sum(min(length, position - start) for start, length in self._hidden if start < position)
