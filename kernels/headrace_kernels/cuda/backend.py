"""The CUDA backend, which plans a step's launches from its shape and replays them from graphs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace_kernels import ops
from headrace_kernels.batch import Batch, BatchLimits, StepShape
from headrace_kernels.cuda import (
    adapter_extras,
    adapters,
    attention_plans,
    experts,
    fusion,
    gates,
    gathered_attention,
    heads,
    indexer,
    kv_write,
    linear,
    paged_rows,
    recurrent,
    routing,
    rowwise,
    sampler,
    scoring,
    tuning,
)
from headrace_kernels.cuda.batch import CudaBatch
from headrace_kernels.cuda.choices import Choices
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.cuda.graphs import GraphRecorder
from headrace_kernels.cuda.launch import Action, Workspace, perform
from headrace_kernels.interface import Kernels, Program

_Call = ops.Op | fusion.FusedLinear

_PLANNERS: dict[type, Callable[[Any, StepShape, Workspace], Sequence[Action]]] = {
    ops.Embed: rowwise.plan_embed,
    ops.Gather: rowwise.plan_gather,
    ops.Norm: rowwise.plan_norm,
    ops.Linear: linear.plan_linear,
    fusion.FusedLinear: fusion.plan_fused_linear,
    ops.Pool: rowwise.plan_pool,
    ops.Fetch: linear.plan_fetch,
    ops.Adapt: adapters.plan_adapt,
    ops.AdaptHeads: adapter_extras.plan_adapt_heads,
    ops.Rescale: adapter_extras.plan_rescale,
    ops.SavedHead: adapter_extras.plan_saved_head,
    ops.Route: routing.plan_route,
    ops.Experts: experts.plan_experts,
    ops.MeanSquares: kv_write.plan_mean_squares,
    ops.RopeWrite: kv_write.plan_rope_write,
    ops.Attention: attention_plans.plan_attention,
    ops.Select: gates.plan_select,
    ops.NormRope: heads.plan_norm_rope,
    ops.Store: paged_rows.plan_store,
    ops.Index: indexer.plan_index,
    ops.GatheredAttention: gathered_attention.plan_gathered_attention,
    ops.HeadLinear: heads.plan_head_linear,
    ops.EmbedNgrams: heads.plan_embed_ngrams,
    ops.Multiply: gates.plan_multiply,
    ops.Match: gates.plan_match,
    ops.GatedNorm: gates.plan_gated_norm,
    ops.CausalConv: recurrent.plan_causal_conv,
    ops.Recurrence: recurrent.plan_recurrence,
    ops.Activation: rowwise.plan_activation,
    ops.Sample: sampler.plan_sample,
    ops.Mask: sampler.plan_mask,
    ops.Score: scoring.plan_score,
    ops.Exchange: lambda op, shape, _: [functools.partial(op.run, shape)],
}


@dataclass
class _Stretch:
    """Consecutive calls that all cover the step's tokens, or all its outputs. One graph holds them for each size."""

    calls: list[_Call]
    rows: ops.Rows
    is_capturable: bool
    replays: dict[tuple[int, ...], Action] = field(default_factory=dict)

    def size_in(self, shape: StepShape) -> tuple[int, ...]:
        """Returns the part of a shape that the launches depend on."""
        return (shape.outputs,) if self.rows is ops.Rows.OUTPUTS else (shape.tokens, shape.spans)


def _split_into_stretches(calls: Sequence[_Call]) -> list[_Stretch]:
    kinds = []
    rows = ops.Rows.TOKENS
    for call in reversed(calls):
        # A fetch goes with the call that reads its weights.
        rows = rows if isinstance(call, ops.Fetch) else getattr(call, "rows", ops.Rows.TOKENS)
        kinds.append((rows, not isinstance(call, ops.Exchange) or call.is_capturable))
    groups = itertools.groupby(zip(reversed(kinds), calls, strict=True), lambda pair: pair[0])
    return [_Stretch([call for _, call in members], *kind) for kind, members in groups]


