"""Beam search on forked block tables. Without a diversity rate, it chooses and stops as transformers does."""

import copy
import itertools
import math
from dataclasses import dataclass

from headrace.decoding.base import Decoding, awaits_grammar, with_grammar
from headrace.decoding.logits_processors.chain import ChainState, ProcessorChain
from headrace.decoding.stop_checker import StopChecker
from headrace.protocol.output import EngineOutput, Finish, ScoreArrays
from headrace.protocol.request import BeamSearchParams
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState
from headrace.scheduling.step import NOT_FINITE, StepOutput
from headrace.text.vocabulary import Vocabulary
from headrace_kernels.scoring import CHOOSE_LIKELIEST, ScoreQuery, entries_of, header_of, with_one_chosen

_Scores = tuple[bytes, ScoreArrays | None]
"""The record of a token's log-probs, and the arrays that go with it."""


@dataclass(slots=True, eq=False, repr=False)
class _BeamTokens:
    """A beam's last token, and a link to those before it, so that a beam branches without copying them."""

    earlier: "_BeamTokens | None"
    token_id: int
    length: int
    scores: _Scores | None = None
    unrolled: tuple[list[int], list[_Scores]] | None = None
    """All its tokens and scores, if it has been reported in the last step."""

    def unroll(self) -> tuple[list[int], list[_Scores]]:
        links = []
        link: _BeamTokens | None = self
        while link is not None and link.unrolled is None:
            links.append(link)
            link = link.earlier
        links.reverse()
        token_ids, scored = link.unrolled if link and link.unrolled else ([], [])
        return token_ids + [link.token_id for link in links], scored + [link.scores for link in links if link.scores]


@dataclass(slots=True)
class _Beam:
    stop_checker: StopChecker
    state: ChainState
    logprob: float
    answer: _BeamTokens | None = None
    parent: int = 0
    """The index of the sequence that it continues, and later of the one that it lives in."""
    finish: Finish | None = None

    @property
    def length(self) -> int:
        return self.answer.length if self.answer else 0


