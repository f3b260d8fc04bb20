"""The indexers of sparse attention, which choose the tokens that each token attends to. Every rank has them whole."""

import torch

from headrace.models.families.gathered_modules import (
    GatheredAttentionSpec,
    IndexerSpec,
    LatentAttentionSpec,
    SparseAttentionSpec,
)
from headrace.models.layers import parts
from headrace.models.layers.layer_loader import LayerLoader
from headrace.models.layers.recorder import Recorder
from headrace_kernels import ops

_KEY_NORM_EPS = 1e-6


def selection_buffer(recorder: Recorder) -> torch.Tensor:
    """Returns the buffer in which the latest indexer has left its choice."""

    def make() -> torch.Tensor:
        attentions = recorder.spec.attentions
        indexer = next(one.indexer for one in attentions if isinstance(one, GatheredAttentionSpec) and one.indexer)
        width = min(indexer.budget * indexer.entry_tokens, recorder.limits.length) + indexer.entry_tokens
        return torch.zeros(recorder.limits.tokens, width, dtype=torch.int32, device=recorder.kernels.device)

    return recorder.shared(IndexerSpec, make)


def selection_widths(indexer: IndexerSpec | None) -> set[tuple[str, int]]:
    """Returns an indexer's part of `Module.buffer_widths`. A position takes the bytes of two 16-bit values."""
    if indexer is None:
        return set()
    return {("indexer", (indexer.num_heads + 3) * indexer.head_dim + 2 * (indexer.budget + 1) * indexer.entry_tokens)}


class TokenIndexer:
    """DeepSeek's indexer, which has a key for each token, and a weight for each head of each query."""

    def __init__(self, attention: LatentAttentionSpec, loader: LayerLoader) -> None:
        assert attention.indexer is not None
        assert attention.rope is not None
        self._spec = spec = attention.indexer
        self._rope = attention.rope
        name = "self_attn.indexer"
        query_width = spec.num_heads * spec.head_dim
        self._q_proj = loader.replicated("index q", [f"{name}.wq_b"], [query_width], attention.query_latent_dim)
        self._k_proj = loader.replicated("index k", [f"{name}.wk"], [spec.head_dim])
        self._weights_proj = loader.replicated("index weights", [f"{name}.weights_proj"], [spec.num_heads])
        scale, bias = (loader.read(f"{name}.k_norm.{part}", spec.head_dim) for part in ("weight", "bias"))
        self._k_norm = parts.Norm(loader.kernels.vector(scale), loader.kernels.vector(bias), _KEY_NORM_EPS)

    def select(self, recorder: Recorder, x: torch.Tensor, query_latents: torch.Tensor, cache: ops.PagedRows) -> None:
        """The constant factors on the scores are left out, since they change no choice."""
        spec = self._spec
        queries = recorder.linear(self._q_proj, query_latents, "index queries").unflatten(1, (spec.num_heads, -1))
        keys = recorder.linear(self._k_proj, x, "index keys")
        weights = recorder.linear(self._weights_proj, x, "index weights")
        rotation = recorder.rotation(self._rope)
        recorder.calls += [
            *self._k_norm(keys, keys, ops.Rows.TOKENS),
            ops.NormRope(keys[:, None], keys[:, None], rotation=rotation, is_interleaved=spec.has_interleaved_rope),
            ops.Store(keys[:, None], cache),
            ops.NormRope(queries, queries, rotation=rotation, is_interleaved=spec.has_interleaved_rope),
            ops.Index(queries, weights, cache, spec.budget, selection_buffer(recorder)),
        ]


class GroupIndexer:
    """Qwen4's indexer, which has one key for each group of tokens, at the position of the group's first."""

    def __init__(self, attention: SparseAttentionSpec, loader: LayerLoader) -> None:
        self._attention = attention
        spec = attention.indexer
        name = "self_attn.indexer"
        self._widths = [spec.num_heads * spec.head_dim, spec.head_dim]
        self._qk_proj = loader.replicated("index qk", [f"{name}.index_qk_proj"], self._widths)
        self._query_scales = loader.head_scales(f"{name}.q_layernorm", 1, spec.head_dim)
        self._key_scales = loader.head_scales(f"{name}.k_layernorm", 1, spec.head_dim)
        self._mean_taps = loader.kernels.vector(torch.full((spec.entry_tokens, spec.head_dim), 1 / spec.entry_tokens))

    def select(self, recorder: Recorder, x: torch.Tensor, cache: ops.PagedRows) -> None:
        """A convolution gives each token the mean of the latest keys, and a group's last token stores that."""
        spec = self._attention.indexer
        rope = self._attention.rope
        assert rope is not None
        eps = recorder.spec.norm_eps
        queries, keys = recorder.linear(self._qk_proj, x, "index queries").split(self._widths, dim=1)
        queries = queries.unflatten(1, (spec.num_heads, -1))
        means = recorder.buffer("index keys", spec.head_dim)
        (state,) = recorder.take_states(self._attention.state_sizes)
        key_rotation = recorder.rotation(rope, delay=spec.entry_tokens - 1)
        recorder.calls += [
            ops.CausalConv(keys, means, state, self._mean_taps),
            ops.NormRope(means[:, None], means[:, None], self._key_scales, eps, key_rotation),
            ops.Store(means[:, None], cache),
            ops.NormRope(queries, queries, self._query_scales, eps, recorder.rotation(rope)),
            ops.Index(queries, None, cache, spec.budget, selection_buffer(recorder)),
        ]
