"""Sampling, with or without drafts. This is the one verifier of speculative decoding.

The device samples after every draft token, with noise that depends only on the seed, the position and the id. A draft
token is accepted when it is what was sampled, so drafts never change an answer. Plain decoding has an empty draft.
"""

import numpy as np

from headrace.decoding import logprobs
from headrace.decoding.base import Decoding, awaits_grammar, with_grammar
from headrace.decoding.logits_processors.chain import ProcessorChain
from headrace.protocol.output import EngineOutput, Finish
from headrace.protocol.request import ClientDraft, SamplingParams
from headrace.scheduling.plan import ScheduledSequence
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import DraftResult, RequestState, Sequence
from headrace.scheduling.step import NOT_FINITE, StepOutput
from headrace.text.vocabulary import Vocabulary
from headrace_kernels import NO_TOKEN
from headrace_kernels.scoring import ScoreQuery


class SampledDecoding(Decoding):
    def __init__(
        self, request: RequestState, scheduler: Scheduler, processors: ProcessorChain, vocabulary: Vocabulary | None
    ) -> None:
        super().__init__(request, scheduler, processors, vocabulary)
        self._held: dict[Sequence, EngineOutput] = {}
        """The latest tokens of the sequences for which the grammar has yet to say whether they end the answer."""
        if self.params.draft is not None and self.params.draft.logits is not None:
            # The host may take another token than the sampler has, so it needs whole rows and scores them itself.
            self.queries = []
            self.reads_raw |= self.output_query is not None
            self.reads_processed = True

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)

    def lacks_mask(self, sequence: Sequence) -> bool:
        return sequence in self._held

    def resume(self) -> list[EngineOutput]:
        known = [sequence for sequence in self._held if self.processors.states[sequence.index].is_ready]
        return [self._release(sequence, self._held.pop(sequence)) for sequence in known]

    def end(self, finish: Finish) -> list[EngineOutput]:
        held = list(self._held.values())
        self._held.clear()
        for output in held:
            output.finish = None
        return held + super().end(finish)

    def advance(self, scheduled: ScheduledSequence, step_output: StepOutput) -> list[EngineOutput]:
        """Walks down the draft for as long as the sampled token is one of its nodes."""
        sequence = scheduled.sequence
        draft = scheduled.draft
        states = self.processors.states
        output = EngineOutput(self.params.id, sequence.index, [])
        output_index = scheduled.sampled_output
        unmasked = self.unmasked.pop(sequence, ()) if draft else ()
        num_accepted = 0
        num_computed = 0
        while True:
            if step_output.sampled[output_index] == NO_TOKEN:
                return self.end(Finish("error", error=NOT_FINITE))
            self._take_token(scheduled, step_output, output_index, output)
            path = tuple(output.token_ids)
            node = draft.nodes.get(path)
            if node is None:
                break
            num_accepted += 1
            if output.finish is not None or states[sequence.index].is_complete or path in unmasked:
                break
            output_index = scheduled.sampled_output + 1 + node
            # The KV of a later branch lies in the wrong slots. The next step computes it again, at little cost.
            if node == num_accepted - 1:
                num_computed += 1
        if draft:
            output.draft_counts = (len(draft), num_accepted)
        if draft or sequence.draft_result:
            first_node = scheduled.sampled_output + 1
            sampled = {path: step_output.sampled[first_node + node] for path, node in draft.nodes.items()}
            result = DraftResult(num_accepted, sampled)
            self.scheduler.accept_draft(sequence, result, num_computed)
        if awaits_grammar(output.finish, states[sequence.index]):
            self._held[sequence] = output
            return []
        return [self._release(sequence, output)]

    def _take_token(
        self, scheduled: ScheduledSequence, step_output: StepOutput, output_index: int, output: EngineOutput
    ) -> None:
        """Appends the token that was sampled at this index to the sequence and to the request's output."""
        sequence = scheduled.sequence
        index = sequence.index
        client_draft = self.params.draft
        token_id = step_output.sampled[output_index]
        if client_draft is not None:
            token_id = self._rejection_sample(client_draft, sequence, step_output, output_index, token_id)
        if self.output_query is not None:
            record = self._score(self.output_query, step_output, output_index, sequence, token_id)
            output.scores = [*(output.scores or ()), record]
            if arrays := self.score_arrays(step_output, output_index):
                output.score_arrays = [*(output.score_arrays or ()), arrays]
        self.scheduler.append_token(sequence, token_id, is_on_device=not scheduled.draft and client_draft is None)
        output.token_ids.append(token_id)
        state = self.processors.after(self.processors.states[index], token_id)
        self.processors.states[index] = state
        output.finish = self.check_finish(
            index, state, self.stop_checkers[index], sequence.token_ids, sequence.num_output_tokens
        )
        if client_draft is not None and client_draft.stop_after_draft and not follows_draft(sequence, client_draft):
            output.finish = output.finish or Finish("length")

    def _score(
        self, query: ScoreQuery, step_output: StepOutput, output_index: int, sequence: Sequence, token_id: int
    ) -> bytes:
        """Returns the log-probs of a token that has not been appended to the sequence yet."""
        if self.queries:
            return step_output.scores[query][output_index]
        rows = step_output.raw if self.params.logprobs.mode == "raw" else step_output.processed
        return logprobs.score_on_host(rows[output_index], query, self.sampling_of(sequence), token_id)

    def _release(self, sequence: Sequence, output: EngineOutput) -> EngineOutput:
        output.finish = with_grammar(output.finish, self.processors.states[sequence.index])
        if output.finish is not None:
            self.scheduler.finish(sequence, output.finish)
        return output

    def _rejection_sample(
        self, draft: ClientDraft, sequence: Sequence, step_output: StepOutput, output_index: int, sampled_id: int
    ) -> int:
        """Verifies a client's draft by its logits. That accepts more than comparing ids, and is just as exact."""
        offset = sequence.num_output_tokens
        is_greedy = not self.params.sampling.temperature or self.params.sampling.top_k == 1
        if draft.logits is None or is_greedy or offset >= len(draft.token_ids) or not follows_draft(sequence, draft):
            return sampled_id
        sampling = self.sampling_of(sequence)
        target_probs = _probabilities(step_output.processed[output_index], sampling)
        draft_probs = _probabilities(draft.logits[offset], sampling)
        # This needs noise of its own, since the draft may have been sampled with the request's very seed.
        random = np.random.default_rng([(sampling.seed + sequence.index) % 2**64, len(sequence.token_ids)])
        draft_id = draft.token_ids[offset]
        if target_probs[draft_id] > 0:
            threshold = draft.acceptance_threshold or random.random()
            if target_probs[draft_id] >= threshold * draft_probs[draft_id]:
                return draft_id
        residual = np.maximum(target_probs - draft_probs, 0)
        if not residual.any():
            return sampled_id
        return int(random.choice(len(residual), p=residual / residual.sum()))


def follows_draft(sequence: Sequence, draft: ClientDraft) -> bool:
    """Whether the sequence's output so far is a prefix of the client's draft."""
    num_output_tokens = sequence.num_output_tokens
    if num_output_tokens > len(draft.token_ids):
        return False
    return sequence.token_ids[len(sequence.request.params.prompt_token_ids) :] == draft.token_ids[:num_output_tokens]


def _probabilities(logits: np.ndarray, sampling: SamplingParams) -> np.ndarray:
    with np.errstate(over="ignore"):  # With the largest at 0, a client's huge logits can only overflow to -inf.
        shifted = logits - logits.max()
        weights = np.exp(shifted / np.float32(sampling.temperature), dtype=np.float64)
    weights[shifted < logprobs.cutoff(shifted, sampling)] = 0
    return weights / weights.sum()
