"""A proposer's guesses for one sequence, and what is learned of how often such guesses are right."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from headrace.scheduling.draft_tree import Path
from headrace.scheduling.state import Sequence

_MIN_LEARNING_RATE = 0.05
_FIRST_LEARNING_RATE = 0.5
_BIAS_LEARNING_RATE = 0.08
_MAX_LOG_ODDS = 6.0
_MAX_BIAS = 2.0


@dataclass(slots=True)
class Odds:
    """The log-odds that a kind of guess is right, given that those before it in its branch are."""

    log_odds: float
    num_outcomes: int = 0


class AcceptanceModel:
    """A logistic regression for one proposer, with a term for each kind of guess. Each sequence adds a bias."""

    def __init__(self) -> None:
        self._odds: dict[Hashable, Odds] = {}

    def odds_of(self, kind: Hashable, prior: float) -> Odds:
        """`prior` is the chance that holds until there are outcomes."""
        odds = self._odds.get(kind)
        if odds is None:
            odds = self._odds[kind] = Odds(math.log(prior / (1 - prior)))
        return odds


@dataclass(slots=True, eq=False)
class Guess:
    parent: "Guess | None"
    path: Path
    """The tokens of its branch, which end with its own."""
    odds: Odds | None
    own_chance: float
    """The chance that it is right if its parent is."""
    chance: float
    """The chance that it is accepted."""
    is_right: bool = False

    @property
    def token_id(self) -> int:
        return self.path[-1]

    @property
    def depth(self) -> int:
        """The number of guesses before it in its branch."""
        return len(self.path) - 1


class Guesses:
    """The tree of one proposer's latest guesses for one sequence. Each node follows its parent in `nodes`."""

    def __init__(self) -> None:
        self.nodes: list[Guess] = []
        self.max_tokens = 0
        self._bias = 0.0
        self._start = 0

    def restart(self, sequence: Sequence, max_tokens: int) -> None:
        """Learns from the tokens that have come since the last guesses, even if those were never verified."""
        token_ids = sequence.token_ids
        num_new = len(token_ids) - self._start
        for node in self.nodes:
            if node.depth < num_new and (node.parent is None or node.parent.is_right):
                node.is_right = node.token_id == token_ids[self._start + node.depth]
                if node.odds is not None:
                    self._learn(node.odds, node.is_right - node.own_chance)
        self.nodes = []
        self.max_tokens = max_tokens
        self._start = len(token_ids)

    def are_current(self, sequence: Sequence) -> bool:
        return self._start == len(sequence.token_ids)

    def add(self, parent: Guess | None, token_id: int, odds: Odds) -> Guess:
        own_chance = 1 / (1 + math.exp(-odds.log_odds - self._bias))
        if parent is None:
            node = Guess(None, (token_id,), odds, own_chance, own_chance)
        else:
            node = Guess(parent, (*parent.path, token_id), odds, own_chance, own_chance * parent.chance)
        self.nodes.append(node)
        return node

    def add_trial(self, parent: Guess | None, token_id: int, chance: float) -> Guess:
        """Adds a token that is verified for the sake of what is sampled after it. It counts as this likely."""
        node = Guess(parent, (*(parent.path if parent else ()), token_id), None, chance, chance)
        self.nodes.append(node)
        return node

    def surplus(self, min_chance: float) -> float:
        """Returns the expected number of tokens that verifying these guesses would gain, beyond what it would cost."""
        return sum([node.chance - min_chance for node in self.nodes if node.chance > min_chance])

    def _learn(self, odds: Odds, error: float) -> None:
        odds.num_outcomes += 1
        rate = max(_FIRST_LEARNING_RATE / math.sqrt(odds.num_outcomes), _MIN_LEARNING_RATE)
        odds.log_odds = min(max(odds.log_odds + rate * error, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
        self._bias = min(max(self._bias + _BIAS_LEARNING_RATE * error, -_MAX_BIAS), _MAX_BIAS)
