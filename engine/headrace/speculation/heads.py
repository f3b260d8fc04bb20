"""Drafts with a head in the model's own runner, from the hidden states that the last step has left on the device."""

import itertools
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from headrace.scheduling.plan import ScheduledSequence, StepPlan
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import DraftPass, SamplingMetadata, StepInput, StepOutput, StepRunner
from headrace.speculation.model_proposer import ModelProposer, Tip
from headrace_kernels import BLOCK_TOKENS, MAX_TREE_NODES


@dataclass(slots=True)
class _Origin:
    """Where a sequence's draft starts from."""

    last: ScheduledSequence
    """What the sequence did in the last step."""
    accepted: list[int]
    """The indices of the nodes of that step's draft that lead to the sequence's last token."""
    slots: list[Tip] = field(default_factory=list)
    """The guesses whose keys and values the head has written so far, in the order of their slots."""


class _HeadProposer(ModelProposer):
    def __init__(
        self,
        get_runner: Callable[[], StepRunner],
        choices: abc.Sequence[abc.Sequence[int]],
        max_outputs: int,
        waits_are_free: bool,
    ) -> None:
        """The runner is built again whenever the weights or the memory change, so `get_runner` gives today's."""
        super().__init__(choices, max_outputs, waits_are_free)
        self._get_runner = get_runner
        self._last_plan: StepPlan | None = None
        self._origins: dict[Sequence, _Origin] = {}

    def note_launch(self, plan: StepPlan) -> None:
        self._last_plan = plan

    def _begin(self, tips: list[Tip]) -> list[Tip]:
        """Only a sequence whose last token but one was in the last step has its hidden state at hand."""
        plan = self._last_plan
        if plan is None:
            return []
        last_step = {scheduled.sequence: scheduled for scheduled in plan.scheduled}
        for index, (sequence, start) in enumerate(
            zip(plan.fast_decodes.sequences, plan.fast_decodes.starts, strict=True)
        ):
            last_step[sequence] = ScheduledSequence(sequence, start, 1, 0, True, first_token=index, first_output=index)
        self._origins = {}
        for tip in tips:
            last = last_step.get(tip.sequence)
            if last is not None and not tip.sequence.row_is_stale and (accepted := _accepted_nodes(last)) is not None:
                self._origins[tip.sequence] = _Origin(last, accepted)
        return [tip for tip in tips if tip.sequence in self._origins]

    def _end(self) -> None:
        self._origins = {}


def _accepted_nodes(last: ScheduledSequence) -> list[int] | None:
    token_ids = last.sequence.token_ids
    end = last.start + last.num_tokens
    if not 0 <= len(token_ids) - 1 - end <= len(last.draft):
        return None
    path = tuple(token_ids[end:-1])
    if path and path not in last.draft.nodes:
        return None
    return [last.draft.nodes[path[: depth + 1]] for depth in range(len(path))]


