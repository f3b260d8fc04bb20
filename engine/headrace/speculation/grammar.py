"""Proposes the text with which a sequence's grammar says that it must go on."""

from collections.abc import Mapping

from headrace.scheduling.state import Sequence
from headrace.speculation.costs import Prices
from headrace.speculation.guesses import Guess, Guesses
from headrace.speculation.proposer import Proposer


class GrammarProposer(Proposer):
    """The model may spell that text with other tokens, so these are verified like any."""

    def serves(self, sequence: Sequence) -> bool:
        return sequence.request.forced_tokens is not None

    def propose(self, batch: Mapping[Sequence, Guesses], prices: Prices) -> None:
        for sequence, guesses in batch.items():
            forced_tokens = sequence.request.forced_tokens
            node: Guess | None = None
            for token_id in forced_tokens(sequence.index)[: guesses.max_tokens] if forced_tokens else ():
                node = guesses.add(node, token_id, self.acceptance.odds_of("forced", 0.95))
