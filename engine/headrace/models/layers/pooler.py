"""An encoder that makes an embedding of each input, or the logits of labels for it or for its tokens."""

from collections.abc import Sequence

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import ForwardPass
from headrace.models.layers.programs import build_programs
from headrace.models.layers.recorder import ForwardContext
from headrace.models.layers.stack import LayerStack, StackRecorder
from headrace.models.layers.task_head import LoadedTaskHead
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels


def record_pooling(
    calls: list[ops.Op], kernels: Kernels, states: torch.Tensor, modes: Sequence[str], num_outputs: int
) -> torch.Tensor:
    """Appends the calls that pool each sequence's states, and returns the buffer that has the results side by side."""
    if not modes:
        return states
    width = states.shape[1]
    pooled = kernels.buffer(num_outputs, len(modes) * width, torch.float32)
    calls += [ops.Pool(states, part, mode) for part, mode in zip(pooled.split(width, dim=1), modes, strict=True)]
    return pooled


class Pooler:
    """The `Network` of a model that attends in both directions and generates nothing."""

    def __init__(self, spec: DecoderSpec, loader: WeightLoader, modes: Sequence[str]) -> None:
        """`modes` are the poolings of the tokens' results. Without any, the pass's states have a row for each token."""
        self.spec = loader.shard.local_spec(spec)
        self._kernels = loader.kernels
        self._modes = modes
        self._stack = LayerStack(spec, loader)
        self._head = LoadedTaskHead(spec.task_head, spec, loader) if spec.task_head else None

    def buffer_bytes(self, limits: BatchLimits) -> int:
        num_rows = limits.tokens + limits.outputs
        return self._stack.buffer_bytes(num_rows) + 4 * num_rows * self.spec.num_labels

    def build(self, context: ForwardContext) -> ForwardPass:
        recorder = StackRecorder(self._stack, context, outputs_only=False)
        calls = recorder.calls
        states = recorder.states
        num_outputs = context.batch.limits.outputs
        if self._head and self.spec.task_head and self.spec.task_head.pooling:
            pooled = self._kernels.buffer(num_outputs, self.spec.hidden_size)
            calls.append(ops.Pool(states, pooled, self.spec.task_head.pooling))
            result = self._head.record(calls, pooled, ops.Rows.OUTPUTS, torch.float32)
        else:
            if self._head:
                states = self._head.record(calls, states, ops.Rows.TOKENS, self._kernels.activation_dtype)
            result = record_pooling(calls, self._kernels, states, self._modes, num_outputs)
        return ForwardPass(build_programs(self._kernels, calls, context.batch), recorder.inputs, result)
