import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.cuda import adapters, attention, experts, linear, rowwise, sampler
from headrace_kernels.cuda.launch import Action, Workspace
from headrace_kernels.interface import Kernels, Program


class _Break(functools.partial[None]):
    """An action that no graph holds."""


_PLANNERS: dict[type, Callable[[Any, StepShape, Workspace], Sequence[Action]]] = {
    ops.Embed: rowwise.plan_embed,
    ops.Gather: rowwise.plan_gather,
    ops.Norm: rowwise.plan_norm,
    ops.Linear: linear.plan_linear,
    ops.Pool: rowwise.plan_pool,
    ops.Fetch: linear.plan_fetch,
    ops.Adapt: adapters.plan_adapt,
    ops.Route: experts.plan_route,
    ops.Experts: experts.plan_experts,
    ops.RopeWrite: rowwise.plan_rope_write,
    ops.Attention: attention.plan_attention,
    ops.Activation: rowwise.plan_activation,
    ops.Sample: sampler.plan_sample,
    ops.Exchange: lambda op, shape, _: [_Break(op.run, shape)],
}


class CudaProgram(Program):
    def __init__(self, calls: Sequence[ops.Op], batch: Batch, deterministic: bool) -> None:
        self._calls = calls
        self.workspace = Workspace(batch, deterministic)
        self._replays: dict[StepShape, Action] = {}
        self._graph_pool = torch.cuda.graph_pool_handle() if batch.device.type == "cuda" else None

    def plan(self, shape: StepShape) -> list[Action]:
        """What a step of this shape launches, in order. It depends on the shape alone, so a graph can hold it."""
        # A chunk from the middle of a prompt has no outputs, and CUDA refuses an empty grid.
        calls = [call for call in self._calls if shape[getattr(call, "rows", ops.Rows.TOKENS)]]
        return [action for call in calls for action in _PLANNERS[type(call)](call, shape, self.workspace)]

    def run(self, shape: StepShape) -> None:
        if replay := self._replays.get(shape):
            replay()
        else:
            _perform(self.plan(shape))

    def capture(self, shape: StepShape) -> None:
        actions = self.plan(shape)
        _perform(actions)  # compiles, which must not happen during a capture
        replays = list[Action]()
        for is_break, run in itertools.groupby(actions, lambda action: isinstance(action, _Break)):
            stretch = list(run)
            replays += stretch if is_break or self._graph_pool is None else [self._graph_of(stretch)]
        self._replays[shape] = replays[0] if len(replays) == 1 else functools.partial(_perform, replays)

    def _graph_of(self, actions: Sequence[Action]) -> Action:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            _perform(actions)
        return graph.replay


def _perform(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


class CudaKernels(Kernels):
    replays_shapes = True

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool = False) -> None:
        super().__init__(device, dtype)
        self._deterministic = deterministic
        self.kv_layout = "cuda" + ", deterministic" * deterministic
        self.has_fp8 = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)
        if dtype == torch.float32:
            self.span_rows //= 4  # a higher tile would spill registers

    def build(self, calls: Sequence[ops.Op], batch: Batch) -> CudaProgram:
        return CudaProgram(calls, batch, self._deterministic)
