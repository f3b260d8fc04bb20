"""An encoder that makes one vector of each input: an embedding, or a classifier's logits."""

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import ForwardPass
from headrace.models.layers.programs import build_programs
from headrace.models.layers.recorder import ForwardContext
from headrace.models.layers.stack import LayerStack, StackRecorder
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits


class Pooler:
    """The `Network` of a model that attends in both directions and generates nothing."""

    def __init__(self, spec: DecoderSpec, loader: WeightLoader, mode: str) -> None:
        self.spec = loader.shard.local_spec(spec)
        self._kernels = loader.kernels
        self._mode = mode
        self._stack = LayerStack(spec, loader)
        classifier_sizes = zip(spec.names.classifier, (spec.hidden_size, spec.num_labels), strict=False)
        self._classifier = [loader.replicated_linear(spec, name, size) for name, size in classifier_sizes]

    def buffer_bytes(self, limits: BatchLimits) -> int:
        return self._stack.buffer_bytes(limits.tokens + limits.outputs)

    def build(self, context: ForwardContext) -> ForwardPass:
        recorder = StackRecorder(self._stack, context, outputs_only=False)
        result = self._kernels.buffer(context.batch.limits.outputs, self.spec.hidden_size)
        recorder.calls.append(ops.Pool(recorder.states, result, self._mode))
        if self._classifier:
            result = self._classify(recorder.calls, result)
        return ForwardPass(build_programs(self._kernels, recorder.calls, context.batch), recorder.inputs, result)

    def _classify(self, calls: list[ops.Op], pooled: torch.Tensor) -> torch.Tensor:
        """Appends the classifier's calls, and returns the buffer of its logits."""
        dense, out_proj = self._classifier
        hidden = self._kernels.buffer(len(pooled), self.spec.hidden_size)
        logits = self._kernels.buffer(len(pooled), self.spec.num_labels, torch.float32)
        calls += dense(pooled, hidden, ops.Rows.OUTPUTS)
        calls.append(ops.Activation(hidden, hidden, "tanh", False, ops.Rows.OUTPUTS))
        calls += out_proj(hidden, logits, ops.Rows.OUTPUTS)
        return logits
