"""Whisper's rules for where timestamps may come in a transcript."""

from collections.abc import Iterator

from headrace.decoding.logits_processors.base import LogitsProcessor
from headrace.protocol.model_info import TimestampRules
from headrace.scheduling.step import LogitsEdit, TextOrTimestamp


class Timestamps(LogitsProcessor[None]):
    """Each segment is a timestamp, some text and a later timestamp. The next one starts no earlier than that."""

    def __init__(self, rules: TimestampRules, transcript_start: int, vocab_size: int) -> None:
        self._rules = rules
        self._transcript_start = transcript_start
        self._vocab_size = vocab_size

    def edits(self, state: None, token_ids: list[int]) -> Iterator[LogitsEdit]:
        rules = self._rules
        zero = rules.no_timestamps_id + 1
        transcript = token_ids[self._transcript_start :]
        if not transcript:
            end = self._vocab_size if rules.max_initial_index is None else zero + rules.max_initial_index + 1
            yield TextOrTimestamp(range(0), range(zero, end))
            return
        text = range(rules.no_timestamps_id)
        latest = next((token_id for token_id in reversed(transcript) if token_id >= zero), zero - 1)
        if transcript[-1] < zero:
            yield TextOrTimestamp(text, range(latest + 1, self._vocab_size))
        elif len(transcript) == 1 or transcript[-2] >= zero:
            yield TextOrTimestamp(text, range(0))  # A segment has just been opened.
        else:
            # A segment has just been closed, so the transcript ends or another is opened.
            yield TextOrTimestamp(text[rules.eos_id :], range(latest, self._vocab_size))
