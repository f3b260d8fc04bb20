"""Decides who drafts for a sequence, and when drafting is not worth it."""

import logging
import weakref
from dataclasses import dataclass
from itertools import takewhile

from headrace.decoding.sampled import follows_draft
from headrace.protocol.request import EngineRequest
from headrace.scheduling.draft_tree import NO_DRAFT, DraftTree
from headrace.scheduling.state import Sequence
from headrace.speculation.proposer import Branches, Proposer

logger = logging.getLogger(__name__)

_MAX_PAUSE = 15


@dataclass
class _Backoff:
    """After each draft of which no token was accepted, a sequence passes up twice as many chances to draft."""

    pause: int = 0
    chances_to_skip: int = 0
    has_drafted: bool = False


class Drafting:
    """The scheduler's `Drafter`. Without a proposer, it only passes on the drafts that clients send."""

    def __init__(self, proposer: Proposer | None = None, max_draft_tokens: int = 0, free_tokens: int = 0) -> None:
        """A step of up to `free_tokens` tokens takes little longer than a step of one, so drafts fill it that far."""
        self._proposer = proposer
        self._max_draft_tokens = max_draft_tokens
        self._free_tokens = free_tokens
        self.reads_hidden_states = proposer is not None and proposer.reads_hidden_states
        self._backoffs = weakref.WeakKeyDictionary[Sequence, _Backoff]()

    def budget(self, num_running: int) -> int:
        return max(self._free_tokens - num_running, 0)

    def propose(self, sequence: Sequence, max_tokens: int, budget: int) -> DraftTree:
        params = sequence.request.params
        if not _may_draft(params):
            return NO_DRAFT
        if params.draft and follows_draft(sequence, params.draft):
            rest = params.draft.token_ids[sequence.num_output_tokens :]
            if rest:
                return DraftTree.of([rest[:max_tokens]], max_tokens)
        max_tokens = min(max_tokens, budget, self._max_draft_tokens)
        if params.max_draft_tokens is not None:
            max_tokens = min(max_tokens, params.max_draft_tokens)
        if self._proposer is None or not max_tokens or (params.draft and params.draft.stop_after_draft):
            return NO_DRAFT
        return self._ask(self._proposer, sequence, max_tokens)

    def close(self) -> None:
        if self._proposer is not None:
            self._proposer.close()

    def _ask(self, proposer: Proposer, sequence: Sequence, max_tokens: int) -> DraftTree:
        params = sequence.request.params
        backoff = self._backoffs.setdefault(sequence, _Backoff())
        if backoff.has_drafted and sequence.draft_result:
            backoff.pause = 0 if sequence.draft_result.accepted else min(2 * backoff.pause + 1, _MAX_PAUSE)
            backoff.chances_to_skip = backoff.pause
        backoff.has_drafted = False
        if backoff.chances_to_skip and not proposer.is_sure(sequence):
            if proposer.would_draft(sequence):
                backoff.chances_to_skip -= 1
            return NO_DRAFT
        try:
            branches = proposer.propose(sequence, max_tokens)
        except Exception:
            logger.exception("drafting failed, so a request goes on without")
            backoff.chances_to_skip = params.stopping.max_tokens
            return NO_DRAFT
        draft = DraftTree.of(_usable_branches(params, branches), max_tokens)
        backoff.has_drafted = bool(draft)
        return draft


def _may_draft(params: EngineRequest) -> bool:
    if params.beam_search:
        return False  # Beams have no single continuation.
    if params.sampling.top_p_decay < 1:
        return False  # A step has one top-p for each row.
    if params.logits_params and params.logits_params.processors:
        return False  # The operator's processor may keep state.
    # Routed experts are kept only for a step's own tokens.
    return not params.logprobs.routed_experts


def _usable_branches(params: EngineRequest, branches: Branches) -> Branches:
    sampling = params.sampling
    if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
        # The sampler's penalties read the row's history, in which only the first branch follows the sequence.
        branches = branches[:1]
    if params.prompt_embeddings:
        # The model never samples an id that stands for a prompt embedding.
        first_id = params.prompt_embeddings.first_id
        branches = [list(takewhile(lambda token_id: token_id < first_id, branch)) for branch in branches]
    return branches