class BeamSearch(Decoding):
    def __init__(
        self,
        request: RequestState,
        scheduler: Scheduler,
        processors: ProcessorChain,
        vocabulary: Vocabulary | None,
        search: BeamSearchParams,
    ) -> None:
        super().__init__(request, scheduler, processors, vocabulary)
        self._search = search
        self._width = self.params.num_sequences
        self._num_candidates = self._width * max(2, 1 + min(len(self.params.stopping.token_ids), 8))
        self._candidates_query = ScoreQuery(is_tempered=True, num_top=self._num_candidates)
        # Against the total of the raw logits, a ban does not make other tokens look likelier.
        self._total_query = self._candidates_query
        if self.params.changes_logits:
            self._total_query = ScoreQuery(reads_saved=True, is_tempered=True)
        if self.output_query is not None:
            self.output_query = self.output_query._replace(choice=CHOOSE_LIKELIEST, num_chosen=self._num_candidates)
        self.queries = list(dict.fromkeys(filter(None, [self._candidates_query, self._total_query, self.output_query])))
        # The best beam comes first. At the start all beams are the same, so only one counts.
        self._live = [_Beam(self.stop_checkers[0], processors.states[0], 0.0)]
        self._finished: list[_Beam] = []
        self._step_outputs: dict[int, tuple[StepOutput, int]] = {}
        self._preemptions = 0
        self._constraints = processors.constraints
        self._ranked: list[tuple[float, _Beam, int]] = []
        """The candidates of this step, from when all beams have been computed until the choice is made."""
        self._tried: list[_Beam] = []
        """The first of those candidates, as beams."""
        self._reported: list[_BeamTokens] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._tried)

    def resume(self) -> list[EngineOutput]:
        self._forget_if_preempted()
        return self._go_on() if self._tried else []

    def _forget_if_preempted(self) -> None:
        """A preempted request computes its beams again, and they then lead to the same candidates."""
        if self._preemptions != self.request.num_preemptions:
            self._preemptions = self.request.num_preemptions
            self._step_outputs = {}
            self._tried = []

    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        """A step's budget may split the beams, so the choice waits for the last of them."""
        self._forget_if_preempted()
        self._step_outputs[scheduled.sequence.index] = step_output, scheduled.sampled_output
        if len(self._step_outputs) < self._width:
            return []
        self._ranked = self._candidates()
        return self._go_on()

    def _go_on(self) -> list[EngineOutput]:
        if (chosen := self._choose()) is None:
            return []
        self._take(chosen)
        self._step_outputs = {}
        self._ranked = []
        self._tried = []
        if not self._live and not self._finished:
            return self.end(Finish("error", error=NOT_FINITE))
        if not self._live or self._is_settled():
            return self.end(Finish("length"))
        self._assign_sequences()
        return self._report(self._live, None) if self._search.report_every_step else []

    def end(self, finish: Finish) -> list[EngineOutput]:
        if finish.reason == "error" or not self.params.stopping.max_tokens:
            return super().end(finish)
        super().end(finish)
        beams = self._finished + self._live if finish.reason == "abort" else self._finished
        return self._report(sorted(beams, key=self._score, reverse=True)[: self._width], finish)

    def _score(self, beam: _Beam) -> float:
        length = beam.length + (self._constraints.length_offset if self._constraints else 0)
        return float(beam.logprob * math.exp(-self._search.length_penalty * math.log(max(length, 1))))

    def _candidates(self) -> list[tuple[float, _Beam, int]]:
        ranked = []
        for rank, beam in enumerate(self._live):
            step_output, output = self._step_outputs[beam.parent]
            record = step_output.scores[self._candidates_query][output]
            raw_record = step_output.scores[self._total_query][output]
            shift = header_of(record).log_total - header_of(raw_record).log_total
            entries = entries_of(record)
            if self._constraints is not None and self._constraints.is_forced(beam.length):
                # As in transformers, a forced token costs a beam nothing, and no beam branches there.
                entries = entries[:1]
                shift = -entries[0][1]
            for token_id, token_logprob, _ in entries:
                if math.isfinite(logprob := beam.logprob + token_logprob + shift):
                    ranked.append((logprob + rank * self._search.diversity_rate, logprob, beam, token_id))
        ranked.sort(key=lambda candidate: -candidate[0])
        return [candidate[1:] for candidate in ranked[: self._num_candidates]]

    def _choose(self) -> list[_Beam] | None:
        """Returns the candidates that live on or finish, or None until the grammar has said which are complete."""
        chosen = []
        num_live = 0
        is_decided = True
        for rank, candidate in enumerate(self._ranked):
            if num_live == self._width:
                break
            if rank == len(self._tried):
                self._tried.append(self._extend(*candidate))
            beam = self._tried[rank]
            is_decided &= not awaits_grammar(beam.finish, beam.state)
            beam.finish = with_grammar(beam.finish, beam.state)
            if beam.finish is None:
                num_live += 1
            if beam.finish is None or rank < self._width:
                chosen.append(beam)
        return chosen if is_decided else None

    def _extend(self, logprob: float, parent: _Beam, token_id: int) -> _Beam:
        answer = _BeamTokens(parent.answer, token_id, parent.length + 1)
        state = self.processors.after(parent.state, token_id)
        beam = _Beam(copy.copy(parent.stop_checker), state, logprob, answer, parent.parent)
        history = self.request.sequences[parent.parent].token_ids[-beam.stop_checker.history_length :]
        beam.finish = self.check_finish(parent.parent, state, beam.stop_checker, [*history, token_id], answer.length)
        return beam

    def _take(self, chosen: list[_Beam]) -> None:
        for beam in chosen:
            if self.output_query and beam.answer:
                beam.answer.scores = self._scores_of(self.output_query, beam.parent, beam.answer.token_id)
        self._finished += [beam for beam in chosen if beam.finish is not None]
        self._finished = sorted(self._finished, key=self._score, reverse=True)[: self._width]
        self._live = sorted((beam for beam in chosen if beam.finish is None), key=lambda beam: -beam.logprob)

    def _scores_of(self, query: ScoreQuery, parent: int, token_id: int) -> _Scores:
        """The kernels have scored all candidates of the parent, and this keeps the one that was taken."""
        step_output, output = self._step_outputs[parent]
        candidate_ids = [entry[0] for entry in entries_of(step_output.scores[self._candidates_query][output])]
        record = with_one_chosen(step_output.scores[query][output], len(candidate_ids), candidate_ids.index(token_id))
        return record, self.score_arrays(step_output, output)

    def _is_settled(self) -> bool:
        if len(self._finished) < self._width:
            return False
        return self._search.early_stopping or self._score(self._live[0]) <= self._score(self._finished[-1])

    def _assign_sequences(self) -> None:
        """A beam stays in its parent's sequence if it can. The others fork, and spare sequences follow the best."""
        sequences = self.request.sequences
        homes = dict[int, _Beam]()
        homeless = []
        for beam in self._live:
            if beam.parent in homes:
                homeless.append(beam)
            else:
                homes[beam.parent] = beam
        free = [index for index in range(self._width) if index not in homes]
        movers = dict(zip(free, itertools.chain(homeless, itertools.repeat(self._live[0])), strict=False))
        self.scheduler.fork({sequences[index]: sequences[beam.parent] for index, beam in movers.items()})
        for index, beam in (homes | movers).items():
            assert beam.answer is not None
            self.scheduler.append_token(sequences[index], beam.answer.token_id, is_on_device=False)
            self.processors.states[index] = beam.state
        for index, beam in zip(free, homeless, strict=False):
            beam.parent = index

    def _report(self, beams: list[_Beam], finish: Finish | None) -> list[EngineOutput]:
        unrolled = [beam.answer.unroll() if beam.answer else ([], []) for beam in beams]
        for answer in self._reported:
            answer.unrolled = None
        self._reported = []
        outputs = []
        for index, (beam, (token_ids, scored)) in enumerate(zip(beams, unrolled, strict=True)):
            if beam.answer is not None:
                beam.answer.unrolled = (token_ids, scored)
                self._reported.append(beam.answer)
            logprob_and_score = (beam.logprob, self._score(beam))
            outputs.append(
                EngineOutput(
                    self.params.id,
                    index,
                    token_ids,
                    beam.finish or finish,
                    scores=[record for record, _ in scored] or None,
                    score_arrays=[arrays for _, arrays in scored if arrays] or None,
                    beam_scores=logprob_and_score,
                )
            )
        return outputs
