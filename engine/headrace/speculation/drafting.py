"""Asks the proposers for guesses, and chooses for each step those that are worth verifying."""

import logging
import sys
import time
import weakref
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from headrace.decoding.sampled import follows_draft
from headrace.protocol.request import EngineRequest
from headrace.scheduling.draft_tree import Branches, Path, valid_start
from headrace.scheduling.drafts import DraftOffer, Drafts
from headrace.scheduling.fast_chains import NO_CHAINS, Chains
from headrace.scheduling.plan import StepPlan
from headrace.scheduling.state import RequestState, Sequence
from headrace.speculation.chains import ChainDrafter
from headrace.speculation.costs import FREE, Prices, StepCosts
from headrace.speculation.guesses import Guess, Guesses
from headrace.speculation.model_proposer import ModelProposer
from headrace.speculation.proposer import Proposer

logger = logging.getLogger(__name__)

_LOOKUPS_PER_STEP = 8
"""Of the sequences whose last guesses were poor, about this many are looked at again in a step."""
_MAX_PROMPT_TOKENS = 64
"""A step with more tokens of prompts than this is bound by arithmetic, so no draft pays in it."""
_SURE_SURPLUS = 1.0
"""If guesses from the host promise to gain this many tokens, the model on the device is not asked."""


@dataclass(slots=True)
class _SequenceState:
    guesses: list[Guesses]
    """Those of each proposer."""
    max_tokens: int
    resume_at: int = 0
    """The proposers on the host pass over the sequence until it has so many tokens."""


