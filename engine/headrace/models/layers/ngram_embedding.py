"""Qwen4's embedding of hashed n-grams. Tensor parallelism gives whole heads of its table to each rank."""

import functools

import torch

from headrace.models.families.embedding_modules import NgramSpec
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops
from headrace_kernels.interface import BlockFormat


class NgramEmbedding:
    needs_all_tokens = True
    projects_any_rows = False

    def __init__(self, spec: NgramSpec, loader: LayerLoader) -> None:
        assert spec.hashes is not None
        self._spec = spec
        name = spec.name
        hidden_size = loader.model_spec.hidden_size
        heads = loader.shard.tp_slice(spec.num_heads)
        offsets = spec.hashes.offsets[heads]
        sizes = spec.hashes.sizes[heads]
        rows = range(min(offsets), max(map(sum, zip(offsets, sizes, strict=True))))
        self._table = _load_table(spec, loader, rows if loader.is_local else range(0))

        as_longs = functools.partial(torch.tensor, dtype=torch.int64, device=loader.kernels.device)
        lengths = 2 + torch.arange(spec.num_heads) // (spec.num_heads // (spec.max_length - 1))
        is_used = torch.arange(spec.max_length) < lengths[heads, None]
        self._multipliers = as_longs(spec.hashes.multipliers) * is_used.to(loader.kernels.device)
        self._sizes = as_longs(sizes)
        self._offsets = as_longs(offsets) - rows.start

        self._widths = [spec.streams_width, hidden_size]
        modules = [f"{name}.key_proj", f"{name}.value_proj"]
        self._kv_proj = loader.fused_row_parallel("n-gram kv", modules, self._widths, spec.num_heads * spec.head_dim)
        self._key_scales, self._query_scales, self._conv_scales = (
            loader.head_scales(f"{name}.norm_{part}", spec.streams_width // hidden_size, hidden_size)
            for part in ("key", "query", "conv")
        )
        taps = torch.zeros(spec.reach, spec.streams_width)
        taps[:: spec.max_length] = loader.read(f"{name}.conv1d.weight", spec.streams_width, 1, spec.num_taps)[:, 0].T
        self._taps = loader.kernels.vector(taps)

    def buffer_widths(self) -> set[tuple[str, int]]:
        spec = self._spec
        return {("n-grams", spec.num_heads * spec.head_dim + sum(self._widths) + 2 * spec.streams_width)}

    def forward(self, recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
        """`x` is the residual with all its streams, and so is the result."""
        spec = self._spec
        hidden_size = recorder.spec.hidden_size
        eps = recorder.spec.norm_eps
        embedded = recorder.buffer("n-grams", len(self._sizes) * spec.head_dim)
        recorder.calls.append(
            ops.EmbedNgrams(self._table, embedded, self._multipliers, self._sizes, self._offsets, spec.boundary_id)
        )
        projected = recorder.linear(self._kv_proj, embedded, "n-gram kv")
        recorder.calls += recorder.shard.all_reduce(projected, ops.Rows.TOKENS)

        keys, value = (part.unflatten(1, (-1, hidden_size)) for part in projected.split(self._widths, dim=1))
        normed = recorder.heads("normed streams", *keys.shape[1:])
        matches = recorder.buffer("n-gram matches", keys.shape[1])
        result = recorder.buffer("n-gram result", spec.streams_width)
        (state,) = recorder.take_states(spec.state_sizes)
        gated = keys  # The keys are needed only for the matches.
        recorder.calls += [
            ops.NormRope(keys, keys, self._key_scales, eps),
            ops.NormRope(x.unflatten(1, (-1, hidden_size)), normed, self._query_scales, eps),
            ops.Match(keys, normed, matches, hidden_size**-0.5),
            ops.Multiply(value.expand_as(gated), gated, matches[:, :, None].expand_as(gated), uses_sigmoid=True),
            ops.NormRope(gated, normed, self._conv_scales, eps),
            ops.CausalConv(normed.flatten(1), result, state, self._taps, uses_silu=True),
            ops.Multiply(gated, result.unflatten(1, (-1, hidden_size)), accumulate=True),
        ]
        return result

    def project(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor, accumulate: bool) -> None:
        """Every rank has the whole result, so only the first contributes it."""
        share = float(recorder.shard.tp_rank == 0)
        recorder.calls.append(ops.Multiply(x[:, None], out[:, None], factor=share, accumulate=accumulate))


def _load_table(spec: NgramSpec, loader: LayerLoader, rows: range) -> torch.Tensor:
    """Copies these rows of the table, which may be stored in shards. It is never quantized."""
    assert spec.hashes is not None
    module = f"{spec.name}.ple_embedding.ngram_embedding"
    num_used = max(map(sum, zip(spec.hashes.offsets, spec.hashes.sizes, strict=True)))
    num_rows = -(-num_used // spec.row_multiple) * spec.row_multiple
    is_whole = loader.has(f"{module}.weight")
    shard_rows = num_rows if is_whole else -(-num_rows // spec.num_shards)
    table = loader.kernels.kv_pool(max(len(rows), 1), BlockFormat((spec.head_dim,), loader.kernels.dtype))
    for index, start in enumerate(range(0, num_rows, shard_rows)):
        name = f"{module}.weight" if is_whole else f"{module}.shard_{index}.weight"
        shard = loader.read(name, min(shard_rows, num_rows - start), spec.head_dim)
        first = max(start, rows.start)
        if (end := min(start + len(shard), rows.stop)) > first:
            table[first - rows.start : end - rows.start] = shard[first - start : end - start]
    return table
