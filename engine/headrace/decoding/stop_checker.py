"""Says where an answer ends. The engine decides this token by token, so counts never depend on timing."""

import bisect
import copy
from collections.abc import Iterable, Sequence

from headrace.api.chat_formats import Phase
from headrace.decoding.logits_processors.generation_config import forced_eos_id
from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest
from headrace.text.parsers.reasoning import ReasoningSplitter
from headrace.text.vocabulary import ByteStream, Vocabulary


class StopChecker:
    """Checks one sequence for stop tokens, stop strings, stop sequences and its length limit."""

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary | None) -> None:
        self._stopping = request.stopping
        self._forces_eos = forced_eos_id(request) is not None
        self._strings = _StopStrings(request, vocabulary) if vocabulary and request.stopping.strings else None
        self._sequences = _StopSequences(request.stopping.sequences)
        self.history_length = max(map(len, request.stopping.sequences), default=1)

    def __copy__(self) -> "StopChecker":
        """Makes an independent checker, for a sibling or a beam that branches."""
        twin = object.__new__(StopChecker)
        twin.__dict__.update(self.__dict__)
        twin._strings = copy.copy(self._strings)
        return twin

    def skip(self, output_token_ids: Iterable[int]) -> None:
        """Reads output tokens that are known not to end the sequence."""
        if self._strings is not None:
            for token_id in output_token_ids:
                self._strings.feed(token_id, may_match=False)

    def check(self, token_ids: list[int], num_output_tokens: int) -> Finish | None:
        """Takes the sequence, which has grown by one token. Its last `history_length` tokens are enough."""
        stopping = self._stopping
        token_id = token_ids[-1]
        may_match = num_output_tokens > stopping.words_after
        if token_id in stopping.token_ids:
            was_cut = self._forces_eos and num_output_tokens >= stopping.max_tokens
            return Finish("length" if was_cut else "stop", token_id)
        if self._strings is not None and (finish := self._strings.feed(token_id, may_match)):
            return finish
        if may_match and token_id in self._sequences.last_ids and self._sequences.match(token_ids):
            return Finish("stop")
        return Finish("length") if num_output_tokens >= stopping.max_tokens else None


class _StopSequences:
    """Keeps the runs of ids reversed and sorted, so that a single one has to be compared with a sequence's end."""

    def __init__(self, runs: Sequence[Sequence[int]]) -> None:
        self.last_ids = {run[-1] for run in runs}
        self._longest = max(map(len, runs), default=0)
        self._reversed: list[list[int]] = []
        for run in sorted(list(run[::-1]) for run in runs):
            # A run that ends with a shorter one never matches alone, and would hide that one from the search.
            if not self._reversed or not _starts_with(run, self._reversed[-1]):
                self._reversed.append(run)

    def match(self, token_ids: list[int]) -> bool:
        end = token_ids[: -self._longest - 1 : -1]
        index = bisect.bisect_right(self._reversed, end)
        return index > 0 and _starts_with(end, self._reversed[index - 1])


def _starts_with(token_ids: list[int], start: list[int]) -> bool:
    return token_ids[: len(start)] == start


class _StopStrings:
    """Matches on the answer's bytes, so neither the reasoning nor the way the text was tokenized matters."""

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary) -> None:
        detokenizer = request.detokenizer
        self._vocabulary = vocabulary
        self._stream = ByteStream(vocabulary, detokenizer)
        self._splitter = ReasoningSplitter(detokenizer.reasoning, detokenizer.phase) if detokenizer.reasoning else None
        strings = sorted((string.encode() for string in request.stopping.strings), key=len, reverse=True)
        self._longest = len(strings[0])
        self._by_last_byte: dict[int, tuple[bytes, ...]] = {}
        for string in strings:
            self._by_last_byte[string[-1]] = (*self._by_last_byte.get(string[-1], ()), string)
        self._keeps_stop_text = request.stopping.keep_stop_text
        self._hidden_ids = detokenizer.stop_string_ids
        close = detokenizer.reasoning.close if detokenizer.reasoning else None
        self._reasoning_stop = close if close in request.stopping.strings else None
        self._text = bytearray()
        self._hidden: tuple[tuple[int, int], ...] = ()
        """The start and the length of each special token in `_text` that the returned text leaves out."""
        self._num_hidden_earlier = 0
        """The bytes of the hidden tokens that lie too far back for a match to begin before their end."""

    def __copy__(self) -> "_StopStrings":
        twin = object.__new__(_StopStrings)
        twin.__dict__.update(self.__dict__)
        twin._stream = copy.copy(self._stream)
        twin._splitter = copy.copy(self._splitter)
        twin._text = self._text.copy()
        return twin

    def feed(self, token_id: int, may_match: bool) -> Finish | None:
        known = len(self._text)
        data = self._stream.step(token_id)
        splitter = self._splitter
        if splitter is not None:
            num_closed = splitter.num_closed
            _, data = splitter.feed(data)
            if may_match and self._reasoning_stop and splitter.num_closed > num_closed:
                return Finish("stop", self._reasoning_stop, self._shown(known))
        if token_id in self._hidden_ids and (splitter is None or splitter.phase is not Phase.REASONING):
            data = self._vocabulary.token_bytes(token_id, False)
            self._hidden += ((known, len(data)),)
            start, length = self._hidden[0]
            if start + length + self._longest < known:
                self._num_hidden_earlier += length
                self._hidden = self._hidden[1:]
        self._text += data
        return self._match(known) if may_match else None

    def _match(self, known: int) -> Finish | None:
        """Finds the stop string that ends first in the bytes after the `known` ones."""
        text = self._text
        for end, byte in enumerate(text[known:], known + 1):
            strings = self._by_last_byte.get(byte)
            if strings and text.endswith(strings, 0, end):
                longest = next(string for string in strings if text.endswith(string, 0, end))
                cut = end if self._keeps_stop_text else end - len(longest)
                return Finish("stop", longest.decode(), self._shown(cut))
        return None

    def _shown(self, position: int) -> int:
        """Says how many of the bytes before this position the returned text has."""
        num_hidden = sum(min(length, position - start) for start, length in self._hidden if start < position)
        return position - self._num_hidden_earlier - num_hidden
