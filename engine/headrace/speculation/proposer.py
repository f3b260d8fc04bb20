from abc import ABC, abstractmethod
from collections.abc import Sequence as Branch

from headrace.scheduling.state import Sequence

Branches = list[Branch[int]]


class Proposer(ABC):
    reads_hidden_states = False
    is_cheap = False
    """Whether a draft costs little enough to make one for many sequences in a step."""

    @abstractmethod
    def propose(self, sequence: Sequence, most: int) -> Branches:
        """Guesses at what follows, likeliest first. Tokens beyond `most` are dropped."""

    def would_draft(self, sequence: Sequence) -> bool:
        return True

    def is_sure(self, sequence: Sequence) -> bool:
        """Whether to draft even after failures."""
        return False

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        pass
