"""A step while the scheduler puts it together, and the plan that results."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from headrace.kv.host_blocks import BlockTransfers
from headrace.protocol.media import MropePositions
from headrace.protocol.request import EngineRequest
from headrace.scheduling.draft_tree import NO_DRAFT, DraftTree
from headrace.scheduling.fast_chains import NO_CHAINS, Chains, FastChains
from headrace.scheduling.fast_decode import FastDecodes
from headrace.scheduling.state import RequestState, Sequence
from headrace.scheduling.step import RowSettings, StateCopy, StepInput, block_table_entries
from headrace_kernels.links import RowLinks


@dataclass(slots=True, eq=False)
class ScheduledSequence:
    """What one sequence does in a step.

    Its outputs are, in this order, the scored positions of its prompt, the position that it samples from, and one for
    each draft token.
    """

    sequence: Sequence
    start: int
    num_tokens: int
    """The tokens to compute from position `start`, without the draft."""
    num_scored: int
    """The positions of the prompt, short of its last, that get logits."""
    samples: bool
    draft: DraftTree = NO_DRAFT
    num_lookahead_slots: int = 0
    """How many slots it has at least past its draft."""
    num_known_blocks: int = 0
    """How many entries of its block tables the device has already."""
    first_token: int = 0
    """The index of its first token among all tokens of the step."""
    first_output: int = 0
    """The index of its first output among all outputs of the step."""

    @classmethod
    def of(cls, sequence: Sequence, max_tokens: int, outputs_left: int) -> Self | None:
        """Takes as many of `max_tokens` as the step has outputs for. Returns None if that leaves no token."""
        start = sequence.num_computed_tokens
        next_scored = sequence.request.next_scored
        num_tokens = max_tokens
        num_scored = 0
        if next_scored is not None:
            last_position = len(sequence.request.params.prompt_token_ids) - 1
            if min(start + num_tokens, last_position) - next_scored > outputs_left:
                num_tokens = next_scored + outputs_left - start
            num_scored = max(min(start + num_tokens, last_position) - next_scored, 0)
        if not num_tokens:
            return None
        return cls(sequence, start, num_tokens, num_scored, samples=start + num_tokens == sequence.length)

    @property
    def first_scored(self) -> int:
        """The first position of the prompt that gets logits."""
        return self.start + self.num_tokens - self.samples - self.num_scored

    @property
    def sampled_output(self) -> int:
        """The index of the output from which the token after the last known one is sampled."""
        return self.first_output + self.num_scored


@dataclass(frozen=True, slots=True)
class StepPlan:
    """A planned step, and the sequences behind its rows. They keep their rows and blocks until it is retired."""

    step: StepInput
    fast_decodes: FastDecodes
    fast_chains: FastChains
    scheduled: list[ScheduledSequence]
    """The sequences that take the general path."""
    started: list[RequestState]
    """The requests that run for the first time."""

    @property
    def sequences(self) -> list[Sequence]:
        """All sequences, in the order of the step's rows."""
        general = [scheduled.sequence for scheduled in self.scheduled]
        return self.fast_decodes.sequences + self.fast_chains.sequences + general


