"""Turns a sequence's token ids into its text."""

import bisect
import codecs

from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest
from headrace.text.parsers.reasoning import ReasoningSplitter
from headrace.text.vocabulary import ByteStream, Vocabulary

_NEVER_IN_TEXT = b"\xff"


class Detokenizer:
    """Detokenizes one sequence incrementally, into chunks of valid text that are never taken back.

    It holds back only an unfinished character, and text that may yet turn out to begin a stop string or a marker.
    """

    def __init__(self, request: EngineRequest, vocabulary: Vocabulary) -> None:
        params = request.detokenizer
        self._stream = ByteStream(vocabulary, params)
        self._splitter = ReasoningSplitter(params.reasoning, params.phase) if params.reasoning else None
        self._keep_stop_text = request.stopping.keep_stop_text
        self._end_id = request.stopping.end_id
        self._stop_strings = [] if self._keep_stop_text else sorted(_stop_strings(request, vocabulary))
        self._max_stop_bytes = max(map(len, self._stop_strings), default=0)
        self._first_bytes = {string[0] for string in self._stop_strings}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reasoning_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = b""
        self._num_released_bytes = 0
        self.reasoning = ""
        """The reasoning that the last call of `render` has left out of the text."""

    def render(self, token_ids: list[int], finish: Finish | None) -> str:
        """Takes the sequence's new tokens, and its finish if they are its last. Returns the new text."""
        stop_id = finish.stop_reason if finish else None
        if isinstance(stop_id, int) and (stop_id == self._end_id or not self._keep_stop_text):
            token_ids = token_ids[:-1]
        final = finish is not None
        data = b"".join(map(self._stream.step, token_ids))
        if self._splitter is not None:
            reasoning, data = self._splitter.feed(data, final)
            self.reasoning = self._reasoning_decoder.decode(reasoning, final)
        text = self._held + data
        if finish is None:
            num_safe = self._start_of_partial_match(text) if self._stop_strings else len(text)
        elif finish.text_bytes is None:
            num_safe = len(text)
        else:
            num_safe = finish.text_bytes - self._num_released_bytes
        self._held = text[num_safe:]
        self._num_released_bytes += num_safe
        return self._decoder.decode(text[:num_safe], final)

    def _start_of_partial_match(self, text: bytes) -> int:
        """Finds the longest end of the text that begins a stop string. Each byte that fails is released for good."""
        strings = self._stop_strings
        for start in range(max(0, len(text) - self._max_stop_bytes + 1), len(text)):
            if text[start] in self._first_bytes:
                end = text[start:]
                # In sorted order, the strings that begin with a text come right after it.
                index = bisect.bisect_right(strings, end)
                if index < len(strings) and strings[index].startswith(end):
                    return start
        return len(text)


def _stop_strings(request: EngineRequest, vocabulary: Vocabulary) -> list[bytes]:
    """Lists the stop strings, and each one as the text shows it when its special tokens are skipped."""
    strings = [string.encode() for string in request.stopping.strings]
    if not request.detokenizer.stop_string_ids:
        return strings
    for string in list(strings):
        shown = string
        for token_id in request.detokenizer.stop_string_ids:
            shown = shown.replace(vocabulary.token_bytes(token_id, False), b"")
        if shown != string:
            # All of the shown text may have come while a special token is still missing.
            strings.append(shown + _NEVER_IN_TEXT)
    return strings
