"""Gated attention to the tokens that an indexer has chosen."""

import torch

from headrace.models.families.gathered_modules import SparseAttentionSpec
from headrace.models.layers.attention import load_qkv
from headrace.models.layers.indexers import GroupIndexer, selection_buffer, selection_widths
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops


class SparseAttention:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: SparseAttentionSpec, loader: LayerLoader) -> None:
        assert spec.qk_norm is not None
        self._spec = spec.sharded(loader.shard.tp_size)
        self._layer = loader.index
        self._qkv_proj = load_qkv(spec, loader)
        self._o_proj = loader.row_parallel("out", spec.out, spec.qkv_widths[0], spec.out_bias)
        self._query_scales, self._key_scales = (
            loader.head_scales(name, 1, spec.head_dim) for name in spec.qk_norm.names
        )
        self._indexer = GroupIndexer(spec, loader)

    def buffer_widths(self) -> set[tuple[str, int]]:
        spec = self._spec
        projected = ("qkv", sum(spec.projection_widths))
        return {projected, ("attended", spec.qkv_widths[0]), *selection_widths(spec.indexer)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        assert spec.rope is not None
        key_cache, value_cache, index_cache = recorder.context.row_caches(self._layer)
        self._indexer.select(recorder, x, index_cache)
        gated_queries, *kv = recorder.linear(self._qkv_proj, x, "qkv").split(spec.projection_widths, dim=1)
        queries, gates = gated_queries.unflatten(1, (spec.num_heads, -1)).chunk(2, dim=2)
        keys, values = (heads.unflatten(1, (spec.num_kv_heads, -1)) for heads in kv)
        attended = recorder.buffer("attended", spec.qkv_widths[0])
        results = attended.unflatten(1, (spec.num_heads, -1))
        rotation = recorder.rotation(spec.rope)
        recorder.calls += [
            ops.NormRope(queries, queries, self._query_scales, recorder.spec.norm_eps, rotation),
            ops.NormRope(keys, keys, self._key_scales, recorder.spec.norm_eps, rotation),
            ops.Store(keys, key_cache),
            ops.Store(values, value_cache),
            ops.GatheredAttention(
                queries, results, key_cache, value_cache, spec.scale, selection=selection_buffer(recorder)
            ),
            ops.Multiply(results, results, gates, uses_sigmoid=True),
        ]
        return attended

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._o_proj, x, out, accumulate)
