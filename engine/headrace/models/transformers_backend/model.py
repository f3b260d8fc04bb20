"""Any other decoder: transformers' layers, with our paged attention behind its attention interface."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.network import Forward, sampling_bytes
from headrace.models.layers.stack import Memory
from headrace.models.transformers_backend.modules import move_module
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels, Program

ATTENTION_NAME = "headrace"

Attend = Callable[..., torch.Tensor]
"""Takes queries, keys and values as [tokens, heads, head_dim], and the layer's mask and settings by name."""


def call_attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    headrace_attend: Attend,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """Implements transformers' attention interface with the function that was passed to the model's forward."""
    heads = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return headrace_attend(*heads, mask=attention_mask, **settings)[None].contiguous(), None


# No mask function has this name, so transformers builds no masks for it.
AttentionInterface.register(ATTENTION_NAME, call_attend)


def packed_logits(
    module: Any, ids: torch.Tensor, positions: torch.Tensor, attend: Attend, outputs: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Runs the tokens as one sequence, and returns the logits of those at the indices `outputs`."""
    result = module(
        input_ids=ids[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=outputs,
        headrace_attend=attend,
        **options,
    )
    return torch.as_tensor(result.logits[0])


class TransformersModel:
    def __init__(self, spec: DecoderSpec, module: Any, kernels: Kernels) -> None:
        self.spec, self.module, self.kernels = spec, module, kernels
        move_module(module, kernels.device, kernels.activation_dtype)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        activations = 4 * limits.tokens * (4 * sum(self.spec.qkv_widths) + 4 * self.spec.intermediate_size)
        return activations + sampling_bytes(self.spec, limits)

    def build(self, memory: Memory) -> Forward:
        program = _ModuleProgram(self, memory)
        return Forward([program], program.inputs, program.states, program.logits)


class _ModuleProgram(Program):
    """A step's tokens pass as one packed sequence."""

    def __init__(self, network: TransformersModel, memory: Memory) -> None:
        spec, kernels, plan, limits = network.spec, network.kernels, memory.attention, memory.batch.limits
        self._module, self._batch, self._vocabulary = network.module, memory.batch, spec.vocab_size
        self.inputs = kernels.buffer(limits.tokens, spec.hidden_size)
        self.states = kernels.buffer(limits.outputs, spec.hidden_size)
        self.logits = kernels.buffer(limits.outputs, spec.vocab_size, torch.float32)
        self._qkv = kernels.buffer(limits.tokens, sum(spec.qkv_widths))
        self._attended = kernels.buffer(limits.tokens, spec.qkv_widths[0])
        self._layers = []
        for index, (scale, size) in enumerate(zip(spec.attention_scales, plan.windows, strict=True)):
            group, place = plan.place_of(index)
            table, window = memory.batch.block_tables[group], ops.Window(size) if size else None
            kv = ops.PagedKV(memory.pool[:, place], table, spec.num_heads, spec.head_dim, plan.fp8)
            attention = ops.Attention(self._qkv, self._attended, kv, scale, window, cap=spec.attention_cap)
            self._layers.append(kernels.build([ops.RopeWrite(self._qkv, kv), attention], memory.batch))

    @torch.no_grad()
    def run(self, shape: StepShape) -> None:
        batch, count, layers = self._batch, shape.tokens, iter(self._layers)
        ids = batch.tokens[batch.token_rows[:count], batch.positions[:count]].long()

        def attend(*heads: torch.Tensor, **_: Any) -> torch.Tensor:
            self._qkv[:count] = torch.cat(heads, dim=1).flatten(1)
            next(layers).run(shape)
            return self._attended[:count].reshape(heads[0].shape).clone()

        def embed(_: Any, __: Any, looked_up: torch.Tensor) -> torch.Tensor:
            return torch.where(ids[:, None] < self._vocabulary, looked_up, self.inputs[:count])

        def keep_states(_: Any, inputs: tuple[torch.Tensor]) -> None:
            self.states[: shape.outputs] = inputs[0][0]

        with (
            self._module.get_input_embeddings().register_forward_hook(embed),
            self._module.get_output_embeddings().register_forward_pre_hook(keep_states),
        ):
            places, outputs = batch.rope_positions[:count].long(), batch.output_tokens[: shape.outputs].long()
            logits = packed_logits(self._module, ids % self._vocabulary, places, attend, outputs)
        self.logits[: shape.outputs] = logits[:, : self._vocabulary]
