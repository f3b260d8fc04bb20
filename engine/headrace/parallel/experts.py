"""Expert parallelism: each replica holds some of the experts, and computes attention by itself.

A forward pass is a round of all replicas. At each MoE layer they gather their tokens, and add up what their experts
make of them. A replica with no step of its own takes part with no tokens, and when none has a step, all rest.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch

from headrace.api.layer_configs import ParallelConfig
from headrace.base.errors import first_line
from headrace.ipc.launch import Launch
from headrace.models.families.modules import MoeSpec
from headrace.models.layers.moe import MoeBuffers, RoutedExperts
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.parallel.groups import all_reduce, flat_rows, open_group, open_store
from headrace.runner.topology import Topology
from headrace.runner.worker import cuda_index
from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels, Program

_FOREVER = timedelta(days=3650)
_GRACE_SECONDS = 0.01
"""A replica that was just busy gets this long to come with its next step, which would else need a round more."""


def _wakeup_key(rank: int, round_index: int) -> str:
    """Returns the key in the store whose arrival tells a replica that a round has begun."""
    return f"wakeup {rank} {round_index}"


class _Rounds:
    """One replica's part in the rounds. Either its step loop takes part in a round, or else a background thread."""

    def __init__(
        self, config: ParallelConfig, launch: Launch, kernels: Kernels, on_loss: Callable[[str], object]
    ) -> None:
        self.rank = launch.rank or 0
        self.size = config.data_parallel
        self._kernels = kernels
        self._on_loss = on_loss
        self._store = open_store(launch.address, launch.port or 0, hosts=self.rank == 0)
        # A wait blocks its connection, so the background thread has one to itself.
        self._wakeup_store = open_store(launch.address, launch.port or 0, hosts=False)
        self._device_group = open_group(self._store, "experts", self.rank, self.size, kernels.device)
        self._cpu_group = open_group(self._store, "rounds", self.rank, self.size, torch.device("cpu"))
        # NCCL allocates its buffers at their first use, which must come before the KV pool is sized.
        self._device_group.allreduce(torch.zeros(1, device=kernels.device)).wait()
        self._reduces_in_rank_order = kernels.device.type == "cpu" or config.deterministic
        self._condition = threading.Condition()
        """The thread that takes part in a round holds this from its beginning to its end. Its lock is reentrant."""
        self._round_index = 0
        self._is_in_round = False
        self._token_counts = [0] * self.size
        """How many tokens each replica has in the latest round."""
        self._programs: list[Program] = []

    def add_layer(self, experts: RoutedExperts, local: MoeBuffers) -> Program:
        """Builds the program that runs this replica's experts of one layer on the tokens of all replicas."""
        kernels = self._kernels
        if not self._programs:
            max_tokens = local.tokens * self.size
            self._buffers = MoeBuffers(local.spec, kernels, max_tokens)
            self._batch = kernels.batch(BatchLimits(2, max_tokens, BLOCK_TOKENS), group=1)
            self._inputs = kernels.buffer(max_tokens, local.spec.hidden_size)
            self._results = kernels.buffer(max_tokens, local.spec.hidden_size)
        calls = experts.calls(self._buffers, self._inputs, self._results, accumulate=False)
        program = kernels.build(calls, self._batch)
        self._programs.append(program)
        return program

    def start(self) -> None:
        threading.Thread(target=self._serve_others, name="headrace-rounds", daemon=True).start()

    def begin(self, num_tokens: int) -> None:
        """Begins a round for a step of this replica, and wakes the others."""
        self._condition.acquire()
        if self._is_in_round:
            self._on_loss("a step failed in the middle of a round of the replicas that share experts")
        keys = [_wakeup_key(rank, self._round_index) for rank in range(self.size)]
        self._store.multi_set(keys, [""] * self.size)
        self._exchange_token_counts(num_tokens)

    def end(self, _num_tokens: int) -> None:
        self._round_index += 1
        self._is_in_round = False
        self._condition.notify()
        self._condition.release()

    def run_layer(self, program: Program, x: torch.Tensor | None = None, residual: torch.Tensor | None = None) -> None:
        """Runs one MoE layer with all replicas. A replica that has tokens in `x` gets their results in `residual`."""
        counts = self._token_counts
        num_tokens = counts[self.rank]
        total_tokens = sum(counts)
        padded, *gathered = self._inputs.new_zeros(self.size + 1, max(counts), self._inputs.shape[1])
        if x is not None:
            padded[:num_tokens] = x[:num_tokens]
        self._device_group.allgather(gathered, padded).wait()
        self._inputs[:total_tokens] = torch.cat([rows[:count] for rows, count in zip(gathered, counts, strict=True)])
        program.run(StepShape(total_tokens, 0, 0))
        all_reduce(self._device_group, flat_rows(self._results, total_tokens), self._reduces_in_rank_order)
        if residual is not None:
            first_token = sum(counts[: self.rank])
            residual[:num_tokens] += self._results[first_token : first_token + num_tokens]

    def _exchange_token_counts(self, num_tokens: int) -> None:
        self._is_in_round = True
        counts = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        self._cpu_group.allgather(counts, torch.tensor([num_tokens])).wait()
        self._token_counts = [int(count) for count in counts]

    def _serve_others(self) -> None:
        try:
            torch.cuda.set_device(cuda_index(self._kernels.device))
            for round_index in itertools.count():
                key = _wakeup_key(self.rank, round_index)
                self._wakeup_store.wait([key], _FOREVER)
                self._take_part_without_tokens(round_index)
                self._wakeup_store.delete_key(key)
        except Exception as error:
            self._on_loss(f"a replica that shares experts has failed: {first_line(error)}")

    def _take_part_without_tokens(self, round_index: int) -> None:
        """Does nothing if a step of this replica takes part in the round."""
        with self._condition:
            was_busy = self._token_counts[self.rank] > 0
            if self._condition.wait_for(lambda: self._round_index > round_index, _GRACE_SECONDS if was_busy else 0):
                return
            self._condition.acquire()  # `end` releases it.
            self._exchange_token_counts(0)
            for program in self._programs:
                self.run_layer(program)
            self.end(0)


@dataclass(frozen=True, kw_only=True)
class _ExpertShard(Shard):
    """All of a model but for the experts of the other replicas."""

    rounds: _Rounds

    def experts(self, moe: MoeSpec) -> slice:
        return Shard(self.rounds.rank, self.rounds.size).experts(moe)

    def expert_calls(
        self, experts: RoutedExperts, buffers: MoeBuffers, x: torch.Tensor, out: torch.Tensor, accumulate: bool
    ) -> list[ops.Op]:
        program = self.rounds.add_layer(experts, buffers)

        def exchange(num_tokens: int) -> None:
            if not accumulate:
                out[:num_tokens] = 0
            self.rounds.run_layer(program, x, out)

        # The replica also routes its tokens by itself, for the requests that ask for their routes.
        return [*experts.routing_calls(buffers, x), ops.Exchange(exchange)]

    def with_pipeline_calls(
        self, calls: list[ops.Op], carried: Sequence[torch.Tensor], moe: MoeBuffers | None
    ) -> list[ops.Op]:
        self.rounds.start()
        return [ops.Exchange(self.rounds.begin), *calls, ops.Exchange(self.rounds.end)]


class ExpertParallelTopology(Topology):
    """A replica that shares the experts with the other replicas."""

    def __init__(self, config: ParallelConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        self._config = config
        self._launch = launch
        self._on_loss = on_loss

    def join(self, model: Model, kernels: Kernels) -> Shard:
        return _ExpertShard(rounds=_Rounds(self._config, self._launch, kernels, self._on_loss))
