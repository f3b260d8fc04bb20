"""Measures what draft tokens add to a step's time, and from that, how likely a token must be to pay."""

from dataclasses import dataclass

_SMOOTHING = 0.1
_FORGETTING = 0.997
"""Each step keeps this share of the evidence. So a cost that stops all drafts is tried again in time."""
_PRIOR_STEPS = 2.0
_MAX_SURPRISE = 0.3
"""A step counts as at most this far from its expected time, since another program may have held it up."""
_MARGIN = 1.05


@dataclass(frozen=True, slots=True)
class Prices:
    """What drafting costs in one step, in the tokens that the engine would otherwise have made in that time."""

    min_chance: float = 0.0
    """The cost of one draft token, and so the chance of acceptance from which it pays."""
    overhead: float = 0.0
    """The cost of having any drafts, such as the loss of overlap."""
    tokens_per_second: float = 0.0


FREE = Prices()


class _Load:
    """At one batch size, a step takes `plain_seconds` times (1 + overhead + token_cost * further tokens).

    The two costs are fitted to the differences between steps that follow each other, on which the machine's drift and
    the length of the contexts have no effect.
    """

    def __init__(self, prior_token_cost: float) -> None:
        self.plain_seconds = 0.0
        self.token_cost = prior_token_cost
        self.overhead = 0.0
        self.speedup = 1.0
        """The tokens that steps have lately been expected to give in their time, relative to plain ones."""
        self._prior_token_cost = prior_token_cost
        self._moments = [0.0] * 5

    def relative_time(self, num_further: int) -> float:
        return 1 + self.overhead + self.token_cost * num_further if num_further else 1

    def observe(self, seconds: float, num_further: int, last_seconds: float, last_further: int) -> None:
        relative_time = self.relative_time(num_further)
        last_relative_time = self.relative_time(last_further)
        plain_seconds = min(seconds / relative_time, last_seconds / last_relative_time)
        self.plain_seconds += _SMOOTHING * (plain_seconds - self.plain_seconds) if self.plain_seconds else plain_seconds

        expected = relative_time - last_relative_time
        bound = _MAX_SURPRISE * max(relative_time, last_relative_time)
        change = min(max((seconds - last_seconds) / self.plain_seconds, expected - bound), expected + bound)
        tokens = num_further - last_further
        switch = bool(num_further) - bool(last_further)
        products = tokens * tokens, tokens * switch, switch * switch, tokens * change, switch * change
        self._moments = [_FORGETTING * old + new for old, new in zip(self._moments, products, strict=True)]
        self._solve()

    def _solve(self) -> None:
        """The prior counts as a few steps with so many further tokens that they take half as long again."""
        tokens_tokens, tokens_switch, switch_switch, tokens_change, switch_change = self._moments
        prior_weight = _PRIOR_STEPS * (0.5 / self._prior_token_cost) ** 2
        tokens_tokens += prior_weight
        tokens_change += prior_weight * self._prior_token_cost
        switch_switch += _PRIOR_STEPS
        determinant = tokens_tokens * switch_switch - tokens_switch**2
        self.overhead = max((switch_change * tokens_tokens - tokens_change * tokens_switch) / determinant, 0.0)
        token_cost = (tokens_change - self.overhead * tokens_switch) / tokens_tokens
        self.token_cost = max(token_cost, self._prior_token_cost / 10)


class StepCosts:
    def __init__(self, free_tokens: float, replays_accepted: bool = False) -> None:
        """Until steps have been timed, one is taken to last as long as its tokens and `free_tokens` more.

        With `replays_accepted`, the model computes each accepted token again, as a recurrent state needs.
        """
        self._free_tokens = free_tokens
        self._replays_accepted = replays_accepted
        self._loads: dict[int, _Load] = {}
        self._last_step = 0, 0, 0.0

    def prices(self, num_sequences: int) -> Prices:
        load = self._load(num_sequences)
        tokens_per_step = num_sequences * load.speedup
        cost = _MARGIN * load.token_cost * tokens_per_step
        if self._replays_accepted:
            cost = cost / (1 - cost) if cost < 0.5 else 1.0
        rate = tokens_per_step / load.plain_seconds if load.plain_seconds else 0.0
        return Prices(cost, load.overhead * tokens_per_step, rate)

    def note_choice(self, num_sequences: int, num_drafted: int, expected_accepted: float, seconds: float) -> None:
        """Takes the drafts of a step, and the time that was spent on making them."""
        load = self._load(num_sequences)
        relative_time = load.relative_time(num_drafted) + (seconds / load.plain_seconds if load.plain_seconds else 0)
        if self._replays_accepted:
            relative_time += load.token_cost * expected_accepted
        speedup = max((1 + expected_accepted / num_sequences) / relative_time, 1.0)
        load.speedup += _SMOOTHING * (speedup - load.speedup)

    def note_step(self, num_sequences: int, num_further: int, seconds: float) -> None:
        """Takes a step in which all sequences sample, with the tokens that it had beyond one for each."""
        last_sequences, last_further, last_seconds = self._last_step
        self._last_step = num_sequences, num_further, seconds
        if num_sequences and num_sequences == last_sequences and min(seconds, last_seconds) > 0:
            self._load(num_sequences).observe(seconds, num_further, last_seconds, last_further)

    def note_gap(self) -> None:
        """Notes a step whose time says nothing about drafts."""
        self._last_step = 0, 0, 0.0

    def _load(self, num_sequences: int) -> _Load:
        key = size_class(num_sequences)
        if key not in self._loads:
            self._loads[key] = _Load(1 / (self._free_tokens + num_sequences))
        return self._loads[key]


def size_class(num_sequences: int) -> int:
    """Batch sizes within a factor of about 1.4 share their measurements."""
    return (num_sequences * num_sequences).bit_length()
