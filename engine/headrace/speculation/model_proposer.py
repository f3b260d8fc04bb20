"""Grows the drafts of a whole batch with a model on the device, in one pass for each depth, while that pays."""

import math
import time
from abc import abstractmethod
from collections import abc, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from headrace.scheduling.state import Sequence
from headrace.scheduling.step import PLAIN_SAMPLING, SamplingMetadata, StepOutput
from headrace.speculation.costs import Prices, size_class
from headrace.speculation.guesses import Guess, Guesses
from headrace.speculation.proposer import Proposer
from headrace_kernels import NO_TOKEN
from headrace_kernels.scoring import CHOOSE_SAMPLED, ScoreQuery, entries_of

Ranks = tuple[int, ...]
"""A node's place in the shape of a tree. Rank 0 is the sampled token, and the others follow by their probability."""

_PRIOR_CHANCE = 0.7
_NUM_CONFIDENCE_BINS = 12
"""The bins divide the root of a guess's probability evenly, which tells the unlikely branches of a tree apart."""
_NUM_RECENT_CHANCES = 32
_TRIAL_INTERVAL = 48
"""A pass that does not seem to pay still runs once in so many steps, to see whether that has changed."""
_SMOOTHING = 0.1


@dataclass(slots=True, eq=False)
class Tip:
    """A place from which a draft can grow: the sequence's last token, or a guess."""

    sequence: Sequence
    guesses: Guesses
    node: Guess | None = None
    ranks: Ranks = ()
    parent: "Tip | None" = None
    output: int = 0
    """The index of the output that guesses what follows it, once its pass has been started."""

    @property
    def chance(self) -> float:
        return 1.0 if self.node is None else self.node.chance


@dataclass(slots=True)
class _Depth:
    """What is known of the passes at one depth."""

    chances: deque[float] = field(default_factory=lambda: deque([_PRIOR_CHANCE], _NUM_RECENT_CHANCES))
    """For its latest best guesses, the chance that each was given if its parent was right."""
    num_skipped: int = 0


def chain(length: int) -> list[Ranks]:
    return [(0,) * length]


