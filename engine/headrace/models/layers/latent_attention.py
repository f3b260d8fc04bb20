"""Multi-head latent attention, which never expands a latent into keys and values.

The key half of `kv_b_proj` is applied to the queries instead, and its value half to the weighted sum of the latents. So
a prefill needs no memory that grows with the context, and sums in the same order as a decode.
"""

import torch

from headrace.models.families.gathered_modules import LatentAttentionSpec
from headrace.models.layers.indexers import TokenIndexer, selection_buffer, selection_widths
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops

_LATENT_NORM_EPS = 1e-6
"""The norms of the latents have this value, whatever the config says of the others."""


class LatentAttention:
    needs_all_tokens = True
    projects_any_rows = True

    def __init__(self, spec: LatentAttentionSpec, loader: LayerLoader) -> None:
        self._spec = spec.sharded(loader.shard.tp_size)
        self._layer = loader.index
        query_width = spec.num_heads * spec.head_dim
        kv_name = "self_attn.kv_a_proj_with_mqa"
        kv_width = spec.latent_dim + spec.rope_dim
        self._q_b_proj = None
        if rank := spec.query_latent_dim:
            names = ["self_attn.q_a_proj", kv_name]
            self._in_proj = loader.replicated("latent in", names, [rank, kv_width], has_bias=spec.qkv_bias)
            self._query_scales = loader.head_scales("self_attn.q_a_layernorm", 1, rank)
            self._q_b_proj = loader.column_parallel(
                "latent q", ["self_attn.q_b_proj"], [query_width], [False], num_inputs=rank
            )
        else:
            names = ["self_attn.q_proj", kv_name]
            self._in_proj = loader.column_parallel(
                "latent in", names, [query_width, kv_width], [False, spec.qkv_bias], [spec.num_heads, 1]
            )
        self._latent_scales = loader.head_scales("self_attn.kv_a_layernorm", 1, spec.latent_dim)
        self._kv_b_proj = loader.latent_projection(
            "self_attn.kv_b_proj", spec.num_heads, (spec.plain_dim, spec.value_dim), spec.latent_dim
        )
        self._o_proj = loader.row_parallel("out", spec.out, spec.num_heads * spec.value_dim, spec.out_bias)
        self._indexer = TokenIndexer(spec, loader) if spec.indexer else None

    def buffer_widths(self) -> set[tuple[str, int]]:
        spec = self._spec
        latents = 2 * (spec.query_latent_dim or 0) + spec.latent_dim + spec.rope_dim
        by_head = spec.head_dim + 2 * spec.latent_dim + 2 * spec.value_dim
        return {("latents", latents + spec.num_heads * by_head), *selection_widths(spec.indexer)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        spec = self._spec
        assert spec.rope is not None
        key_cache, latent_cache, *index_caches = recorder.context.row_caches(self._layer)
        projected = recorder.linear(self._in_proj, x, "latents")
        widths = [projected.shape[1] - spec.latent_dim - spec.rope_dim, spec.latent_dim, spec.rope_dim]
        queries, latents, keys = projected[:, None].split(widths, dim=2)
        if self._q_b_proj:
            query_latents = recorder.buffer("query latents", widths[0])
            recorder.calls.append(ops.NormRope(queries, query_latents[:, None], self._query_scales, _LATENT_NORM_EPS))
            queries = recorder.linear(self._q_b_proj, query_latents, "queries")[:, None]
            if self._indexer:
                self._indexer.select(recorder, x, query_latents, index_caches[0])
        queries = queries[:, 0].unflatten(1, (spec.num_heads, spec.head_dim))
        plain_queries, rope_queries = queries.split([spec.plain_dim, spec.rope_dim], dim=2)

        rotation = recorder.rotation(spec.rope)
        absorbed = recorder.heads("absorbed queries", spec.num_heads, spec.latent_dim)
        mixed = recorder.heads("mixed latents", spec.num_heads, spec.latent_dim)
        attended = recorder.buffer("attended", spec.num_heads * spec.value_dim)
        is_sparse = spec.indexer or spec.index_source is not None
        recorder.calls += [
            ops.NormRope(latents, latents, self._latent_scales, _LATENT_NORM_EPS),
            ops.NormRope(keys, keys, rotation=rotation, is_interleaved=spec.rope.is_interleaved),
            ops.Store(latents, latent_cache),
            ops.Store(keys, key_cache),
            ops.NormRope(rope_queries, rope_queries, rotation=rotation, is_interleaved=spec.rope.is_interleaved),
            *self._kv_b_proj.absorb(plain_queries, absorbed, recorder.context.slots),
            ops.GatheredAttention(
                rope_queries,
                mixed,
                key_cache,
                latent_cache,
                spec.scale,
                latent_queries=absorbed,
                selection=selection_buffer(recorder) if is_sparse else None,
                query_scales=recorder.query_scales(spec.query_scaling),
            ),
            *self._kv_b_proj.expand(mixed, attended.unflatten(1, (spec.num_heads, -1)), recorder.context.slots),
        ]
        return attended

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        recorder.linear_into(self._o_proj, x, out, accumulate)
