"""What every way of decoding does: it applies logits processors, and computes the log-probs of prompts and outputs."""

import copy
from abc import ABC, abstractmethod

import numpy as np

from headrace.decoding import logprobs
from headrace.decoding.logits_processors.chain import ChainState, ProcessorChain
from headrace.decoding.stop_checker import StopChecker
from headrace.decoding.top_p_decay import TopPDecay
from headrace.protocol.output import EngineOutput, Finish, ScoreArrays
from headrace.protocol.request import SamplingParams
from headrace.scheduling.draft_tree import Path
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowSettings, SamplingMetadata, StepOutput
from headrace.text.vocabulary import Vocabulary


class Decoding(ABC):
    """Follows one request, from its arrival until all its sequences have finished.

    It only reads the sequences. Every change to them goes through the scheduler.
    """

    def __init__(
        self, request: RequestState, scheduler: Scheduler, processors: ProcessorChain, vocabulary: Vocabulary | None
    ) -> None:
        params = request.params
        self.request = request
        self.params = params
        self.scheduler = scheduler
        self.processors = processors
        first_checker = StopChecker(params, vocabulary)
        self.stop_checkers = [first_checker, *(copy.copy(first_checker) for _ in request.sequences[1:])]
        for stop_checker, output_token_ids in zip(self.stop_checkers, params.resumed_token_ids, strict=False):
            stop_checker.skip(output_token_ids or ())
        self._decays: list[TopPDecay] = []
        if params.sampling.top_p_decay < 1:
            self._decays = [TopPDecay(params) for _ in request.sequences]
        wanted = params.logprobs
        self.output_query = logprobs.output_query(params)
        self._prompt_query = logprobs.prompt_query(params)
        self.queries = [self.output_query] if self.output_query else []
        """What the kernels compute for each output that is sampled from."""
        self.reads_raw = wanted.logits
        self.reads_processed = False
        self.arrays: dict[str, np.ndarray] = {}
        """The arrays that go with the request's last output, by the names of the fields of `Result`."""
        self.unmasked: dict[Sequence, set[Path]] = {}
        """The nodes of each draft in flight whose masks came too late, so that what is sampled there means nothing."""
        self._routes: dict[int, np.ndarray] = {}
        self._owes_last_logits = wanted.context_logits
        is_scored = self.output_query or self._prompt_query or wanted.context_logits
        self._is_plain = request.is_plain and not params.stopping.min_tokens and not is_scored

    @property
    def is_waiting(self) -> bool:
        """Whether it needs a grammar worker's answer before it can go on. `resume` is then called as answers come."""
        return False

    def lacks_mask(self, sequence: Sequence) -> bool:
        """Whether the sequence's next token cannot be sampled yet, since a grammar worker has not answered."""
        return False

    def resume(self) -> list[EngineOutput]:
        return []

    def ask_for_draft_masks(self, scheduled: ScheduledSequence) -> bool:
        """Asks for the grammar's mask after each token of the draft, and returns whether it has done so."""
        if self.processors.session is None or self.processors.session.is_slow:
            return False
        index = scheduled.sequence.index
        states: dict[Path, ChainState] = {(): self.processors.states[index]}
        for path in scheduled.draft.nodes:
            states[path] = self.processors.after(states[path[:-1]], path[-1])
            self.processors.request_mask(index, states[path])
        return True

    def prepare(self, scheduled: ScheduledSequence, sampling: SamplingMetadata) -> None:
        """Adds what must be done around the sampler for this sequence's outputs. May raise `RequestError`."""
        if self._is_plain:
            return
        sequence = scheduled.sequence
        params = self.params
        if scheduled.num_scored and self._prompt_query:
            sampling.scores[self._prompt_query] += self._scored_outputs(scheduled)
        if params.logprobs.context_logits:
            sampling.raw += range(scheduled.first_output, scheduled.sampled_output)
        sampling.reads_routes |= params.logprobs.routed_experts
        if not scheduled.samples:
            return
        output_indices = range(scheduled.sampled_output, scheduled.sampled_output + 1 + len(scheduled.draft))
        for query in self.queries:
            sampling.scores[query] += output_indices
        if self.reads_raw or self._owes_last_logits:
            sampling.raw += output_indices
        if self.reads_processed:
            sampling.processed += output_indices
        if params.logprobs.hidden_states:
            sampling.hidden += output_indices
        if self._decays:
            assert sequence.row is not None
            prompt_length = len(params.prompt_token_ids)
            sampling.settings.append(
                RowSettings(sequence.row, self.sampling_of(sequence), prompt_length, sequence.index)
            )
        state = self.processors.states[sequence.index]
        # The pending tokens include the one that this step will sample.
        num_output_tokens = sequence.num_output_tokens + sequence.num_pending_tokens - 1
        edits = self.processors.edits(state, sequence.token_ids, num_output_tokens)
        sampling.edits += [(scheduled.sampled_output, edit) for edit in edits]
        if scheduled.draft and (params.logits_params or params.stopping.min_tokens):
            self._add_draft_edits(scheduled, sampling, num_output_tokens)

    def commit(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        """Takes this sequence's part of a step that has run."""
        if step_output.routes is not None and self.params.logprobs.routed_experts:
            own_tokens = slice(scheduled.first_token, scheduled.first_token + scheduled.num_tokens)
            routes_by_token = step_output.routes[:, own_tokens].swapaxes(0, 1).copy()
            self._routes |= dict(enumerate(routes_by_token, scheduled.start))
        outputs = []
        if scheduled.num_scored or self._owes_last_logits:
            outputs = self._score_prompt(scheduled, step_output)
        if not scheduled.samples:
            return outputs
        if error := step_output.errors.get(scheduled.sampled_output):
            return self.end(Finish("error", error=error))
        if not self.params.stopping.max_tokens:
            return outputs + self.end(Finish("length"))
        return outputs + self.advance(scheduled, step_output)

    @abstractmethod
    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        """Chooses the next tokens of a sequence that has sampled in this step."""

    def end(self, finish: Finish) -> list[EngineOutput]:
        """Finishes all sequences that are unfinished."""
        unfinished = self.request.unfinished
        for sequence in unfinished:
            self.scheduler.finish(sequence, finish)
        return [EngineOutput(self.params.id, sequence.index, [], finish) for sequence in unfinished]

    def final_arrays(self) -> dict[str, np.ndarray] | None:
        if self._routes:
            self.arrays["routed_experts"] = np.stack(list(self._routes.values()))
        return self.arrays or None

    def sampling_of(self, sequence: Sequence) -> SamplingParams:
        """Returns the settings for the sequence's next token, with top-p as it has decayed."""
        if not self._decays:
            return self.params.sampling
        return self._decays[sequence.index].sampling_after(sequence.token_ids)

    def check_finish(
        self, index: int, state: ChainState, stop_checker: StopChecker, token_ids: list[int], num_output_tokens: int
    ) -> Finish | None:
        """Says whether the sequence with this index ends at its newest token, which has led to the state.

        A grammar may yet end it here. The grammar is asked, and `with_grammar` adds its answer once that has come.
        """
        finish = stop_checker.check(token_ids, num_output_tokens)
        is_stop_token = finish is not None and isinstance(finish.stop_reason, int)
        if is_stop_token and self.processors.owes_answer(state):
            finish = Finish("length") if num_output_tokens >= self.params.stopping.max_tokens else None
        if state.position is not None and _grammar_decides(finish):
            self.processors.request_mask(index, state)
        return finish

    def score_arrays(self, step_output: StepOutput, output_index: int) -> ScoreArrays | None:
        """Returns the arrays that go with a token's log-probs, or None if the request wants none."""
        wanted = self.params.logprobs
        if not (wanted.logits or wanted.hidden_states):
            return None
        # These are copies, so that one row does not keep all rows of its step in memory.
        return ScoreArrays(
            step_output.raw[output_index].copy() if wanted.logits else None,
            step_output.hidden[output_index].copy() if wanted.hidden_states else None,
        )

    def _add_draft_edits(
        self, scheduled: ScheduledSequence, sampling: SamplingMetadata, num_output_tokens: int
    ) -> None:
        sequence = scheduled.sequence
        length = len(sequence.token_ids)
        token_ids = list(sequence.token_ids)
        states: dict[Path, ChainState] = {(): self.processors.states[sequence.index]}
        self.unmasked[sequence] = set()
        for output_index, path in enumerate(scheduled.draft.nodes, scheduled.sampled_output + 1):
            states[path] = self.processors.after(states[path[:-1]], path[-1])
            if not states[path].is_ready:
                self.unmasked[sequence].add(path)
                continue
            token_ids[length:] = path
            edits = self.processors.edits(states[path], token_ids, num_output_tokens + len(path))
            sampling.edits += [(output_index, edit) for edit in edits]

    def _scored_outputs(self, scheduled: ScheduledSequence) -> range:
        """Returns the outputs that give log-probs of the prompt. The logits at a position predict the next token."""
        num_skipped = max(self.params.logprobs.prompt_start - 1 - scheduled.first_scored, 0)
        return range(scheduled.first_output + num_skipped, scheduled.sampled_output)

    def _score_prompt(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        end = scheduled.sampled_output
        if self._owes_last_logits and scheduled.samples:
            end += 1
            self._owes_last_logits = False
        if end == scheduled.first_output:
            return []
        output = EngineOutput(self.params.id, scheduled.sequence.index, [])
        if query := self._prompt_query:
            output.prompt_scores = [step_output.scores[query][index] for index in self._scored_outputs(scheduled)]
        if self.params.logprobs.context_logits:
            output.context_logits = np.stack([step_output.raw[index] for index in range(scheduled.first_output, end)])
        return [output]


def _grammar_decides(finish: Finish | None) -> bool:
    return finish is None or finish.reason == "length"


def awaits_grammar(finish: Finish | None, state: ChainState) -> bool:
    """Whether a grammar worker has yet to say if the answer is complete."""
    return not state.is_ready and _grammar_decides(finish)


def with_grammar(finish: Finish | None, state: ChainState) -> Finish | None:
    """Returns how a sequence ends, once it is known whether its grammar is complete."""
    return Finish("stop") if state.is_complete and _grammar_decides(finish) else finish
