"""A causal stack with its head, and the encoder before it if it has one."""

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import Forward, build_programs, sampling_bytes
from headrace.models.layers.parts import Linear
from headrace.models.layers.stack import Memory, Pass, Stack
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits

_OUTPUTS = ops.Rows.OUTPUTS


class Decoder:
    def __init__(self, spec: DecoderSpec, load: WeightLoader) -> None:
        self.spec, self._kernels, self._shard = load.shard.local_spec(spec), load.kernels, load.shard
        self._stack, self._encoder = Stack(spec, load), Stack(spec.encoder, load) if spec.encoder else None
        self._head = self._load_head(load) if spec.generates and load.shard.is_last else None

    def _load_head(self, load: WeightLoader) -> Linear:
        spec, names, rows = self.spec, self.spec.names, load.shard.span(self.spec.vocab_size)
        is_stored = load.has(spec, *(f"{name}.weight" for name in names.head))
        table = load.table(spec, names.embedding if spec.tied_embeddings and not is_stored else names.head, rows)
        if not load.has(spec, "final_logits_bias"):
            return Linear(table)
        bias = load.read(spec, "final_logits_bias", 1, spec.vocab_size)[0, rows]
        return Linear(table, self._kernels.vector(torch.nn.functional.pad(bias, (0, table.outputs - len(bias)))))

    def buffer_bytes(self, limits: BatchLimits) -> int:
        total = self._stack.buffer_bytes(limits.tokens) + sampling_bytes(self.spec, limits)
        return total + (2 * self._encoder.buffer_bytes(limits.encoder_tokens) if self._encoder else 0)

    def build(self, memory: Memory) -> Forward:
        shard, batch, logits = self._shard, memory.batch, None
        recorded = Pass(self._stack, memory, trims=shard.is_last)
        if self._head is not None:
            logits = part = self._kernels.buffer(batch.limits.outputs, self._head.weight.outputs, torch.float32)
            if shard.tp_size > 1:
                logits = (
                    self._kernels.buffer(len(part), self.spec.vocab_size, torch.float32) if shard.is_leader else None
                )
            recorded.calls += self._head_calls(self._head, recorded, part) + shard.gather_logits(part, logits)
        programs = build_programs(
            self._kernels, shard.with_pipeline_calls(recorded.calls, recorded.inputs, recorded.mixer), batch
        )
        routes, load = (recorded.mixer.routes, recorded.mixer.load) if recorded.mixer else (None, None)
        sharing = shard.broadcast_sampled(batch) if self._head else []
        return Forward(programs, recorded.inputs, recorded.states, logits, routes, load, sharing)

    def _head_calls(self, head: Linear, recorded: Pass, logits: torch.Tensor) -> list[ops.Op]:
        spec, norm, states, calls = self.spec, self._stack.final_norm, recorded.states, list[ops.Op]()
        if norm is not None and spec.logit_scale != 1:  # scaling a norm again costs less than scaling the logits
            states = self._kernels.buffer(len(logits), spec.hidden_size)
            scale = self._kernels.vector(norm.scale.float() * spec.logit_scale, torch.float32)
            calls.append(ops.Norm(recorded.residual, states, scale, None, norm.eps, _OUTPUTS))
        calls += head(states, logits, _OUTPUTS)
        return calls + [ops.Activation(logits, logits, "tanh", False, _OUTPUTS, spec.logit_cap)] * bool(spec.logit_cap)

    def build_encoder(self, memory: Memory) -> Forward:
        """It ends by storing each decoder layer's keys and values of the source. Its states are by token."""
        assert self._encoder is not None
        recorded, spec = Pass(self._encoder, memory, trims=False), self.spec
        projected = self._kernels.buffer(memory.batch.limits.tokens, sum(spec.qkv_widths[1:]))
        for index, layer in enumerate(self._stack.layers):
            assert layer.cross is not None
            recorded.calls += layer.cross.keys_and_values(recorded.states, projected, ops.Rows.TOKENS, memory.slots)
            recorded.calls.append(ops.RopeWrite(projected, memory.source_kv(index, 0, spec.head_dim)))
        return Forward(build_programs(self._kernels, recorded.calls, memory.batch), recorded.inputs, recorded.states)
