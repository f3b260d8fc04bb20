"""An encoder that makes one row of each input: an embedding, or a classifier's logits."""

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import Forward, build_programs
from headrace.models.layers.stack import Memory, Pass, Stack
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits


class Pooler:
    def __init__(self, spec: DecoderSpec, load: WeightLoader, mode: str) -> None:
        self.spec, self._kernels, self._mode, self._stack = (
            load.shard.local_spec(spec),
            load.kernels,
            mode,
            Stack(spec, load),
        )
        sizes = zip(spec.names.classifier, (spec.hidden_size, spec.num_labels), strict=False)
        self._classifier = [load.dense(spec, name, outputs) for name, outputs in sizes]

    def buffer_bytes(self, limits: BatchLimits) -> int:
        return self._stack.buffer_bytes(limits.tokens + limits.outputs)

    def build(self, memory: Memory) -> Forward:
        recorded, count, rows = Pass(self._stack, memory, trims=False), memory.batch.limits.outputs, ops.Rows.OUTPUTS
        result = pooled = self._kernels.buffer(count, self.spec.hidden_size)
        recorded.calls.append(ops.Pool(recorded.states, pooled, self._mode))
        if self._classifier:
            (dense, projection), inner = self._classifier, self._kernels.buffer(count, self.spec.hidden_size)
            result = self._kernels.buffer(count, self.spec.num_labels, torch.float32)
            squash = ops.Activation(inner, inner, "tanh", False, rows)
            recorded.calls += [*dense(pooled, inner, rows), squash, *projection(inner, result, rows)]
        return Forward(build_programs(self._kernels, recorded.calls, memory.batch), recorded.inputs, result)
