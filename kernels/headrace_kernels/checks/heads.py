"""The checks of the kernels that take views by head: latent and sparse attention, and gated residual streams."""

import functools

import torch

from headrace_kernels import ops
from headrace_kernels.trial import LIMITS, Check, Trial

_MAX_HEADS = 20
_BUDGET = 12


def _norm_rope(trial: Trial, num_scales: int, rotates: bool, is_interleaved: bool = False) -> list[ops.Op]:
    dim = trial.sizes.head_dim
    heads = trial.heads(3, dim)
    scales = trial.vector(num_scales, dim) if num_scales else None
    rotation = trial.rotation(dim * 3 // 8 * 2) if rotates else None
    return [ops.NormRope(heads, heads if rotates else trial.heads(3, dim), scales, 1e-6, rotation, is_interleaved)]


def _head_linear(trial: Trial) -> list[ops.Op]:
    dim = trial.sizes.head_dim
    weights = trial.kernels.pack_heads(trial.random(3, 70, dim, scale=dim**-0.5))
    return [ops.HeadLinear(trial.heads(3, dim), trial.heads(3, 70), weights)]


def _index(trial: Trial, entry_tokens: int, has_weights: bool) -> list[ops.Op]:
    """Whole numbers give exact scores, so that no rounding can change a choice, and many of them tie."""
    dim = trial.sizes.head_dim
    cache = trial.paged_rows(1, dim, entry_tokens=entry_tokens)
    weights = trial.buffer(5, is_whole=True) if has_weights else None
    out = torch.zeros(LIMITS.tokens, (_BUDGET + 1) * entry_tokens, dtype=torch.int32, device=trial.kernels.device)
    index = ops.Index(trial.heads(5, dim, is_whole=True), weights, cache, _BUDGET, out)
    return [ops.Store(trial.heads(1, dim, is_whole=True), cache), index]


def _gathered_attention(trial: Trial, is_latent: bool, is_sparse: bool, scheme: str | None = None) -> list[ops.Op]:
    sizes = trial.sizes
    num_heads = min(sizes.num_heads, _MAX_HEADS) if is_latent else sizes.num_heads
    num_kv_heads = 1 if is_latent else sizes.num_kv_heads
    key_dim = min(sizes.head_dim, 64) if is_latent else sizes.head_dim
    value_dim = sizes.latent_dim if is_latent else sizes.head_dim
    keys, values = (trial.paged_rows(num_kv_heads, dim, scheme) for dim in (key_dim, value_dim))
    calls: list[ops.Op] = [ops.Store(trial.heads(num_kv_heads, cache.dim), cache) for cache in (keys, values)]
    selection = None
    if is_sparse:
        calls += _index(trial, 1 if is_latent or trial.batch.limits.trees else 4, has_weights=is_latent)
        assert isinstance(calls[-1], ops.Index)
        selection = calls[-1].out
    attention = ops.GatheredAttention(
        trial.heads(num_heads, key_dim),
        trial.heads(num_heads, value_dim),
        keys,
        values,
        scale=(key_dim + value_dim) ** -0.5,
        latent_queries=trial.heads(num_heads, value_dim) if is_latent else None,
        selection=selection,
        query_scales=None if is_sparse else trial.kernels.vector(trial.random(LIMITS.length), torch.float32),
    )
    return [*calls, attention]


def _mix_streams(trial: Trial) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    return [ops.Multiply(trial.heads(3, hidden), trial.heads(1, hidden), trial.heads(3, hidden))]


def _add_to_streams(trial: Trial) -> list[ops.Op]:
    streams = trial.heads(3, trial.sizes.hidden)
    x = trial.heads(1, trial.sizes.hidden).expand_as(streams)
    gate = trial.heads(3, 1).expand_as(streams)
    return [ops.Multiply(x, streams, gate, uses_sigmoid=True, factor=2.0, accumulate=True, rows=ops.Rows.OUTPUTS)]


def _match(trial: Trial) -> list[ops.Op]:
    """Whole numbers keep a rounding error away from the root's steep start."""
    x, other = (trial.heads(3, trial.sizes.hidden, is_whole=True) for _ in range(2))
    return [ops.Match(x, other, trial.buffer(3), 0.125)]


def _embed_ngrams(trial: Trial) -> list[ops.Op]:
    as_longs = functools.partial(torch.tensor, dtype=torch.int64, device=trial.kernels.device)
    multipliers = as_longs([[3**33, 5**23, 0], [3**33, 5**23, 7**19]])
    table = trial.random(60, 20).to(trial.kernels.device)
    return [ops.EmbedNgrams(table, trial.buffer(40), multipliers, as_longs([29, 31]), as_longs([0, 29]), boundary_id=7)]


CHECKS: dict[str, Check] = {
    "norms of heads": lambda trial: _norm_rope(trial, num_scales=3, rotates=False),
    "norms and RoPE of heads": lambda trial: _norm_rope(trial, num_scales=1, rotates=True),
    "interleaved RoPE of heads": lambda trial: _norm_rope(trial, num_scales=0, rotates=True, is_interleaved=True),
    "latent products": _head_linear,
    "latent attention": lambda trial: _gathered_attention(trial, is_latent=True, is_sparse=False),
    "latent attention in int8": lambda trial: _gathered_attention(trial, True, False, "int8"),
    "latent attention in fp8": lambda trial: _gathered_attention(trial, True, False, "fp8"),
    "indexed latent attention": lambda trial: _gathered_attention(trial, is_latent=True, is_sparse=True),
    "indexed attention by pooled keys": lambda trial: _gathered_attention(trial, is_latent=False, is_sparse=True),
    "mixing of streams": _mix_streams,
    "adding to streams": _add_to_streams,
    "matches of n-grams": _match,
    "embed of n-grams": _embed_ngrams,
}