class CudaProgram(Program):
    def __init__(self, calls: Sequence[ops.Op], batch: CudaBatch, choices: Choices) -> None:
        self._calls = calls
        self._stretches = _split_into_stretches(fusion.fuse(calls))
        self.workspace = Workspace(batch, choices)
        self._graphs = GraphRecorder(batch.device) if batch.device.type == "cuda" else None

    def plan(self, shape: StepShape) -> list[Action]:
        """Lists what a step of this shape launches, in order."""
        return [action for stretch in self._stretches for action in self._plan_stretch(stretch, shape)]

    def run(self, shape: StepShape) -> None:
        workspace = self.workspace
        workspace.batch.tables.flush()
        if workspace.uses_flash and workspace.batch.long_prompt:
            # Flash attention takes the prompt's length from the host, so no graph can hold it.
            perform(self.plan(shape))
            return
        for stretch in self._stretches:
            if replay := stretch.replays.get(stretch.size_in(shape)):
                replay()
            else:
                perform(self._plan_stretch(stretch, shape))

    def tune(self) -> None:
        workspace = self.workspace
        if self._graphs is None or workspace.deterministic:
            return
        tuning.tune(self._calls, workspace)
        # NCCL requires that all ranks run a collective from a graph, or none, and their choices may differ.
        if not any(isinstance(call, ops.Exchange) for call in self._calls):
            attentions = (call for call in self._calls if isinstance(call, ops.Attention))
            workspace.uses_flash = any(attention_plans.prefers_flash(call, workspace) for call in attentions)

    def capture(self, shape: StepShape) -> None:
        self.workspace.batch.tables.flush()
        planned = [(stretch, self._plan_stretch(stretch, shape)) for stretch in self._stretches]
        if self._graphs is not None:
            perform([action for _, actions in planned for action in actions])
        for stretch, actions in planned:
            size = stretch.size_in(shape)
            if size in stretch.replays:
                continue
            if self._graphs is not None and stretch.is_capturable and actions:
                stretch.replays[size] = self._graphs.record(actions)
            else:
                stretch.replays[size] = functools.partial(perform, actions)

    def _plan_stretch(self, stretch: _Stretch, shape: StepShape) -> list[Action]:
        # A chunk from the middle of a prompt has no outputs, and CUDA refuses an empty grid.
        if not shape[stretch.rows]:
            return []
        workspace = self.workspace
        planned = (_PLANNERS[type(call)](call, shape, workspace) for call in stretch.calls)
        return workspace.finish([action for actions in planned for action in actions])


class CudaKernels(Kernels):
    replays_shapes = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool = False, gpu: Gpu | None = None
    ) -> None:
        """`gpu` replaces the device's own facts, for compiling kernels without that GPU."""
        super().__init__(device, dtype)
        self._deterministic = deterministic
        self._gpu = gpu or Gpu.of(device)
        # Timings differ from start to start, and so would a deterministic engine's answers.
        self.choices = Choices(self._gpu if device.type == "cuda" and not deterministic else None)
        self.kv_layout = "cuda" + ", deterministic" * deterministic
        self.has_fp8 = self._gpu.has_fp8
        self.compiles_by_shape = not self._gpu.is_interpreted
        if self._gpu.is_interpreted:
            from headrace_kernels.cuda.interpreter import prepare_interpreter

            prepare_interpreter()

    def batch(self, limits: BatchLimits, group: int, num_kv_heads: int = 1) -> CudaBatch:
        # In 16 bits, attention takes a span as one tile or as two. In float32, a higher tile would spill registers.
        span_tokens = max(1, 16 // group) if self.dtype == torch.float32 else 2 * max(1, 64 // group)
        return CudaBatch(limits, self.device, span_tokens, group, num_kv_heads, self._gpu, self._deterministic)

    def build(self, calls: Sequence[ops.Op], batch: Batch) -> CudaProgram:
        assert isinstance(batch, CudaBatch)
        return CudaProgram(calls, batch, self.choices)
