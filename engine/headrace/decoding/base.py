"""What every way of decoding does: guiding logits, scoring the prompt, and scoring new tokens."""

import copy
import dataclasses
from abc import ABC, abstractmethod

import numpy as np

from headrace.api.result import TokenScores
from headrace.decoding import logprobs
from headrace.decoding.logits_processors.chain import Guides, GuideState
from headrace.decoding.stop_checker import StopWatcher
from headrace.decoding.top_p_decay import TopPDecay
from headrace.protocol.output import Delta, Ending
from headrace.protocol.request import Sampling
from headrace.scheduling.draft_tree import Path
from headrace.scheduling.plan import Share
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import Outcome, RowSettings, Step
from headrace.text.vocabulary import Pieces
from headrace_kernels import NO_TOKEN

NOT_FINITE = "every token is banned, or the model gave NaN or infinite logits; in float16, try bfloat16"


class Decoding(ABC):
    """Of one request, from its arrival until all its sequences have finished."""

    def __init__(self, request: RequestState, scheduler: Scheduler, guides: Guides, pieces: Pieces | None) -> None:
        self.request, self.job, self.scheduler = request, request.job, scheduler
        self.guides = guides
        self.watchers = [StopWatcher(request.job, pieces)]
        self.watchers += [copy.copy(self.watchers[0]) for _ in request.sequences[1:]]
        self._decays = [TopPDecay(self.job) for _ in request.sequences] if self.job.sampling.top_p_decay < 1 else []
        for watcher, answer in zip(self.watchers, request.job.answered, strict=False):
            watcher.skip(answer or ())
        scoring = request.job.scoring
        self.scores_tokens = scoring.top is not None
        self.reads_raw = self.scores_tokens and (scoring.mode == "raw" or scoring.logits)
        weighs_draft = request.job.draft is not None and request.job.draft.logits is not None
        self.reads_processed = weighs_draft or (self.scores_tokens and scoring.mode != "raw")
        self.arrays: dict[str, np.ndarray] = {}
        """For the last delta."""
        self._routes: dict[int, np.ndarray] = {}
        self._owes_last_logits = scoring.context_logits
        self.unmasked: dict[Sequence, set[Path]] = {}
        """The nodes of each draft in flight whose masks came too late, so that what is sampled there means nothing."""
        self._is_plain = request.job.is_plain and not request.job.stopping.min_tokens

    @property
    def is_waiting(self) -> bool:
        """Whether it needs a grammar worker's answer before it can go on. `resume` is then called as answers come."""
        return False

    def resume(self) -> list[Delta]:
        return []

    def ask_for_draft(self, share: Share) -> bool:
        """Asks for the grammar's mask after each token of the draft, and returns whether it has done so."""
        if self.guides.session is None or self.guides.session.is_slow:
            return False
        states: dict[Path, GuideState] = {(): self.guides.states[share.sequence.index]}
        for path in share.draft.nodes:
            states[path] = self.guides.after(states[path[:-1]], path[-1])
            self.guides.ask(share.sequence.index, states[path])
        return True

    def prepare(self, share: Share, step: Step) -> None:
        """Adds what the step must do for this share's outputs. May raise `RequestError`."""
        if self._is_plain and not share.reads_hidden_states:
            return
        sequence, job = share.sequence, self.job
        step.raw += range(share.first_output, share.sampled_output)
        step.reads_routes |= job.scoring.routed_experts
        if not share.samples:
            return
        outputs = range(share.sampled_output, share.sampled_output + 1 + len(share.draft))
        if self.reads_raw or self._owes_last_logits:
            step.raw += outputs
        if self.reads_processed:
            step.processed += outputs
        if job.scoring.hidden_states or share.reads_hidden_states:
            step.hidden += outputs
        if job.sampling.top_p_decay < 1:
            assert sequence.row is not None
            sampling = self.sampling_of(sequence)
            step.settings.append(RowSettings(sequence.row, sampling, len(job.prompt), sequence.index))
        state = self.guides.states[sequence.index]
        num_generated = sequence.num_generated + sequence.num_pending - 1
        step.edits += [(outputs[0], edit) for edit in self.guides.edits(state, sequence.token_ids, num_generated)]
        if share.draft:
            self._guide_draft(share, step, num_generated)

    def _guide_draft(self, share: Share, step: Step, num_generated: int) -> None:
        sequence = share.sequence
        token_ids = sequence.token_ids
        length = len(token_ids)
        states: dict[Path, GuideState] = {(): self.guides.states[sequence.index]}
        self.unmasked[sequence] = set()
        try:
            for output, path in enumerate(share.draft.nodes, share.sampled_output + 1):
                states[path] = self.guides.after(states[path[:-1]], path[-1])
                if not states[path].is_known:
                    self.unmasked[sequence].add(path)
                    continue
                token_ids[length:] = path  # Lending the sequence's own list saves a copy of it for each node.
                edits = self.guides.edits(states[path], token_ids, num_generated + len(path))
                step.edits += [(output, edit) for edit in edits]
        finally:
            del token_ids[length:]

    def sampling_of(self, sequence: Sequence) -> Sampling:
        """The settings for the sequence's next token, with top-p as it has decayed."""
        return self._decays[sequence.index].sampling_after(sequence.token_ids) if self._decays else self.job.sampling

    def commit(self, share: Share, outcome: Outcome) -> list[Delta]:
        if outcome.routes is not None and self.job.scoring.routed_experts:
            own = outcome.routes[:, share.first_token : share.first_token + share.count].swapaxes(0, 1).copy()
            self._routes |= dict(enumerate(own, share.start))
        deltas = self._score_prompt(share, outcome) if share.num_scored or self._owes_last_logits else []
        if not share.samples:
            return deltas
        if error := outcome.errors.get(share.sampled_output):
            return self.end(Ending("error", error=error))
        if not self.job.stopping.max_tokens:
            return deltas + self.end(Ending("length"))
        return deltas + self.advance(share, outcome)

    def final_arrays(self) -> dict[str, np.ndarray] | None:
        if self._routes:
            self.arrays["routed_experts"] = np.stack(list(self._routes.values()))
        return self.arrays or None

    def commit_coasting(self, sequence: Sequence, token_id: int) -> Delta:
        if token_id == NO_TOKEN:
            return self.end(Ending("error", error=NOT_FINITE))[0]
        token_ids, sequence.verdict = sequence.token_ids, None
        token_ids.append(token_id)
        if ending := self.watchers[0].see(token_ids, len(token_ids) - len(self.job.prompt)):
            self.scheduler.finish(sequence, ending)
        return Delta(self.job.id, 0, [token_id], ending, is_bare=ending is None)

    @abstractmethod
    def advance(self, share: Share, outcome: Outcome) -> list[Delta]: ...

    def end(self, ending: Ending) -> list[Delta]:
        """Finishes all that is unfinished."""
        unfinished = self.request.unfinished
        for sequence in unfinished:
            self.scheduler.finish(sequence, ending)
        return [Delta(self.job.id, sequence.index, [], ending) for sequence in unfinished]

    def ending_of(self, index: int, state: GuideState, watcher: StopWatcher, token_ids: list[int]) -> Ending | None:
        """`token_ids` has grown by one since the watcher last saw it, and has led to the state.

        A grammar may yet end the answer here. It is asked, and `with_grammar` adds its word once `is_open` is false.
        """
        num_generated = len(token_ids) - len(self.job.prompt)
        ending = watcher.see(token_ids, num_generated)
        if ending is not None and isinstance(ending.stop_reason, int) and self.guides.owes_answer(state):
            ending = Ending("length") if num_generated >= self.job.stopping.max_tokens else None
        if state.position is not None and _grammar_decides(ending):
            self.guides.ask(index, state)
        return ending

    def score(self, outcome: Outcome, output: int, sequence: Sequence, token_id: int) -> TokenScores:
        """The token has not been appended to the sequence yet."""
        scoring, sampling = self.job.scoring, self.job.sampling
        values = (
            outcome.raw[output] if scoring.mode == "raw" else logprobs.tempered(outcome.processed[output], sampling)
        )
        log_kept = None
        if scoring.mode == "normalized":
            sampling = self.sampling_of(sequence)
            whole = values
            values = logprobs.truncated(outcome.processed[output], sampling)
            log_kept = logprobs.log_total(values) - logprobs.log_total(whole)
        return dataclasses.replace(
            logprobs.score(values, token_id, scoring.top or 0, scoring),
            # Copies, so that one row does not keep a whole step's rows in memory.
            logits=outcome.raw[output].copy() if scoring.logits else None,
            hidden_state=outcome.hidden[output].copy() if scoring.hidden_states else None,
            log_kept=log_kept,
        )

    def _score_prompt(self, share: Share, outcome: Outcome) -> list[Delta]:
        scoring, prompt = self.job.scoring, self.job.prompt
        first = share.first_scored
        rows = [outcome.raw[output] for output in range(share.first_output, share.sampled_output)]
        delta = Delta(self.job.id, share.sequence.index, [])
        if scoring.prompt_top is not None:
            places = [(index, row) for index, row in enumerate(rows, first + 1) if index >= scoring.prompt_start]
            delta.prompt_scores = [
                logprobs.score(row, prompt[index], scoring.prompt_top, scoring) for index, row in places
            ]
        if self._owes_last_logits and share.samples:
            rows.append(outcome.raw[share.sampled_output])
            self._owes_last_logits = False
        if scoring.context_logits and rows:
            delta.context_logits = np.stack(rows)
        return [delta] if rows else []


def _grammar_decides(ending: Ending | None) -> bool:
    return ending is None or ending.reason == "length"


def is_open(ending: Ending | None, state: GuideState) -> bool:
    """Whether a grammar worker has yet to say if the answer is complete."""
    return not state.is_known and _grammar_decides(ending)


def with_grammar(ending: Ending | None, state: GuideState) -> Ending | None:
    return Ending("stop") if state.is_complete and _grammar_decides(ending) else ending