class StepBuilder:
    """Collects a step's work within its budgets. Only the scheduler sees it."""

    def __init__(self, max_tokens: int, max_extra_outputs: int) -> None:
        self.tokens_left = max_tokens
        self.outputs_left = max_extra_outputs
        """The outputs that are left beyond the one of each sequence, for drafts and for scoring prompts."""
        self.scheduled: list[ScheduledSequence] = []
        self.started: list[RequestState] = []
        self.block_copies: list[tuple[int, int]] = []
        self.new_blocks: list[tuple[int, int, int, int]] = []
        """The blocks that sequences on the fast path have taken."""
        self.state_copies: list[StateCopy] = []
        self.fast_decodes = _NO_FAST_DECODES
        self.fast_chains = _NO_FAST_CHAINS

    @property
    def is_empty(self) -> bool:
        return not (self.fast_decodes.sequences or self.fast_chains.sequences or self.scheduled)

    def add_fast_decodes(self, sequences: list[Sequence]) -> None:
        """It may be called only while the step is empty."""
        self.fast_decodes = FastDecodes(sequences)
        self.tokens_left -= len(sequences)

    def add(self, scheduled: ScheduledSequence) -> None:
        self.scheduled.append(scheduled)
        # An image that cannot be split may exceed a budget that the operator has lowered.
        self.tokens_left = max(self.tokens_left - scheduled.num_tokens, 0)
        self.outputs_left -= scheduled.num_scored

    def leave_fast_path(self, leaving: list[ScheduledSequence]) -> None:
        """Moves decodes that are already in the step to the general path."""
        self.fast_decodes.leave([scheduled.sequence for scheduled in leaving])
        self.scheduled += leaving

    def add_fast_chains(self, chains: Chains) -> None:
        """Takes decodes that are already in the step, on either path, and gives them these drafts."""
        self.fast_chains = FastChains(chains)
        self.fast_decodes.leave(chains.sequences)
        moved = set(chains.sequences)
        self.scheduled = [scheduled for scheduled in self.scheduled if scheduled.sequence not in moved]
        num_drafted = sum(chains.lengths)
        self.tokens_left -= num_drafted
        self.outputs_left -= num_drafted

    def add_draft(self, scheduled: ScheduledSequence, draft: DraftTree) -> None:
        scheduled.draft = draft
        self.tokens_left -= len(draft)
        self.outputs_left -= len(draft)

    def build(
        self, transfers: BlockTransfers, has_adapters: bool, encoder_inputs: list[tuple[EngineRequest, RowLinks]]
    ) -> StepPlan:
        fast_decodes = self.fast_decodes
        chains = self.fast_chains
        num_decodes = len(fast_decodes.sequences)
        rows = fast_decodes.rows + chains.rows
        starts = fast_decodes.starts + chains.starts
        chain_counts = [1 + length for length in chains.lengths]
        counts = [1] * num_decodes + chain_counts
        outputs = list(counts)
        samples = [True] * len(rows)
        next_token = next_output = num_decodes + sum(chain_counts)
        updates = _RowUpdates()
        draft_lengths = dict(enumerate(chains.lengths, num_decodes))
        client_drafts = []
        for scheduled in self.scheduled:
            row = scheduled.sequence.row
            assert row is not None
            scheduled.first_token = next_token
            scheduled.first_output = next_output
            updates.add(row, scheduled)
            if scheduled.draft:
                draft_lengths[len(rows)] = len(scheduled.draft)
                if scheduled.sequence.request.params.draft:
                    client_drafts.append(len(rows))
            rows.append(row)
            starts.append(scheduled.start)
            counts.append(scheduled.num_tokens + len(scheduled.draft))
            outputs.append(scheduled.num_scored + scheduled.samples + len(scheduled.draft))
            samples.append(scheduled.samples)
            next_token += counts[-1]
            next_output += outputs[-1]
        step = StepInput(
            rows=rows,
            starts=starts,
            counts=counts,
            outputs=outputs,
            samples=samples,
            settings=updates.settings,
            token_writes=updates.token_writes,
            new_blocks=self.new_blocks + updates.new_blocks,
            block_copies=self.block_copies,
            tree_mask=updates.tree_mask,
            links=updates.links,
            has_adapters=has_adapters,
            input_embeddings=updates.input_embeddings,
            mrope_positions=updates.mrope_positions,
            bidirectional_spans=updates.bidirectional_spans,
            encoder_inputs=encoder_inputs,
            transfers=transfers,
            state_copies=self.state_copies,
            draft_lengths=draft_lengths,
            client_drafts=client_drafts,
        )
        return StepPlan(step, fast_decodes, chains, self.scheduled, self.started)


_NO_FAST_DECODES = FastDecodes([])
_NO_FAST_CHAINS = FastChains(NO_CHAINS)


class _RowUpdates:
    """Collects what the device does not know yet of the scheduled sequences. The fields are those of `StepInput`."""

    def __init__(self) -> None:
        self.settings: list[RowSettings] = []
        self.links: list[tuple[int, RowLinks]] = []
        self.token_writes: list[tuple[int, int, list[int]]] = []
        self.new_blocks: list[tuple[int, int, int, int]] = []
        self.tree_mask: dict[int, int] = {}
        self.input_embeddings: list[tuple[np.ndarray, Any]] = []
        self.mrope_positions: list[tuple[int, MropePositions]] = []
        self.bidirectional_spans: list[tuple[int, int]] = []

    def add(self, row: int, scheduled: ScheduledSequence) -> None:
        sequence = scheduled.sequence
        params = sequence.request.params
        prompt = params.prompt_token_ids
        start = scheduled.start
        draft = scheduled.draft
        if sequence.row_is_stale:
            self.settings.append(RowSettings(row, params.sampling, len(prompt), sequence.index))
            self.links.append((row, sequence.links))
            token_ids = sequence.token_ids + draft.token_ids
            if params.prompt_embeddings is not None:
                token_ids = params.prompt_embeddings.device_ids(token_ids)
            self.token_writes.append((row, 0, token_ids))
            if params.mrope_positions is not None:
                self.mrope_positions.append((row, params.mrope_positions))
        elif sequence.last_token_is_stale or draft:
            token_ids = sequence.token_ids[start:] + draft.token_ids
            if params.prompt_embeddings is not None and start < len(prompt):
                token_ids = params.prompt_embeddings.device_ids(token_ids)
            self.token_writes.append((row, start, token_ids))
        first_new_block = 0 if sequence.row_is_stale else scheduled.num_known_blocks
        self.new_blocks += block_table_entries(row, sequence.blocks, first_new_block)
        sequence.row_is_stale = False
        sequence.last_token_is_stale = False
        if draft:
            nodes = enumerate(draft.tree_mask(), scheduled.first_token + scheduled.num_tokens)
            self.tree_mask |= {token: hidden_bits for token, hidden_bits in nodes if hidden_bits}
        if params.prompt_embeddings is not None and params.encoder_input is None and start < len(prompt):
            end = start + scheduled.num_tokens
            offsets, embeddings = params.prompt_embeddings.lookup(prompt[start:end], on_device=True)
            self.input_embeddings.append((scheduled.first_token + offsets, embeddings))
            shift = scheduled.first_token - start
            self.bidirectional_spans += [
                (max(span_start, start) + shift, span_end + shift)
                for span_start, span_end in params.bidirectional_spans
                if start < span_end <= end
            ]
