"""A smaller model drafts. It samples with the target's own noise, so the two agree as often as they can."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile

from headrace.kv.manager import KvCacheManager, SequenceBlocks
from headrace.protocol.model_info import ModelInfo
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import RowSettings, StepInput, StepOutput, StepRunner, block_table_entries
from headrace.speculation.proposer import Branches, Proposer

_MIN_DRAFT_TOKENS = 2
_COMPARED_TAIL = 64


@dataclass
class _Row:
    blocks: SequenceBlocks
    computed: list[int] = field(default_factory=list)
    """The tokens whose KV the blocks hold, for whichever sequence had the row last."""


class DraftModelProposer(Proposer):
    def __init__(
        self, runner: StepRunner, kv: KvCacheManager, model: ModelInfo, max_num_tokens: int, target_vocab_size: int
    ) -> None:
        """Drives the draft model's runner itself, since a sequence must be rolled back after every rejection."""
        self._runner = runner
        self._kv = kv
        self._model = model
        self._budget = max_num_tokens
        self._target_vocab_size = target_vocab_size
        self._rows: dict[int, _Row] = {}

    def propose(self, sequence: Sequence, max_tokens: int) -> Branches:
        token_ids = sequence.token_ids
        params = sequence.request.params
        row = sequence.row
        # Each token costs a step of the small model, so drafts grow only while they are accepted.
        count = min(
            max_tokens,
            (sequence.draft_result.accepted if sequence.draft_result else 0) + _MIN_DRAFT_TOKENS,
            self._model.max_model_len - len(token_ids),
        )
        if row is None or count < 1 or max(token_ids) >= self._model.vocab_size:
            return []
        state = self._claim(row, len(token_ids) + count)
        start = _common_length(state.computed, token_ids[:-1])
        # The first step also tells the device the row's settings, tokens and blocks.
        step = StepInput(
            settings=[RowSettings(row, params.sampling, len(params.prompt_token_ids), sequence.index)],
            token_writes=[(row, start, token_ids[start:])],
            new_blocks=block_table_entries(row, state.blocks),
        )
        waits: list[Callable[[], StepOutput]] = []
        while len(waits) < count:
            end = start + 1 if waits else min(start + self._budget, len(token_ids))
            samples = end >= len(token_ids)
            self._runner.execute_model(
                replace(
                    step, rows=[row], starts=[start], counts=[end - start], outputs=[int(samples)], samples=[samples]
                )
            )
            wait = self._runner.sample_tokens()
            if samples:
                waits.append(wait)
            start = end
            step = StepInput()
        draft = [wait().sampled[0] for wait in waits]
        draft = list(takewhile(lambda token_id: 0 <= token_id < self._target_vocab_size, draft))
        state.computed = token_ids + draft[: count - 1]
        return [draft]

    def _claim(self, row: int, num_tokens: int) -> _Row:
        """Gives the row blocks for so many tokens. The rows that have drafted least recently give up theirs."""
        state = self._rows.pop(row, None) or _Row(self._kv.empty_blocks())
        while self._kv.num_blocks_to_allocate(state.blocks, num_tokens) > self._kv.pool.num_free:
            self._kv.free(self._rows.pop(next(iter(self._rows))).blocks)
        self._kv.allocate_slots(state.blocks, num_tokens)
        self._rows[row] = state
        return state

    def close(self) -> None:
        self._runner.close()


def _common_length(left: list[int], right: list[int]) -> int:
    length = min(len(left), len(right))
    # The lists differ only near their ends, unless the row has passed to another sequence.
    start = max(length - _COMPARED_TAIL, 0)
    if left[:start] != right[:start]:
        start = 0
    return next((position for position in range(start, length) if left[position] != right[position]), length)
