"""Reads a GGUF model's tensors, under transformers' names and in transformers' order."""

from pathlib import Path

import gguf
import msgspec
import numpy as np
import torch

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.gguf.blocks import DECODERS
from headrace.models.gguf.index import Entry, FileHeader, Index, Swap
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.grouping import take_inputs
from headrace_kernels.formats.matrix import check_finite
from headrace_kernels.formats.search import quantize_in_groups

_PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A type that the kernels lack has at most 4.5 bits, so rounding it again to these adds little to its error.
_CONVERTED_BITS = 6


class GgufWeights(Checkpoint):
    method: str | None = "gguf"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        try:
            index = Index.read(folder)
            for file, header in index.headers.items():
                if FileHeader.of(folder / file, header.header_bytes) != header:
                    raise StartupError(f"{(folder / file).resolve()} has changed since the server started")
        except (OSError, msgspec.DecodeError) as error:
            raise StartupError(f"cannot read the GGUF model in {folder}: {first_line(error)}") from None
        self._entries = {name: (folder / index.weight_map[name], entry) for name, entry in index.entries.items()}

    def _read(self, name: str) -> tuple[Entry, gguf.GGMLQuantizationType, torch.Tensor]:
        """Returns the tensor's bytes, with a row for each output."""
        path, entry = self._entries[name]
        try:
            stored = np.fromfile(path, np.uint8, entry.num_bytes, offset=entry.offset).reshape(entry.num_bytes)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the tensor {name} from {path.resolve()}: {first_line(error)}") from None
        return entry, gguf.GGMLQuantizationType(entry.ggml_type), torch.from_numpy(stored).view(*entry.shape[:-1], -1)

    def _load(self, name: str) -> torch.Tensor:
        entry, kind, stored = self._read(name)
        if kind.name in _PLAIN_TYPES:
            values = stored.view(_PLAIN_TYPES[kind.name])
        else:
            values = torch.from_numpy(gguf.dequantize(stored.numpy(), kind))
        restoring = entry.restoring
        if restoring.outputs:
            values = values[_order(name, restoring.outputs, len(values))]
        if restoring.inputs:
            values = values[:, _order(name, restoring.inputs, values.shape[1])]
        if restoring.function:
            values = values.float() - 1 if restoring.function == "less one" else values.float().neg().log()
        if restoring.added_axis is not None and values.ndim == restoring.added_axis + 1:
            values = values.unsqueeze(restoring.added_axis)
        return values

    def quantized(self, name: str) -> QuantizedMatrix | None:
        _, entry = self._entries[name]
        kind = gguf.GGMLQuantizationType(entry.ggml_type)
        restoring = entry.restoring
        if kind.name in _PLAIN_TYPES or len(entry.shape) != 2:
            return None
        if kind.name not in DECODERS:
            return quantize_in_groups(self._load(name), _CONVERTED_BITS)
        _, _, stored = self._read(name)
        if restoring.outputs:
            stored = stored[_order(name, restoring.outputs, len(stored))]
        matrix = DECODERS[kind.name](stored.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))
        try:
            check_finite(matrix)
        except ValueError as error:
            raise StartupError(f"cannot read the quantized tensor {name}: {error}") from None
        return take_inputs(matrix, _order(name, restoring.inputs, entry.shape[1])) if restoring.inputs else matrix


def _order(name: str, swap: Swap, length: int) -> torch.Tensor:
    """Returns for each index along an axis where the file has it."""
    if length <= swap.start or (length - swap.start) % (swap.first * swap.second * swap.inner):
        raise StartupError(f"the shape of the tensor {name} does not fit the heads that the file's metadata gives")
    swapped = torch.arange(swap.start, length).view(-1, swap.first, swap.second, swap.inner).transpose(1, 2)
    return torch.cat([torch.arange(swap.start), swapped.flatten()])
