"""Sampling, with or without drafts: the one verifier.

The device samples after every drafted token, with noise that depends only on the seed, the place and the id. A draft
token is accepted when it is what was sampled, so drafts never change an answer. Plain decoding has an empty draft.
"""

import numpy as np

from headrace.core.protocol import ClientDraft, Delta, Ending, Sampling
from headrace.decoding import scores
from headrace.decoding.decoding import NOT_FINITE, Decoding
from headrace.scheduling.plan import Share
from headrace.scheduling.state import Sequence, Verdict
from headrace.scheduling.step import Outcome
from headrace_kernels import NO_TOKEN


class SampledDecoding(Decoding):
    def advance(self, share: Share, outcome: Outcome) -> list[Delta]:
        sequence, client_draft = share.sequence, self.job.draft
        delta, accepted, output = Delta(self.job.id, sequence.index, []), 0, share.sampled_output
        while True:
            if (token_id := outcome.sampled[output]) == NO_TOKEN:
                return self.end(Ending("error", error=NOT_FINITE))
            if client_draft is not None:
                token_id = self._weigh_draft(client_draft, sequence, outcome, output, token_id)
            if self.scores_tokens:
                delta.scores = [*(delta.scores or ()), self.score(outcome, output, sequence.token_ids, token_id)]
            sequence.token_ids.append(token_id)
            delta.token_ids.append(token_id)
            delta.ending = self.ending_of(sequence.index, self.watchers[sequence.index], sequence.token_ids)
            if client_draft is not None and client_draft.ends_answer and not follows_draft(sequence, client_draft):
                delta.ending = delta.ending or Ending("length")
            node = share.draft.nodes.get(tuple(delta.token_ids))
            accepted += node is not None
            if delta.ending is not None or node is None:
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
        if delta.ending is not None:
            self.scheduler.finish(sequence, delta.ending)
        return [delta]

    def _weigh_draft(self, draft: ClientDraft, sequence: Sequence, outcome: Outcome, output: int, sampled: int) -> int:
        """The ratio test, which accepts more than comparing ids does, and still gives the exact distribution."""
        place = sequence.num_generated
        is_greedy = not self.job.sampling.temperature or self.job.sampling.top_k == 1
        if draft.logits is None or is_greedy or place >= len(draft.token_ids) or not follows_draft(sequence, draft):
            return sampled
        sampling = scores.sampling_after(self.job.sampling, sequence.token_ids[len(self.job.prompt) :])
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
        weights = np.exp(scores.truncated(logits - logits.max(), sampling), dtype=np.float64)
    return weights / weights.sum()
