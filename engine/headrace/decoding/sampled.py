"""Sampling, with or without drafts: the one verifier.

The device samples after every drafted token, with noise that depends only on the seed, the place and the id. A draft
token is accepted when it is what was sampled, so drafts never change an answer. Plain decoding has an empty draft.
"""

import numpy as np

from headrace.decoding import logprobs
from headrace.decoding.base import NOT_FINITE, Decoding, is_open, with_grammar
from headrace.decoding.logits_processors.chain import ProcessorChain
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import ClientDraft, SamplingParams
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import DraftResult, RequestState, Sequence
from headrace.scheduling.step import StepOutput
from headrace.text.vocabulary import Vocabulary
from headrace_kernels import NO_TOKEN


class SampledDecoding(Decoding):
    def __init__(
        self, request: RequestState, scheduler: Scheduler, processors: ProcessorChain, vocabulary: Vocabulary | None
    ) -> None:
        super().__init__(request, scheduler, processors, vocabulary)
        self._held: dict[Sequence, EngineOutput] = {}
        """The latest tokens of the sequences for which the grammar has yet to say whether they end the answer."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)

    def resume(self) -> list[EngineOutput]:
        known = [sequence for sequence in self._held if self.processors.states[sequence.index].is_known]
        return [self._settle(sequence, self._held.pop(sequence)) for sequence in known]

    def end(self, finish: Finish) -> list[EngineOutput]:
        held = list(self._held.values())
        self._held.clear()
        for output in held:
            output.finish = None
        return held + super().end(finish)

    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        sequence, client_draft = scheduled.sequence, self.job.draft
        engine_output, accepted, output = EngineOutput(self.job.id, sequence.index, []), 0, scheduled.sampled_output
        states = self.processors.states
        unmasked = self.unmasked.pop(sequence, ()) if scheduled.draft else ()
        while True:
            if (token_id := step_output.sampled[output]) == NO_TOKEN:
                return self.end(Finish("error", error=NOT_FINITE))
            if client_draft is not None:
                token_id = self._weigh_draft(client_draft, sequence, step_output, output, token_id)
            if self.scores_tokens:
                engine_output.scores = [
                    *(engine_output.scores or ()),
                    self.score(step_output, output, sequence, token_id),
                ]
            sequence.token_ids.append(token_id)
            engine_output.token_ids.append(token_id)
            state = self.processors.after(states[sequence.index], token_id)
            states[sequence.index] = state
            engine_output.finish = self.ending_of(
                sequence.index, state, self.watchers[sequence.index], sequence.token_ids
            )
            if client_draft is not None and client_draft.ends_answer and not follows_draft(sequence, client_draft):
                engine_output.finish = engine_output.finish or Finish("length")
            path = tuple(engine_output.token_ids)
            node = scheduled.draft.nodes.get(path)
            accepted += node is not None
            if engine_output.finish is not None or node is None or state.is_complete or path in unmasked:
                break
            output = scheduled.sampled_output + 1 + node
            # The KV of a later branch lies in the wrong slots. The next step computes it again, at little cost.
            sequence.num_computed_tokens += node == accepted - 1
        if scheduled.draft:
            engine_output.verified = len(scheduled.draft), accepted
        if scheduled.draft or scheduled.reads_hidden_states or sequence.draft_result:
            sampled = {
                path: step_output.sampled[scheduled.sampled_output + 1 + node]
                for path, node in scheduled.draft.nodes.items()
            }
            sequence.draft_result = DraftResult(accepted, sampled, step_output.hidden.get(output))
        sequence.last_token_is_stale = bool(scheduled.draft) or client_draft is not None
        if is_open(engine_output.finish, state):
            self._held[sequence] = engine_output
            return []
        return [self._settle(sequence, engine_output)]

    def _settle(self, sequence: Sequence, output: EngineOutput) -> EngineOutput:
        output.finish = with_grammar(output.finish, self.processors.states[sequence.index])
        if output.finish is not None:
            self.scheduler.finish(sequence, output.finish)
        return output

    def _weigh_draft(
        self, draft: ClientDraft, sequence: Sequence, step_output: StepOutput, output: int, sampled: int
    ) -> int:
        """The ratio test, which accepts more than comparing ids does, and still gives the exact distribution."""
        place = sequence.num_output_tokens
        is_greedy = not self.job.sampling.temperature or self.job.sampling.top_k == 1
        if draft.logits is None or is_greedy or place >= len(draft.token_ids) or not follows_draft(sequence, draft):
            return sampled
        sampling = self.sampling_of(sequence)
        target, drafter = (
            _probabilities(row, sampling) for row in (step_output.processed[output], draft.logits[place])
        )
        # Noise of its own, since the draft may have been sampled with this very seed.
        random = np.random.default_rng([(sampling.seed + sequence.index) % 2**64, len(sequence.token_ids)])
        drafted = draft.token_ids[place]
        if target[drafted] > 0 and target[drafted] >= (draft.threshold or random.random()) * drafter[drafted]:
            return drafted
        rest = np.maximum(target - drafter, 0)
        return int(random.choice(len(rest), p=rest / rest.sum())) if rest.any() else sampled


def follows_draft(sequence: Sequence, draft: ClientDraft) -> bool:
    count = sequence.num_output_tokens
    return (
        count <= len(draft.token_ids)
        and sequence.token_ids[len(sequence.request.params.prompt_token_ids) :] == draft.token_ids[:count]
    )


def _probabilities(logits: np.ndarray, sampling: SamplingParams) -> np.ndarray:
    with np.errstate(over="ignore"):  # with the largest at 0, a client's huge logits can only overflow to -inf
        weights = np.exp(logprobs.truncated(logits - logits.max(), sampling), dtype=np.float64)
    return weights / weights.sum()
