"""Beam search on forked block tables. Without a diversity rate, it chooses and stops as transformers does."""

import copy
import math
from dataclasses import dataclass, field

import numpy as np

from headrace.core.protocol import Beams, Delta, Ending
from headrace.decoding import scores
from headrace.decoding.decoding import NOT_FINITE, Decoding
from headrace.guides.guides import Guides
from headrace.result import TokenScores
from headrace.sampling.stops import StopWatcher
from headrace.scheduling.plan import Share
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState
from headrace.scheduling.step import Outcome
from headrace.text.pieces import Pieces


@dataclass(slots=True)
class _Beam:
    watcher: StopWatcher
    logprob: float
    answer: list[int] = field(default_factory=list)
    scores: list[TokenScores] = field(default_factory=list)
    parent: int = 0
    """The index of the sequence that it continues, and later of the one that it lives in."""
    ending: Ending | None = None


class BeamSearch(Decoding):
    def __init__(
        self, request: RequestState, scheduler: Scheduler, guides: list[Guides], pieces: Pieces | None, search: Beams
    ) -> None:
        super().__init__(request, scheduler, guides, pieces)
        self._search, self._width = search, self.job.num_sequences
        self.reads_raw = self.reads_processed = True
        # Best first. At the start all are the same, so only one counts.
        self._live = [_Beam(self.watchers[0], 0.0)]
        self._finished: list[_Beam] = []
        self._reports: dict[int, tuple[Outcome, int]] = {}
        self._preemptions = 0
        self._script = guides[0].script

    def advance(self, share: Share, outcome: Outcome) -> list[Delta]:
        """A step's budget may split the beams, so the choice waits for the last of them."""
        if self._preemptions != self.request.num_preemptions:
            self._reports, self._preemptions = {}, self.request.num_preemptions
        self._reports[share.sequence.index] = outcome, share.sampled_output
        if len(self._reports) < self._width:
            return []
        self._live = self._choose()
        self._reports = {}
        if not self._live and not self._finished:
            return self.end(Ending("error", error=NOT_FINITE))
        if not self._live or self._is_settled():
            return self.end(Ending("length"))
        self._move_in()
        return self._report(self._live, None) if self._search.report_every_step else []

    def end(self, ending: Ending) -> list[Delta]:
        if ending.reason == "error" or not self.job.stopping.max_tokens:
            return super().end(ending)
        super().end(ending)
        beams = self._finished + self._live if ending.reason == "abort" else self._finished
        return self._report(sorted(beams, key=self._score, reverse=True)[: self._width], ending)

    def _score(self, beam: _Beam) -> float:
        length = len(beam.answer) + (self._script.length_offset if self._script else 0)
        return float(beam.logprob * math.exp(-self._search.length_penalty * math.log(max(length, 1))))

    def _candidates(self) -> list[tuple[float, _Beam, int]]:
        count = self._width * max(2, 1 + min(len(self.job.stopping.token_ids), 8))
        ranked = []
        for rank, beam in enumerate(self._live):
            outcome, output = self._reports[beam.parent]
            raw, processed = (
                scores.tempered(rows[output], self.job.sampling) for rows in (outcome.raw, outcome.processed)
            )
            total = scores.log_total(raw)  # so a ban does not make the other tokens look likelier
            token_ids = scores.likeliest(processed, count).tolist()
            if self._script is not None and self._script.is_forced(len(beam.answer)):
                # As in transformers, a forced token costs a beam nothing, and no beam branches there.
                token_ids = token_ids[:1]
                total = float(processed.max())
            for token_id in token_ids:
                if np.isfinite(logprob := beam.logprob + float(processed[token_id]) - total):
                    ranked.append((logprob + rank * self._search.diversity_rate, logprob, beam, token_id))
        ranked.sort(key=lambda candidate: -candidate[0])
        return [candidate[1:] for candidate in ranked[:count]]

    def _choose(self) -> list[_Beam]:
        live: list[_Beam] = []
        for rank, (logprob, parent, token_id) in enumerate(self._candidates()):
            if len(live) == self._width:
                break
            earlier = self.request.sequences[parent.parent].token_ids
            beam = _Beam(copy.copy(parent.watcher), logprob, [*parent.answer, token_id], parent=parent.parent)
            beam.ending = self.ending_of(parent.parent, beam.watcher, [*earlier, token_id])
            if beam.ending is not None and rank >= self._width:
                continue
            if self.scores_tokens:
                beam.scores = [*parent.scores, self.score(*self._reports[parent.parent], earlier, token_id)]
            (live if beam.ending is None else self._finished).append(beam)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[: self._width]
        return sorted(live, key=lambda beam: -beam.logprob)

    def _is_settled(self) -> bool:
        if len(self._finished) < self._width:
            return False
        return self._search.early_stopping or self._score(self._live[0]) <= self._score(self._finished[-1])

    def _move_in(self) -> None:
        """A beam stays in its parent's sequence if it can. The others fork, and spare sequences follow the best."""
        sequences, homes = self.request.sequences, dict[int, _Beam]()
        homeless = [beam for beam in self._live if homes.setdefault(beam.parent, beam) is not beam]
        free = [index for index in range(self._width) if index not in homes]
        movers = dict(zip(free, [*homeless, *[self._live[0]] * self._width], strict=False))
        self.scheduler.residency.branch({sequences[index]: sequences[beam.parent] for index, beam in movers.items()})
        for index, beam in (homes | movers).items():
            sequences[index].token_ids.append(beam.answer[-1])
            sequences[index].last_token_is_stale = True
        for index, beam in zip(free, homeless, strict=False):
            beam.parent = index

    def _report(self, beams: list[_Beam], ending: Ending | None) -> list[Delta]:
        return [
            Delta(
                self.job.id,
                index,
                beam.answer,
                beam.ending or ending,
                scores=beam.scores or None,
                beam=(beam.logprob, self._score(beam)),
            )
            for index, beam in enumerate(beams)
        ]
