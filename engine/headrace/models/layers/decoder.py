"""A causal stack of layers with its LM head, and the encoder before it if the model has one."""

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.attention import CrossAttention
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.moe import moe_buffers
from headrace.models.layers.network import ForwardPass, Taps, sampling_bytes
from headrace.models.layers.parts import Linear
from headrace.models.layers.programs import VARIANTS, build_programs
from headrace.models.layers.recorder import ForwardContext
from headrace.models.layers.stack import LayerStack, StackRecorder
from headrace.models.layers.task_head import LoadedTaskHead
from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits


class Decoder:
    """The `Network` of a causal model."""

    def __init__(self, spec: DecoderSpec, loader: WeightLoader) -> None:
        self.spec = loader.shard.local_spec(spec)
        self._kernels = loader.kernels
        self._shard = loader.shard
        self._stack = LayerStack(spec, loader)
        self._encoder = LayerStack(spec.encoder, loader) if spec.encoder else None
        self._lm_head = self._load_lm_head(loader) if spec.generates and loader.shard.is_last else None
        self._score_head = None
        if spec.task_head and loader.shard.is_last:
            self._score_head = LoadedTaskHead(spec.task_head, spec, loader)

    def _load_lm_head(self, loader: WeightLoader) -> Linear:
        spec = self.spec
        rows = self._shard.tp_slice(spec.vocab_size)
        is_stored = loader.has(spec, *(f"{name}.weight" for name in spec.names.head))
        names = spec.names.embedding if spec.tied_embeddings and not is_stored else spec.names.head
        weight = loader.vocab_embedding(spec, names, rows)
        if not loader.has(spec, "final_logits_bias"):
            return Linear(weight)
        bias = loader.read(spec, "final_logits_bias", 1, spec.vocab_size)[0, rows]
        return Linear(weight, self._kernels.vector(torch.nn.functional.pad(bias, (0, weight.outputs - len(bias)))))

    def buffer_bytes(self, limits: BatchLimits) -> int:
        total = self._stack.buffer_bytes(limits.tokens) + sampling_bytes(self.spec, limits)
        if any(shape.kind == "index" for attention in self.spec.attentions for shape in attention.cache_shapes):
            # Each of the pass's programs has the indexer's scores in scratch memory of its own.
            total += len(VARIANTS) * 4 * min(ops.INDEXED_TOKENS, limits.tokens) * limits.length
        if self._encoder:
            total += 2 * self._encoder.buffer_bytes(limits.encoder_tokens)
        return total

    def build(self, context: ForwardContext) -> ForwardPass:
        recorder = StackRecorder(self._stack, context, outputs_only=self._shard.is_last)
        logits = None
        if self._lm_head is not None:
            logits = self._compute_logits(self._lm_head, recorder, context.batch.limits.outputs)
        states = recorder.states
        if self._score_head is not None:
            outputs = states[: context.batch.limits.outputs]
            states = self._score_head.record(recorder.calls, outputs, ops.Rows.OUTPUTS, torch.float32)
        taps = None
        if recorder.tapped is not None and self._lm_head is not None:
            taps = Taps(recorder.tapped, self._stack.embed_tokens, self._lm_head, recorder.buffers)
        moe = moe_buffers(recorder) if self.spec.moe else None
        calls = self._shard.with_pipeline_calls(recorder.calls, recorder.carried, moe)
        return ForwardPass(
            programs=build_programs(self._kernels, calls, context.batch),
            inputs=recorder.inputs,
            states=states,
            deepstack_inputs=recorder.deepstack_inputs,
            rope_tables=recorder.rope_tables,
            logits=logits,
            routes=moe.routes if moe else None,
            expert_load=moe.expert_load if moe else None,
            broadcast_sampled=self._shard.broadcast_sampled(context.batch) if self._lm_head else [],
            taps=taps,
        )

    def _compute_logits(self, lm_head: Linear, recorder: StackRecorder, max_outputs: int) -> torch.Tensor | None:
        """Records the LM head. Returns the buffer of the whole logits, which only the leader has."""
        spec = self.spec
        rows = ops.Rows.OUTPUTS
        local_logits = self._kernels.buffer(max_outputs, lm_head.weight.outputs, torch.float32)
        extras = recorder.context.slots and recorder.context.slots.extras
        saved_heads = extras.heads if extras else None
        logits_size = max(spec.vocab_size, saved_heads.values.shape[1] if saved_heads else 0)
        logits: torch.Tensor | None = None
        if self._shard.tp_size == 1 and logits_size == spec.vocab_size:
            logits = local_logits
        elif self._shard.is_leader:
            logits = self._kernels.buffer(max_outputs, logits_size, torch.float32)

        states = recorder.states
        norm = self._stack.final_norm
        if norm is not None and spec.logit_scale != 1:
            # Running the norm again with a scaled weight costs less than scaling the logits.
            states = self._kernels.buffer(max_outputs, spec.hidden_size)
            scale = self._kernels.vector(norm.scale.float() * spec.logit_scale, torch.float32)
            recorder.calls.append(ops.Norm(recorder.residual, states, scale, None, norm.eps, rows))
        recorder.calls += lm_head(states, local_logits, rows)
        if spec.logit_cap:
            recorder.calls.append(ops.Activation(local_logits, local_logits, "tanh", False, rows, spec.logit_cap))
        recorder.calls += self._shard.gather_logits(local_logits, logits)
        if logits is not None and logits_size > spec.vocab_size:
            own, added = logits[:, None].tensor_split([spec.vocab_size], dim=2)
            if self._shard.tp_size == 1:
                recorder.calls.append(ops.Multiply(local_logits[:, None], own, rows=rows))
            banned = self._kernels.vector(torch.full(added.shape[2:], -torch.inf), torch.float32)
            recorder.calls.append(ops.Multiply(banned.expand_as(added), added, rows=rows))
        if logits is not None and saved_heads:
            recorder.calls.append(ops.SavedHead(states, logits, saved_heads, spec.logit_cap))
        return logits

    def build_encoder(self, context: ForwardContext) -> ForwardPass:
        """Builds the encoder's pass, whose states have a row for each token.

        The pass ends by writing each decoder layer's keys and values into the cross-attention blocks.
        """
        assert self._encoder is not None
        recorder = StackRecorder(self._encoder, context, outputs_only=False)
        for module in self._stack.modules():
            if isinstance(module, CrossAttention):
                module.write_kv(recorder, recorder.states)
        return ForwardPass(
            build_programs(self._kernels, recorder.calls, context.batch), recorder.inputs, recorder.states
        )
