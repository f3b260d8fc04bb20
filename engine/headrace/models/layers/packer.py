"""Chooses the precision in which each matrix goes to the kernels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from headrace_kernels import ops
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.fusing import in_one_format
from headrace_kernels.formats.search import quantize_in_groups
from headrace_kernels.interface import Kernels

Matrix = torch.Tensor | QuantizedMatrix


class Fp8Matrix(NamedTuple):
    """A checkpoint's FP8 codes with a scale for each output, which multiply inputs in FP8."""

    codes: torch.Tensor
    scales: torch.Tensor


class WeightPacker:
    def __init__(self, kernels: Kernels, quantization: str) -> None:
        self._kernels = kernels
        self._quantization = quantization

    @property
    def is_quantizing(self) -> bool:
        return self._quantization != "none"

    def pack(self, matrix: Matrix | Fp8Matrix, bits: int = 4) -> ops.Weight:
        """Packs a matrix in the precision that the engine's options ask for. With `int4`, it gets so many `bits`."""
        if isinstance(matrix, torch.Tensor) and not self.is_quantizing:
            matrix = self._kernels.narrowed(matrix)
        return self._pack(matrix, bits)

    def _pack(self, matrix: Matrix | Fp8Matrix, bits: int = 4) -> ops.Weight:
        if isinstance(matrix, Fp8Matrix):
            return self._kernels.pack_fp8(*matrix)
        if isinstance(matrix, QuantizedMatrix):
            if not self.is_quantizing or (self._quantization == "int4" and matrix.bits <= bits):
                return self._kernels.pack_codes(matrix)
            matrix = matrix.dequantize()
        if self._quantization == "int4":
            return self._kernels.pack_codes(quantize_in_groups(matrix.to(self._kernels.device), bits))
        if self.is_quantizing:
            return self._kernels.pack_quantized(matrix, self._quantization)
        return self._kernels.pack(matrix.contiguous())

    def pack_experts(self, matrices: Iterable[Matrix | Fp8Matrix]) -> Sequence[ops.Weight]:
        """Packs the matrices of a layer's experts, which must all get one format."""
        packed = []
        quantized = {}
        for index, matrix in enumerate(matrices):
            if isinstance(matrix, QuantizedMatrix) and self._quantization in ("none", "int4"):
                quantized[index] = matrix
            else:
                packed.append(self._pack(matrix))
        if quantized and not packed and (alike := in_one_format(list(quantized.values()))):
            return self._kernels.stack([self._pack(matrix) for matrix in alike])
        for index, matrix in quantized.items():
            packed.insert(index, self._pack(matrix.dequantize()))
        return self._kernels.stack(packed)
