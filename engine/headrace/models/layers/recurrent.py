"""The mixers that keep a state of a fixed size for each sequence: short convolution, gated delta net and Mamba2."""

from collections.abc import Sequence

import torch

from headrace.models.families.recurrent_modules import GatedDeltaNetSpec, Mamba2Spec, ShortConvSpec
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace.models.layers.shard import LinearSlice
from headrace_kernels import ops


def _load_conv(
    loader: LayerLoader, name: str, widths: Sequence[int], num_taps: int, has_bias: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns this rank's channels of the weight and the bias. The channels are those of fused projections."""
    local_slice = LinearSlice(tuple(widths), tuple(map(loader.shard.tp_slice, widths)), slice(0, num_taps))
    weight = local_slice.take([loader.read(f"{name}.weight", sum(widths), 1, num_taps)[:, 0]])
    bias = loader.kernels.vector(local_slice.take([loader.read(f"{name}.bias", sum(widths))])) if has_bias else None
    return loader.kernels.vector(weight.T), bias


def _load_by_head(loader: LayerLoader, name: str, num_heads: int) -> torch.Tensor:
    return loader.kernels.vector(loader.read(name, num_heads)[loader.shard.tp_slice(num_heads)], torch.float32)


class ShortConv:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: ShortConvSpec, loader: LayerLoader) -> None:
        self._spec = spec.sharded(loader.shard.tp_size)
        self._in_proj = loader.column_parallel("conv in", [f"{spec.name}.in_proj"], [spec.width] * 3, [spec.bias])
        self._conv = _load_conv(loader, f"{spec.name}.conv", [spec.width], spec.num_taps, spec.bias)
        self._out_proj = loader.row_parallel("conv out", f"{spec.name}.out_proj", spec.width, spec.bias)

    def buffer_widths(self) -> set[tuple[str, int]]:
        return {("projected", 3 * self._spec.width), ("mixed", 2 * self._spec.width)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        input_gate, output_gate, values = recorder.linear(self._in_proj, x, "projected").chunk(3, dim=1)
        mixed = recorder.buffer("mixed", self._spec.width)
        (state,) = recorder.take_states(self._spec.state_sizes)
        conv = ops.CausalConv(values, mixed, state, *self._conv, input_gate=input_gate, output_gate=output_gate)
        recorder.calls.append(conv)
        return mixed

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._out_proj, x, out, accumulate)


