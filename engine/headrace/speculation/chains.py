"""Drafts chains with an MTP or EAGLE-3 head for a whole batch, and never waits for the device.

The host cannot see how sure the head is, so one length is chosen for each step, from how often the guesses at each
depth have been accepted. The passes count towards the step's measured time.
"""

import functools
import itertools
from collections import Counter, abc
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple, cast

from headrace.scheduling.drafts import DraftOffer
from headrace.scheduling.fast_chains import NO_CHAINS, Chains
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import DraftPass, StepInput, StepOutput, StepRunner
from headrace.speculation.costs import Prices

_PRIOR_CHANCE = 0.9
_PRIOR_GUESSES = 2.0
_FORGETTING = 0.995
"""Each step keeps this share of the evidence. So a depth that has not paid is tried again in time."""


class AcceptanceByDepth:
    """For each depth, the share of the guesses that were accepted, among those whose parents were."""

    def __init__(self, max_length: int) -> None:
        self._num_tried = [0.0] * max_length
        self._num_accepted = [0.0] * max_length

    def chances(self, min_chance: float) -> list[float]:
        """Returns the chance that a chain's guess is accepted, for each depth at which that is above `min_chance`."""
        chances = []
        chance = 1.0
        rate = _PRIOR_CHANCE
        for num_tried, num_accepted in zip(self._num_tried, self._num_accepted, strict=True):
            rate = (num_accepted + _PRIOR_GUESSES * rate) / (num_tried + _PRIOR_GUESSES)
            chance *= rate
            if chance <= min_chance:
                break
            chances.append(chance)
        return chances

    def observe(self, length: int, num_accepted: int, num_chains: int) -> None:
        for depth in range(min(num_accepted + 1, length)):
            self._num_tried[depth] += num_chains
            if depth < num_accepted:
                self._num_accepted[depth] += num_chains

    def forget(self) -> None:
        self._num_tried = [_FORGETTING * count for count in self._num_tried]
        self._num_accepted = [_FORGETTING * count for count in self._num_accepted]


class _Origin(NamedTuple):
    """Where a sequence's chain starts from."""

    sequence: Sequence
    position: int
    """The position of the sequence's last token but one."""
    source: int
    """The index of that token in the last step, which has left its hidden state on the device."""
    max_length: int


class ChainDrafter:
    def __init__(self, get_runner: Callable[[], StepRunner], max_length: int) -> None:
        """The runner is built again whenever the weights or the memory change, so `get_runner` gives today's."""
        self.num_lookahead_slots = max_length - 1
        self._get_runner = get_runner
        self._acceptance = AcceptanceByDepth(max_length)
        self._last_plan: StepPlan | None = None
        self._unlaunched: list[tuple[_Origin, int]] = []
        self._launched: list[tuple[_Origin, int]] = []
        """The origin and the length of each chain in the last step."""

    def note_launch(self, plan: StepPlan) -> None:
        self._last_plan = plan
        self._launched = self._unlaunched
        self._unlaunched = []
        self._acceptance.forget()

    def learn(self) -> None:
        """Counts what was accepted in the last step, which must have been committed."""
        # The origin, the token after it and the model's own last token are no part of the draft.
        outcomes = Counter(
            (length, len(origin.sequence.token_ids) - origin.position - 3)
            for origin, length in self._launched
            if origin.sequence.finish is None
        )
        for (length, num_accepted), num_chains in outcomes.items():
            self._acceptance.observe(length, num_accepted, num_chains)
        self._launched = []

    def paying_chances(self, num_sequences: int, prices: Prices) -> list[float]:
        """Returns the chance of each guess of the chain that pays best for so many sequences. It may be empty."""
        chances = self._acceptance.chances(prices.min_chance)
        surplus = sum(chances) - len(chances) * prices.min_chance
        return chances if num_sequences * surplus > prices.overhead else []

    def start(self, max_lengths: dict[Sequence, int], offer: DraftOffer, max_tokens: int) -> Chains:
        """Starts the head's passes. If `max_tokens` is too few for all chains, the deepest guesses are left out."""
        origins = self._find_origins(max_lengths, offer)
        # With the longest first, each pass goes on from the first outputs of the one before.
        origins.sort(key=attrgetter("max_length"), reverse=True)
        del origins[max_tokens:]
        if not origins:
            return NO_CHAINS
        lengths = [0] * len(origins)
        waits = []
        for depth in range(origins[0].max_length):
            members = [origin for origin in origins if origin.max_length > depth][:max_tokens]
            if not members:
                break
            max_tokens -= len(members)
            lengths[: len(members)] = [depth + 1] * len(members)
            waits.append(self._get_runner().draft(_draft_pass(members, depth)))
        self._unlaunched = list(zip(origins, lengths, strict=True))
        return Chains([origin.sequence for origin in origins], lengths, functools.partial(_read_drafts, waits, lengths))

    def _find_origins(self, max_lengths: dict[Sequence, int], offer: DraftOffer) -> list[_Origin]:
        """Only a sequence whose last token but one was in the last step has its hidden state at hand."""
        plan = self._last_plan
        if plan is None:
            return []
        origins = []
        first_token = 0
        for sequence, start, count in zip(plan.sequences, plan.step.starts, plan.step.counts, strict=True):
            position = len(sequence.token_ids) - 2
            if sequence in max_lengths and start <= position < start + count and not sequence.row_is_stale:
                # Each pass writes the head's keys and values into one more slot.
                length = min(max_lengths[sequence], offer.room_of(sequence), offer.known_slots_of(sequence) - position)
                if length > 0:
                    origins.append(_Origin(sequence, position, first_token + position - start, length))
            first_token += count
        return origins


def _draft_pass(origins: list[_Origin], depth: int) -> DraftPass:
    rows = cast(list[int], [origin.sequence.row for origin in origins])
    starts = [origin.position + depth for origin in origins]
    ones = [1] * len(rows)
    samples = [True] * len(rows)
    if depth:
        return DraftPass(StepInput(rows, starts, ones, ones, samples), list(range(len(rows))), depth)
    # After a client's draft, the host may have taken another token than the sampler has appended.
    token_writes = [
        (row, origin.position + 1, origin.sequence.token_ids[-1:])
        for row, origin in zip(rows, origins, strict=True)
        if origin.sequence.request.needs_last_token
    ]
    step = StepInput(rows, starts, ones, ones, samples, token_writes=token_writes)
    return DraftPass(step, [origin.source for origin in origins], depth)


def _read_drafts(waits: list[Callable[[], StepOutput]], lengths: list[int]) -> list[abc.Sequence[int]]:
    drafts = itertools.zip_longest(*(wait().sampled for wait in waits))
    return [draft[:length] for draft, length in zip(drafts, lengths, strict=True)]
