"""Decides who drafts for a sequence, and when drafting is not worth it."""

import logging
import weakref
from dataclasses import dataclass
from itertools import takewhile

from headrace.decoding.sampled import follows_draft
from headrace.scheduling.draft_tree import NO_DRAFT, DraftTree
from headrace.scheduling.state import Sequence
from headrace.speculation.proposer import Proposer

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 15


@dataclass
class _Patience:
    """After each draft that fails outright, a sequence sits out twice as many chances."""

    pause: int = 0
    left: int = 0
    drafted: bool = False


class Drafting:
    def __init__(self, proposer: Proposer | None = None, max_draft_tokens: int = 0, free_tokens: int = 0) -> None:
        """A step of `free_tokens` takes little longer than a step of one. Clients' drafts need no proposer."""
        self._proposer, self._longest, self._free_tokens = proposer, max_draft_tokens, free_tokens
        self.reads_hidden_states = proposer is not None and proposer.reads_hidden_states
        self._patience = weakref.WeakKeyDictionary[Sequence, _Patience]()

    def budget(self, num_running: int) -> int:
        return max(self._free_tokens - num_running, 0)

    def propose(self, sequence: Sequence, max_tokens: int, budget: int) -> DraftTree:
        request, sampling = sequence.request.params, sequence.request.params.sampling
        # Beams have no one continuation, a step has one top-p for each row, and a processor may keep state.
        if (
            request.beam_search
            or sampling.top_p_decay < 1
            or (request.logits_params and request.logits_params.processors)
        ):
            return NO_DRAFT
        if request.logprobs.routed_experts:  # they are kept for a step's own tokens only
            return NO_DRAFT
        if (
            request.draft
            and follows_draft(sequence, request.draft)
            and sequence.num_output_tokens < len(request.draft.token_ids)
        ):
            return DraftTree.of([request.draft.token_ids[sequence.num_output_tokens :][:max_tokens]], max_tokens)
        max_tokens = min(
            max_tokens,
            budget,
            self._longest,
            self._longest if request.max_draft_tokens is None else request.max_draft_tokens,
        )
        if self._proposer is None or not max_tokens or (request.draft and request.draft.ends_answer):
            return NO_DRAFT
        patience = self._patience.setdefault(sequence, _Patience())
        if patience.drafted and (verdict := sequence.draft_result):
            patience.pause = 0 if verdict.accepted else min(2 * patience.pause + 1, _LONGEST_PAUSE)
            patience.left = patience.pause
        if patience.left and not self._proposer.is_sure(sequence):
            patience.left -= self._proposer.would_draft(sequence)
            patience.drafted = False
            return NO_DRAFT
        try:
            branches = self._proposer.propose(sequence, max_tokens)
        except Exception:  # a request needs no draft
            logger.exception("drafting failed, so a request goes on without")
            patience.left, patience.drafted = request.stopping.max_tokens, False
            return NO_DRAFT
        # The sampler's penalties read the row's history, where only the first branch follows on.
        penalises = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        if table := request.prompt_embeddings:  # the model never says what only a prompt can hold
            branches = [list(takewhile(lambda token_id: token_id < table.first_id, one)) for one in branches]
        tree = DraftTree.of(branches[:1] if penalises else branches, max_tokens)
        patience.drafted = bool(tree)
        return tree

    def close(self) -> None:
        if self._proposer is not None:
            self._proposer.close()
