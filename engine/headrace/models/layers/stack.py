"""The model definition that all families share: a stack of layers, and its forward pass as a list of kernel calls."""

from dataclasses import dataclass

import torch

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts, positions
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.moe import MoeLayer
from headrace_kernels import ops
from headrace_kernels.batch import Batch


@dataclass(frozen=True)
class ForwardContext:
    """What a forward pass reads and writes besides its weights and buffers."""

    batch: Batch
    pool: torch.Tensor
    """The blocks of the KV cache."""
    kv_cache_spec: KvCacheSpec
    slots: ops.AdapterSlots | None = None
    cross_pool: torch.Tensor | None = None
    """The cross-attention blocks, if the model has an encoder."""

    def cross_kv_cache(self, layer: int, num_heads: int, head_dim: int) -> ops.PagedKV:
        assert self.cross_pool is not None
        block_table = self.batch.cross_block_table
        return ops.PagedKV(self.cross_pool[:, layer], block_table, num_heads, head_dim, self.kv_cache_spec.fp8)


class LayerStack:
    """The weights that one rank holds of the embeddings, the layers and the final norm."""

    def __init__(self, spec: DecoderSpec, loader: WeightLoader) -> None:
        names = spec.names
        shard = loader.shard
        self.shard = shard
        self.kernels = loader.kernels
        self.spec = shard.local_spec(spec)
        """This has the sizes on this rank, while the argument `spec` has those of the whole model."""

        vocab_rows = slice(0, spec.vocab_size) if shard.is_first else None
        self.embed_tokens = loader.vocab_embedding(spec, names.embedding, vocab_rows)
        self.embed_positions = loader.small_embedding(
            spec, names.position_embedding, spec.max_positions, spec.position_offset
        )
        self.embed_token_types = loader.small_embedding(spec, names.type_embedding, spec.token_types)
        self.embedding_norm = loader.norm(spec, names.embedding_norm) if names.embedding_norm else None
        self.relative_bias = None
        if spec.relative_buckets:
            num_buckets, _ = spec.relative_buckets
            bias = loader.read(spec, f"{names.relative_bias}.weight", num_buckets, spec.num_heads)
            self.relative_bias = bias[:, shard.tp_slice(spec.num_heads)].clone()
        self.layers = list(loader.layers(spec))
        self.final_norm = loader.norm(spec, names.final_norm) if names.final_norm and shard.is_last else None

    def buffer_bytes(self, num_tokens: int) -> int:
        spec = self.spec
        width = 2 * spec.hidden_size + sum(spec.qkv_widths) + 2 * spec.qkv_widths[0] + 3 * spec.intermediate_size
        if spec.moe:
            width += spec.moe.top_k * (3 * spec.moe.intermediate_size + spec.hidden_size)
        return num_tokens * width * self.kernels.activation_dtype.itemsize


