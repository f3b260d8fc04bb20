"""Rank 0's model runner, which has the followers run each step with it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from msgspec import structs

from headrace.kv.host_blocks import BlockTransfers, HostBlock
from headrace.parallel import commands
from headrace.parallel.followers import Followers
from headrace.runner.block_copier import pinned_copy
from headrace.runner.model_runner import ModelRunner, RunnerSetup
from headrace.scheduling.step import PLAIN_SAMPLING, DraftPass, SamplingMetadata, StepInput, StepOutput


@dataclass(eq=False)
class _SentStep:
    """A step that the followers have been sent."""

    step: StepInput
    sampling: SamplingMetadata = field(default_factory=SamplingMetadata)
    wait: Callable[[], StepOutput] | None = None
    """This is set once rank 0 has launched the step too."""


class LeaderModelRunner(ModelRunner):
    """A host block holds every rank's part of a KV block, so the cache's tiers know nothing of ranks."""

    def __init__(self, setup: RunnerSetup, followers: Followers, is_pipeline: bool) -> None:
        super().__init__(setup)
        self._followers = followers
        self._is_pipeline = is_pipeline
        self._is_warm = False
        self._has_sharded_head = setup.head is not None and setup.head.layer_spec is not None
        # In a pipeline, a CPU would wait for the earlier layers, while the next micro-batch could be sent.
        self._defers = is_pipeline and not self._on_gpu
        self._latest = _SentStep(StepInput())
        self._deferred: deque[_SentStep] = deque()
        """The steps that rank 0 has yet to launch."""
        self._unsent_tokens: list[tuple[int, int, int]] = []
        """The sampled tokens that go to the followers with the next step, as in `commands.Run.sampled`."""

    def warm_up(self) -> None:
        super().warm_up()  # Every rank warms up by itself, so these steps are not sent.
        self._is_warm = True

    def execute_model(self, step: StepInput) -> None:
        if not self._is_warm:
            return super().execute_model(step)
        with self._followers.lockstep():
            if step.transfers.reads:
                self._launch_deferred()
                self._gather_blocks(step.transfers.reads)
            self._latest = _SentStep(self._send_step(step))
            if not self._defers:
                super().execute_model(self._latest.step)

    def sample_tokens(self, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        if not self._is_warm:
            return super().sample_tokens(sampling)
        sent = self._latest
        if self._defers:
            sent.sampling = sampling
            self._deferred.append(sent)
        else:
            with self._followers.lockstep():
                sent.wait = super().sample_tokens(sampling)
        return lambda: self._wait_for(sent)

    def draft(self, draft_pass: DraftPass, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        if not self._has_sharded_head:
            return super().draft(draft_pass, sampling)
        command = commands.Draft(commands.Run.of(draft_pass.step), draft_pass.sources, draft_pass.depth)
        with self._followers.lockstep():
            for rank in self._followers.ranks:
                self._followers.send(rank, command)
            return super().draft(draft_pass, sampling)

    def _launch_deferred(self, until: _SentStep | None = None) -> None:
        """Launches the deferred steps in order: all of them, or only up to and including `until`."""
        while self._deferred and not (until and until.wait):
            sent = self._deferred.popleft()
            super().execute_model(sent.step)
            sent.wait = super().sample_tokens(sent.sampling)

    def _wait_for(self, sent: _SentStep) -> StepOutput:
        with self._followers.lockstep():
            self._launch_deferred(until=sent)
            assert sent.wait is not None
            output = sent.wait()
            self._followers.check()  # The step's collectives may have been aborted, which leaves garbage.
        if self._is_pipeline:
            step = sent.step
            sequences = zip(step.rows, step.starts, step.counts, accumulate(step.outputs), step.samples, strict=True)
            # `NO_TOKEN` is negative, and must not reach an embedding lookup.
            self._unsent_tokens += [
                (row, start + count, max(output.sampled[outputs_end - 1], 0))
                for row, start, count, outputs_end, samples in sequences
                if samples
            ]
        return output

    def _gather_blocks(self, reads: Sequence[tuple[int, HostBlock]]) -> None:
        """Fills each host block with the parts of all ranks, in the order of the ranks."""
        blocks = [block for block, _ in reads]
        wait_for_replies = self._followers.call(commands.ReadBlocks(blocks))
        parts = [self.read_blocks(blocks)]
        parts += [reply.array for reply in wait_for_replies() if reply.array is not None]
        for index, (_, host_block) in enumerate(reads):
            content = np.concatenate([part[index] for part in parts])
            host_block.data = pinned_copy(content) if self._on_gpu else content

    def _send_step(self, step: StepInput) -> StepInput:
        """Sends each follower the step with its part of the blocks to fill. Returns the step with rank 0's part."""
        command = commands.Run.of(step)
        command.sampled = self._unsent_tokens
        self._unsent_tokens = []
        num_ranks = len(self._followers.ranks) + 1
        writes = [
            (block, np.split(np.asarray(host_block.data), num_ranks)) for block, host_block in step.transfers.writes
        ]
        for rank in self._followers.ranks:
            rank_writes = [(block, parts[rank]) for block, parts in writes]
            self._followers.send(rank, structs.replace(command, writes=rank_writes))
        local_writes = [(block, HostBlock(parts[0])) for block, parts in writes]
        return replace(step, transfers=BlockTransfers(writes=local_writes))
