"""Keeps a costly request from slowing the ordinary ones, by the time that its steps are measured to take.

A request's shape says only whether it is watched. A watched request gets as many tokens in a step as fit into a time
slice. While ordinary requests run beside it, it sits out steps once it has taken more than its share of the time.
"""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from headrace.protocol.request import EngineRequest, LogprobsParams
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.state import Pace

_TIME_SHARE = 0.2
_SLICE_SECONDS_IN_COMPANY = 0.03
_SLICE_SECONDS_ALONE = 0.1
_SLICE_STEPS = 16  # On a slow model, a slice lasts this many of the fastest steps, so that chunks stay efficient.
_MAX_DEBT_SLICES = 20  # A pause of the engine looks like one very slow step, and must not cost a long rest.
_MIN_REST_STEPS = 3  # Even with overlap, a rest then includes a step that measures the ordinary requests alone.
_MAX_GROWTH = 4
_ORDINARY_PROMPT_TOKENS = 4096
_ORDINARY_SEQUENCES = 4
_ORDINARY_EXTRA_OUTPUTS = 16


@dataclass(slots=True)
class _TimedStep:
    watched_tokens: Counter[Pace] | None
    has_ordinary: bool
    ordinary_prompt_tokens: int
    is_retired: bool = False
    token_seconds: float = 0.0


