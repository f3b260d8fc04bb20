"""Runs transformers' layers, with Headrace's paged attention behind their attention interface."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AttentionInterface

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import ForwardPass, sampling_bytes
from headrace.models.layers.positions import RopeTable
from headrace.models.layers.recorder import ForwardContext
from headrace.models.transformers_backend.modules import place_language_model
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Program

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
    """Runs the tokens as one sequence, and returns the logits of those at the indices `outputs`.

    With multimodal RoPE, `positions` has a row for each axis.
    """
    result = module(
        input_ids=ids[None],
        position_ids=positions.unsqueeze(-2),
        use_cache=False,
        logits_to_keep=outputs,
        headrace_attend=attend,
        **options,
    )
    return torch.as_tensor(result.logits[0])


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """After each operation, torch's threads would spin on the cores that the kernels' threads need."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


class TransformersModel:
    """The `Network` of a decoder that has no family."""

    def __init__(self, spec: DecoderSpec, module: Any, loader: WeightLoader) -> None:
        self.spec = spec
        self.module = module
        self.kernels = loader.kernels
        self.packed_weights = place_language_model(module, loader)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        activations = 4 * limits.tokens * (4 * sum(self.spec.qkv_widths) + 4 * self.spec.intermediate_size)
        return activations + sampling_bytes(self.spec, limits)

    def build(self, context: ForwardContext) -> ForwardPass:
        program = _ModuleProgram(self, context)
        return ForwardPass(
            [program], program.inputs, program.states, logits=program.logits, rope_tables=program.rope_tables
        )


class _ModuleProgram(Program):
    """Passes a step's tokens through the module as one packed sequence."""

    def __init__(self, network: TransformersModel, context: ForwardContext) -> None:
        spec = network.spec
        kernels = network.kernels
        limits = context.batch.limits
        self._module = network.module
        self._has_own_threads = kernels.has_own_threads
        self._batch = context.batch
        self._vocab_size = spec.vocab_size
        self.inputs = kernels.buffer(limits.tokens, spec.hidden_size)
        self.states = kernels.buffer(limits.outputs, spec.hidden_size)
        self.logits = kernels.buffer(limits.outputs, spec.vocab_size, torch.float32)
        self.rope_tables: list[RopeTable] = []
        if spec.towers and spec.towers.mrope_axes:
            axes = spec.towers.mrope_axes
            by_position = torch.arange(float(limits.length + limits.tokens))[:, None].repeat(1, len(axes))
            self.rope_tables.append(RopeTable(by_position.to(kernels.device), axes))
        self._qkv = kernels.buffer(limits.tokens, sum(spec.qkv_widths))
        self._attended = kernels.buffer(limits.tokens, spec.qkv_widths[0])
        self._attention_programs = [
            kernels.build(self._attention_calls(spec, context, layer), context.batch)
            for layer in range(spec.num_layers)
        ]

    def _attention_calls(self, spec: DecoderSpec, context: ForwardContext, layer: int) -> list[ops.Op]:
        kv_cache = context.kv_cache(layer, spec.num_heads, spec.head_dim)
        window_size = context.kv_cache_spec.windows[layer]
        window = ops.Window(window_size) if window_size else None
        attention = spec.attentions[layer]
        return [
            ops.RopeWrite(self._qkv, kv_cache),  # The module has applied RoPE, so this only writes keys and values.
            ops.Attention(self._qkv, self._attended, kv_cache, attention.scale, window, cap=attention.cap),
        ]

    def tune(self) -> None:
        for program in self._attention_programs:
            program.tune()

    @torch.no_grad()
    def run(self, shape: StepShape) -> None:
        batch = self._batch
        num_tokens = shape.tokens
        attention_programs = iter(self._attention_programs)
        ids = batch.tokens[batch.token_rows[:num_tokens], batch.positions[:num_tokens]].long()

        def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **_: Any) -> torch.Tensor:
            self._qkv[:num_tokens] = torch.cat((queries, keys, values), dim=1).flatten(1)
            next(attention_programs).run(shape)
            return self._attended[:num_tokens].reshape(queries.shape).clone()

        def embed(_: Any, __: Any, looked_up: torch.Tensor) -> torch.Tensor:
            return torch.where(ids[:, None] < self._vocab_size, looked_up, self.inputs[:num_tokens])

        def keep_states(_: Any, inputs: tuple[torch.Tensor]) -> None:
            self.states[: shape.outputs] = inputs[0][0]

        with (
            on_one_thread() if self._has_own_threads else contextlib.nullcontext(),
            self._module.get_input_embeddings().register_forward_hook(embed),
            self._module.get_output_embeddings().register_forward_pre_hook(keep_states),
        ):
            positions = batch.rope_positions[:num_tokens].long()
            for table in self.rope_tables:
                positions = table.values[positions + batch.rope_offsets[:num_tokens]].T.long()
            outputs = batch.output_tokens[: shape.outputs].long()
            logits = packed_logits(self._module, ids % self._vocab_size, positions, attend, outputs)
        self.logits[: shape.outputs] = logits[:, : self._vocab_size]
