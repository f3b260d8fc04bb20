"""The interface of a proposer of draft tokens."""

from abc import ABC, abstractmethod
from collections import abc

from headrace.scheduling.state import Sequence

Branches = list[abc.Sequence[int]]
"""Possible continuations of a sequence. They are merged into one draft tree."""


class Proposer(ABC):
    reads_hidden_states = False
    is_cheap = False
    """Whether a draft costs little enough to make one for many sequences in a step."""

    @abstractmethod
    def propose(self, sequence: Sequence, max_tokens: int) -> Branches:
        """Guesses what follows, with the likeliest branch first. The caller drops tokens beyond `max_tokens`."""

    def would_draft(self, sequence: Sequence) -> bool:
        """Whether `propose` would have any guess now."""
        return True

    def is_sure(self, sequence: Sequence) -> bool:
        """Whether its guess is so good that it should be tried even after earlier drafts have failed."""
        return False

    def close(self) -> None:  # noqa: B027 (Most proposers hold nothing.)
        pass
