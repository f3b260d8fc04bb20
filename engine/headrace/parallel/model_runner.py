"""Rank 0's runner, which has the other ranks run each step with it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec import structs

from headrace.kv.pages import BlockTransfers, HostBlock
from headrace.parallel import commands
from headrace.parallel.ranks import Ranks
from headrace.runner.model_runner import ModelRunner
from headrace.scheduling.step import PLAIN_SAMPLING, SamplingMetadata, StepInput, StepOutput


@dataclass(eq=False)
class _Launch:
    step: StepInput
    sampling: SamplingMetadata
    outcome: Callable[[], StepOutput] | None = None


class LeaderModelRunner(ModelRunner):
    """A page holds every rank's part of a block, so the tiers know nothing of ranks."""

    def __init__(self, ranks: Ranks, is_pipeline: bool, *parts: Any) -> None:
        super().__init__(*parts)
        self._ranks, self._is_pipeline, self._is_warm = ranks, is_pipeline, False
        self._deferred: deque[_Launch] = deque()
        self._sampled: list[tuple[int, int, int]] = []

    def warm_up(self) -> None:
        super().warm_up()  # every rank does so by itself
        self._is_warm = True

    def launch(self, step: StepInput, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        if not self._is_warm:
            return super().launch(step, sampling)
        with self._ranks.in_step():
            if step.transfers.reads:
                self._catch_up()
                self._read_pages(step.transfers.reads)
            self._deferred.append(launch := _Launch(self._order(step), sampling))
            # A CPU would wait here for the stage before, while the next micro-batch could be on its way.
            if self._on_gpu or not self._is_pipeline:
                self._catch_up()
        return lambda: self._finish(launch)

    def _catch_up(self, until: _Launch | None = None) -> None:
        while self._deferred and not (until and until.outcome):
            launch = self._deferred.popleft()
            launch.outcome = super().launch(launch.step, launch.sampling)

    def _finish(self, launch: _Launch) -> StepOutput:
        with self._ranks.in_step():
            self._catch_up(launch)
            assert launch.outcome is not None
            step_output, step = launch.outcome(), launch.step
        if self._is_pipeline:
            sequences = zip(step.rows, step.starts, step.counts, accumulate(step.outputs), step.samples, strict=True)
            self._sampled += [
                (row, start + count, max(step_output.sampled[end - 1], 0))
                for row, start, count, end, samples in sequences
                if samples
            ]
        return step_output

    def _read_pages(self, reads: Sequence[tuple[int, HostBlock]]) -> None:
        answers = self._ranks.ask(commands.Read(blocks := [block for block, _ in reads]))
        parts = [self.read_blocks(blocks), *(answer.array for answer in answers() if answer.array is not None)]
        for index, (_, page) in enumerate(reads):
            page.data = np.concatenate([part[index] for part in parts])

    def _order(self, step: StepInput) -> StepInput:
        """Returns this rank's own part of it."""
        order, count = commands.Run.of(step), len(self._ranks.others) + 1
        order.sampled, self._sampled = self._sampled, []
        writes = [(block, np.split(np.asarray(page.data), count)) for block, page in step.transfers.writes]
        for rank in self._ranks.others:
            self._ranks.tell(rank, structs.replace(order, writes=[(block, parts[rank]) for block, parts in writes]))
        return replace(step, transfers=BlockTransfers(writes=[(block, HostBlock(parts[0])) for block, parts in writes]))
