"""Sampling, with or without drafts: the one verifier.

The device samples after every drafted token, with noise that depends only on the seed, the place and the id. A draft
token is accepted when it is what was sampled, so drafts never change an answer. Plain decoding has an empty draft.
"""

import numpy as np

from headrace.decoding import logprobs
from headrace.decoding.base import NOT_FINITE, Decoding, is_open, with_grammar
from headrace.decoding.logits_processors.chain import Guides
from headrace.protocol.output import Delta, Ending
from headrace.protocol.request import ClientDraft, Sampling
from headrace.scheduling.plan import Share
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import RequestState, Sequence, Verdict
from headrace.scheduling.step import Outcome
from headrace.text.vocabulary import Pieces
from headrace_kernels import NO_TOKEN


class SampledDecoding(Decoding):
    def __init__(self, request: RequestState, scheduler: Scheduler, guides: Guides, pieces: Pieces | None) -> None:
        super().__init__(request, scheduler, guides, pieces)
        self._held: dict[Sequence, Delta] = {}
        """The latest tokens of the sequences for which the grammar has yet to say whether they end the answer."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._held)

    def resume(self) -> list[Delta]:
        known = [sequence for sequence in self._held if self.guides.states[sequence.index].is_known]
        return [self._settle(sequence, self._held.pop(sequence)) for sequence in known]

    def end(self, ending: Ending) -> list[Delta]:
        held = list(self._held.values())
        self._held.clear()
        for delta in held:
            delta.ending = None
        return held + super().end(ending)

    def advance(self, share: Share, outcome: Outcome) -> list[Delta]:
        sequence, client_draft = share.sequence, self.job.draft
        delta, accepted, output = Delta(self.job.id, sequence.index, []), 0, share.sampled_output
        states = self.guides.states
        unmasked = self.unmasked.pop(sequence, ()) if share.draft else ()
        while True:
            if (token_id := outcome.sampled[output]) == NO_TOKEN:
                return self.end(Ending("error", error=NOT_FINITE))
            if client_draft is not None:
                token_id = self._weigh_draft(client_draft, sequence, outcome, output, token_id)
            if self.scores_tokens:
                delta.scores = [*(delta.scores or ()), self.score(outcome, output, sequence, token_id)]
            sequence.token_ids.append(token_id)
            delta.token_ids.append(token_id)
            state = self.guides.after(states[sequence.index], token_id)
            states[sequence.index] = state
            delta.ending = self.ending_of(sequence.index, state, self.watchers[sequence.index], sequence.token_ids)
            if client_draft is not None and client_draft.ends_answer and not follows_draft(sequence, client_draft):
                delta.ending = delta.ending or Ending("length")
            path = tuple(delta.token_ids)
            node = share.draft.nodes.get(path)
            accepted += node is not None
            if delta.ending is not None or node is None or state.is_complete or path in unmasked:
                break
            output = share.sampled_output + 1 + node
            # The KV of a later branch lies in the wrong slots. The next step computes it again, at little cost.
            sequence.num_computed += node == accepted - 1
        if share.draft:
            delta.verified = len(share.draft), accepted
        if share.draft or share.reads_hidden_states or sequence.verdict:
            sampled = {
                path: outcome.sampled[share.sampled_output + 1 + node] for path, node in share.draft.nodes.items()
            }
            sequence.verdict = Verdict(accepted, sampled, outcome.hidden.get(output))
        sequence.last_token_is_stale = bool(share.draft) or client_draft is not None
        if is_open(delta.ending, state):
            self._held[sequence] = delta
            return []
        return [self._settle(sequence, delta)]

    def _settle(self, sequence: Sequence, delta: Delta) -> Delta:
        delta.ending = with_grammar(delta.ending, self.guides.states[sequence.index])
        if delta.ending is not None:
            self.scheduler.finish(sequence, delta.ending)
        return delta

    def _weigh_draft(self, draft: ClientDraft, sequence: Sequence, outcome: Outcome, output: int, sampled: int) -> int:
        """The ratio test, which accepts more than comparing ids does, and still gives the exact distribution."""
        place = sequence.num_generated
        is_greedy = not self.job.sampling.temperature or self.job.sampling.top_k == 1
        if draft.logits is None or is_greedy or place >= len(draft.token_ids) or not follows_draft(sequence, draft):
            return sampled
        sampling = self.sampling_of(sequence)
        target, drafter = (_probabilities(row, sampling) for row in (outcome.processed[output], draft.logits[place]))
        # Noise of its own, since the draft may have been sampled with this very seed.
        random = np.random.default_rng([(sampling.seed + sequence.index) % 2**64, len(sequence.token_ids)])
        drafted = draft.token_ids[place]
        if target[drafted] > 0 and target[drafted] >= (draft.threshold or random.random()) * drafter[drafted]:
            return drafted
        rest = np.maximum(target - drafter, 0)
        return int(random.choice(len(rest), p=rest / rest.sum())) if rest.any() else sampled


def follows_draft(sequence: Sequence, draft: ClientDraft) -> bool:
    count = sequence.num_generated
    return (
        count <= len(draft.token_ids)
        and sequence.token_ids[len(sequence.request.job.prompt) :] == draft.token_ids[:count]
    )


def _probabilities(logits: np.ndarray, sampling: Sampling) -> np.ndarray:
    with np.errstate(over="ignore"):  # with the largest at 0, a client's huge logits can only overflow to -inf
        weights = np.exp(logprobs.truncated(logits - logits.max(), sampling), dtype=np.float64)
    return weights / weights.sum()
