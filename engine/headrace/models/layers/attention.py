"""Attention over the paged KV cache, to a sequence's own tokens or to its encoder's output."""

from dataclasses import replace

import torch

from headrace.models.families.modules import AttentionSpec, CrossAttentionSpec
from headrace.models.layers import parts, positions
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder, columns_by_projection
from headrace_kernels import ops


class SelfAttention:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: AttentionSpec, loader: LayerLoader) -> None:
        self._spec = spec.sharded(loader.shard.tp_size)
        self._layer = loader.index
        self._qkv_proj = load_qkv(spec, loader)
        self._o_proj = loader.row_parallel("out", spec.out, spec.qkv_widths[0], spec.out_bias)
        self._qk_norm_scales = load_qk_norm_scales(spec, loader)
        self._gate_proj = None
        if spec.head_gate:
            name = next((name for name in spec.head_gate if loader.has(f"{name}.weight")), spec.head_gate[0])
            self._gate_proj = loader.column_parallel("gate", [name], [spec.num_heads], [False])
        self._sink_logits = None
        if spec.sink_logits:
            sink_logits = loader.read(spec.sink_logits, spec.num_heads)[loader.shard.tp_slice(spec.num_heads)]
            self._sink_logits = loader.kernels.vector(sink_logits, torch.float32)

    def buffer_widths(self) -> set[tuple[str, int]]:
        """The last layer keeps a second copy of the results for the tokens that get logits."""
        spec = self._spec
        projected = sum(spec.projection_widths) * (3 if spec.keys_are_values else 2 if spec.gated_queries else 1)
        return {("qkv", projected + spec.num_heads), ("attended", 2 * spec.qkv_widths[0])}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        qkv, gate = self._project_inputs(recorder, x)
        attended = recorder.buffer("attended", spec.qkv_widths[0])
        kv_cache = recorder.context.kv_cache(self._layer, spec.num_heads, spec.head_dim)
        rotation = recorder.rotation(spec.rope) if spec.rope else None
        window = self._window(recorder, rotation)
        if spec.kv_source is None:
            self._write_kv(recorder, qkv, kv_cache, rotation, window)
        else:
            queries = qkv.unflatten(1, (spec.num_heads, -1))
            recorder.calls.append(
                ops.NormRope(queries, queries, self._qk_norm_scales, recorder.spec.norm_eps, rotation)
            )
        attention = ops.Attention(
            qkv,
            attended,
            kv_cache,
            spec.scale,
            window,
            whole=not recorder.spec.causal,
            bias=recorder.attention_bias,
            cap=spec.cap,
            sink_logits=self._sink_logits,
            looks_ahead=spec.sees_whole_images and recorder.spec.towers is not None,
        )
        recorder.calls.append(attention)
        if gate is not None:
            recorder.calls.append(ops.sigmoid_gate(gate, attended))
        return attended

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._o_proj, x, out, accumulate)

    def _write_kv(
        self,
        recorder: Recorder,
        qkv: torch.Tensor,
        kv_cache: ops.PagedKV,
        rotation: torch.Tensor | None,
        window: ops.Window | None,
    ) -> None:
        spec = self._spec
        if spec.normalizes_values:
            values = qkv.split(spec.qkv_widths, dim=1)[2].unflatten(1, (spec.num_kv_heads, -1))
            ones = recorder.kernels.vector(torch.ones(1, spec.head_dim))
            recorder.calls.append(ops.NormRope(values, values, ones, recorder.spec.norm_eps))
        write = ops.RopeWrite(
            qkv,
            kv_cache,
            rotation,
            is_interleaved=spec.rope is not None and spec.rope.is_interleaved,
            query_scales=recorder.query_scales(spec.query_scaling, window),
        )
        write = self._with_qk_norm(recorder, write)
        recorder.calls.append(write)

    def _project_inputs(self, recorder: Recorder, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the queries, keys and values together, and the gate on the result if there is one."""
        spec = self._spec
        if spec.keys_are_values and spec.kv_source is None:
            projected = recorder.linear(self._qkv_proj, x, "queries and keys")
            columns = torch.arange(projected.shape[1])
            return recorder.select(projected, torch.cat([columns, columns[spec.qkv_widths[0] :]]), "qkv"), None
        if not spec.gated_queries:
            qkv = recorder.linear(self._qkv_proj, x, "qkv")
            return qkv, recorder.linear(self._gate_proj, x, "gate") if self._gate_proj else None
        projected = recorder.linear(self._qkv_proj, x, "gated qkv")
        queries, gates = columns_by_projection(spec.num_heads, [spec.qkv_widths[0]] * 2)
        keys_and_values = torch.arange(spec.projection_widths[0], projected.shape[1])
        qkv = recorder.select(projected, torch.cat([queries, keys_and_values]), "qkv")
        return qkv, recorder.select(projected, gates, "gate")

    def _with_qk_norm(self, recorder: Recorder, write: ops.RopeWrite) -> ops.RopeWrite:
        """Adds the norm to the call that applies RoPE, and records any calls that must come before."""
        spec = self._spec
        if spec.qk_norm is None:
            return write
        write = replace(write, head_scales=self._qk_norm_scales, eps=recorder.spec.norm_eps)
        if spec.qk_norm.kind == "joint":
            # Ranks hold equal shares of the heads, so the mean over all heads is the mean of the ranks' means.
            mean_squares = recorder.buffer("mean squares", 2, torch.float32)
            query_width, key_width, _ = spec.qkv_widths
            share = 1 / recorder.shard.tp_size
            recorder.calls.append(ops.MeanSquares(write.qkv, mean_squares, query_width, key_width, share))
            recorder.calls += recorder.shard.all_reduce(mean_squares, ops.Rows.TOKENS)
            return replace(write, mean_squares=mean_squares)
        if spec.qk_norm.kind == "weightless":
            # RoPE changes a head's length only by its constant factor, so a norm that allows for that can be first.
            factor = 1.0
            if spec.rope:
                _, factor = positions.frequencies(recorder.spec, recorder.context.kv_cache_spec.max_length, spec.rope)
            scales = recorder.kernels.vector(torch.full((2, spec.head_dim), 1 / factor), torch.float32)
            return replace(write, head_scales=scales, eps=write.eps / factor**2)
        return write

    def _window(self, recorder: Recorder, rotation: torch.Tensor | None) -> ops.Window | None:
        """To the KV cache, a chunk is a sliding window of the same size, which holds all that a token can see."""
        if self._spec.radius is not None:
            return ops.Window(self._spec.radius + 1)
        size = recorder.context.kv_cache_spec.windows[self._layer]
        num_sinks = recorder.context.kv_cache_spec.sinks
        if not size:
            return None
        chunk = self._spec.window if self._spec.is_chunked else None
        return ops.Window(size, num_sinks, rotation if num_sinks else None, chunk or 0)


def load_qkv(spec: AttentionSpec, loader: LayerLoader) -> parts.Linear:
    widths = spec.projection_widths
    head_counts = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)[: len(widths)]
    return loader.column_parallel("qkv", spec.qkv[: len(widths)], widths, spec.qkv_biases, head_counts)


def load_qk_norm_scales(spec: AttentionSpec, loader: LayerLoader) -> torch.Tensor | None:
    """Returns the scales as `ops.RopeWrite` takes them."""
    if spec.qk_norm is None or spec.qk_norm.kind == "weightless":
        return None
    rows = []
    names = spec.qk_norm.names if spec.kv_source is None else spec.qk_norm.names[:1]
    for name, num_heads in zip(names, (spec.num_heads, spec.num_kv_heads), strict=False):
        if spec.qk_norm.kind == "joint":
            scales = loader.read(f"{name}.weight", num_heads * spec.head_dim).view(num_heads, -1)
            rows.append(scales[loader.shard.tp_slice(num_heads, num_heads)])
        else:
            rows.append(loader.read(f"{name}.weight", spec.head_dim)[None])
    return loader.norm_scale(torch.cat(rows))


class CrossAttention:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: CrossAttentionSpec, loader: LayerLoader) -> None:
        attention = spec.attention
        self._spec = attention.sharded(loader.shard.tp_size)
        self._layer = loader.index
        query, *key_value = attention.qkv
        q_width, *kv_widths = attention.qkv_widths
        q_bias, *kv_biases = attention.qkv_biases
        self._q_proj = loader.column_parallel("cross q", [query], [q_width], [q_bias])
        self._kv_proj = loader.column_parallel(
            "cross kv", key_value, kv_widths, kv_biases, [attention.num_kv_heads] * 2
        )
        self._o_proj = loader.row_parallel("cross out", attention.out, q_width, attention.out_bias)

    def buffer_widths(self) -> set[tuple[str, int]]:
        return {("queries", self._spec.qkv_widths[0]), ("attended", 2 * self._spec.qkv_widths[0])}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        kv_cache = recorder.context.cross_kv_cache(self._layer, spec.num_heads, spec.head_dim)
        queries = recorder.linear(self._q_proj, x, "queries")
        attended = recorder.buffer("attended", spec.qkv_widths[0])
        recorder.calls.append(ops.Attention(queries, attended, kv_cache, spec.scale, whole=True))
        return attended

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._o_proj, x, out, accumulate)

    def write_kv(self, recorder: Recorder, encoder_states: torch.Tensor) -> None:
        """Records, in the encoder's pass, the calls that store the keys and values that this module attends to."""
        kv = recorder.linear(self._kv_proj, encoder_states, "cross kv")
        recorder.calls.append(ops.RopeWrite(kv, recorder.context.cross_kv_cache(self._layer, 0, self._spec.head_dim)))
