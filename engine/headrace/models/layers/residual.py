"""How a module reads its input from the residual, and how its result goes back."""

from collections.abc import Callable

import torch

from headrace.models.families.modules import Block
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops

Project = Callable[[torch.Tensor, bool], None]
"""Records a module's last projection, given the buffer for its result and whether to add to that."""


class NormConnection:
    """One residual stream, with the norms that a `Block` names."""

    writes_any_rows = True
    """Whether `write` can be given only the tokens that get logits, after `read` has had all."""

    def __init__(self, block: Block, loader: LayerLoader) -> None:
        self._input_norm = loader.norm(block.input_norm)
        self._output_norm = loader.norm(block.output_norm)
        self._joint_norm = loader.norm(block.joint_norm)
        self._residual_norm = loader.norm(block.residual_norm)
        self._residual_scale = float(loader.read(block.residual_scale, 1)) if block.residual_scale else 1.0
        self._is_joined = block.joins_next or block.joint_norm is not None

    def read(self, recorder: Recorder, residual: torch.Tensor) -> torch.Tensor:
        return recorder.normed(self._input_norm, residual)

    def write(self, recorder: Recorder, project: Project, residual: torch.Tensor) -> None:
        rows = recorder.rows
        if self._output_norm is None:
            # Only the first rank keeps the residual, so that the all-reduce counts it once.
            project(residual, recorder.shard.tp_rank == 0)
            recorder.calls += recorder.shard.all_reduce(residual, rows)
        elif self._is_joined:
            joined = recorder.buffer("joined", recorder.spec.hidden_size)
            result = _whole_result(recorder, project)
            recorder.calls += self._output_norm(result, joined, rows, accumulate=self._joint_norm is not None)
            if self._joint_norm:
                recorder.calls += self._joint_norm(joined, residual, rows, accumulate=True)
        else:
            result = _whole_result(recorder, project)
            recorder.calls += self._output_norm(result, residual, rows, accumulate=True)
        if self._residual_norm:
            recorder.calls += self._residual_norm(residual, residual, rows)
        if self._residual_scale != 1:
            row = residual[:, None]
            recorder.calls.append(ops.Multiply(row, row, factor=self._residual_scale, rows=rows))


class StreamConnection:
    """Several residual streams, and the gates that mix them for a module and share out its result."""

    writes_any_rows = False

    def __init__(self, name: str, loader: LayerLoader, only_reads: bool = False) -> None:
        streams = loader.model_spec.streams
        assert streams is not None
        self._shape = streams.count, loader.model_spec.hidden_size
        width = streams.count * loader.model_spec.hidden_size
        # All three readers of the normalized streams divide by their number, so the norm does that for them.
        self._norm_scales = loader.head_scales(f"{name}.hc_norm", *self._shape, factor=1 / streams.count)
        self._down_proj = loader.replicated(
            f"{name} down", [f"{name}.input_mix_weight_down"], [streams.gate_rank], width
        )
        self._up_proj = loader.replicated(f"{name} up", [f"{name}.input_mix_weight_up"], [width], streams.gate_rank)
        self._inject_proj = None
        if not only_reads:
            self._inject_proj = loader.replicated(
                f"{name} inject", [f"{name}.block_inject_weight"], [streams.count], width
            )

    def read(self, recorder: Recorder, residual: torch.Tensor) -> torch.Tensor:
        rows = recorder.rows
        streams = residual.unflatten(1, self._shape)
        normed = recorder.heads("normed streams", *self._shape)
        mixed = recorder.buffer("normed", recorder.spec.hidden_size)
        recorder.calls.append(ops.NormRope(streams, normed, self._norm_scales, recorder.spec.norm_eps, rows=rows))
        low = recorder.linear(self._down_proj, normed.flatten(1), "stream latents")
        recorder.calls.append(ops.Activation(low, low, "silu", gated=False, rows=rows))
        gates = recorder.linear(self._up_proj, low, "stream gates").unflatten(1, self._shape)
        recorder.calls.append(ops.Multiply(normed, mixed[:, None], gates, uses_sigmoid=True, rows=rows))
        return mixed

    def write(self, recorder: Recorder, project: Project, residual: torch.Tensor) -> None:
        assert self._inject_proj is not None
        streams = residual.unflatten(1, self._shape)
        result = _whole_result(recorder, project)[:, None]
        normed = recorder.heads("normed streams", *self._shape).flatten(1)
        shares = recorder.linear(self._inject_proj, normed, "stream shares")[:, :, None]
        expanded = (-1, *self._shape)
        recorder.calls.append(
            ops.Multiply(
                result.expand(expanded),
                streams,
                shares.expand(expanded),
                uses_sigmoid=True,
                factor=2.0,
                accumulate=True,
                rows=recorder.rows,
            )
        )


def _whole_result(recorder: Recorder, project: Project) -> torch.Tensor:
    """Records a module's last projection and the sum over the ranks, and returns the buffer that then holds that."""
    out = recorder.buffer("output", recorder.spec.hidden_size)
    project(out, False)
    recorder.calls += recorder.shard.all_reduce(out, recorder.rows)
    return out
