"""The fast path for plain decodes with a head's draft, whose tokens stay on the device.

The head appends its guesses to the sequences' rows, and the step that verifies them follows with no wait. The host
sees a draft only afterwards, together with what was sampled. As with `fast_decode`, this is only an optimization: the
general path verifies the same draft with the same result.
"""

import itertools
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from headrace.protocol.output import EngineOutput, Finish
from headrace.scheduling.fast_decode import FastDecodeResult
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import NOT_FINITE
from headrace_kernels import NO_TOKEN


@dataclass(frozen=True, slots=True)
class Chains:
    """Drafts with one branch each, which the device is writing into the rows of their sequences."""

    sequences: list[Sequence]
    lengths: list[int]
    read: Callable[[], list[abc.Sequence[int]]]
    """Waits for the device, and returns each sequence's draft."""

    def select(self, is_selected: list[bool]) -> "Chains":
        return Chains(
            list(itertools.compress(self.sequences, is_selected)),
            list(itertools.compress(self.lengths, is_selected)),
            lambda: list(itertools.compress(self.read(), is_selected)),
        )


NO_CHAINS = Chains([], [], list)


class FastChains:
    """The sequences of one step that verify a chain on the fast path. They follow the step's fast decodes."""

    def __init__(self, chains: Chains) -> None:
        """Each sequence's last token must be scheduled already, and its blocks must have room for the draft."""
        self.sequences = chains.sequences
        self.lengths = chains.lengths
        self.rows = cast(list[int], [sequence.row for sequence in self.sequences])
        self.starts = [sequence.num_computed_tokens - 1 for sequence in self.sequences]
        self._read_drafts = chains.read
        self._fast_decode_until = [sequence.fast_decode_until for sequence in self.sequences]
        for sequence in self.sequences:
            sequence.is_verifying = True
            sequence.fast_decode_until = 0

    def retire(self, free: Callable[[Sequence], None]) -> None:
        """Notes that the step is no longer in flight, and frees the sequences that have finished meanwhile."""
        for sequence in self.sequences:
            sequence.is_verifying = False
            sequence.num_pending_tokens -= 1
            sequence.steps_in_flight -= 1
            if sequence.finish is not None:
                free(sequence)

    def commit(
        self, sampled: list[int], finish_sequence: Callable[[Sequence, Finish], None], result: FastDecodeResult
    ) -> None:
        """Appends the accepted tokens and the one after them. `sampled` starts with the first chain's outputs."""
        end = 0
        for sequence, draft, until in zip(self.sequences, self._read_drafts(), self._fast_decode_until, strict=True):
            first = last = end
            end += 1 + len(draft)
            if sequence.finish is not None:
                continue
            for token_id in draft:
                if token_id != sampled[last]:
                    break
                last += 1
            request = sequence.request
            output = EngineOutput(request.params.id, 0, sampled[first : last + 1])
            try:
                _append(sequence, output)
            except Exception as error:
                result.failed.append((request, error))
                continue
            num_accepted = min(last - first, len(output.token_ids))
            output.draft_counts = len(draft), num_accepted
            sequence.num_computed_tokens += num_accepted
            sequence.draft_result = None
            if output.finish is None:
                sequence.fast_decode_until = until
                result.verified.append(output)
            else:
                finish_sequence(sequence, output.finish)
                result.finished.append((request, output))


def _append(sequence: Sequence, output: EngineOutput) -> None:
    """Appends the output's tokens to the sequence. If one of them ends it, the output is cut off there."""
    request = sequence.request
    stopping = request.params.stopping
    token_ids = output.token_ids
    may_end = (
        request.checks_every_token
        or not stopping.token_ids.isdisjoint(token_ids)
        or sequence.num_output_tokens + len(token_ids) >= stopping.max_tokens
        or NO_TOKEN in token_ids
    )
    if not may_end:
        sequence.token_ids += token_ids
        return
    output.token_ids = []
    for token_id in token_ids:
        if token_id == NO_TOKEN:
            output.finish = Finish("error", error=NOT_FINITE)
            return
        sequence.token_ids.append(token_id)
        output.token_ids.append(token_id)
        output.finish = request.check_stop(sequence.token_ids, sequence.num_output_tokens)
        if output.finish is not None:
            return
