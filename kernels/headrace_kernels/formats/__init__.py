"""Quantized matrices, which keep their codes and scales from the checkpoint to a backend's packing."""

from headrace_kernels.formats.matrix import Format, QuantizedMatrix, Table

__all__ = ["Format", "QuantizedMatrix", "Table"]