class GatedDeltaNet:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: GatedDeltaNetSpec, loader: LayerLoader) -> None:
        self._spec = spec.sharded(loader.shard.tp_size)
        name = spec.name
        value_width, *head_widths = spec.gate_widths
        if spec.is_grouped_by_head:
            first = [f"{name}.in_proj_qkvz"], [sum(spec.qkv_widths) + value_width]
            second = [f"{name}.in_proj_ba"], [sum(head_widths)]
        else:
            first = [f"{name}.in_proj_qkv"], spec.qkv_widths
            second = [f"{name}.in_proj_{part}" for part in "zba"], spec.gate_widths
        self._first_proj = loader.column_parallel("delta in", *first, [False])
        self._second_proj = loader.column_parallel("delta gates", *second, [False] * 3)
        self._conv = _load_conv(loader, f"{name}.conv1d", spec.qkv_widths, spec.num_taps, has_bias=False)
        self._decay_rates = _load_by_head(loader, f"{name}.A_log", spec.num_value_heads).exp_().neg_()
        self._step_bias = _load_by_head(loader, f"{name}.dt_bias", spec.num_value_heads)
        norm_scale = loader.read(f"{name}.norm.weight", spec.value_dim)
        self._norm_scale = loader.kernels.vector(norm_scale.repeat(self._spec.num_value_heads))
        self._out_proj = loader.row_parallel("delta out", f"{name}.out_proj", value_width, has_bias=False)

    def buffer_widths(self) -> set[tuple[str, int]]:
        spec = self._spec
        projected = (sum(spec.qkv_widths) + sum(spec.gate_widths)) * (2 if spec.is_grouped_by_head else 1)
        return {("projected", projected), ("convolved", sum(spec.qkv_widths)), ("mixed", 3 * spec.qkv_widths[2])}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        qkv, gate, betas, steps = self._project_inputs(recorder, x)
        convolved = recorder.buffer("convolved", qkv.shape[1])
        queries, keys, values = convolved.split(spec.qkv_widths, dim=1)
        mixed = recorder.buffer("mixed", values.shape[1])
        gated = recorder.buffer("gated", values.shape[1])
        conv_state, matrices = recorder.take_states(spec.state_sizes)
        recorder.calls += [
            ops.CausalConv(qkv, convolved, conv_state, *self._conv, uses_silu=True),
            ops.Recurrence(
                queries, keys, values, steps, mixed, matrices, spec.key_dim, self._decay_rates, self._step_bias, betas
            ),
            ops.GatedNorm(
                mixed,
                gate,
                gated,
                self._norm_scale,
                spec.value_dim,
                recorder.spec.norm_eps,
                gates_first=False,
                uses_sigmoid=spec.has_sigmoid_gate,
            ),
        ]
        return gated

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._out_proj, x, out, accumulate)

    def _project_inputs(self, recorder: Recorder, x: torch.Tensor) -> Sequence[torch.Tensor]:
        """Returns the queries, keys and values together, and then the output gate, the betas and the steps."""
        spec = self._spec
        first = recorder.linear(self._first_proj, x, "projected")
        second = recorder.linear(self._second_proj, x, "projected gates")
        if not spec.is_grouped_by_head:
            return first, *second.split(spec.gate_widths, dim=1)
        gate_width, *head_widths = spec.gate_widths
        first = recorder.ungroup(first, spec.num_key_heads, [*spec.qkv_widths, gate_width], "ungrouped")
        second = recorder.ungroup(second, spec.num_key_heads, head_widths, "ungrouped gates")
        return *first.split([sum(spec.qkv_widths), gate_width], dim=1), *second.chunk(2, dim=1)


class Mamba2:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: Mamba2Spec, loader: LayerLoader) -> None:
        self._spec = spec
        name = spec.name
        has_bias = spec.projection_bias
        self._in_proj = loader.column_parallel("mamba in", [f"{name}.in_proj"], [sum(spec.input_widths)], [has_bias])
        self._conv = _load_conv(loader, f"{name}.conv1d", spec.conv_widths, spec.num_taps, spec.conv_bias)
        self._decay_rates = _load_by_head(loader, f"{name}.A_log", spec.num_heads).exp_().neg_()
        self._step_bias = _load_by_head(loader, f"{name}.dt_bias", spec.num_heads)
        self._skip = _load_by_head(loader, f"{name}.D", spec.num_heads)
        self._norm_scale = loader.kernels.vector(loader.read(f"{name}.norm.weight", spec.width))
        self._out_proj = loader.row_parallel("mamba out", f"{name}.out_proj", spec.width, has_bias)

    def buffer_widths(self) -> set[tuple[str, int]]:
        spec = self._spec
        return {("projected", sum(spec.input_widths)), ("convolved", sum(spec.conv_widths)), ("mixed", 3 * spec.width)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        gate, conv_inputs, steps = recorder.linear(self._in_proj, x, "projected").split(spec.input_widths, dim=1)
        convolved = recorder.buffer("convolved", conv_inputs.shape[1])
        values, keys, queries = convolved.split(spec.conv_widths, dim=1)
        mixed = recorder.buffer("mixed", spec.width)
        gated = recorder.buffer("gated", spec.width)
        conv_state, matrices = recorder.take_states(spec.state_sizes)
        scan = ops.Recurrence(
            queries,
            keys,
            values,
            steps,
            mixed,
            matrices,
            spec.state_dim,
            self._decay_rates,
            self._step_bias,
            skip=self._skip,
            step_limits=spec.step_limits,
        )
        group_size = spec.width // spec.num_groups
        recorder.calls += [
            ops.CausalConv(conv_inputs, convolved, conv_state, *self._conv, uses_silu=True),
            scan,
            ops.GatedNorm(mixed, gate, gated, self._norm_scale, group_size, spec.norm_eps, gates_first=True),
        ]
        return gated

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._out_proj, x, out, accumulate)
