"""What every way of decoding does: guiding logits, scoring the prompt, and scoring new tokens."""

import copy
import dataclasses
from abc import ABC, abstractmethod

import numpy as np

from headrace.api.result import TokenScores
from headrace.decoding import logprobs
from headrace.decoding.logits_processors.chain import ChainState, ProcessorChain
from headrace.decoding.stop_checker import StopChecker
from headrace.decoding.top_p_decay import TopPDecay
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import SamplingParams
from headrace.scheduling.draft_tree import Path
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowSettings, StepInput, StepOutput
from headrace.text.vocabulary import Vocabulary
from headrace_kernels import NO_TOKEN

NOT_FINITE = "every token is banned, or the model gave NaN or infinite logits; in float16, try bfloat16"


class Decoding(ABC):
    """Of one request, from its arrival until all its sequences have finished."""

    def __init__(
        self, request: RequestState, scheduler: Scheduler, processors: ProcessorChain, vocabulary: Vocabulary | None
    ) -> None:
        self.request, self.job, self.scheduler = request, request.params, scheduler
        self.processors = processors
        self.watchers = [StopChecker(request.params, vocabulary)]
        self.watchers += [copy.copy(self.watchers[0]) for _ in request.sequences[1:]]
        self._decays = [TopPDecay(self.job) for _ in request.sequences] if self.job.sampling.top_p_decay < 1 else []
        for watcher, answer in zip(self.watchers, request.params.resumed_token_ids, strict=False):
            watcher.skip(answer or ())
        scoring = request.params.logprobs
        self.scores_tokens = scoring.top is not None
        self.reads_raw = self.scores_tokens and (scoring.mode == "raw" or scoring.logits)
        weighs_draft = request.params.draft is not None and request.params.draft.logits is not None
        self.reads_processed = weighs_draft or (self.scores_tokens and scoring.mode != "raw")
        self.arrays: dict[str, np.ndarray] = {}
        """For the last delta."""
        self._routes: dict[int, np.ndarray] = {}
        self._owes_last_logits = scoring.context_logits
        self.unmasked: dict[Sequence, set[Path]] = {}
        """The nodes of each draft in flight whose masks came too late, so that what is sampled there means nothing."""
        self._is_plain = request.params.is_plain and not request.params.stopping.min_tokens

    @property
    def is_waiting(self) -> bool:
        """Whether it needs a grammar worker's answer before it can go on. `resume` is then called as answers come."""
        return False

    def resume(self) -> list[EngineOutput]:
        return []

    def ask_for_draft(self, scheduled: ScheduledSequence) -> bool:
        """Asks for the grammar's mask after each token of the draft, and returns whether it has done so."""
        if self.processors.session is None or self.processors.session.is_slow:
            return False
        states: dict[Path, ChainState] = {(): self.processors.states[scheduled.sequence.index]}
        for path in scheduled.draft.nodes:
            states[path] = self.processors.after(states[path[:-1]], path[-1])
            self.processors.ask(scheduled.sequence.index, states[path])
        return True

    def prepare(self, scheduled: ScheduledSequence, step: StepInput) -> None:
        """Adds what the step must do for this share's outputs. May raise `RequestError`."""
        if self._is_plain and not scheduled.reads_hidden_states:
            return
        sequence, request = scheduled.sequence, self.job
        step.raw += range(scheduled.first_output, scheduled.sampled_output)
        step.reads_routes |= request.logprobs.routed_experts
        if not scheduled.samples:
            return
        outputs = range(scheduled.sampled_output, scheduled.sampled_output + 1 + len(scheduled.draft))
        if self.reads_raw or self._owes_last_logits:
            step.raw += outputs
        if self.reads_processed:
            step.processed += outputs
        if request.logprobs.hidden_states or scheduled.reads_hidden_states:
            step.hidden += outputs
        if request.sampling.top_p_decay < 1:
            assert sequence.row is not None
            sampling = self.sampling_of(sequence)
            step.settings.append(RowSettings(sequence.row, sampling, len(request.prompt_token_ids), sequence.index))
        state = self.processors.states[sequence.index]
        num_generated = sequence.num_output_tokens + sequence.num_pending_tokens - 1
        step.edits += [(outputs[0], edit) for edit in self.processors.edits(state, sequence.token_ids, num_generated)]
        if scheduled.draft:
            self._guide_draft(scheduled, step, num_generated)

    def _guide_draft(self, scheduled: ScheduledSequence, step: StepInput, num_generated: int) -> None:
        sequence = scheduled.sequence
        token_ids = sequence.token_ids
        length = len(token_ids)
        states: dict[Path, ChainState] = {(): self.processors.states[sequence.index]}
        self.unmasked[sequence] = set()
        try:
            for output, path in enumerate(scheduled.draft.nodes, scheduled.sampled_output + 1):
                states[path] = self.processors.after(states[path[:-1]], path[-1])
                if not states[path].is_known:
                    self.unmasked[sequence].add(path)
                    continue
                token_ids[length:] = path  # Lending the sequence's own list saves a copy of it for each node.
                edits = self.processors.edits(states[path], token_ids, num_generated + len(path))
                step.edits += [(output, edit) for edit in edits]
        finally:
            del token_ids[length:]

    def sampling_of(self, sequence: Sequence) -> SamplingParams:
        """The settings for the sequence's next token, with top-p as it has decayed."""
        return self._decays[sequence.index].sampling_after(sequence.token_ids) if self._decays else self.job.sampling

    def commit(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        if step_output.routes is not None and self.job.logprobs.routed_experts:
            own = (
                step_output.routes[:, scheduled.first_token : scheduled.first_token + scheduled.num_tokens]
                .swapaxes(0, 1)
                .copy()
            )
            self._routes |= dict(enumerate(own, scheduled.start))
        outputs = self._score_prompt(scheduled, step_output) if scheduled.num_scored or self._owes_last_logits else []
        if not scheduled.samples:
            return outputs
        if error := step_output.errors.get(scheduled.sampled_output):
            return self.end(Finish("error", error=error))
        if not self.job.stopping.max_tokens:
            return outputs + self.end(Finish("length"))
        return outputs + self.advance(scheduled, step_output)

    def final_arrays(self) -> dict[str, np.ndarray] | None:
        if self._routes:
            self.arrays["routed_experts"] = np.stack(list(self._routes.values()))
        return self.arrays or None

    def commit_coasting(self, sequence: Sequence, token_id: int) -> EngineOutput:
        if token_id == NO_TOKEN:
            return self.end(Finish("error", error=NOT_FINITE))[0]
        token_ids, sequence.draft_result = sequence.token_ids, None
        token_ids.append(token_id)
        if finish := self.watchers[0].see(token_ids, len(token_ids) - len(self.job.prompt_token_ids)):
            self.scheduler.finish(sequence, finish)
        return EngineOutput(self.job.id, 0, [token_id], finish, is_bare=finish is None)

    @abstractmethod
    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]: ...

    def end(self, finish: Finish) -> list[EngineOutput]:
        """Finishes all that is unfinished."""
        unfinished = self.request.unfinished
        for sequence in unfinished:
            self.scheduler.finish(sequence, finish)
        return [EngineOutput(self.job.id, sequence.index, [], finish) for sequence in unfinished]

    def ending_of(self, index: int, state: ChainState, watcher: StopChecker, token_ids: list[int]) -> Finish | None:
        """`token_ids` has grown by one since the watcher last saw it, and has led to the state.

        A grammar may yet end the answer here. It is asked, and `with_grammar` adds its word once `is_open` is false.
        """
        num_generated = len(token_ids) - len(self.job.prompt_token_ids)
        finish = watcher.see(token_ids, num_generated)
        if finish is not None and isinstance(finish.stop_reason, int) and self.processors.owes_answer(state):
            finish = Finish("length") if num_generated >= self.job.stopping.max_tokens else None
        if state.position is not None and _grammar_decides(finish):
            self.processors.ask(index, state)
        return finish

    def score(self, step_output: StepOutput, output: int, sequence: Sequence, token_id: int) -> TokenScores:
        """The token has not been appended to the sequence yet."""
        scoring, sampling = self.job.logprobs, self.job.sampling
        values = (
            step_output.raw[output]
            if scoring.mode == "raw"
            else logprobs.tempered(step_output.processed[output], sampling)
        )
        log_kept = None
        if scoring.mode == "normalized":
            sampling = self.sampling_of(sequence)
            whole = values
            values = logprobs.truncated(step_output.processed[output], sampling)
            log_kept = logprobs.log_total(values) - logprobs.log_total(whole)
        return dataclasses.replace(
            logprobs.score(values, token_id, scoring.top or 0, scoring),
            # Copies, so that one row does not keep a whole step's rows in memory.
            logits=step_output.raw[output].copy() if scoring.logits else None,
            hidden_state=step_output.hidden[output].copy() if scoring.hidden_states else None,
            log_kept=log_kept,
        )

    def _score_prompt(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        scoring, prompt = self.job.logprobs, self.job.prompt_token_ids
        first = scheduled.first_scored
        rows = [step_output.raw[output] for output in range(scheduled.first_output, scheduled.sampled_output)]
        engine_output = EngineOutput(self.job.id, scheduled.sequence.index, [])
        if scoring.prompt_top is not None:
            places = [(index, row) for index, row in enumerate(rows, first + 1) if index >= scoring.prompt_start]
            engine_output.prompt_scores = [
                logprobs.score(row, prompt[index], scoring.prompt_top, scoring) for index, row in places
            ]
        if self._owes_last_logits and scheduled.samples:
            rows.append(step_output.raw[scheduled.sampled_output])
            self._owes_last_logits = False
        if scoring.context_logits and rows:
            engine_output.context_logits = np.stack(rows)
        return [engine_output] if rows else []


def _grammar_decides(finish: Finish | None) -> bool:
    return finish is None or finish.reason == "length"


def is_open(finish: Finish | None, state: ChainState) -> bool:
    """Whether a grammar worker has yet to say if the answer is complete."""
    return not state.is_known and _grammar_decides(finish)


def with_grammar(finish: Finish | None, state: ChainState) -> Finish | None:
    return Finish("stop") if state.is_complete and _grammar_decides(finish) else finish
