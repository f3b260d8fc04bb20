"""The feed-forward part of a layer that is a mixture of experts (MoE)."""

from collections.abc import Iterator, Sequence

import torch

from headrace.base.errors import StartupError
from headrace.models.families.modules import ExpertLayout, MoeSpec
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.mlp import Mlp
from headrace.models.layers.packer import Fp8Matrix, Matrix
from headrace.models.layers.recorder import Recorder
from headrace.models.layers.shard import LinearSlice
from headrace_kernels import ops
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.interface import Kernels


class MoeBuffers:
    """All MoE layers of a stack take turns in these."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels, tokens: int) -> None:
        moe = spec.moe
        assert moe is not None
        self.spec = spec
        self.tokens = tokens
        self.layers = spec.moe_layers
        self.routes = torch.zeros(len(self.layers), tokens, moe.top_k, dtype=torch.int32, device=kernels.device)
        """The experts that each token of the step was routed to, in each MoE layer."""
        self.expert_load = torch.zeros(len(self.layers), moe.num_experts, dtype=torch.int64, device=kernels.device)
        """How many tokens have been routed to each expert of each MoE layer."""
        self.topk_weights = torch.zeros(tokens, moe.top_k, device=kernels.device)
        self.router_logits = kernels.buffer(tokens, moe.num_experts, torch.float32)
        self.normed = kernels.buffer(tokens, spec.hidden_size)
        self.gate_up = kernels.buffer(tokens * moe.top_k, moe.up_width)
        self.activated = kernels.buffer(tokens * moe.top_k, moe.intermediate_size)
        self.expert_outputs = kernels.buffer(tokens * moe.top_k, spec.hidden_size)


def moe_buffers(recorder: Recorder) -> MoeBuffers:
    return recorder.shared(MoeBuffers, lambda: MoeBuffers(recorder.spec, recorder.kernels, recorder.limits.tokens))


class Moe:
    # A request may ask which experts each of its tokens was routed to.
    needs_all_tokens = True
    projects_any_rows = False

    def __init__(self, spec: MoeSpec, loader: LayerLoader) -> None:
        self._spec = spec
        self._hidden_size = loader.model_spec.hidden_size
        self._experts = RoutedExperts(spec, loader)
        self._shared = Mlp(spec.shared, loader, role="shared mlp") if spec.shared else None
        self._shared_gate = None
        if spec.shared_gate:
            self._shared_gate = loader.column_parallel("shared gate", [spec.shared_gate], [1], [False])

    def buffer_widths(self) -> set[tuple[str, int]]:
        routed = self._spec.top_k * (self._spec.up_width + self._spec.intermediate_size + self._hidden_size)
        return {("experts", routed + self._hidden_size), *(self._shared.buffer_widths() if self._shared else ())}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        return x

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        buffers = moe_buffers(recorder)
        recorder.calls += recorder.shard.expert_calls(self._experts, buffers, x, out, accumulate)
        if self._shared is None:
            return
        activated = self._shared.forward(recorder, x)
        if self._shared_gate:
            # The last projection is linear, so the gate can act on its input.
            gate = recorder.linear(self._shared_gate, x, "shared gate")
            recorder.calls.append(ops.sigmoid_gate(gate, activated))
        self._shared.project(recorder, activated, out, accumulate=True)


class RoutedExperts:
    """The router of one layer, and the experts that this rank holds."""

    def __init__(self, spec: MoeSpec, loader: LayerLoader) -> None:
        self._spec = spec
        self._layer = loader.index
        self._local = range(spec.num_experts)[loader.shard.experts(spec)] if loader.is_local else range(0)
        layout = next((layout for layout in spec.layouts if loader.has(layout.down.format(0))), spec.layouts[0])
        kernels = loader.kernels
        hidden_size = loader.model_spec.hidden_size
        gate_up_size = spec.up_width

        self._score_bias = None
        if layout.score_bias:
            self._score_bias = kernels.vector(loader.read(layout.score_bias, spec.num_experts), torch.float32)
        elif spec.routing.num_groups > 1:
            # With a bias, the kernel ranks scores instead of logits, as groups need.
            self._score_bias = kernels.vector(torch.zeros(spec.num_experts), torch.float32)
        self._expert_factors = None
        if layout.expert_factors:
            self._expert_factors = kernels.vector(loader.read(layout.expert_factors, spec.num_experts), torch.float32)
        self._router_norm = self._input_norm = None
        if layout.input_scales:
            router_scale, input_scale = (loader.read(name, hidden_size).float() for name in layout.input_scales)
            self._router_norm, self._input_norm = (
                parts.Norm(kernels.vector(scale, torch.float32), None, loader.model_spec.norm_eps)
                for scale in (router_scale * hidden_size**-0.5, input_scale)
            )
        router_bias = self._up_biases = self._down_biases = None
        if layout.biases:
            router_name, up_name, down_name = layout.biases
            router_bias = kernels.vector(loader.read(router_name, spec.num_experts))
            up_biases = _gates_first(loader.read(up_name, spec.num_experts, gate_up_size), layout)
            self._up_biases = self._local_rows(kernels, up_biases)
            self._down_biases = self._local_rows(kernels, loader.read(down_name, spec.num_experts, hidden_size))
        router = kernels.pack(loader.read(layout.router, spec.num_experts, hidden_size))
        self._router = parts.Linear(router, router_bias)
        self._fetches: list[ops.Fetch] = []
        self._ups = self._load_matrices(loader, layout, layout.ups, gate_up_size, hidden_size)
        self._downs = self._load_matrices(loader, layout, (layout.down,), hidden_size, spec.intermediate_size)

    def routing_calls(self, buffers: MoeBuffers, x: torch.Tensor) -> list[ops.Op]:
        """Returns the calls that choose each token's experts."""
        calls, x = _normed(self._router_norm, x, buffers)
        return [*calls, *self._router(x, buffers.router_logits, ops.Rows.TOKENS), self._route(buffers)]

    def calls(self, buffers: MoeBuffers, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> list[ops.Op]:
        """Returns the calls that route the tokens and run this rank's experts on them."""
        spec = self._spec
        activation = ops.Activation(
            buffers.gate_up,
            buffers.activated,
            spec.activation,
            gated=spec.gated,
            limit=spec.activation_limit,
            slope=spec.activation_slope,
        )
        norm_calls, inputs = _normed(self._input_norm, x, buffers)
        run_experts = ops.Experts(
            inputs,
            out,
            self._route(buffers),
            self._ups,
            self._downs,
            activation,
            buffers.expert_outputs,
            first=self._local.start,
            accumulate=accumulate,
            up_biases=self._up_biases,
            down_biases=self._down_biases,
            weighs_inputs=spec.weighs_inputs,
        )
        return [*self.routing_calls(buffers, x), *norm_calls, *self._fetches, run_experts]

    def _route(self, buffers: MoeBuffers) -> ops.Route:
        routing = self._spec.routing
        index = buffers.layers.index(self._layer)
        return ops.Route(
            buffers.router_logits,
            buffers.routes[index],
            buffers.topk_weights,
            routing.normalizes,
            buffers.expert_load[index],
            uses_sigmoid=routing.uses_sigmoid,
            bias=self._score_bias,
            num_groups=routing.num_groups,
            num_chosen_groups=routing.num_chosen_groups,
            ranks_groups_by_best=routing.ranks_groups_by_best,
            factor=routing.factor,
            expert_factors=self._expert_factors,
        )

    def _local_rows(self, kernels: Kernels, biases: torch.Tensor) -> torch.Tensor | None:
        if not self._local:
            return None
        return kernels.buffer(len(self._local), biases.shape[1]).copy_(biases[self._local.start : self._local.stop])

    def _load_matrices(
        self, loader: LayerLoader, layout: ExpertLayout, names: Sequence[str], num_outputs: int, num_inputs: int
    ) -> Sequence[ops.Weight]:
        """Packs one matrix for each local expert, which fuses the named ones."""
        read = self._read_each if "{}" in names[0] else self._read_stack
        matrices = read(loader, layout, names, num_outputs, num_inputs)
        if not self._local:
            list(matrices)  # The leader checks the tensors that other ranks hold.
            return []
        placed, fetches = loader.model_loader.offloader.place(loader.model_loader.packer.pack_experts(matrices))
        self._fetches += fetches
        return placed

    def _read_each(
        self, loader: LayerLoader, layout: ExpertLayout, names: Sequence[str], num_outputs: int, num_inputs: int
    ) -> Iterator[Matrix | Fp8Matrix]:
        widths = [num_outputs // len(names)] * len(names)
        for expert in range(self._spec.num_experts):
            own_names = [loader.prefix + name.format(expert) for name in names]
            local_slice = LinearSlice.whole(widths, num_inputs) if expert in self._local else None
            fused = loader.model_loader.fused(loader.model_spec, own_names, widths, num_inputs, local_slice)
            if fused is not None:
                yield fused

    def _read_stack(
        self, loader: LayerLoader, layout: ExpertLayout, names: Sequence[str], num_outputs: int, num_inputs: int
    ) -> Iterator[Matrix | Fp8Matrix]:
        num_experts = self._spec.num_experts
        outputs = torch.arange(num_outputs)
        if names == layout.ups:
            outputs = _gates_first(outputs[None], layout)[0]
        is_transposed = layout.is_transposed
        if layout.may_be_transposed:
            try:
                loader.read(names[0], num_experts, num_outputs, num_inputs)
            except StartupError:
                is_transposed = True
        if is_transposed:
            shape = num_experts, num_inputs, num_outputs
            stacked = loader.model_loader.read_matrix(loader.model_spec, loader.prefix + names[0], *shape)
        else:
            stacked = loader.read(names[0], num_experts, num_outputs, num_inputs).mT
        for expert in self._local:
            if isinstance(stacked, QuantizedMatrix):
                yield stacked[expert * num_outputs + outputs]
            else:
                yield stacked[expert].T[outputs]


def _normed(norm: parts.Norm | None, x: torch.Tensor, buffers: MoeBuffers) -> tuple[list[ops.Op], torch.Tensor]:
    """Returns the calls that apply the norm if there is one, and the buffer that then holds the input."""
    return (norm(x, buffers.normed, ops.Rows.TOKENS), buffers.normed) if norm else ([], x)


def _gates_first(stacked: torch.Tensor, layout: ExpertLayout) -> torch.Tensor:
    """Orders the second axis, which has the outputs of the gate and up projections, as the kernels take it."""
    return torch.cat([stacked[:, ::2], stacked[:, 1::2]], dim=1) if layout.is_interleaved else stacked
