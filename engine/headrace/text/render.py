import codecs

from headrace.core.protocol import Ending, Job
from headrace.text.pieces import ByteStream, Pieces


class TextRenderer:
    """Turns one sequence's ids into pieces of valid text that are never taken back.

    It holds back only an unfinished character, and text that may yet turn out to begin a stop string.
    """

    def __init__(self, job: Job, pieces: Pieces) -> None:
        self._stream = ByteStream(pieces, job.rendering)
        self._keep_stop_text = job.stopping.keep_stop_text
        self._end_id = job.stopping.end_id
        self._cut_strings = [] if self._keep_stop_text else [string.encode() for string in job.stopping.strings]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = b""
        self._num_released = 0

    def render(self, token_ids: list[int], ending: Ending | None) -> str:
        stop_id = ending and ending.stop_reason
        if isinstance(stop_id, int) and (stop_id == self._end_id or not self._keep_stop_text):
            token_ids = token_ids[:-1]
        text = self._held + b"".join(map(self._stream.step, token_ids))
        if ending is None:
            safe = min((_partial_match(text, string) for string in self._cut_strings), default=len(text))
        else:
            safe = len(text) if ending.text_bytes is None else ending.text_bytes - self._num_released
        self._held = text[safe:]
        self._num_released += safe
        return self._decoder.decode(text[:safe], final=ending is not None)


def _partial_match(text: bytes, string: bytes) -> int:
    """Where the longest end of `text` that begins `string` starts."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)
