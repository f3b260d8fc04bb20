"""A smaller model drafts. It samples with the target's own noise, so the two agree as often as they can."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from headrace.kv.manager import KvCacheManager, SequenceBlocks
from headrace.protocol.model_info import ModelInfo
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import RowSettings, StepInput, StepOutput, StepRunner, block_table_entries
from headrace.speculation.proposer import Branches, Proposer

_FEWEST = 2


@dataclass
class _Row:
    blocks: SequenceBlocks
    computed: list[int] = field(default_factory=list)
    """The tokens whose KV the blocks hold, for whichever sequence had the row last."""


class DraftModelProposer(Proposer):
    def __init__(
        self, runner: StepRunner, kv: KvCacheManager, model: ModelInfo, max_num_tokens: int, target_vocabulary: int
    ) -> None:
        """Drives the draft model's runner itself, since a sequence must be rolled back after every rejection."""
        self._runner, self._kv, self._model = runner, kv, model
        self._budget, self._target_vocabulary = max_num_tokens, target_vocabulary
        self._rows: dict[int, _Row] = {}

    def propose(self, sequence: Sequence, most: int) -> Branches:
        token_ids, request, row = sequence.token_ids, sequence.request.params, sequence.row
        # Each token costs a step of the small model, so drafts grow only while they are accepted.
        count = min(
            most,
            (sequence.draft_result.accepted if sequence.draft_result else 0) + _FEWEST,
            self._model.max_model_len - len(token_ids),
        )
        if row is None or count < 1 or max(token_ids) >= self._model.vocab_size:
            return []
        state = self._claim(row, len(token_ids) + count)
        start = _common_length(state.computed, token_ids[:-1])
        # The first step also tells the device the row's settings, tokens and blocks.
        step = StepInput(
            settings=[RowSettings(row, request.sampling, len(request.prompt_token_ids), sequence.index)],
            token_writes=[(row, start, token_ids[start:])],
            new_blocks=block_table_entries(row, state.blocks),
        )
        outcomes: list[Callable[[], StepOutput]] = []
        while len(outcomes) < count:
            end = start + 1 if outcomes else min(start + self._budget, len(token_ids))
            samples = end >= len(token_ids)
            wait = self._runner.launch(
                replace(
                    step, rows=[row], starts=[start], counts=[end - start], outputs=[int(samples)], samples=[samples]
                )
            )
            if samples:
                outcomes.append(wait)
            start = end
            step = StepInput()
        draft = [step_output().sampled[0] for step_output in outcomes]
        valid = next((place for place, one in enumerate(draft) if not 0 <= one < self._target_vocabulary), count)
        state.computed = token_ids + draft[: min(valid, count - 1)]
        return [draft[:valid]]

    def _claim(self, row: int, num_tokens: int) -> _Row:
        state = self._rows.pop(row, None) or _Row(self._kv.empty_blocks())
        while self._kv.num_blocks_to_allocate(state.blocks, num_tokens) > self._kv.pool.num_free:
            self._kv.free(self._rows.pop(next(iter(self._rows))).blocks)
        self._kv.allocate_slots(state.blocks, num_tokens)
        self._rows[row] = state
        return state

    def close(self) -> None:
        self._runner.close()


def _common_length(one: list[int], other: list[int]) -> int:
    length = min(len(one), len(other))
    settled = max(length - 64, 0)  # they differ only near the end, unless the row has changed hands
    start = settled if one[:settled] == other[:settled] else 0
    return next((place for place in range(start, length) if one[place] != other[place]), length)
