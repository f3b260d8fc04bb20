"""Reads weights by a family's names, checks their shapes, and hands them to the kernels."""

from collections.abc import Callable, Sequence

import torch

from headrace.models.checkpoint.weights import Weights
from headrace.models.families.spec import DecoderSpec
from headrace.models.layers import parts
from headrace.models.layers.offloading import WeightOffloader
from headrace.models.layers.shard import UNSHARDED, LinearSlice, Shard
from headrace.protocol.model_info import LoraSite
from headrace_kernels import ops
from headrace_kernels.interface import Kernels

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
        self.offloader = WeightOffloader(resident_share)
        self._quantization = quantization
        self._fp8_codes = fp8_codes
        self._stored_embeddings: dict[str, tuple[str, torch.Tensor]] = {}
        self._packed_embeddings: dict[tuple[str, int, int], ops.Weight] = {}

    @property
    def is_quantizing(self) -> bool:
        return self._quantization != "none"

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
            self._packed_embeddings[key] = self.pack(local)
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
        return parts.Norm(self.norm_scale(spec, scale), bias, spec.norm_eps)

    def replicated_linear(self, spec: DecoderSpec, name: str, num_outputs: int) -> parts.Linear:
        """Loads a linear layer with a bias that lies outside the stack. It is neither sharded nor quantized."""
        weight = self.kernels.pack(self.read(spec, f"{name}.weight", num_outputs, spec.hidden_size))
        return parts.Linear(weight, self.kernels.vector(self.read(spec, f"{name}.bias", num_outputs)))

    def matrix(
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
        return self.pack(local_slice.take(matrices))

    def pack(self, matrix: torch.Tensor) -> ops.Weight:
        """Packs a matrix in the precision that the engine's options ask for."""
        if self.is_quantizing:
            return self.kernels.pack_quantized(matrix, self._quantization)
        return self.kernels.pack(matrix)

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

    def norm_scale(self, spec: DecoderSpec, scale: torch.Tensor) -> torch.Tensor:
        if spec.norm_offset:
            # The sum would lose most of the scale's precision in 16 bits.
            return self.kernels.vector(scale.float() + spec.norm_offset, torch.float32)
        return self.kernels.vector(scale)
