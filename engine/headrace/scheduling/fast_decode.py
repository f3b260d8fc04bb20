"""The fast path for plain decodes, which are most of a large batch.

A sequence with no logits processors or drafts needs no message to the device, but for a new block now and then. Its
step only moves its counters, checks its new token for a stop, and passes its log-probs on. This module does that for
all such sequences in a few tight loops, without a `ScheduledSequence` or a `Decoding` call for each. It is only an
optimization: any step of such a sequence can take the general path, and gives the same token there.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from headrace.protocol.output import EngineOutput, Finish, SingleToken
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import NOT_FINITE, SamplingMetadata, StepOutput
from headrace_kernels import NO_TOKEN


def extend_fast_decode(sequence: Sequence, num_slots: int) -> None:
    """Sets how far a sequence may take the fast path, after a general step in which it samples or a new block.

    `num_slots` is the number of tokens that its blocks have room for.
    """
    params = sequence.request.params
    if not sequence.request.is_plain or params.num_sequences > 1:
        return
    prompt_length = len(params.prompt_token_ids)
    if sequence.length - prompt_length < params.stopping.min_tokens:
        sequence.fast_decode_until = 0
    else:
        # The last token takes the general path, so that the fast one need not count.
        sequence.fast_decode_until = min(num_slots, prompt_length + params.stopping.max_tokens - 2)


@dataclass(slots=True)
class FastDecodeResult:
    outputs: list[EngineOutput] = field(default_factory=list)
    """The single new tokens of the requests that go on."""
    verified: list[EngineOutput] = field(default_factory=list)
    """The new tokens of the requests that go on after a draft."""
    finished: list[tuple[RequestState, EngineOutput]] = field(default_factory=list)
    """The requests that have ended, each with its last output."""
    failed: list[tuple[RequestState, Exception]] = field(default_factory=list)
    """The requests whose stop check has raised."""


class FastDecodes:
    """The sequences of one step that take the fast path. They come first in the step, with one output each."""

    def __init__(self, sequences: list[Sequence]) -> None:
        """Schedules one token of each sequence."""
        self.sequences = sequences
        self.rows = cast(list[int], [sequence.row for sequence in sequences])
        self.starts: list[int] = []
        self._is_scored = False
        for sequence in sequences:
            self.starts.append(sequence.num_computed_tokens)
            sequence.num_computed_tokens += 1
            sequence.num_pending_tokens += 1
            sequence.steps_in_flight += 1
            if sequence.request.score_query is not None:
                self._is_scored = True

    def leave(self, leaving: list[Sequence]) -> None:
        """Hands these sequences over to the general path, with their tokens scheduled."""
        gone = set(leaving)
        stays = [sequence not in gone for sequence in self.sequences]
        self.sequences = list(itertools.compress(self.sequences, stays))
        self.rows = list(itertools.compress(self.rows, stays))
        self.starts = list(itertools.compress(self.starts, stays))

    def ask_for_scores(self, sampling: SamplingMetadata) -> None:
        if not self._is_scored:
            return
        first_output = 0
        for query, run in itertools.groupby([sequence.request.score_query for sequence in self.sequences]):
            end = first_output + len(list(run))
            if query is not None:
                sampling.scores[query] += range(first_output, end)
            first_output = end

    def retire(self, free: Callable[[Sequence], None]) -> None:
        """Notes that the step is no longer in flight, and frees the sequences that have finished meanwhile."""
        for sequence in self.sequences:
            sequence.num_pending_tokens -= 1
            sequence.steps_in_flight -= 1
            if sequence.finish is not None and not sequence.steps_in_flight:
                free(sequence)

    def commit(self, step_output: StepOutput, finish_sequence: Callable[[Sequence, Finish], None]) -> FastDecodeResult:
        """Appends the sampled tokens, and calls `finish_sequence` for each sequence that ends."""
        result = FastDecodeResult()
        outputs = result.outputs
        # An output of the fast path has at most one query, so its index finds its record.
        by_output: dict[int, bytes] = {}
        for own_records in step_output.scores.values():
            by_output |= own_records
        records = map(by_output.get, itertools.count()) if self._is_scored else itertools.repeat(None)
        for sequence, token_id, record in zip(self.sequences, step_output.sampled, records, strict=False):
            if sequence.finish is not None:
                continue  # With overlap, a sequence that has ended still had this token in flight.
            request = sequence.request
            params = request.params
            if token_id == NO_TOKEN:
                failure = Finish("error", error=NOT_FINITE)
                finish_sequence(sequence, failure)
                result.finished.append((request, EngineOutput(params.id, 0, [], failure)))
                continue
            sequence.token_ids.append(token_id)
            sequence.draft_result = None
            if request.checks_every_token or token_id in params.stopping.token_ids:
                try:
                    finish = request.check_stop(sequence.token_ids, sequence.num_output_tokens)
                except Exception as error:
                    result.failed.append((request, error))
                    continue
                if finish is not None:
                    finish_sequence(sequence, finish)
                    scores = None if record is None else [record]
                    result.finished.append((request, EngineOutput(params.id, 0, [token_id], finish, scores=scores)))
                    continue
            outputs.append(SingleToken(params.id, token_id, record))
        return result
