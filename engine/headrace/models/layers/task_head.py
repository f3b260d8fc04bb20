"""The head of a classifier or of a masked language model."""

import torch

from headrace.models.families.spec import DecoderSpec, TaskHead
from headrace.models.layers.loader import WeightLoader
from headrace_kernels import ops


class LoadedTaskHead:
    """A `TaskHead` with its weights."""

    def __init__(self, head: TaskHead, spec: DecoderSpec, loader: WeightLoader) -> None:
        self._head = head
        self._kernels = loader.kernels
        self._dense = loader.replicated_linear(spec, [head.dense], spec.hidden_size) if head.dense else None
        self._norm = loader.norm(spec, head.norm) if head.norm else None
        self._projection = loader.replicated_linear(spec, head.projection, head.width, head.bias)

    def record(self, calls: list[ops.Op], states: torch.Tensor, rows: ops.Rows, dtype: torch.dtype) -> torch.Tensor:
        """Appends the head's calls, and returns the buffer of its logits, which has this dtype."""
        if self._dense:
            hidden = self._kernels.buffer(len(states), states.shape[1])
            calls += self._dense(states, hidden, rows)
            calls.append(ops.Activation(hidden, hidden, self._head.activation, False, rows))
            states = hidden
        if self._norm:
            calls += self._norm(states, states, rows)
        logits = self._kernels.buffer(len(states), self._head.width, dtype)
        calls += self._projection(states, logits, rows)
        return logits
