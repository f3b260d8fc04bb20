"""The CUDA backend, which plans a step's launches from its shape and replays them from graphs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.cuda import adapters, attention, experts, fusion, linear, rowwise, sampler
from headrace_kernels.cuda.batch import CudaBatch
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.cuda.graphs import GraphRecorder
from headrace_kernels.cuda.launch import Action, Launch, Workspace
from headrace_kernels.interface import Kernels, Program


class _Break(functools.partial[None]):
    """An action that no graph holds."""


_PLANNERS: dict[type, Callable[[Any, StepShape, Workspace], Sequence[Action]]] = {
    ops.Embed: rowwise.plan_embed,
    ops.Gather: rowwise.plan_gather,
    ops.Norm: rowwise.plan_norm,
    ops.Linear: linear.plan_linear,
    fusion.FusedLinear: fusion.plan_fused_linear,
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
    def __init__(self, calls: Sequence[ops.Op], batch: CudaBatch) -> None:
        self._calls = fusion.fuse(calls)
        self.workspace = Workspace(batch)
        self._replays: dict[StepShape, Action] = {}
        self._graphs = GraphRecorder(batch.device) if batch.device.type == "cuda" else None

    def plan(self, shape: StepShape) -> list[Action]:
        """Lists what a step of this shape launches, in order.

        That depends on the shape alone, so a graph can hold it.
        """
        # A chunk from the middle of a prompt has no outputs, and CUDA refuses an empty grid.
        calls = [call for call in self._calls if shape[getattr(call, "rows", ops.Rows.TOKENS)]]
        actions = [action for call in calls for action in _PLANNERS[type(call)](call, shape, self.workspace)]
        has_pdl = self.workspace.gpu.has_pdl
        return [action.with_pdl(has_pdl) if isinstance(action, Launch) else action for action in actions]

    def run(self, shape: StepShape) -> None:
        if replay := self._replays.get(shape):
            replay()
        else:
            _perform(self.plan(shape))

    def capture(self, shape: StepShape) -> None:
        actions = self.plan(shape)
        if self._graphs is None:
            self._replays[shape] = functools.partial(_perform, actions)
            return
        _perform(actions)
        replays = list[Action]()
        for is_break, group in itertools.groupby(actions, lambda action: isinstance(action, _Break)):
            stretch = list(group)
            replays += stretch if is_break else [self._graphs.record(stretch)]
        self._replays[shape] = replays[0] if len(replays) == 1 else functools.partial(_perform, replays)


def _perform(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


class CudaKernels(Kernels):
    replays_shapes = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool = False, gpu: Gpu | None = None
    ) -> None:
        """`gpu` replaces the device's own facts, for compiling kernels without that GPU."""
        super().__init__(device, dtype)
        self._deterministic = deterministic
        self._gpu = gpu or Gpu.of(device)
        self.kv_layout = "cuda" + ", deterministic" * deterministic
        self.has_fp8 = self._gpu.has_fp8
        self.compiles_by_shape = not self._gpu.is_interpreted
        if dtype == torch.float32:
            # A higher tile would spill registers.
            self.span_rows //= 4

    def batch(self, limits: BatchLimits, group: int, num_kv_heads: int = 1) -> CudaBatch:
        span_tokens = max(1, self.span_rows // group)
        return CudaBatch(limits, self.device, span_tokens, group, num_kv_heads, self._gpu, self._deterministic)

    def build(self, calls: Sequence[ops.Op], batch: Batch) -> CudaProgram:
        assert isinstance(batch, CudaBatch)
        return CudaProgram(calls, batch)