class ModelProposer(Proposer):
    def __init__(self, choices: abc.Sequence[abc.Sequence[int]], max_outputs: int, waits_are_free: bool) -> None:
        """`choices` has paths of ranks. A pass has up to `max_outputs` outputs.

        Reading a pass's probabilities tells which guesses are sure, but the next pass must wait for that. Unless
        `waits_are_free`, all passes of a chain are started at once instead.
        """
        super().__init__()
        nodes = {tuple(choice[:length]) for choice in choices for length in range(1, len(choice) + 1)}
        self._children = defaultdict[Ranks, list[int]](list)
        for ranks in sorted(nodes):
            self._children[ranks[:-1]].append(ranks[-1])
        width = 1 + max(ranks[-1] for ranks in nodes)
        self.is_chain = width == 1
        self._query = None
        if waits_are_free or not self.is_chain:
            self._query = ScoreQuery(num_top=0 if self.is_chain else width, choice=CHOOSE_SAMPLED, num_chosen=1)
        self._max_outputs = max_outputs
        self._depths = [_Depth() for _ in range(max(map(len, nodes)))]
        self._pass_seconds: dict[int, float] = {}

    @abstractmethod
    def _begin(self, tips: list[Tip]) -> list[Tip]:
        """Returns those of the sequences' last tokens from which it can draft now."""

    def _can_grow(self, tip: Tip) -> bool:
        """Whether there is room for a pass at this guess. If so, the pass may be taken to have it."""
        return True

    @abstractmethod
    def _start_pass(self, depth: int, tips: list[Tip], sampling: SamplingMetadata) -> Callable[[], StepOutput]:
        """Starts a pass with an output for each tip, in order. The tips of one sequence follow each other."""

    def _end(self) -> None:
        """It is called once all guesses have their tokens."""

    def would_pay(self, num_sequences: int, prices: Prices) -> bool:
        """Says whether a first pass is due for so many sequences, or notes that it is skipped."""
        return self._is_due(0, [1.0] * min(num_sequences, self._max_outputs), prices, prices.overhead)

    def propose(self, batch: Mapping[Sequence, Guesses], prices: Prices) -> None:
        began = time.perf_counter()
        tips = self._begin([Tip(sequence, guesses) for sequence, guesses in batch.items()][: self._max_outputs])
        unread: list[tuple[list[Tip], Callable[[], StepOutput]]] = []
        sizes = []
        for depth, known in enumerate(self._depths):
            if depth:
                tips = self._worth_growing(depth, tips, prices)
            if not tips:
                break
            known.num_skipped = 0
            sizes.append(len(tips))
            sampling = PLAIN_SAMPLING
            if self._query is not None:
                sampling = SamplingMetadata()
                sampling.scores[self._query] += range(len(tips))
            for output, tip in enumerate(tips):
                tip.output = output
            wait = self._start_pass(depth, tips, sampling)
            if self._query is None:
                odds = self.acceptance.odds_of(depth, _PRIOR_CHANCE)
                tips = [_child(tip, tip.guesses.add(tip.node, NO_TOKEN, odds), 0) for tip in tips]
                unread.append((tips, wait))
            else:
                records = wait().scores[self._query]
                tips = [child for tip in tips for child in self._children_of(tip, records[tip.output], prices)]
            known.chances.extend(tip.node.own_chance for tip in tips if tip.node and not tip.ranks[-1])
        for children, wait in unread:
            for child, token_id in zip(children, wait().sampled, strict=True):
                assert child.node is not None
                child.node.path = (*(child.node.parent.path if child.node.parent else ()), token_id)
        self._end()
        if sizes:
            self._note_time(sizes[0], (time.perf_counter() - began) / len(sizes))

    def _children_of(self, tip: Tip, record: bytes, prices: Prices) -> list[Tip]:
        *likeliest, sampled = entries_of(record)
        candidates = [sampled, *(entry for entry in likeliest if entry[0] != sampled[0])]
        is_greedy = not tip.sequence.request.params.sampling.temperature
        children = []
        for rank in self._children[tip.ranks]:
            if rank >= len(candidates) or not candidates[rank][1] > -math.inf:
                break
            token_id, logprob, _ = candidates[rank]
            if rank and 2 * tip.chance * math.exp(logprob) < prices.min_chance:
                break  # This guess would not pay even if it were twice as likely as the head says.
            level = min(int(math.exp(logprob / 2) * _NUM_CONFIDENCE_BINS), _NUM_CONFIDENCE_BINS - 1)
            prior = ((level + 0.5) / _NUM_CONFIDENCE_BINS) ** 2
            odds = self.acceptance.odds_of((tip.node is None, rank == 0, is_greedy, level), prior)
            children.append(_child(tip, tip.guesses.add(tip.node, token_id, odds), rank))
        return children

    def _worth_growing(self, depth: int, tips: list[Tip], prices: Prices) -> list[Tip]:
        tips = [
            tip
            for tip in tips
            if tip.chance > prices.min_chance and depth < tip.guesses.max_tokens and tip.ranks in self._children
        ][: self._max_outputs]
        if not (tips and self._is_due(depth, [tip.chance for tip in tips], prices)):
            return []
        return [tip for tip in tips if self._can_grow(tip)]

    def _is_due(self, depth: int, chances: list[float], prices: Prices, overhead: float = 0.0) -> bool:
        known = self._depths[depth]
        surplus = np.maximum(np.outer(chances, known.chances) - prices.min_chance, 0).sum() / len(known.chances)
        cost = overhead + self._pass_seconds.get(size_class(len(chances)), 0.0) * prices.tokens_per_second
        if surplus > cost or known.num_skipped >= _TRIAL_INTERVAL:
            return True
        known.num_skipped += 1
        return False

    def _note_time(self, num_sequences: int, seconds: float) -> None:
        """A pass that seems slow may have caught up with a prompt, so it counts as at most twice the usual time."""
        key = size_class(num_sequences)
        usual = self._pass_seconds.get(key, seconds)
        self._pass_seconds[key] = min(usual + _SMOOTHING * (min(seconds, 2 * usual) - usual), 2 * seconds)


def _child(tip: Tip, node: Guess, rank: int) -> Tip:
    return Tip(tip.sequence, tip.guesses, node, (*tip.ranks, rank), tip)
