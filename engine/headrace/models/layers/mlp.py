"""The dense feed-forward part of a layer."""

import torch

from headrace.models.families.modules import MlpSpec
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops


class Mlp:
    needs_all_tokens = False
    projects_any_rows = True

    def __init__(self, spec: MlpSpec, loader: LayerLoader, role: str = "mlp") -> None:
        self._spec = spec.sharded(loader.shard.tp_size)
        has_biases = [spec.bias for _ in spec.up_widths]
        self._gate_up_proj = loader.column_parallel(f"{role} in", spec.up, spec.up_widths, has_biases)
        self._down_proj = loader.row_parallel(f"{role} out", spec.down, spec.intermediate_size, spec.bias)

    def buffer_widths(self) -> set[tuple[str, int]]:
        return {("gate_up", sum(self._spec.up_widths)), ("activated", self._spec.intermediate_size)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        gate_up = recorder.linear(self._gate_up_proj, x, "gate_up")
        activated = recorder.buffer("activated", spec.intermediate_size)
        recorder.calls.append(ops.Activation(gate_up, activated, spec.activation, spec.gated, recorder.rows))
        return activated

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._down_proj, x, out, accumulate)
