"""A smaller model drafts. It samples with the target's own noise, so the two agree as often as they can."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headrace.kv.manager import KvCacheManager, SequenceBlocks
from headrace.protocol.model_info import ModelInfo
from headrace.scheduling.step import (
    RowSettings,
    SamplingMetadata,
    StepInput,
    StepOutput,
    StepRunner,
    block_table_entries,
)
from headrace.speculation.model_proposer import ModelProposer, Tip, chain

_COMPARED_TAIL = 64


@dataclass
class _Row:
    blocks: SequenceBlocks
    computed: list[int] = field(default_factory=list)
    """The tokens whose KV the blocks hold, for whichever sequence had the row last."""
    num_known_blocks: int = 0
    """How many entries of its block tables the device has."""


class DraftModelProposer(ModelProposer):
    def __init__(
        self,
        runner: StepRunner,
        kv: KvCacheManager,
        model: ModelInfo,
        max_num_tokens: int,
        max_draft_tokens: int,
        waits_are_free: bool,
    ) -> None:
        """Drives the draft model's runner itself, since a sequence must be rolled back after every rejection."""
        super().__init__(chain(max_draft_tokens), min(model.max_batch_size, max_num_tokens), waits_are_free)
        self._runner = runner
        self._kv = kv
        self._model = model
        self._budget = max_num_tokens
        self._rows: dict[int, _Row] = {}
        self._last_computed: dict[int, Tip] = {}
        """By row, the deepest tip that a pass of the current draft has computed."""

    def close(self) -> None:
        self._runner.close()

    def _begin(self, tips: list[Tip]) -> list[Tip]:
        self._last_computed = {}
        for tip in tips:
            params = tip.sequence.request.params
            num_tokens = len(tip.sequence.token_ids) + tip.guesses.max_tokens
            is_readable = params.prompt_embeddings is None and num_tokens <= self._model.max_model_len
            if is_readable and self._claim(_row_of(tip), num_tokens):
                self._last_computed[_row_of(tip)] = tip
        return list(self._last_computed.values())

    def _claim(self, row: int, num_tokens: int) -> bool:
        """Gives the row blocks for so many tokens. The rows that have drafted least recently give up theirs."""
        state = self._rows.pop(row, None) or _Row(self._kv.empty_blocks())
        while self._kv.num_blocks_to_allocate(state.blocks, num_tokens) > self._kv.pool.num_free:
            oldest = next(iter(self._rows))
            if oldest in self._last_computed:
                self._kv.free(state.blocks)
                return False
            self._kv.free(self._rows.pop(oldest).blocks)
        self._kv.allocate_slots(state.blocks, num_tokens)
        self._rows[row] = state
        return True

    def _start_pass(self, depth: int, tips: list[Tip], sampling: SamplingMetadata) -> Callable[[], StepOutput]:
        rows = list(map(_row_of, tips))
        self._last_computed.update(zip(rows, tips, strict=True))
        ones = [1] * len(rows)
        if depth:
            starts = [len(tip.sequence.token_ids) - 1 + depth for tip in tips]
            self._runner.execute_model(StepInput(rows, starts, ones, ones, [True] * len(rows)))
        else:
            self._runner.execute_model(self._catch_up(tips))
        return self._runner.sample_tokens(sampling)

    def _catch_up(self, tips: list[Tip]) -> StepInput:
        """Returns the step that ends with each sequence's last token. What does not fit into that is computed first."""
        settings = []
        token_writes = []
        new_blocks = []
        starts = []
        for tip in tips:
            row = _row_of(tip)
            state = self._rows[row]
            token_ids = tip.sequence.token_ids
            params = tip.sequence.request.params
            start = _common_length(state.computed, token_ids[:-1])
            starts.append(start)
            state.computed = []  # Nothing is known of the blocks if a pass fails.
            settings.append(RowSettings(row, params.sampling, len(params.prompt_token_ids), tip.sequence.index))
            token_writes.append((row, start, token_ids[start:]))
            new_blocks += block_table_entries(row, state.blocks, state.num_known_blocks)
            state.num_known_blocks = len(state.blocks)
        updates: dict[str, Any] = {"settings": settings, "token_writes": token_writes, "new_blocks": new_blocks}
        counts = [len(tip.sequence.token_ids) - start for tip, start in zip(tips, starts, strict=True)]
        while sum(counts) > self._budget:
            index = counts.index(max(counts))
            count = min(counts[index] - 1, self._budget)
            self._runner.execute_model(
                StepInput([_row_of(tips[index])], [starts[index]], [count], [0], [False], **updates)
            )
            self._runner.sample_tokens()
            starts[index] += count
            counts[index] -= count
            updates = {}
        return StepInput(list(map(_row_of, tips)), starts, counts, [1] * len(tips), [True] * len(tips), **updates)

    def _end(self) -> None:
        for row, tip in self._last_computed.items():
            self._rows[row].computed = [*tip.sequence.token_ids, *(tip.node.path if tip.node else ())]
        self._last_computed = {}


def _row_of(tip: Tip) -> int:
    assert tip.sequence.row is not None
    return tip.sequence.row


def _common_length(left: list[int], right: list[int]) -> int:
    length = min(len(left), len(right))
    # The lists differ only near their ends, unless the row has passed to another sequence.
    start = max(length - _COMPARED_TAIL, 0)
    if left[:start] != right[:start]:
        start = 0
    return next((position for position in range(start, length) if left[position] != right[position]), length)
