"""A stack of layers, for every family: its weights, and its forward pass as a list of kernel calls."""

from collections.abc import Callable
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
class Memory:
    """What a forward pass reads and writes besides its weights and buffers."""

    batch: Batch
    pool: torch.Tensor
    attention: KvCacheSpec
    slots: ops.AdapterSlots | None = None
    cross_pool: torch.Tensor | None = None

    def source_kv(self, layer: int, num_heads: int, head_dim: int) -> ops.PagedKV:
        assert self.cross_pool is not None
        table = self.batch.cross_block_table
        return ops.PagedKV(self.cross_pool[:, layer], table, num_heads, head_dim, self.attention.fp8)


class Stack:
    def __init__(self, spec: DecoderSpec, load: WeightLoader) -> None:
        """`self.spec` has the sizes of its shard."""
        names, self.shard, self.kernels = spec.names, (shard := load.shard), load.kernels
        self.spec = shard.local_spec(spec)
        self.embedding = load.table(spec, names.embedding, slice(0, spec.vocab_size) if shard.is_first else None)
        self.positions = load.small_table(spec, names.position_embedding, spec.max_positions, spec.position_offset)
        self.types = load.small_table(spec, names.type_embedding, spec.token_types)
        self.embedding_norm = load.norm(spec, names.embedding_norm) if names.embedding_norm else None
        self.bucket_biases = None
        if spec.relative_buckets:
            shape = spec.relative_buckets[0], spec.num_heads
            stored = load.read(spec, f"{names.relative_bias}.weight", *shape)
            self.bucket_biases = stored[:, shard.span(spec.num_heads)].clone()
        self.layers = list(load.layers(spec))
        self.final_norm = load.norm(spec, names.final_norm) if names.final_norm and shard.is_last else None

    def buffer_bytes(self, tokens: int) -> int:
        spec, mixture = self.spec, self.spec.moe
        width = 2 * spec.hidden_size + sum(spec.qkv_widths) + 2 * spec.qkv_widths[0] + 3 * spec.intermediate_size
        width += mixture.top_k * (3 * mixture.intermediate_size + spec.hidden_size) if mixture else 0
        return tokens * width * self.kernels.activation_dtype.itemsize


