"""Replicas that each hold some of the experts, and attend by themselves.

A forward pass is a round of all replicas. At each layer with experts they pool their tokens, and add up what their
experts make of them. A replica with no step of its own takes part with no tokens, and when none has a step, all rest.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from headrace.api.layer_configs import (
    ParallelConfig,
)
from headrace.base.errors import first_line
from headrace.ipc.launch import Launch
from headrace.models.families.spec import MoeSpec
from headrace.models.layers import parts
from headrace.models.layers.moe import MoeLayer
from headrace.models.layers.shard import Shard
from headrace.models.loading import Model
from headrace.parallel.groups import add_up, flat, open_group, open_store
from headrace.runner.topology import Topology
from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels, Program

_FOREVER = timedelta(days=3650)
_GRACE_SECONDS = 0.01  # for a replica that was just busy to come with its next step, which would else be a round more


class _Rounds:
    def __init__(self, config: ParallelConfig, launch: Launch, kernels: Kernels, on_loss: Callable[[str], Any]) -> None:
        self.rank, self.size, self._kernels, self._on_loss = launch.rank or 0, config.data_parallel, kernels, on_loss
        self._store = open_store(launch.address, launch.port or 0, hosts=self.rank == 0)
        self._bell = open_store(launch.address, launch.port or 0, hosts=False)
        self._group = open_group(self._store, "experts", self.rank, self.size, kernels.device)
        self._roll = open_group(self._store, "rounds", self.rank, self.size, torch.device("cpu"))
        self._adds_in_order = kernels.device.type == "cpu" or config.deterministic
        self._turn, self._number = threading.Condition(), 0
        self._counts, self._is_inside = [0] * self.size, False
        self._programs: list[Program] = []

    def record(self, own: MoeLayer, layer: int, experts: parts.Experts) -> Program:
        kernels, tokens = self._kernels, own.tokens * self.size
        if not self._programs:
            self._mixer = MoeLayer(own.spec, kernels, tokens)
            self._batch = kernels.batch(BatchLimits(2, tokens, BLOCK_TOKENS), group=1)
            self._inputs, self._results = (kernels.buffer(tokens, own.spec.hidden_size) for _ in range(2))
        calls = self._mixer.calls(layer, experts, self._inputs, self._results, accumulate=False)
        self._programs.append(kernels.build(calls, self._batch))
        return self._programs[-1]

    def start(self) -> None:
        threading.Thread(target=self._serve_others, name="headrace-rounds", daemon=True).start()

    def begin(self, count: int) -> None:
        self._turn.acquire()
        if self._is_inside:
            self._on_loss("a step failed in the middle of a round of the replicas that share experts")
        self._store.multi_set([f"bell {rank} {self._number}" for rank in range(self.size)], [""] * self.size)
        self._call_roll(count)

    def end(self, _: int) -> None:
        self._number, self._is_inside = self._number + 1, False
        self._turn.notify()
        self._turn.release()

    def _call_roll(self, count: int) -> None:
        counts, self._is_inside = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)], True
        self._roll.allgather(counts, torch.tensor([count])).wait()
        self._counts = list(map(int, counts))

    def mix(self, program: Program, x: torch.Tensor | None = None, residual: torch.Tensor | None = None) -> None:
        counts, width = self._counts, self._inputs.shape[1]
        own, *landings = self._inputs.new_zeros(self.size + 1, max(counts), width)
        first, count, total = sum(counts[: self.rank]), counts[self.rank], sum(counts)
        if x is not None:
            own[:count] = x[:count]
        self._group.allgather(landings, own).wait()
        self._inputs[:total] = torch.cat([landing[:rows] for landing, rows in zip(landings, counts, strict=True)])
        program.run(StepShape(total, 0, 0))
        add_up(self._group, flat(self._results, total), self._adds_in_order)
        if residual is not None:
            residual[:count] += self._results[first : first + count]

    def _serve_others(self) -> None:
        try:
            torch.cuda.set_device(self._kernels.device.index if self._kernels.device.type == "cuda" else -1)
            for number in itertools.count():
                self._bell.wait([key := f"bell {self.rank} {number}"], _FOREVER)
                self._take_part(number)
                self._bell.delete_key(key)
        except Exception as error:
            self._on_loss(f"a replica that shares experts has failed: {first_line(error)}")

    def _take_part(self, number: int) -> None:
        """Unless a step of its own has done so."""
        with self._turn:
            if not self._turn.wait_for(lambda: self._number > number, _GRACE_SECONDS * bool(self._counts[self.rank])):
                self._turn.acquire()
                self._call_roll(0)
                for program in self._programs:
                    self.mix(program)
                self.end(0)


@dataclass(frozen=True, kw_only=True)
class _SharingShard(Shard):
    rounds: _Rounds

    def experts(self, mixture: MoeSpec) -> slice:
        return Shard(self.rounds.rank, self.rounds.size).experts(mixture)

    def moe_calls(
        self, mixer: MoeLayer, layer: int, experts: parts.Experts, x: torch.Tensor, residual: torch.Tensor
    ) -> list[ops.Op]:
        program = self.rounds.record(mixer, layer, experts)
        # It also routes by itself, for the requests that ask for their routes.
        return [*mixer.routing(layer, experts, x), ops.Exchange(lambda _: self.rounds.mix(program, x, residual))]

    def with_pipeline_calls(self, calls: list[ops.Op], residual: torch.Tensor, mixer: MoeLayer | None) -> list[ops.Op]:
        self.rounds.start()
        return [ops.Exchange(self.rounds.begin), *calls, ops.Exchange(self.rounds.end)]


class SharedExperts(Topology):
    def __init__(self, config: ParallelConfig, launch: Launch, on_loss: Callable[[str], object]) -> None:
        self._config, self._launch, self._on_loss = config, launch, on_loss

    def join(self, model: Model, kernels: Kernels) -> Shard:
        return _SharingShard(rounds=_Rounds(self._config, self._launch, kernels, self._on_loss))
