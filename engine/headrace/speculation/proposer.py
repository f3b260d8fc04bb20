"""The interface of a proposer of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from headrace.scheduling.plan import StepPlan
from headrace.scheduling.state import Sequence
from headrace.speculation.costs import Prices
from headrace.speculation.guesses import AcceptanceModel, Guesses


class Proposer(ABC):
    num_lookahead_slots = 0

    def __init__(self) -> None:
        self.acceptance = AcceptanceModel()

    @abstractmethod
    def propose(self, batch: Mapping[Sequence, Guesses], prices: Prices) -> None:
        """Adds its guesses for each sequence. Those that are too unlikely to pay are only learned from."""

    def serves(self, sequence: Sequence) -> bool:
        """Whether it may ever have a guess for this sequence."""
        return True

    def note_launch(self, plan: StepPlan) -> None:  # noqa: B027 (Most proposers read only tokens.)
        pass

    def close(self) -> None:  # noqa: B027 (Most proposers hold nothing.)
        pass