class Pacer:
    """Times the engine from one call of `begin_step` to the next, which includes the host's work on the outputs."""

    def __init__(self, max_num_tokens: int, block_tokens: int, clock: Callable[[], float]) -> None:
        self.num_watched = 0
        """How many open requests have a `Pace`."""
        self._clock = clock
        self._block_tokens = block_tokens
        self.long_prompt_tokens = max(_ORDINARY_PROMPT_TOKENS, 2 * min(max_num_tokens, 8192))
        self._first_chunk = max(max_num_tokens // 16, block_tokens)
        self._began_at = clock()
        self._steps: list[_TimedStep] = []
        self._has_launched = False
        self._has_company = False
        self._fastest_step: float | None = None
        self._has_timed_ordinary_step = False
        self._ordinary_step = 0.0
        self._debts: dict[Pace, float] = {}
        self._rests: dict[Pace, int] = {}
        self._granted = Counter[Pace]()

    def is_long(self, request: EngineRequest) -> bool:
        return len(request.prompt_token_ids) > self.long_prompt_tokens

    def may_be_costly(self, request: EngineRequest) -> bool:
        scoring = request.logprobs
        scores_prompt = scoring.context_logits or scoring.num_prompt_logprobs is not None
        if self.is_long(request) or (scores_prompt and len(request.prompt_token_ids) > _ORDINARY_EXTRA_OUTPUTS):
            return True
        if request.draft is not None and len(request.draft.token_ids) > _ORDINARY_EXTRA_OUTPUTS:
            return True
        if request.num_sequences * len(request.prompt_token_ids) > 2 * self.long_prompt_tokens:
            return True
        has_host_work = scoring != LogprobsParams() or request.logits_params is not None
        return request.num_sequences > (1 if has_host_work else _ORDINARY_SEQUENCES)

    def new_pace(self) -> Pace:
        return Pace(max_tokens=self._first_chunk)

    @property
    def resting(self) -> Container[Pace | None]:
        """The paces whose requests sit out the step that is being planned."""
        return self._rests

    def tokens_left(self, pace: Pace) -> int:
        """Says how many more tokens may go into the step that is being planned."""
        if pace in self._rests:
            return 0
        allowed = pace.max_tokens
        if pace.token_seconds:
            allowed = min(allowed, max(int(self._slice / pace.token_seconds), 1))
        return max(allowed - self._granted[pace], 0)

    def grant(self, pace: Pace, wanted: int) -> int:
        """Says how many of the wanted tokens may go into the step, and counts them."""
        count = min(wanted, self.tokens_left(pace))
        if self._block_tokens < count < wanted:
            count -= count % self._block_tokens  # A prompt can adopt cached blocks only at a block's edge.
        self._granted[pace] += count
        return count

    def forget_grants(self) -> None:
        self._granted.clear()

    def wake_all(self) -> bool:
        """Ends all rests, since no ordinary request can use the time. Says whether there were any."""
        had_rests = bool(self._rests)
        self._rests.clear()
        self._debts.clear()
        return had_rests

    def note_launch(self, plan: StepPlan) -> None:
        self._has_launched = True
        ordinary = [scheduled for scheduled in plan.scheduled if scheduled.sequence.request.pace is None]
        prompt_tokens = sum(scheduled.num_tokens for scheduled in ordinary if scheduled.num_tokens > 1)
        if not self.num_watched:
            self._steps.append(_TimedStep(None, True, prompt_tokens))
            return
        paces = [pace for sequence in plan.fast_decodes.sequences if (pace := sequence.request.pace) is not None]
        watched_tokens = Counter(paces)
        for scheduled in plan.scheduled:
            if (pace := scheduled.sequence.request.pace) is not None:
                watched_tokens[pace] += scheduled.num_tokens + len(scheduled.draft)
        has_ordinary = bool(ordinary or plan.fast_chains.sequences) or len(paces) < len(plan.fast_decodes.sequences)
        self._steps.append(_TimedStep(watched_tokens, has_ordinary, prompt_tokens))

    def note_retirement(self) -> None:
        """Steps are retired in the order of their launch."""
        next(step for step in self._steps if not step.is_retired).is_retired = True

    def begin_step(self) -> None:
        now = self._clock()
        seconds = now - self._began_at
        self._began_at = now
        steps = self._steps
        if not steps:
            return
        self._steps = [step for step in steps if not step.is_retired]
        self._has_company = any(step.has_ordinary for step in steps)
        # With overlap, an interval that only launches or only retires is no whole step.
        is_whole_step = self._has_launched and len(self._steps) < len(steps)
        self._has_launched = False
        if is_whole_step and (self._fastest_step is None or seconds < self._fastest_step):
            self._fastest_step = seconds
        if any(step.watched_tokens for step in steps):
            self._charge(steps, seconds)
        elif is_whole_step:
            self._has_timed_ordinary_step = True
            if not any(step.ordinary_prompt_tokens for step in steps):
                # The estimate rises slowly, so that one slow step does not make a costly request look cheap.
                self._ordinary_step = min(seconds, 1.5 * self._ordinary_step + 0.0002)
        if not self._has_company:
            self.wake_all()
        elif self._debts or self._rests:
            self._repay(seconds)

    @property
    def _slice(self) -> float:
        shortest = _SLICE_SECONDS_IN_COMPANY if self._has_company else _SLICE_SECONDS_ALONE
        if self._has_company and not self._has_timed_ordinary_step:
            return shortest  # Even the fastest step so far may have been slowed by a costly request.
        return max(shortest, _SLICE_STEPS * (self._fastest_step or 0.0))

    def _charge(self, steps: list[_TimedStep], seconds: float) -> None:
        """What the ordinary sequences would not have taken alone is divided among the others by their tokens."""
        # The estimate decays, so that one that has become too high leads to a rest, which measures it anew.
        self._ordinary_step *= 0.995
        excess = max(seconds - self._ordinary_step, 0.0) if self._has_company else seconds
        tokens = sum((step.watched_tokens for step in steps if step.watched_tokens), Counter[Pace]())
        token_seconds = excess / (tokens.total() + sum(step.ordinary_prompt_tokens for step in steps))
        for pace, count in tokens.items():
            self._debts[pace] = self._debts.get(pace, 0.0) + count * token_seconds
        for step in steps:
            step.token_seconds += token_seconds
            if step.is_retired and step.watched_tokens:
                for pace, count in step.watched_tokens.items():
                    pace.token_seconds = step.token_seconds
                    pace.max_tokens = max(_MAX_GROWTH * count, self._first_chunk)

    def _repay(self, seconds: float) -> None:
        time_slice = self._slice
        debts = {pace: debt - _TIME_SHARE * seconds for pace, debt in self._debts.items()}
        self._debts = {pace: min(debt, _MAX_DEBT_SLICES * time_slice) for pace, debt in debts.items() if debt > 0}
        rests = {pace: left - 1 for pace, left in self._rests.items() if left > 1}
        for pace, debt in self._debts.items():
            if debt > time_slice / 2:
                rests.setdefault(pace, 1 if pace in self._rests else _MIN_REST_STEPS)
        self._rests = rests
