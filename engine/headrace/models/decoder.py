"""One decoder for all families: its weights, and its forward pass as a list of kernel calls."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from headrace.models import rope
from headrace.models.attention import AttentionPlan
from headrace.models.families import DecoderSpec
from headrace.models.weights import Weights
from headrace_kernels import ops
from headrace_kernels.batch import Batch, BatchLimits
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3


@dataclass(frozen=True)
class _Norm:
    scale: torch.Tensor
    bias: torch.Tensor | None
    eps: float

    def __call__(self, x: torch.Tensor, out: torch.Tensor, rows: ops.Rows) -> ops.Norm:
        return ops.Norm(x, out, self.scale, self.bias, self.eps, rows)


@dataclass(frozen=True)
class _Linear:
    weight: ops.Weight
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor, out: torch.Tensor, rows: ops.Rows, accumulate: bool = False) -> ops.Linear:
        return ops.Linear(x, out, self.weight, self.bias, accumulate, rows)


@dataclass(frozen=True)
class _Layer:
    attention_norm: _Norm
    qkv: _Linear
    head_scales: torch.Tensor | None
    attention_out: _Linear
    mlp_norm: _Norm
    mlp_in: _Linear
    mlp_out: _Linear


class _Loader:
    """Reads weights by the family's names, checks their shapes, and hands them to the kernels."""

    def __init__(self, spec: DecoderSpec, weights: Weights, kernels: Kernels, quantization: str) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        self._pack: Callable[[torch.Tensor], ops.Weight] = kernels.pack
        if quantization != "none":
            self._pack = functools.partial(kernels.pack_quantised, scheme=quantization)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        # A checkpoint of the bare model has no prefix.
        return self._weights.read(name if name in self._weights else self._spec.names.prefix + name, shape)

    def table(self, name: str) -> ops.Weight:
        return self._pack(self._read(f"{name}.weight", self._spec.vocab_size, self._spec.hidden))

    def positions(self, name: str) -> ops.Weight:
        return self._kernels.pack(self._read(f"{name}.weight", self._spec.positions, self._spec.hidden))

    def norm(self, name: str) -> _Norm:
        spec, vector = self._spec, self._kernels.vector
        bias = vector(self._read(f"{name}.bias", spec.hidden)) if spec.norm_bias else None
        return _Norm(vector(self._read(f"{name}.weight", spec.hidden)), bias, spec.norm_eps)

    def linear(self, layer: str, names: tuple[str, ...], widths: list[int], inputs: int, bias: bool) -> _Linear:
        parts = list(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
        if self._spec.names.transposed:
            matrices = [self._read(f"{layer}{name}.weight", inputs, width).T for name, width in parts]
        else:
            matrices = [self._read(f"{layer}{name}.weight", width, inputs) for name, width in parts]
        biases = [self._read(f"{layer}{name}.bias", width) for name, width in parts if bias]
        return _Linear(self._pack(torch.cat(matrices)), self._kernels.vector(torch.cat(biases)) if bias else None)

    def layers(self) -> Iterator[_Layer]:
        reported = time.monotonic()
        for index in range(self._spec.layers):
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                logger.info("loaded %d of %d layers", index, self._spec.layers)
                reported = time.monotonic()
            yield self._layer(index)

    def _layer(self, index: int) -> _Layer:
        spec, names = self._spec, self._spec.names
        layer, hidden, attended = names.layer.format(index), spec.hidden, spec.qkv_widths[0]
        head_scales = [self._read(f"{layer}{name}.weight", spec.head_dim) for name in names.head_norms]
        return _Layer(
            attention_norm=self.norm(layer + names.attention_norm),
            qkv=self.linear(layer, names.qkv, spec.qkv_widths, hidden, spec.qkv_bias),
            head_scales=self._kernels.vector(torch.stack(head_scales)) if head_scales else None,
            attention_out=self.linear(layer, (names.attention_out,), [hidden], attended, spec.attention_out_bias),
            mlp_norm=self.norm(layer + names.mlp_norm),
            mlp_in=self.linear(layer, names.mlp_in, [spec.intermediate] * len(names.mlp_in), hidden, spec.mlp_bias),
            mlp_out=self.linear(layer, (names.mlp_out,), [hidden], spec.intermediate, spec.mlp_bias),
        )


def _are_equal(one: ops.Weight, other: ops.Weight) -> bool:
    pairs = (one.data, other.data), (one.scales, other.scales)
    return all(a is None or b is None or torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, kernels: Kernels, quantization: str = "none") -> None:
        self.spec, self._kernels = spec, kernels
        self._frequencies = rope.frequencies(spec) if spec.rope_config else None
        load, names = _Loader(spec, weights, kernels, quantization), spec.names
        self._embedding = load.table(names.embedding)
        self._positions = load.positions(names.position_embedding) if names.position_embedding else None
        self._layers = list(load.layers())
        self._final_norm = load.norm(names.final_norm)
        self._head = self._embedding
        if not spec.tied_embeddings or "lm_head.weight" in weights:
            # Some checkpoints say that the two are tied and store a different head. That one is what was trained.
            head = load.table("lm_head")
            same = spec.tied_embeddings and _are_equal(head, self._embedding)
            self._head = self._embedding if same else head
        weights.close()

    def _buffer_widths(self) -> list[int]:
        spec = self.spec
        widened = spec.intermediate * len(spec.names.mlp_in)
        return [spec.hidden, spec.hidden, sum(spec.qkv_widths), spec.qkv_widths[0], widened, spec.intermediate]

    def buffer_bytes(self, limits: BatchLimits) -> int:
        """An upper estimate of what a runner needs besides weights and KV."""
        activations = limits.tokens * sum(self._buffer_widths()) * self._kernels.activation_dtype.itemsize
        # Logits, the sampler's scratch, and logits before they are widened; then histories and the RoPE table.
        return (
            activations
            + 12 * limits.outputs * self.spec.vocab_size
            + 5 * limits.length * (limits.rows + self.spec.head_dim)
        )

    def record(
        self, batch: Batch, kv_pool: torch.Tensor, attention: AttentionPlan
    ) -> tuple[list[ops.Op], torch.Tensor, torch.Tensor]:
        """The calls of a forward pass, and the buffers where they leave the outputs' logits and hidden states."""
        spec, kernels, limits = self.spec, self._kernels, batch.limits
        hidden, normed, qkv, attended, widened, activated = (
            kernels.buffer(limits.tokens, width) for width in self._buffer_widths()
        )
        logits = kernels.buffer(limits.outputs, spec.vocab_size, torch.float32)
        rotation = (
            rope.rotation_table(*self._frequencies, limits.length).to(kernels.device) if self._frequencies else None
        )

        calls: list[ops.Op] = [ops.Embed(self._embedding, hidden, self._positions)]
        rows = ops.Rows.TOKENS
        for index, layer in enumerate(self._layers):
            (group, place), size, sinks = attention.place_of(index), attention.windows[index], attention.sinks
            kv = ops.PagedKV(
                kv_pool[:, place], batch.block_tables[group], spec.query_heads, spec.head_dim, attention.fp8
            )
            window = ops.Window(size, sinks, rotation if sinks else None) if size else None
            calls += [
                layer.attention_norm(hidden, normed, rows),
                layer.qkv(normed, qkv, rows),
                ops.RopeWrite(qkv, kv, rotation, layer.head_scales, spec.norm_eps),
                ops.Attention(qkv, attended, kv, spec.attention_scales[index], window),
            ]
            if layer is self._layers[-1]:  # of the other tokens, only keys and values are wanted
                gathers = [ops.Gather(x, kernels.buffer(limits.outputs, x.shape[1])) for x in (hidden, attended)]
                calls += gathers
                rows, hidden, attended = ops.Rows.OUTPUTS, gathers[0].out, gathers[1].out
            calls += [
                layer.attention_out(attended, hidden, rows, accumulate=True),
                layer.mlp_norm(hidden, normed, rows),
                layer.mlp_in(normed, widened, rows),
                ops.Activation(widened, activated, spec.activation, len(spec.names.mlp_in) == 2, rows),
                layer.mlp_out(activated, hidden, rows, accumulate=True),
            ]
        calls += [self._final_norm(hidden, normed, rows), ops.Linear(normed, logits, self._head, rows=rows)]
        return calls, logits, normed