class ForwardRecorder:
    """Records the forward pass of a stack in `calls`. Its methods read like a `forward`, but compute nothing.

    When the calls run, they leave the final hidden states in `states`, and their values before the final norm in
    `residual`. These have a row for each token, or with `outputs_only`, a row for each token that gets logits.
    """

    def __init__(self, stack: LayerStack, context: ForwardContext, outputs_only: bool) -> None:
        spec = stack.spec
        self._spec = spec
        self._kernels = stack.kernels
        self._shard = stack.shard
        self._context = context
        self._limits = context.batch.limits
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._rows = ops.Rows.TOKENS
        self.inputs = self._buffer("hidden", spec.hidden_size)
        self.residual = self.inputs
        self._cos_sin_caches = {kind: self._cos_sin_cache(kind) for kind in set(spec.rope_kinds)}
        self._attention_bias = None
        if stack.relative_bias is not None:
            bias = positions.relative_attention_bias(spec, stack.relative_bias, self._limits.length)
            self._attention_bias = bias.to(self._kernels.device)
        self.moe = MoeLayer(spec, self._kernels, self._limits.tokens) if spec.moe else None
        self.calls: list[ops.Op] = []
        self.states = self._forward(stack, outputs_only)

    def _forward(self, stack: LayerStack, outputs_only: bool) -> torch.Tensor:
        if self._shard.is_first:
            self._embed(stack)
        for index, layer in zip(self._shard.layers(self._spec), stack.layers, strict=True):
            # For a token without logits, the last layer owes only keys and values. But cross-attention runs on
            # all tokens, and a request may ask which experts each token was routed to.
            needs_all_tokens = layer is not stack.layers[-1] or layer.cross_attention or self._spec.moe
            self._layer(index, layer, outputs_only and not needs_all_tokens)
        if outputs_only and self._rows is ops.Rows.TOKENS:
            self._keep_outputs_only()
        return self._norm(stack.final_norm) if stack.final_norm else self.residual

    def _embed(self, stack: LayerStack) -> None:
        scale = self._spec.embedding_scale
        self.calls.append(
            ops.Embed(stack.embed_tokens, self.residual, stack.embed_positions, scale, stack.embed_token_types)
        )
        if stack.embedding_norm:
            self.calls += stack.embedding_norm(self.residual, self.residual, self._rows)

    def _layer(self, index: int, layer: parts.Layer, outputs_only: bool) -> None:
        x = self._pre_norm(layer.attention_norm)
        self._self_attention(index, layer, x, outputs_only)
        self._post_norm(layer.attention_norm)

        if cross_attention := layer.cross_attention:
            x = self._pre_norm(cross_attention.norm)
            self._cross_attention(index, cross_attention, x)
            self._post_norm(cross_attention.norm)

        x = self._pre_norm(layer.mlp_norm)
        if isinstance(layer.mlp, parts.Experts):
            assert self.moe is not None
            self.calls += self._shard.moe_calls(self.moe, index, layer.mlp, x, self.residual)
        else:
            self._mlp(layer.mlp, x, layer.mlp_output_norm)
        self._post_norm(layer.mlp_norm)

    def _self_attention(self, index: int, layer: parts.Layer, x: torch.Tensor, outputs_only: bool) -> None:
        spec = self._spec
        kv_cache = self._kv_cache(index)
        cos_sin = self._cos_sin_caches[spec.rope_kinds[index % len(spec.rope_kinds)]]
        window = self._window(index, cos_sin)
        scale = spec.attention_scales[index]
        is_bidirectional = not spec.causal

        qkv = self._linear(layer.qkv_proj, x, "qkv")
        attended = self._buffer("attended", spec.qkv_widths[0])
        self.calls += [
            ops.RopeWrite(qkv, kv_cache, cos_sin, layer.qk_norm_scales, spec.norm_eps),
            ops.Attention(
                qkv, attended, kv_cache, scale, window, is_bidirectional, self._attention_bias, spec.attention_cap
            ),
        ]
        if outputs_only:
            self._keep_outputs_only()
            attended = self._gather_outputs(attended)
        self._add_to_residual(layer.o_proj, attended, layer.attention_output_norm)

    def _cross_attention(self, index: int, cross_attention: parts.CrossAttention, x: torch.Tensor) -> None:
        spec = self._spec
        kv_cache = self._context.cross_kv_cache(index, spec.num_heads, spec.head_dim)
        queries = self._linear(cross_attention.q_proj, x, "queries")
        attended = self._buffer("attended", spec.qkv_widths[0])
        self.calls.append(ops.Attention(queries, attended, kv_cache, spec.attention_scales[index], whole=True))
        self._add_to_residual(cross_attention.o_proj, attended)

    def _mlp(self, mlp: parts.Mlp, x: torch.Tensor, output_norm: parts.Norm | None) -> None:
        spec = self._spec
        gate_up = self._linear(mlp.up_proj, x, "gate_up")
        activated = self._buffer("activated", spec.intermediate_size)
        self.calls.append(ops.Activation(gate_up, activated, spec.activation, spec.gated, self._rows))
        self._add_to_residual(mlp.down_proj, activated, output_norm)

    def _pre_norm(self, norm: parts.Norm) -> torch.Tensor:
        """Returns the input of a sublayer."""
        return self.residual if self._spec.post_norm else self._norm(norm)

    def _post_norm(self, norm: parts.Norm) -> None:
        if self._spec.post_norm:
            self.calls += norm(self.residual, self.residual, self._rows)

    def _norm(self, norm: parts.Norm) -> torch.Tensor:
        normed = self._buffer("normed", self._spec.hidden_size)
        self.calls += norm(self.residual, normed, self._rows)
        return normed

    def _linear(self, linear: parts.Linear, x: torch.Tensor, buffer_name: str) -> torch.Tensor:
        out = self._buffer(buffer_name, linear.weight.outputs)
        self.calls += linear(x, out, self._rows, self._context.slots)
        return out

    def _add_to_residual(self, linear: parts.Linear, x: torch.Tensor, norm: parts.Norm | None = None) -> None:
        """Applies a row-parallel layer and then `norm`, and adds the result to the residual."""
        if norm is None:
            # Only the first rank keeps the residual, so that the all-reduce counts it once.
            self.calls += linear(x, self.residual, self._rows, self._context.slots, accumulate=self._shard.tp_rank == 0)
            self.calls += self._shard.all_reduce(self.residual, self._rows)
        else:
            out = self._linear(linear, x, "normed")
            self.calls += self._shard.all_reduce(out, self._rows)
            self.calls += norm(out, self.residual, self._rows, accumulate=True)

    def _keep_outputs_only(self) -> None:
        """Makes the rest of the pass compute only the tokens that get logits."""
        self.residual = self._gather_outputs(self.residual)
        self._rows = ops.Rows.OUTPUTS

    def _gather_outputs(self, x: torch.Tensor) -> torch.Tensor:
        out = self._kernels.buffer(self._limits.outputs, x.shape[1])
        self.calls.append(ops.Gather(x, out))
        return out

    def _kv_cache(self, layer: int) -> ops.PagedKV:
        spec = self._spec
        context = self._context
        group, index = context.kv_cache_spec.locate_layer(layer, self._shard.layers(spec).start)
        block_table = context.batch.block_tables[group]
        is_fp8 = context.kv_cache_spec.fp8 and spec.causal
        return ops.PagedKV(context.pool[:, index], block_table, spec.num_heads, spec.head_dim, is_fp8)

    def _window(self, layer: int, cos_sin: torch.Tensor | None) -> ops.Window | None:
        size = self._context.kv_cache_spec.windows[layer]
        num_sinks = self._context.kv_cache_spec.sinks
        if not size:
            return None
        return ops.Window(size, num_sinks, cos_sin if num_sinks else None)

    def _cos_sin_cache(self, rope_kind: str | None) -> torch.Tensor | None:
        if self._spec.rope_config is None:
            return None
        inv_freq, factor = positions.frequencies(self._spec, self._context.kv_cache_spec.max_length, rope_kind)
        return positions.cos_sin_cache(inv_freq, factor, self._limits.length).to(self._kernels.device)

    def _buffer(self, name: str, width: int) -> torch.Tensor:
        """Returns a buffer with a row for each token. All layers share the one that has this name and width."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._kernels.buffer(self._limits.tokens, width)
        return self._buffers[name, width]