class Pass:
    """Records a stack's calls. They leave `states` for all tokens, or with `trims`, for the outputs."""

    def __init__(self, stack: Stack, memory: Memory, trims: bool) -> None:
        spec, kernels, limits = stack.spec, stack.kernels, memory.batch.limits
        self._spec, self._kernels, self._memory, self._limits = spec, kernels, memory, limits
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}
        self.inputs = self._hidden = self._buffer("hidden", spec.hidden_size)
        self._rows = ops.Rows.TOKENS
        self._rotations = {kind: self._rotation(kind) for kind in set(spec.rope_kinds)}
        self._biases = None
        if stack.bucket_biases is not None:
            self._biases = positions.bias_table(spec, stack.bucket_biases, limits.length).to(kernels.device)
        self.mixer = MoeLayer(spec, kernels, limits.tokens) if spec.moe else None
        self._shard, self.calls = stack.shard, list[ops.Op]()
        if stack.shard.is_first:
            self.calls += [ops.Embed(stack.embedding, self._hidden, stack.positions, spec.embedding_scale, stack.types)]
            self.calls += stack.embedding_norm(self._hidden, self._hidden, self._rows) if stack.embedding_norm else []
        for index, layer in zip(stack.shard.layers(spec), stack.layers, strict=True):
            # Of tokens without logits, the last layer owes only keys and values, unless their routes may be asked for.
            self._layer(index, layer, trims and layer is stack.layers[-1] and not (layer.cross or spec.moe))
        if trims and self._rows is ops.Rows.TOKENS:
            self._hidden, self._rows = self._gathered(self._hidden), ops.Rows.OUTPUTS
        self.residual = self._hidden
        self.states = self._normed(stack.final_norm) if stack.final_norm else self._hidden

    def _buffer(self, name: str, width: int) -> torch.Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._kernels.buffer(self._limits.tokens, width)
        return self._buffers[name, width]

    def _rotation(self, kind: str | None) -> torch.Tensor | None:
        if self._spec.rope_config is None:
            return None
        frequencies = positions.frequencies(self._spec, self._memory.attention.max_length, kind)
        return positions.rotation_table(*frequencies, self._limits.length).to(self._kernels.device)

    def _gathered(self, x: torch.Tensor) -> torch.Tensor:
        self.calls.append(gather := ops.Gather(x, self._kernels.buffer(self._limits.outputs, x.shape[1])))
        return gather.out

    def _normed(self, norm: parts.Norm) -> torch.Tensor:
        self.calls += norm(self._hidden, normed := self._buffer("normed", self._spec.hidden_size), self._rows)
        return normed

    def _product(self, linear: parts.Linear, x: torch.Tensor, name: str) -> torch.Tensor:
        self.calls += linear(x, out := self._buffer(name, linear.weight.outputs), self._rows, self._memory.slots)
        return out

    def _branch(self, norm: parts.Norm, body: Callable[[torch.Tensor], None]) -> None:
        body(self._hidden if self._spec.post_norm else self._normed(norm))
        if self._spec.post_norm:
            self.calls += norm(self._hidden, self._hidden, self._rows)

    def _add(self, linear: parts.Linear, x: torch.Tensor, norm: parts.Norm | None = None) -> None:
        """Only the first piece keeps the residual, so that the sum over all has it once."""
        if norm is None:
            self.calls += linear(x, self._hidden, self._rows, self._memory.slots, self._shard.tp_rank == 0)
            self.calls += self._shard.all_reduce(self._hidden, self._rows)
        else:
            result = self._product(linear, x, "normed")
            self.calls += self._shard.all_reduce(result, self._rows)
            self.calls += norm(result, self._hidden, self._rows, accumulate=True)

    def _layer(self, index: int, layer: parts.Layer, trims: bool) -> None:
        self._branch(layer.attention_norm, lambda x: self._attend(index, layer, x, trims))
        if cross := layer.cross:
            self._branch(cross.norm, lambda x: self._attend_to_source(index, cross, x))
        if isinstance(mlp := layer.mlp, parts.Experts):
            self._branch(layer.mlp_norm, lambda x: self._mix(index, mlp, x))
        else:
            self._branch(layer.mlp_norm, lambda x: self._widen(mlp, x, layer.output_norms[1]))

    def _attend(self, index: int, layer: parts.Layer, x: torch.Tensor, trims: bool) -> None:
        spec, memory, plan = self._spec, self._memory, self._memory.attention
        (group, place), size = plan.place_of(index, self._shard.layers(spec).start), plan.windows[index]
        table, rotation = (
            memory.batch.block_tables[group],
            self._rotations[spec.rope_kinds[index % len(spec.rope_kinds)]],
        )
        kv = ops.PagedKV(memory.pool[:, place], table, spec.num_heads, spec.head_dim, plan.fp8 and spec.causal)
        window = ops.Window(size, plan.sinks, rotation if plan.sinks else None) if size else None
        qkv, attended = self._product(layer.qkv, x, "qkv"), self._buffer("attended", spec.qkv_widths[0])
        scale, whole = spec.attention_scales[index], not spec.causal
        self.calls += [
            ops.RopeWrite(qkv, kv, rotation, layer.head_scales, spec.norm_eps),
            ops.Attention(qkv, attended, kv, scale, window, whole, self._biases, spec.attention_cap),
        ]
        if trims:
            self._hidden, attended, self._rows = (
                self._gathered(self._hidden),
                self._gathered(attended),
                ops.Rows.OUTPUTS,
            )
        self._add(layer.attention_out, attended, layer.output_norms[0])

    def _attend_to_source(self, index: int, cross: parts.CrossAttention, x: torch.Tensor) -> None:
        spec, queries = self._spec, self._product(cross.queries, x, "queries")
        kv = self._memory.source_kv(index, spec.num_heads, spec.head_dim)
        attended = self._buffer("attended", spec.qkv_widths[0])
        self.calls.append(ops.Attention(queries, attended, kv, spec.attention_scales[index], whole=True))
        self._add(cross.out, attended)

    def _widen(self, mlp: parts.Mlp, x: torch.Tensor, output_norm: parts.Norm | None) -> None:
        spec, widened = self._spec, self._product(mlp.up, x, "widened")
        activated = self._buffer("activated", spec.intermediate_size)
        self.calls.append(ops.Activation(widened, activated, spec.activation, spec.gated, self._rows))
        self._add(mlp.down, activated, output_norm)

    def _mix(self, index: int, experts: parts.Experts, x: torch.Tensor) -> None:
        assert self.mixer is not None
        self.calls += self._shard.moe_calls(self.mixer, index, experts, x, self._hidden)
