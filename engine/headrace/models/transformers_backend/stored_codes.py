"""Keeps a checkpoint's quantized matrices packed while transformers builds its module and the module is probed."""

from collections.abc import Mapping
from typing import Any

import torch

from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.transformers_backend.packed_weights import PackedMatrix, PackedWeight, Products
from headrace_kernels import ops
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.grouping import take_inputs
from headrace_kernels.formats.rows import from_rows
from headrace_kernels.reference.backend import ReferenceKernels


def read_linear_codes(model_class: Any, config: Any, weights: Checkpoint) -> dict[str, ops.Weight]:
    """Returns the quantized matrices that the module takes, under their stored names, as those of linear layers."""
    if weights.method is None:
        return {}
    with torch.device("meta"):
        skeleton = model_class(config)
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    packed = {}
    for path, part in skeleton.named_modules():
        if isinstance(part, torch.nn.Linear) and part is not skeleton.get_output_embeddings():
            name = f"{path}.weight"
            if matrix := weights.read_quantized(name, tuple(part.weight.shape)):
                packed[name] = kernels.pack_codes(matrix)
    return packed


def placeholders(codes: Mapping[str, ops.Weight], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns tensors of the matrices' shapes that take no memory."""
    return {name: torch.zeros((), dtype=dtype).expand(weight.outputs, weight.inputs) for name, weight in codes.items()}


def install_codes(module: Any, codes: Mapping[str, ops.Weight]) -> None:
    """Until the device's kernels take them over, the matrices multiply on the reference kernels."""
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    kernels.activation_dtype = module.dtype
    products = Products(ReferenceKernels(kernels.device, torch.float32))
    for name, weight in codes.items():
        part = module.get_submodule(name.removesuffix(".weight"))
        del part.weight
        part.weight = PackedWeight(PackedMatrix(weight, products), kernels)


def has_codes(part: Any) -> bool:
    return isinstance(getattr(part, "weight", None), PackedWeight)


def codes_of(part: Any) -> QuantizedMatrix | None:
    """Returns the matrix that `install_codes` has given to a module, if any."""
    if not has_codes(part):
        return None
    weight = part.weight.matrix.weight
    matrix = from_rows(weight.data, weight.format, weight.depth, weight.input_order)
    return matrix if weight.input_order is not None else take_inputs(matrix, slice(0, weight.inputs))


class ModuleWeights(Checkpoint):
    """A module's weights by their names, in which a packed matrix is widened only while it is read."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._dtype = module.dtype
        self._entries = {f"{path}.weight": part for path, part in module.named_modules() if has_codes(part)}
        self._entries |= module.state_dict()

    def _load(self, name: str) -> torch.Tensor:
        entry: torch.Tensor = self._entries[name]
        matrix = codes_of(entry)
        return entry.detach() if matrix is None else matrix.dequantize().to(self._dtype)