class LayerHeadProposer(_HeadProposer):
    """Drafts with an MTP or EAGLE-3 head. A guess takes a slot in the sequence's blocks, past its tokens."""

    def __init__(
        self,
        get_runner: Callable[[], StepRunner],
        choices: abc.Sequence[abc.Sequence[int]],
        max_outputs: int,
        waits_are_free: bool,
    ) -> None:
        super().__init__(get_runner, choices, max_outputs, waits_are_free)
        inner_nodes = {tuple(choice[:length]) for choice in choices for length in range(1, len(choice))}
        self.num_lookahead_slots = min(len(inner_nodes), MAX_TREE_NODES)

    def _can_grow(self, tip: Tip) -> bool:
        """The head writes only into blocks that the device has had since the last step. A new one may be on its way."""
        origin = self._origins[tip.sequence]
        last = origin.last
        num_used = last.start + last.num_tokens + len(last.draft) + last.num_lookahead_slots
        num_slots = -(-num_used // BLOCK_TOKENS) * BLOCK_TOKENS
        num_taken = len(origin.slots)
        if len(tip.sequence.token_ids) + num_taken > num_slots or num_taken + 1 >= min(
            tip.guesses.max_tokens, MAX_TREE_NODES
        ):
            return False
        origin.slots.append(tip)
        return True

    def _start_pass(self, depth: int, tips: list[Tip], sampling: SamplingMetadata) -> Callable[[], StepOutput]:
        draft_pass = self._later_pass(depth, tips) if depth else self._first_pass(tips)
        return self._get_runner().draft(draft_pass, sampling)

    def _first_pass(self, tips: list[Tip]) -> DraftPass:
        """It also computes the accepted nodes of a later branch, whose keys and values lie in the wrong slots."""
        rows = []
        starts = []
        counts = []
        sources: list[int] = []
        token_writes = []
        for tip in tips:
            sequence = tip.sequence
            origin = self._origins[sequence]
            first_node = origin.last.first_token + origin.last.num_tokens
            misplaced = [node for depth, node in enumerate(origin.accepted) if node != depth]
            nodes = misplaced or origin.accepted[-1:] or [-1]
            start = len(sequence.token_ids) - 1 - len(nodes)
            assert sequence.row is not None
            rows.append(sequence.row)
            starts.append(start)
            counts.append(len(nodes))
            sources += [first_node + node for node in nodes]
            if misplaced or sequence.request.params.draft:
                token_writes.append((sequence.row, start + 1, sequence.token_ids[start + 1 :]))
        step = StepInput(rows, starts, counts, [1] * len(rows), [True] * len(rows), token_writes=token_writes)
        return DraftPass(step, sources, 0)

    def _later_pass(self, depth: int, tips: list[Tip]) -> DraftPass:
        rows = []
        starts = []
        counts = []
        token_writes = []
        tree_mask: dict[int, int] = {}
        for sequence, members in itertools.groupby(tips, attrgetter("sequence")):
            own_tips = list(members)
            slots = self._origins[sequence].slots
            num_earlier = len(slots) - len(own_tips)
            start = len(sequence.token_ids) - 1 + num_earlier
            assert sequence.row is not None
            rows.append(sequence.row)
            starts.append(start)
            counts.append(len(own_tips))
            if self.is_chain:
                continue  # The last pass has appended its guess to the row.
            token_writes.append((sequence.row, start + 1, [tip.node.token_id for tip in own_tips if tip.node]))
            for slot, tip in enumerate(own_tips, num_earlier):
                earlier = enumerate(reversed(slots[:slot]))
                if hidden := sum(1 << back for back, other in earlier if tip.ranks[: len(other.ranks)] != other.ranks):
                    tree_mask[tip.output] = hidden
        step = StepInput(
            rows, starts, counts, counts, [True] * len(rows), token_writes=token_writes, tree_mask=tree_mask
        )
        return DraftPass(step, [tip.parent.output for tip in tips if tip.parent], depth)


class MedusaProposer(_HeadProposer):
    """Each depth has a head of its own, and all read the hidden state from which the last token was sampled."""

    def _begin(self, tips: list[Tip]) -> list[Tip]:
        return [tip for tip in super()._begin(tips) if self._origins[tip.sequence].last.samples]

    def _start_pass(self, depth: int, tips: list[Tip], sampling: SamplingMetadata) -> Callable[[], StepOutput]:
        """A head's guesses do not depend on the branch, so a sequence's tips share one output."""
        outputs = {sequence: index for index, sequence in enumerate(dict.fromkeys(tip.sequence for tip in tips))}
        for tip in tips:
            tip.output = outputs[tip.sequence]
        for queried in sampling.scores.values():
            del queried[len(outputs) :]
        rows = []
        starts = []
        sources = []
        for sequence in outputs:
            origin = self._origins[sequence]
            assert sequence.row is not None
            rows.append(sequence.row)
            starts.append(len(sequence.token_ids) - 2 + depth)
            sources.append(origin.last.sampled_output + (1 + origin.accepted[-1] if origin.accepted else 0))
        ones = [1] * len(rows)
        step = StepInput(rows, starts, ones, ones, [True] * len(rows))
        return self._get_runner().draft(DraftPass(step, sources, depth), sampling)
