"""What every way of decoding does: guiding logits, scoring the prompt, and scoring new tokens."""

import dataclasses
from abc import ABC, abstractmethod

import numpy as np

from headrace.core.protocol import Delta, Ending
from headrace.decoding import scores
from headrace.guides.guides import Guides
from headrace.result import TokenScores
from headrace.sampling.stops import StopWatcher
from headrace.scheduling.plan import Share
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import Outcome, RowSettings, Step
from headrace.text.pieces import Pieces
from headrace_kernels import NO_TOKEN

NOT_FINITE = "every token is banned, or the model gave NaN or infinite logits; in float16, try bfloat16"


class Decoding(ABC):
    """Of one request, from its arrival until all its sequences have finished."""

    def __init__(
        self, request: RequestState, scheduler: Scheduler, guides: list[Guides], pieces: Pieces | None
    ) -> None:
        self.request, self.job, self.scheduler = request, request.job, scheduler
        self.guides = guides
        self.watchers = [StopWatcher(request.job, pieces) for _ in guides]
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
        self._is_plain = request.job.is_plain and not request.job.stopping.min_tokens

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
            sampling = scores.sampling_after(job.sampling, sequence.token_ids[len(job.prompt) :])
            step.settings.append(RowSettings(sequence.row, sampling, len(job.prompt), sequence.index))
        guides, num_generated = self.guides[sequence.index], sequence.num_generated + sequence.num_pending - 1
        for output, path in zip(outputs, ((), *share.draft.nodes), strict=True):
            token_ids = [*sequence.token_ids, *path] if path else sequence.token_ids
            step.edits += [(output, edit) for edit in guides.edits(token_ids, num_generated + len(path))]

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

    def ending_of(self, index: int, watcher: StopWatcher, token_ids: list[int]) -> Ending | None:
        """`token_ids` has grown by one since the watcher last saw it."""
        num_generated = len(token_ids) - len(self.job.prompt)
        ending = watcher.see(token_ids, num_generated)
        if ending is not None and isinstance(ending.stop_reason, int) and self.guides[index].owes_answer(token_ids):
            return Ending("length") if num_generated >= self.job.stopping.max_tokens else None
        if (ending is None or ending.reason == "length") and self.guides[index].is_complete(token_ids):
            return Ending("stop")
        return ending

    def score(self, outcome: Outcome, output: int, earlier: list[int], token_id: int) -> TokenScores:
        """`earlier` is the sequence before this token."""
        scoring, sampling = self.job.scoring, self.job.sampling
        values = outcome.raw[output] if scoring.mode == "raw" else scores.tempered(outcome.processed[output], sampling)
        log_kept = None
        if scoring.mode == "normalized":
            sampling, whole = scores.sampling_after(sampling, earlier[len(self.job.prompt) :]), values
            values = scores.truncated(outcome.processed[output], sampling)
            log_kept = scores.log_total(values) - scores.log_total(whole)
        return dataclasses.replace(
            scores.score(values, token_id, scoring.top or 0, scoring),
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
                scores.score(row, prompt[index], scoring.prompt_top, scoring) for index, row in places
            ]
        if self._owes_last_logits and share.samples:
            rows.append(outcome.raw[share.sampled_output])
            self._owes_last_logits = False
        if scoring.context_logits and rows:
            delta.context_logits = np.stack(rows)
        return [delta] if rows else []
