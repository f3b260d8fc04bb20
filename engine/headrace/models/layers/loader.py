"""Reads weights by a family's names, checks their shapes, and hands them to the kernels."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from headrace.models.checkpoint.weights import Weights
from headrace.models.families.spec import DecoderSpec, MoeSpec
from headrace.models.layers import parts
from headrace.models.layers.offloading import Streaming
from headrace.models.layers.shard import UNSHARDED, Cut, Shard
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
_ELSEWHERE = ops.Weight(torch.empty(0), 0, 0)

Fp8Codes = Callable[[str], tuple[torch.Tensor, torch.Tensor] | None]


def stored_name(weights: Weights, spec: DecoderSpec, *names: str) -> str:
    """The first of these that the checkpoint has. One of the bare model has no prefix."""
    spellings = [prefix + name for name in names for prefix in ("", *spec.names.prefixes)]
    return next((name for name in spellings if name in weights), spellings[1])


class WeightLoader:
    """Packs only its shard. Rank 0 still opens the rest, since it answers for all of the checkpoint."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        quantization: str = "none",
        resident_share: float = 1.0,
        fp8_codes: Fp8Codes | None = None,
        shard: Shard = UNSHARDED,
    ) -> None:
        self.weights, self.kernels, self.shard = weights, kernels, shard
        self._quantization, self._fp8_codes, self._streaming = quantization, fp8_codes, Streaming(resident_share)
        self._stored_tables: dict[str, tuple[str, torch.Tensor]] = {}
        self._tables: dict[tuple[str, int, int], ops.Weight] = {}
        self.sites: list[LoraSite] = []
        self.cuts: list[Cut | None] = []
        self.twins: dict[str, str] = {}
        """Tied tables that are stored again, and the first of each."""

    def has(self, spec: DecoderSpec, *names: str) -> bool:
        return stored_name(self.weights, spec, *names) in self.weights

    def read(self, spec: DecoderSpec, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(stored_name(self.weights, spec, name), shape)

    def _pack(self, matrix: torch.Tensor) -> ops.Weight:
        scheme = self._quantization
        return self.kernels.pack(matrix) if scheme == "none" else self.kernels.pack_quantized(matrix, scheme)

    def table(self, spec: DecoderSpec, names: Sequence[str], rows: slice | None) -> ops.Weight:
        """Rows past its end are zeros."""
        if rows is None and not self.shard.is_leader:
            return _ELSEWHERE
        first, stored = self._stored_table(spec, stored_name(self.weights, spec, *(f"{name}.weight" for name in names)))
        if rows is None:
            return _ELSEWHERE
        if (key := (first, rows.start, rows.stop)) not in self._tables:
            own, missing = stored[rows], rows.stop - rows.start - len(stored[rows])
            self._tables[key] = self._pack(torch.nn.functional.pad(own, (0, 0, 0, missing)) if missing else own)
        return self._tables[key]

    def _stored_table(self, spec: DecoderSpec, name: str) -> tuple[str, torch.Tensor]:
        """Tied tables may be stored twice. And some that are said to be tied differ, as they were trained."""
        if name not in self._stored_tables:
            table = self.weights.read(name, (spec.vocab_size, spec.hidden_size))
            same = (known for known in self._stored_tables.values() if torch.equal(known[1], table))
            first, _ = self._stored_tables[name] = next(same, (name, table))
            self.twins |= {name: first} if first != name and spec.tied_embeddings else {}
        return self._stored_tables[name]

    def small_table(self, spec: DecoderSpec, name: str | None, rows: int, skipped: int = 0) -> ops.Weight | None:
        """Of positions or types, which are never rounded to 8 bits."""
        if name is None:
            return None
        return self.kernels.pack(self.read(spec, f"{name}.weight", skipped + rows, spec.hidden_size)[skipped:])

    def _scale(self, spec: DecoderSpec, scale: torch.Tensor) -> torch.Tensor:
        if spec.norm_offset:  # the sum would lose most of its bits in 16
            return self.kernels.vector(scale.float() + spec.norm_offset, torch.float32)
        return self.kernels.vector(scale)

    def norm(self, spec: DecoderSpec, name: str) -> parts.Norm:
        scale, bias = ("gamma", "beta") if self.has(spec, f"{name}.gamma") else ("weight", "bias")
        shift = self.kernels.vector(self.read(spec, f"{name}.{bias}", spec.hidden_size)) if spec.norm_bias else None
        return parts.Norm(self._scale(spec, self.read(spec, f"{name}.{scale}", spec.hidden_size)), shift, spec.norm_eps)

    def _matrix(
        self, spec: DecoderSpec, names: Sequence[str], widths: Sequence[int], inputs: int, cut: Cut | None
    ) -> ops.Weight:
        if cut is None and not self.shard.is_leader:
            return _ELSEWHERE
        if spec.names.transposed:
            matrices = [self.read(spec, name, inputs, width).T for name, width in zip(names, widths, strict=True)]
            return self._pack(cut.rows(matrices)) if cut else _ELSEWHERE
        matrices = [self.read(spec, name, width, inputs) for name, width in zip(names, widths, strict=True)]
        if cut is None:
            return _ELSEWHERE
        stored = [self._fp8_codes(stored_name(self.weights, spec, name)) for name in names] if self._fp8_codes else []
        if stored and None not in stored:
            return self.kernels.pack_fp8(*map(cut.rows, zip(*stored, strict=True)))
        return self._pack(cut.rows(matrices))

    def dense(self, spec: DecoderSpec, name: str, outputs: int) -> parts.Linear:
        """With a bias, outside the layers."""
        weight = self.kernels.pack(self.read(spec, f"{name}.weight", outputs, spec.hidden_size))
        return parts.Linear(weight, self.kernels.vector(self.read(spec, f"{name}.bias", outputs)))

    def _linear(self, spec: DecoderSpec, site: LoraSite, biases: Sequence[bool]) -> parts.Linear:
        widths, cut = site.widths if len(site.modules) > 1 else [sum(site.widths)], self.shard.cut(spec, site)
        matrix = self._matrix(spec, [f"{module}.weight" for module in site.modules], widths, site.inputs, cut)
        shifts = [
            self.read(spec, f"{module}.bias", width) if has_bias else torch.zeros(width)
            for module, width, has_bias in zip(site.modules, widths, biases, strict=False)
        ]
        self.sites.append(site)
        self.cuts.append(cut)
        if cut is None:
            return parts.Linear(matrix)
        (weight,), fetches = self._streaming.place([matrix])
        # Where the pieces' results are added up, one bias is enough.
        bias = self.kernels.vector(cut.rows(shifts)) if any(biases) and not cut.inputs.start else None
        return parts.Linear(weight, bias, fetches, len(self.sites) - 1, cut.of(site).widths)

    def _experts(self, spec: DecoderSpec, mixture: MoeSpec, index: int) -> parts.Experts:
        layouts, hidden, inner, layer = (
            spec.names.experts,
            spec.hidden_size,
            mixture.intermediate_size,
            spec.names.layer.format(index),
        )
        names = next((one for one in layouts if self.has(spec, layer + one.down.format(0))), layouts[0])
        held = range(mixture.num_experts)[self.shard.experts(mixture) if index in self.shard.layers(spec) else slice(0)]

        def matrix(stored: Sequence[str], outputs: int, inputs: int, expert: int) -> ops.Weight:
            own, widths = [layer + name.format(expert) for name in stored], [outputs // len(stored)] * len(stored)
            return self._matrix(spec, own, widths, inputs, Cut.whole(widths, inputs) if expert in held else None)

        def stack(stored: Sequence[str], outputs: int, inputs: int) -> tuple[Sequence[ops.Weight], list[ops.Fetch]]:
            if "{}" in stored[0]:
                each = [matrix(stored, outputs, inputs, expert) for expert in range(mixture.num_experts)]
                weights = each[held.start : held.stop]
            else:
                stacked = self.read(spec, layer + stored[0], mixture.num_experts, outputs, inputs)
                weights = list(map(self._pack, stacked[held.start : held.stop]))
            return self._streaming.place(self.kernels.stack(weights)) if weights else ([], [])

        router = self.kernels.pack(self.read(spec, layer + names.router, mixture.num_experts, hidden))
        (ups, first), (downs, second) = stack(names.ups, 2 * inner, hidden), stack([names.down], hidden, inner)
        return parts.Experts(parts.Linear(router), ups, downs, first + second, held.start)

    def layers(self, spec: DecoderSpec) -> Iterator[parts.Layer]:
        """Those of its stage."""
        reported = time.monotonic()
        for index in range(spec.num_layers):
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                logger.info("loaded %d of %d layers", index, spec.num_layers)
                reported = time.monotonic()
            layer = self._layer(spec, index)
            if index in self.shard.layers(spec):
                yield layer

    def _layer(self, spec: DecoderSpec, index: int) -> parts.Layer:
        names, hidden, inner, attended = spec.names, spec.hidden_size, spec.intermediate_size, spec.qkv_widths[0]
        layer, qkv_biases = names.layer.format(index), (spec.qkv_bias, spec.qkv_bias and spec.key_bias, spec.qkv_bias)

        def linear(role: str, modules: Sequence[str], widths: list[int], inputs: int, *biases: bool) -> parts.Linear:
            own_role = role if spec.causal or not spec.generates else f"encoder {role}"
            site = LoraSite(own_role, index, tuple(layer + module for module in modules), tuple(widths), inputs)
            return self._linear(spec, site, biases)

        def cross(norm: str, query: str, key: str, value: str, out: str) -> parts.CrossAttention:
            return parts.CrossAttention(
                self.norm(spec, layer + norm),
                linear("cross q", [query], [attended], hidden, spec.qkv_bias),
                linear("cross kv", [key, value], spec.qkv_widths[1:], hidden, *qkv_biases[1:]),
                linear("cross out", [out], [hidden], attended, spec.attention_out_bias),
            )

        def mlp() -> parts.Mlp | parts.Experts:
            if spec.moe and index in spec.moe.layers:
                return self._experts(spec, spec.moe, index)
            up = linear("mlp in", names.mlp_in, [inner] * (1 + spec.gated), hidden, spec.mlp_bias, spec.mlp_bias)
            return parts.Mlp(up, linear("mlp out", [names.mlp_out], [hidden], inner, spec.mlp_bias))

        head_scales = [self.read(spec, f"{layer}{name}.weight", spec.head_dim) for name in names.head_norms]
        return parts.Layer(
            attention_norm=self.norm(spec, layer + names.attention_norm),
            qkv=linear("qkv", names.qkv, spec.qkv_widths, hidden, *qkv_biases),
            head_scales=self._scale(spec, torch.stack(head_scales)) if head_scales else None,
            attention_out=linear("out", [names.attention_out], [hidden], attended, spec.attention_out_bias),
            cross=cross(*names.cross_attention) if names.cross_attention else None,
            mlp_norm=self.norm(spec, layer + names.mlp_norm),
            mlp=mlp(),
            output_norms=[self.norm(spec, layer + name) for name in names.output_norms] or [None, None],
        )