class Drafting:
    """The scheduler's `Drafter`. Without proposers, it only passes on the drafts that clients send."""

    def __init__(
        self,
        proposers: abc.Sequence[Proposer] = (),
        max_draft_tokens: int = 0,
        vocab_size: int = 0,
        costs: StepCosts | None = None,
        clock: Callable[[], float] = time.perf_counter,
        chains: ChainDrafter | None = None,
    ) -> None:
        """A `ModelProposer` must come last, and `chains` takes its place. Without `costs`, all guesses are verified."""
        self.is_active = bool(proposers)
        self.num_lookahead_slots = max((one.num_lookahead_slots for one in (*proposers, chains) if one), default=0)
        self._chains = chains
        self._proposers = list(proposers)
        self._on_host = [proposer for proposer in proposers if not isinstance(proposer, ModelProposer)]
        self._model = next((proposer for proposer in proposers if isinstance(proposer, ModelProposer)), None)
        self._max_draft_tokens = max_draft_tokens
        self.vocab_size = vocab_size
        self._costs = costs
        self._clock = clock
        self._states = weakref.WeakKeyDictionary[Sequence, _SequenceState]()
        self._has_drafted = False
        self._busy_since = 0.0
        """When the last step was retired, plus the time that proposers have taken since."""

    def client_draft(self, sequence: Sequence) -> abc.Sequence[int]:
        params = sequence.request.params
        if params.draft and _may_draft(params) and follows_draft(sequence, params.draft):
            return params.draft.token_ids[sequence.num_output_tokens :]
        return ()

    def awaits_tokens(self, running: abc.Collection[RequestState]) -> bool:
        """The guesses here start at the token that is in flight, so only those after the first could be drafted."""
        if self._has_drafted:
            return True
        sequences = [sequence for request in running for sequence in request.sequences if sequence.num_pending_tokens]
        prices = self._prices(len(sequences))
        if not sequences or prices.min_chance >= 1:
            return False
        if (self._model or self._chains) and any(self._state(sequence).max_tokens for sequence in sequences):
            if self._model and self._model.would_pay(len(sequences), prices):
                return True
            if self._chains and self._chains.paying_chances(len(sequences), prices):
                return True
        best = self._guess_on_host(sequences, lambda sequence: self._max_draft_tokens, prices)
        chances = (node.chance for guesses in best.values() for node in guesses.nodes if node.depth)
        return sum(max(chance - prices.min_chance, 0) for chance in chances) > prices.overhead

    def propose(self, offer: DraftOffer) -> Drafts:
        sequences = offer.sequences
        prices = self._prices(len(sequences))
        is_prefill = self._costs and offer.num_step_tokens > _MAX_PROMPT_TOKENS + len(sequences) * self._replay_room
        if not sequences or offer.max_tokens <= 0 or is_prefill:
            return Drafts({})
        began = self._clock()
        best = {}
        if prices.min_chance < 1:
            best = self._guess_on_host(sequences, offer.room_of, prices)
            if self._model is not None:
                self._guess_on_device(self._model, offer, prices, best)
        chain_chances = self._choose_chain(len(sequences), prices, best)
        # If the step has chains, those pay the overhead of having any drafts.
        chosen = self._choose(best, Prices(prices.min_chance) if chain_chances else prices, offer.max_tokens)
        seconds = self._clock() - began
        self._busy_since += seconds
        chances = [node.chance for nodes in chosen.values() for node in nodes]
        chains = self._start_chains(offer, len(chain_chances), chosen, offer.max_tokens - len(chances))
        if self._costs:
            chances += [chance for length in chains.lengths for chance in chain_chances[:length]]
            self._costs.note_choice(len(sequences), len(chances), sum(chances), seconds)
        return Drafts({sequence: self._branches(sequence, nodes) for sequence, nodes in chosen.items()}, chains)

    def note_launch(self, plan: StepPlan) -> None:
        self._has_drafted = bool(plan.step.draft_lengths)
        if self._model is not None:
            self._model.note_launch(plan)
        if self._chains is not None:
            self._chains.note_launch(plan)

    def note_retirement(self, plan: StepPlan) -> None:
        """A step's time runs from the retirement of the one before, so it includes whatever overlap has not hidden."""
        if self._costs is None:
            return
        now = self._clock()
        step = plan.step
        if all(one.samples and one.sequence.num_output_tokens for one in plan.scheduled):
            self._costs.note_step(len(step.rows), sum(step.counts) - len(step.rows), now - self._busy_since)
        else:
            self._costs.note_gap()
        self._busy_since = now

    def close(self) -> None:
        for proposer in self._proposers:
            proposer.close()

    @property
    def _replay_room(self) -> int:
        """The most tokens that a decoding sequence has in a step before it gets a draft."""
        return 1 + self._max_draft_tokens if self._has_drafted else 1

    def _prices(self, num_sequences: int) -> Prices:
        return self._costs.prices(num_sequences) if self._costs and num_sequences else FREE

    def _state(self, sequence: Sequence) -> _SequenceState:
        state = self._states.get(sequence)
        if state is None:
            params = sequence.request.params
            max_tokens = self._max_draft_tokens
            if params.max_draft_tokens is not None:
                max_tokens = min(max_tokens, params.max_draft_tokens)
            if not _may_draft(params) or (params.draft and params.draft.stop_after_draft):
                max_tokens = 0
            guesses = [Guesses() for _ in self._proposers]
            state = self._states[sequence] = _SequenceState(guesses, max_tokens)
            if not any(proposer.serves(sequence) for proposer in self._on_host):
                state.resume_at = sys.maxsize
        return state

    def _guess_on_host(
        self, sequences: list[Sequence], room_of: Callable[[Sequence], int], prices: Prices
    ) -> dict[Sequence, Guesses]:
        """Returns the most promising guesses of each sequence that has any."""
        rooms = {}
        for sequence in sequences:
            state = self._state(sequence)
            if state.max_tokens and len(sequence.token_ids) >= state.resume_at:
                rooms[sequence] = state, min(state.max_tokens, room_of(sequence))
        best: dict[Sequence, Guesses] = {}
        for index, proposer in enumerate(self._on_host):
            self._ask(
                proposer, {one: (state.guesses[index], room) for one, (state, room) in rooms.items()}, prices, best
            )
        if self._costs:
            pause = len(sequences) // _LOOKUPS_PER_STEP
            for sequence, (state, _) in rooms.items():
                if sequence not in best and sequence.request.forced_tokens is None:
                    state.resume_at = len(sequence.token_ids) + pause
        return best

    def _guess_on_device(
        self, model: ModelProposer, offer: DraftOffer, prices: Prices, best: dict[Sequence, Guesses]
    ) -> None:
        if not model.would_pay(len(offer.sequences), prices):
            return
        rooms = {}
        for sequence in offer.sequences:
            if sequence not in best or best[sequence].surplus(prices.min_chance) < _SURE_SURPLUS:
                state = self._state(sequence)
                rooms[sequence] = state.guesses[-1], min(state.max_tokens, offer.room_of(sequence))
        self._ask(model, rooms, prices, best)

    def _choose_chain(self, num_sequences: int, prices: Prices, best: dict[Sequence, Guesses]) -> list[float]:
        """Returns the chances of the head's chain for this step, and drops the guesses that promise less."""
        if self._chains is None:
            return []
        self._chains.learn()
        chances = self._chains.paying_chances(num_sequences, prices)
        surplus = sum(chances) - len(chances) * prices.min_chance
        for sequence in [one for one, guesses in best.items() if guesses.surplus(prices.min_chance) < surplus]:
            del best[sequence]
        return chances

    def _start_chains(
        self, offer: DraftOffer, length: int, drafted: abc.Container[Sequence], max_tokens: int
    ) -> Chains:
        if self._chains is None or not length:
            return NO_CHAINS
        max_lengths = {one: min(length, self._state(one).max_tokens) for one in offer.sequences if one not in drafted}
        try:
            return self._chains.start(max_lengths, offer, max_tokens)
        except Exception:
            self._give_up(max_lengths)
            return NO_CHAINS

    def _give_up(self, sequences: abc.Iterable[Sequence]) -> None:
        logger.exception("drafting failed, so some requests go on without")
        for sequence in sequences:
            self._state(sequence).max_tokens = 0

    def _ask(
        self,
        proposer: Proposer,
        rooms: dict[Sequence, tuple[Guesses, int]],
        prices: Prices,
        best: dict[Sequence, Guesses],
    ) -> None:
        """Puts the proposer's guesses into `best` where they promise more than what is there."""
        batch = {}
        for sequence, (guesses, room) in rooms.items():
            if room > 0:
                guesses.restart(sequence, room)
                batch[sequence] = guesses
        try:
            proposer.propose(batch, prices)
        except Exception:
            self._give_up(batch)
            return
        for sequence, guesses in batch.items():
            other = best.get(sequence)
            if guesses.nodes and guesses.surplus(prices.min_chance) > (
                other.surplus(prices.min_chance) if other else 0
            ):
                best[sequence] = guesses

    def _choose(self, best: dict[Sequence, Guesses], prices: Prices, max_tokens: int) -> dict[Sequence, list[Guess]]:
        """Takes the likeliest guesses of all sequences. No guess is likelier than its parent, so each follows it."""
        candidates = []
        for sequence, guesses in best.items():
            if self._model is None or self._model.is_chain:
                nodes = _paying(guesses.nodes, prices)
            else:
                nodes = self._merged_guesses(sequence, prices)
            candidates += [(node, sequence) for node in nodes[: guesses.max_tokens]]
        if len(candidates) > max_tokens:
            candidates.sort(key=lambda candidate: candidate[0].chance, reverse=True)
            del candidates[max_tokens:]
        chosen: dict[Sequence, list[Guess]] = {}
        if sum(node.chance - prices.min_chance for node, _ in candidates) > prices.overhead:
            for node, sequence in candidates:
                chosen.setdefault(sequence, []).append(node)
        return chosen

    def _merged_guesses(self, sequence: Sequence, prices: Prices) -> list[Guess]:
        """A tree has room for the guesses of all proposers. Of equal guesses, the likeliest is kept."""
        current = [guesses for guesses in self._state(sequence).guesses if guesses.are_current(sequence)]
        by_path: dict[Path, Guess] = {}
        for node in _paying([node for guesses in current for node in guesses.nodes], prices):
            by_path.setdefault(node.path, node)
        return list(by_path.values())

    def _branches(self, sequence: Sequence, nodes: list[Guess]) -> Branches:
        """The likeliest branch comes first, since its keys and values land where they belong."""
        first: Path = ()
        others = []
        for node in nodes:
            if node.path[:-1] == first:
                first = node.path
            else:
                others.append(node.path)
        sampling = sequence.request.params.sampling
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            # The sampler's penalties read the row's history, in which only the first branch follows the sequence.
            others = []
        return [valid_start(branch, self.vocab_size) for branch in (first, *others)]


def _paying(nodes: list[Guess], prices: Prices) -> list[Guess]:
    """Returns the guesses that are worth verifying, with the likeliest first."""
    return sorted([node for node in nodes if node.chance > prices.min_chance], key=attrgetter("chance"), reverse=True)


def _may_draft(params: EngineRequest) -> bool:
    if params.beam_search or params.pooling:
        return False  # Beams have no single continuation.
    if params.sampling.top_p_decay < 1:
        return False  # A step has one top-p for each row.
    if params.logits_params and params.logits_params.processors:
        return False  # The operator's processor may keep state.
    # Routed experts are kept only for a step's own tokens.
    return not params.logprobs.routed_experts
