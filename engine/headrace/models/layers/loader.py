"""Reads weights by a family's names, checks their shapes, and hands them to the kernels."""

from collections.abc import Callable, Sequence

import torch

from headrace.models.checkpoint.weights import Weights
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace.models.layers.offloading import WeightOffloader
from headrace.models.layers.packer import Fp8Matrix, Matrix, WeightPacker
from headrace.models.layers.shard import UNSHARDED, LinearSlice, Shard
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.interface import Kernels

_ON_ANOTHER_RANK = ops.Weight(torch.empty(0), 0, 0)
# With `int4`, the embedding and the LM head keep more bits, since a token's logit rests on a single row of each.
_VOCABULARY_BITS = 6

Fp8Codes = Callable[[str], tuple[torch.Tensor, torch.Tensor] | None]
"""Takes a weight's name, and returns its FP8 codes and scales if the kernels can use them as they are stored."""


def stored_name(weights: Weights, spec: DecoderSpec, *names: str) -> str:
    """Returns the first of these names that the checkpoint has, with or without one of the family's prefixes.

    A checkpoint of the bare model has no prefix. If none is there, the result is the usual name, for an error to cite.
    """
    candidates = (prefix + name for name in names for prefix in ("", *spec.names.prefixes))
    return next((name for name in candidates if name in weights), spec.names.prefixes[0] + names[0])


def _are_equal(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, QuantizedMatrix):
        return isinstance(second, QuantizedMatrix) and first.equals(second)
    return isinstance(second, torch.Tensor) and torch.equal(first, second)


def _widened(matrix: Matrix) -> torch.Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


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
        self.offloader = WeightOffloader(resident_share)
        self.packer = WeightPacker(kernels, quantization)
        self._fp8_codes = fp8_codes
        self._stored_embeddings: dict[str, tuple[str, Matrix]] = {}
        self._packed_embeddings: dict[tuple[str, int, int], ops.Weight] = {}

    def has(self, spec: DecoderSpec, *names: str) -> bool:
        return stored_name(self.weights, spec, *names) in self.weights

    def read(self, spec: DecoderSpec, name: str, *shape: int) -> torch.Tensor:
        return self.weights.read(stored_name(self.weights, spec, name), shape)

    def read_matrix(self, spec: DecoderSpec, name: str, *shape: int) -> Matrix:
        """Returns the codes of a matrix that is stored quantized, and otherwise its values."""
        quantized = self.weights.read_quantized(stored_name(self.weights, spec, name), shape)
        return self.read(spec, name, *shape) if quantized is None else quantized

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
            if isinstance(local, QuantizedMatrix):
                local = local.padded(rows.stop - rows.start, spec.hidden_size)
            elif padding := rows.stop - rows.start - len(local):
                local = torch.nn.functional.pad(local, (0, 0, 0, padding))
            self._packed_embeddings[key] = self.packer.pack(local, _VOCABULARY_BITS)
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
        elif spec.centers_norms:
            bias = self.kernels.vector(torch.zeros(spec.hidden_size))
        scale = self.read(spec, f"{name}.{scale_name}", spec.hidden_size)
        return parts.Norm(self.norm_scale(spec, scale), bias, spec.norm_eps)

    def replicated_linear(
        self, spec: DecoderSpec, modules: Sequence[str], num_outputs: int, other_bias: str | None = None
    ) -> parts.Linear:
        """Loads the first of these modules that the checkpoint has, with any bias. It is not sharded or quantized."""
        name = stored_name(self.weights, spec, *(f"{module}.weight" for module in modules))
        weight = self.kernels.pack(self.weights.read(name, (num_outputs, spec.hidden_size)))
        bias_name = stored_name(self.weights, spec, f"{modules[0]}.bias", *filter(None, [other_bias]))
        if bias_name not in self.weights:
            return parts.Linear(weight)
        return parts.Linear(weight, self.kernels.vector(self.weights.read(bias_name, (num_outputs,))))

    def matrix(
        self,
        spec: DecoderSpec,
        names: Sequence[str],
        widths: Sequence[int],
        num_inputs: int,
        local_slice: LinearSlice | None,
    ) -> ops.Weight:
        """Fuses the named matrices, and packs this rank's slice of them."""
        fused = self.fused(spec, names, widths, num_inputs, local_slice)
        return _ON_ANOTHER_RANK if fused is None else self.packer.pack(fused)

    def fused(
        self,
        spec: DecoderSpec,
        names: Sequence[str],
        widths: Sequence[int],
        num_inputs: int,
        local_slice: LinearSlice | None,
    ) -> Matrix | Fp8Matrix | None:
        """Returns this rank's slice of the named matrices as one. It is widened only if no format holds them all."""
        if local_slice is None and not self.shard.is_leader:
            return None
        named_widths = zip(names, widths, strict=True)
        matrices: list[Matrix]
        if spec.names.transposed:
            matrices = [self.read(spec, name, num_inputs, width).T for name, width in named_widths]
        else:
            matrices = [self.read_matrix(spec, name, width, num_inputs) for name, width in named_widths]
        if local_slice is None:
            return None
        if self._fp8_codes and not spec.names.transposed:
            stored = [self._fp8_codes(stored_name(self.weights, spec, name)) for name in names]
            if None not in stored:
                codes, scales = zip(*stored, strict=True)
                return Fp8Matrix(local_slice.take(codes), local_slice.take(scales))
        quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
        fused = local_slice.take_quantized(quantized) if len(quantized) == len(matrices) else None
        return local_slice.take(list(map(_widened, matrices))) if fused is None else fused

    def _read_embedding(self, spec: DecoderSpec, name: str) -> tuple[str, Matrix]:
        """Returns the name and the values of the first embedding read that equals this one.

        Values are compared because tied embeddings may be stored twice, while some that a config calls tied differ.
        """
        if name not in self._stored_embeddings:
            embedding = self.read_matrix(spec, name, spec.vocab_size, spec.hidden_size)
            if isinstance(embedding, QuantizedMatrix) and embedding.input_order is not None:
                embedding = embedding.dequantize()  # A lookup cannot reorder a row.
            equal = (known for known in self._stored_embeddings.values() if _are_equal(known[1], embedding))
            first_name, embedding = next(equal, (name, embedding))
            self._stored_embeddings[name] = (first_name, embedding)
            if first_name != name and spec.tied_embeddings:
                self.tied_aliases[name] = first_name
        return self._stored_embeddings[name]

    def norm_scale(self, spec: DecoderSpec, scale: torch.Tensor) -> torch.Tensor:
        if spec.norm_offset:
            # The sum would lose most of the scale's precision in 16 bits.
            return self.kernels.vector(scale.float() + spec.norm_offset, torch.float32)
        return self.kernels.vector(scale)
