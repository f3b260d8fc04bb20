"""Reads weights by a family's names, checks their shapes, and hands them to the kernels."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from headrace.models.checkpoint.weights import Weights
from headrace.models.families.spec import DecoderSpec, MoeSpec
from headrace.models.layers import parts
from headrace.models.layers.offloading import WeightOffloader
from headrace.models.layers.shard import UNSHARDED, LinearSlice, Shard, TpSplit
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 3
_ON_ANOTHER_RANK = ops.Weight(torch.empty(0), 0, 0)

Fp8Codes = Callable[[str], tuple[torch.Tensor, torch.Tensor] | None]
"""Takes a weight's name, and returns its FP8 codes and scales if the kernels can use them as they are stored."""


def stored_name(weights: Weights, spec: DecoderSpec, *names: str) -> str:
    """Returns the first of these names that the checkpoint has, with or without one of the family's prefixes.

    A checkpoint of the bare model has no prefix. If none is there, the result is the usual name, for an error to cite.
    """
    candidates = (prefix + name for name in names for prefix in ("", *spec.names.prefixes))
    return next((name for name in candidates if name in weights), spec.names.prefixes[0] + names[0])


class WeightLoader:
    """Packs the weights of one shard. Rank 0 still reads the others, since it answers for the whole checkpoint."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        quantization: str = "none",
        resident_share: float = 1.0,
        fp8_codes: Fp8Codes | None = None,
        shard: Shard = UNSHARDED,
    ) -> None:
        self.weights = weights
        self.kernels = kernels
        self.shard = shard
        self.sites: list[LoraSite] = []
        self.linear_slices: list[LinearSlice | None] = []
        """This rank's slice of each of the `sites`."""
        self.tied_aliases: dict[str, str] = {}
        """Maps the name of a tied embedding that the checkpoint stores again to the name of its first copy."""
        self._quantization = quantization
        self._fp8_codes = fp8_codes
        self._offloader = WeightOffloader(resident_share)
        self._stored_embeddings: dict[str, tuple[str, torch.Tensor]] = {}
        self._packed_embeddings: dict[tuple[str, int, int], ops.Weight] = {}

    def has(self, spec: DecoderSpec, *names: str) -> bool:
        return stored_name(self.weights, spec, *names) in self.weights

    def read(self, spec: DecoderSpec, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(stored_name(self.weights, spec, name), shape)

    def vocab_embedding(self, spec: DecoderSpec, names: Sequence[str], rows: slice | None) -> ops.Weight:
        """Loads rows of the input embedding or the LM head, or none on a rank that needs none.

        Rows past the end of the vocabulary are zeros.
        """
        if rows is None and not self.shard.is_leader:
            return _ON_ANOTHER_RANK
        name = stored_name(self.weights, spec, *(f"{module}.weight" for module in names))
        first_name, embedding = self._read_embedding(spec, name)
        if rows is None:
            return _ON_ANOTHER_RANK
        key = (first_name, rows.start, rows.stop)
        if key not in self._packed_embeddings:
            local = embedding[rows]
            if padding := rows.stop - rows.start - len(local):
                local = torch.nn.functional.pad(local, (0, 0, 0, padding))
            self._packed_embeddings[key] = self._pack(local)
        return self._packed_embeddings[key]

    def small_embedding(self, spec: DecoderSpec, name: str | None, num_rows: int, offset: int = 0) -> ops.Weight | None:
        """Loads the embedding of positions or of token types, which is never quantized."""
        if name is None:
            return None
        return self.kernels.pack(self.read(spec, f"{name}.weight", offset + num_rows, spec.hidden_size)[offset:])

    def norm(self, spec: DecoderSpec, name: str) -> parts.Norm:
        scale_name, bias_name = ("gamma", "beta") if self.has(spec, f"{name}.gamma") else ("weight", "bias")
        bias = None
        if spec.norm_bias:
            bias = self.kernels.vector(self.read(spec, f"{name}.{bias_name}", spec.hidden_size))
        scale = self.read(spec, f"{name}.{scale_name}", spec.hidden_size)
        return parts.Norm(self._norm_scale(spec, scale), bias, spec.norm_eps)

    def replicated_linear(self, spec: DecoderSpec, name: str, num_outputs: int) -> parts.Linear:
        """Loads a linear layer with a bias that lies outside the stack. It is neither sharded nor quantized."""
        weight = self.kernels.pack(self.read(spec, f"{name}.weight", num_outputs, spec.hidden_size))
        return parts.Linear(weight, self.kernels.vector(self.read(spec, f"{name}.bias", num_outputs)))

    def layers(self, spec: DecoderSpec) -> Iterator[parts.Layer]:
        """Yields the layers of this rank's pipeline stage."""
        reported_at = time.monotonic()
        for index in range(spec.num_layers):
            if time.monotonic() - reported_at > _PROGRESS_SECONDS:
                logger.info("loaded %d of %d layers", index, spec.num_layers)
                reported_at = time.monotonic()
            layer = self._layer(spec, index)
            if index in self.shard.layers(spec):
                yield layer

    def _layer(self, spec: DecoderSpec, index: int) -> parts.Layer:
        """The order in which linear layers load numbers the LoRA sites, on which adapters' digests depend."""
        names = spec.names
        prefix = names.layer.format(index)
        hidden_size = spec.hidden_size
        qkv_site = _site(spec, "qkv", index, names.qkv, spec.qkv_widths, hidden_size)
        out_site = _site(spec, "out", index, [names.attention_out], [hidden_size], spec.qkv_widths[0])

        qk_norms = [self.read(spec, f"{prefix}{name}.weight", spec.head_dim) for name in names.head_norms]
        attention_norm = self.norm(spec, prefix + names.attention_norm)
        qkv_proj = self._linear(spec, qkv_site, TpSplit.QKV, spec.qkv_biases)
        qk_norm_scales = self._norm_scale(spec, torch.stack(qk_norms)) if qk_norms else None
        o_proj = self._linear(spec, out_site, TpSplit.ROW, [spec.attention_out_bias])
        cross_attention = self._cross_attention(spec, index) if names.cross_attention else None
        mlp_norm = self.norm(spec, prefix + names.mlp_norm)
        mlp = self._experts(spec, spec.moe, index) if spec.moe and index in spec.moe.layers else self._mlp(spec, index)
        output_norms = [self.norm(spec, prefix + name) for name in names.output_norms]
        return parts.Layer(
            attention_norm=attention_norm,
            qkv_proj=qkv_proj,
            qk_norm_scales=qk_norm_scales,
            o_proj=o_proj,
            attention_output_norm=output_norms[0] if output_norms else None,
            cross_attention=cross_attention,
            mlp_norm=mlp_norm,
            mlp=mlp,
            mlp_output_norm=output_norms[1] if output_norms else None,
        )

    def _cross_attention(self, spec: DecoderSpec, index: int) -> parts.CrossAttention:
        norm, query, key, value, out = spec.names.cross_attention
        q_width, *kv_widths = spec.qkv_widths
        q_bias, *kv_biases = spec.qkv_biases
        q_site = _site(spec, "cross q", index, [query], [q_width], spec.hidden_size)
        kv_site = _site(spec, "cross kv", index, [key, value], kv_widths, spec.hidden_size)
        out_site = _site(spec, "cross out", index, [out], [spec.hidden_size], q_width)
        return parts.CrossAttention(
            norm=self.norm(spec, spec.names.layer.format(index) + norm),
            q_proj=self._linear(spec, q_site, TpSplit.COLUMN, [q_bias]),
            kv_proj=self._linear(spec, kv_site, TpSplit.KV, kv_biases),
            o_proj=self._linear(spec, out_site, TpSplit.ROW, [spec.attention_out_bias]),
        )

    def _mlp(self, spec: DecoderSpec, index: int) -> parts.Mlp:
        size = spec.intermediate_size
        up_widths = [size, size] if spec.gated else [size]
        up_site = _site(spec, "mlp in", index, spec.names.mlp_in, up_widths, spec.hidden_size)
        down_site = _site(spec, "mlp out", index, [spec.names.mlp_out], [spec.hidden_size], size)
        return parts.Mlp(
            up_proj=self._linear(spec, up_site, TpSplit.COLUMN, [spec.mlp_bias for _ in up_widths]),
            down_proj=self._linear(spec, down_site, TpSplit.ROW, [spec.mlp_bias]),
        )

    def _experts(self, spec: DecoderSpec, moe: MoeSpec, index: int) -> parts.Experts:
        prefix = spec.names.layer.format(index)
        layouts = spec.names.experts
        names = next((layout for layout in layouts if self.has(spec, prefix + layout.down.format(0))), layouts[0])
        local = range(0)
        if index in self.shard.layers(spec):
            local = range(moe.num_experts)[self.shard.experts(moe)]

        def load(modules: Sequence[str], outputs: int, inputs: int) -> tuple[Sequence[ops.Weight], list[ops.Fetch]]:
            templates = [prefix + module for module in modules]
            weights = self._expert_matrices(spec, templates, (moe.num_experts, outputs, inputs), local)
            return self._offloader.place(self.kernels.stack(weights)) if weights else ([], [])

        router = self.kernels.pack(self.read(spec, prefix + names.router, moe.num_experts, spec.hidden_size))
        ups, up_fetches = load(names.ups, 2 * moe.intermediate_size, spec.hidden_size)
        downs, down_fetches = load([names.down], spec.hidden_size, moe.intermediate_size)
        return parts.Experts(parts.Linear(router), ups, downs, up_fetches + down_fetches, local.start)

    def _expert_matrices(
        self, spec: DecoderSpec, templates: Sequence[str], shape: tuple[int, int, int], local: range
    ) -> list[ops.Weight]:
        """Packs one matrix for each of the `local` experts. `shape` is that of all experts' matrices, stacked."""
        if "{}" not in templates[0]:
            stacked = self.read(spec, templates[0], *shape)
            return [self._pack(matrix) for matrix in stacked[local.start : local.stop]]
        num_experts, num_outputs, num_inputs = shape
        widths = [num_outputs // len(templates)] * len(templates)
        matrices = []
        for expert in range(num_experts):
            names = [template.format(expert) for template in templates]
            local_slice = LinearSlice.whole(widths, num_inputs) if expert in local else None
            matrices.append(self._matrix(spec, names, widths, num_inputs, local_slice))
        return matrices[local.start : local.stop]

    def _linear(self, spec: DecoderSpec, site: LoraSite, split: TpSplit, has_biases: Sequence[bool]) -> parts.Linear:
        """Loads a linear layer and registers it as a LoRA site. `has_biases` has a flag for each fused projection."""
        stored_widths = site.widths if len(site.modules) > 1 else [sum(site.widths)]
        local_slice = self.shard.slice_linear(spec, site, split)
        names = [f"{module}.weight" for module in site.modules]
        matrix = self._matrix(spec, names, stored_widths, site.inputs, local_slice)
        biases = [
            self.read(spec, f"{module}.bias", width) if has_bias else torch.zeros(width)
            for module, width, has_bias in zip(site.modules, stored_widths, has_biases, strict=False)
        ]
        self.sites.append(site)
        self.linear_slices.append(local_slice)
        if local_slice is None:
            return parts.Linear(matrix)
        (weight,), fetches = self._offloader.place([matrix])
        bias = None
        # The ranks' results of a row-parallel layer are summed, so only the first rank adds the bias.
        if any(has_biases) and local_slice.inputs.start == 0:
            bias = self.kernels.vector(local_slice.take(biases))
        return parts.Linear(weight, bias, fetches, len(self.sites) - 1, local_slice.local_site(site).widths)

    def _matrix(
        self,
        spec: DecoderSpec,
        names: Sequence[str],
        widths: Sequence[int],
        num_inputs: int,
        local_slice: LinearSlice | None,
    ) -> ops.Weight:
        """Fuses the named matrices, and packs this rank's slice of them."""
        if local_slice is None and not self.shard.is_leader:
            return _ON_ANOTHER_RANK
        named_widths = zip(names, widths, strict=True)
        if spec.names.transposed:
            matrices = [self.read(spec, name, num_inputs, width).T for name, width in named_widths]
        else:
            matrices = [self.read(spec, name, width, num_inputs) for name, width in named_widths]
        if local_slice is None:
            return _ON_ANOTHER_RANK
        if self._fp8_codes and not spec.names.transposed:
            stored = [self._fp8_codes(stored_name(self.weights, spec, name)) for name in names]
            if None not in stored:
                codes, scales = zip(*stored, strict=True)
                return self.kernels.pack_fp8(local_slice.take(codes), local_slice.take(scales))
        return self._pack(local_slice.take(matrices))

    def _pack(self, matrix: torch.Tensor) -> ops.Weight:
        if self._quantization == "none":
            return self.kernels.pack(matrix)
        return self.kernels.pack_quantized(matrix, self._quantization)

    def _read_embedding(self, spec: DecoderSpec, name: str) -> tuple[str, torch.Tensor]:
        """Returns the name and the values of the first embedding read that equals this one.

        Values are compared because tied embeddings may be stored twice, while some that a config calls tied differ.
        """
        if name not in self._stored_embeddings:
            embedding = self.weights.read(name, (spec.vocab_size, spec.hidden_size))
            equal = (known for known in self._stored_embeddings.values() if torch.equal(known[1], embedding))
            first_name, embedding = next(equal, (name, embedding))
            self._stored_embeddings[name] = (first_name, embedding)
            if first_name != name and spec.tied_embeddings:
                self.tied_aliases[name] = first_name
        return self._stored_embeddings[name]

    def _norm_scale(self, spec: DecoderSpec, scale: torch.Tensor) -> torch.Tensor:
        if spec.norm_offset:
            # The sum would lose most of the scale's precision in 16 bits.
            return self.kernels.vector(scale.float() + spec.norm_offset, torch.float32)
        return self.kernels.vector(scale)


def _site(
    spec: DecoderSpec, role: str, layer: int, modules: Sequence[str], widths: Sequence[int], num_inputs: int
) -> LoraSite:
    """Describes a linear layer to adapters. `adapters/tensors.py` maps TensorRT-LLM's module ids to the roles."""
    if spec.generates and not spec.causal:
        role = f"encoder {role}"
    prefix = spec.names.layer.format(layer)
    return LoraSite(role, layer, tuple(prefix + module for module in modules), tuple(widths), num_inputs)
