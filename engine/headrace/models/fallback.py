"""Any other decoder: transformers' layers, with our paged attention behind its attention interface."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AttentionInterface

from headrace.models.modules import move_module
from headrace.models.network import Forward, sampling_bytes
from headrace.models.spec import DecoderSpec, NotNativeError
from headrace.models.stack import Memory
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels, Program

_NAME = "headrace"
_PROBE_TOKENS, _PROBE_TOLERANCE = 12, 0.08
_LAYER_TYPES = ("full_attention", "sliding_attention")

Attend = Callable[..., torch.Tensor]
"""From one sequence's queries, keys and values as [tokens, heads, head_dim], and a layer's settings, to the same."""


def _attention(module: Any, *tensors: Any, headrace_attend: Attend, **settings: Any) -> tuple[torch.Tensor, None]:
    return headrace_attend(*(tensor[0].transpose(0, 1) for tensor in tensors[:3]), **settings)[None], None


AttentionInterface.register(_NAME, _attention)


def _logits(module: Any, ids: torch.Tensor, places: torch.Tensor, attend: Attend, **options: Any) -> torch.Tensor:
    result = module(input_ids=ids[None], position_ids=places[None], use_cache=False, headrace_attend=attend, **options)
    return torch.as_tensor(result.logits[0])


@dataclass(frozen=True)
class _Seen:
    """One layer's call of attention."""

    keys: torch.Tensor
    values: torch.Tensor
    sizes: tuple[int, ...]
    scale: float
    cap: float


def _probe(module: Any, ids: torch.Tensor, start: int, earlier: list[_Seen]) -> tuple[torch.Tensor, list[_Seen]]:
    seen: list[_Seen] = []

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **settings: Any) -> torch.Tensor:
        if settings.get("s_aux") is not None or keys.shape != values.shape:
            raise NotNativeError("its attention has learned sinks, or keys and values of different sizes")
        if earlier:
            keys, values = torch.cat([earlier[len(seen)].keys, keys]), torch.cat([earlier[len(seen)].values, values])
        (count, heads, dim), cap = queries.shape, settings.get("softcap") or 0.0
        seen.append(_Seen(keys, values, (heads, keys.shape[1], dim), settings.get("scaling") or dim**-0.5, cap))
        keys, values = (one.float().repeat_interleave(heads // one.shape[1], dim=1) for one in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * seen[-1].scale
        scores = (scores / cap).tanh() * cap if cap else scores
        weights = scores.masked_fill(torch.ones(count, len(keys)).triu(start + 1) > 0, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).to(queries.dtype)

    return _logits(
        module, ids, torch.arange(start, start + len(ids)), attend, logits_to_keep=torch.arange(len(ids))
    ), seen


@torch.no_grad()
def describe_module(module: Any) -> DecoderSpec:
    """Runs a short text in two parts with only keys and values between, which must give the model's own logits."""
    config, table = module.config.get_text_config(), module.get_input_embeddings().weight
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    for kind in set(kinds or ()).difference(_LAYER_TYPES):
        raise NotNativeError(f"it has layers of the type {kind}")
    ids, half = torch.arange(_PROBE_TOKENS) * 7 % len(table), _PROBE_TOKENS // 2
    module.set_attn_implementation("eager")
    wanted = module(input_ids=ids[None], use_cache=False).logits[0, half:].float()
    module.set_attn_implementation(_NAME)
    try:
        got, seen = _probe(module, ids[half:], half, _probe(module, ids[:half], 0, [])[1])
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise NotNativeError(f"it does not use transformers' attention interface ({error})") from None
    if not seen or not (got - wanted).norm() <= _PROBE_TOLERANCE * (wanted - wanted.mean()).norm():
        raise NotNativeError("its attention is not standard, or it keeps more than keys and values")
    if len({(one.sizes, one.cap) for one in seen}) > 1 or len(kinds or seen) != len(seen) or seen[0].sizes[2] % 2:
        raise NotNativeError("its layers' heads differ, or have an odd size")
    rope, (heads, kv_heads, head_dim) = getattr(config, "rope_parameters", None) or {}, seen[0].sizes
    # LongRoPE would switch for all sequences of a step once one of them passed the original length.
    limit = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
    spec = DecoderSpec(
        vocab_size=min(len(table), got.shape[1]),
        hidden=table.shape[1],
        intermediate=getattr(config, "intermediate_size", None) or 4 * table.shape[1],
        layers=len(seen),
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        positions=limit or config.max_position_embeddings,
        activation="transformers'",
        norm_eps=0.0,
        tied_embeddings=config.tie_word_embeddings,
        attention_scales=tuple(one.scale for one in seen),
        attention_cap=seen[0].cap,
    )
    return replace(
        spec, sliding_windows=tuple(window if kind == _LAYER_TYPES[1] else None for kind in kinds or _LAYER_TYPES[1:])
    )


class Fallback:
    def __init__(self, spec: DecoderSpec, module: Any, kernels: Kernels) -> None:
        self.spec, self.module, self.kernels = spec, module, kernels
        move_module(module, kernels.device, kernels.activation_dtype)

    def buffer_bytes(self, limits: BatchLimits) -> int:
        activations = 4 * limits.tokens * (4 * sum(self.spec.qkv_widths) + 4 * self.spec.intermediate)
        return activations + sampling_bytes(self.spec, limits)

    def build(self, memory: Memory) -> Forward:
        program = _ModuleProgram(self, memory)
        return Forward([program], program.inputs, program.states, program.logits)


class _ModuleProgram(Program):
    """A step's tokens pass as one packed sequence."""

    def __init__(self, network: Fallback, memory: Memory) -> None:
        spec, kernels, plan, limits = network.spec, network.kernels, memory.attention, memory.batch.limits
        self._module, self._batch, self._vocabulary = network.module, memory.batch, spec.vocab_size
        self.inputs = kernels.buffer(limits.tokens, spec.hidden)
        self.states = kernels.buffer(limits.outputs, spec.hidden)
        self.logits = kernels.buffer(limits.outputs, spec.vocab_size, torch.float32)
        self._qkv = kernels.buffer(limits.tokens, sum(spec.qkv_widths))
        self._attended = kernels.buffer(limits.tokens, spec.qkv_widths[0])
        self._layers = []
        for index, (scale, size) in enumerate(zip(spec.attention_scales, plan.windows, strict=True)):
            group, place = plan.place_of(index)
            table, window = memory.batch.block_tables[group], ops.Window(size) if size else None
            kv = ops.PagedKV(memory.pool[:, place], table, spec.query_heads, spec.head_dim, plan.fp8)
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
            places, outputs = batch.places[:count].long(), batch.output_tokens[: shape.outputs].long()
            logits = _logits(self._module, ids % self._vocabulary, places, attend, logits_to_keep=outputs)
        self.logits[: shape.outputs] = logits[:, : self._vocabulary]
