"""Keeps a checkpoint's quantized matrices packed while transformers builds its module and the module is probed."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.transformers_backend.packed_experts import install_experts, installed_experts, stack_names
from headrace.models.transformers_backend.packed_weights import PackedMatrix, PackedWeight, Products
from headrace_kernels import ops
from headrace_kernels.formats import QuantizedMatrix
from headrace_kernels.formats.fusing import fuse
from headrace_kernels.formats.grouping import take_inputs
from headrace_kernels.formats.rows import from_rows
from headrace_kernels.reference.backend import ReferenceKernels

# These operations stack the experts, and then join the outputs of a gate and an up projection.
_STACKING = [(MergeModulelist, 0), (Concatenate, 1)]

_Sources = list[list[str]]
"""The stored names behind a parameter: for each of its matrices, those whose outputs it joins."""


class StoredCodes:
    """The quantized matrices that a module takes, as those of linear layers and of experts."""

    def __init__(self, model_class: Any, config: Any, weights: Checkpoint) -> None:
        self.stored_names: set[str] = set()
        self._kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
        self._matrices: dict[str, dict[str, list[ops.Weight]]] = {}
        """The matrices by the path of their module and the name of their parameter."""
        self._shapes: dict[str, torch.Size] = {}
        if weights.method is None:
            return
        with torch.device("meta"):
            skeleton = model_class(config)
        sources = _sources_of_parameters(skeleton, weights)
        for path, part in skeleton.named_modules():
            if isinstance(part, torch.nn.Linear) and part is not skeleton.get_output_embeddings():
                self._take(weights, path, part, {"weight": sources[f"{path}.weight"]})
            elif stack_names(part) and not part.is_transposed:
                self._take(weights, path, part, {name: sources[f"{path}.{name}"] for name in stack_names(part)})

    def _take(self, weights: Checkpoint, path: str, part: Any, sources: dict[str, _Sources]) -> None:
        """Takes all of a module's matrices, or none if one of them cannot stay packed."""
        taken: dict[str, list[ops.Weight]] = {name: [] for name in sources}
        shapes = {name: getattr(part, name).shape for name in sources}
        for name, shape in shapes.items():
            if len(sources[name]) != shape[:-2].numel():
                return
            for joined in sources[name]:
                stored = [weights.read_quantized(one, (shape[-2] // len(joined), shape[-1])) for one in joined]
                matrix = fuse([one for one in stored if one]) if all(stored) else None
                if matrix is None:
                    return
                taken[name].append(self._kernels.pack_codes(matrix))
        self._matrices[path] = taken
        self._shapes |= {f"{path}.{name}": shape for name, shape in shapes.items()}
        self.stored_names.update(one for own in sources.values() for joined in own for one in joined)

    def placeholders(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Returns tensors of the parameters' shapes that take no memory."""
        return {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in self._shapes.items()}

    def install(self, module: Any) -> None:
        """Until the device's kernels take them over, the matrices multiply on the reference kernels."""
        kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
        kernels.activation_dtype = module.dtype
        products = Products(self._kernels)
        for path, weights in self._matrices.items():
            part = module.get_submodule(path)
            matrices = {name: [PackedMatrix(weight, products) for weight in own] for name, own in weights.items()}
            if stack_names(part):
                install_experts(part, matrices)
            else:
                del part.weight
                part.weight = PackedWeight(matrices["weight"][0], kernels)


def _sources_of_parameters(skeleton: Any, weights: Checkpoint) -> dict[str, _Sources]:
    """Follows transformers' renaming of stored tensors. A parameter that it does more to than stack has no sources."""
    mapping = get_model_conversion_mapping(skeleton)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    places = {
        pattern: place
        for converter in filter(_only_stacks, converters)
        for place, pattern in enumerate(converter.source_patterns)
    }
    parameters = skeleton.state_dict()
    found = defaultdict[str, dict[int, dict[int, str]]](lambda: defaultdict(dict))
    for name in weights:
        target, pattern = rename_source_key(name, renamings, converters, skeleton.base_model_prefix, parameters)
        if target not in parameters and name in parameters:
            found[name][0][0] = name
        elif pattern is None:
            found[target][0][0] = name
        elif pattern in places:
            expert = int(re.findall(r"\.(\d+)\.", name)[-1])
            found[target][expert][places[pattern]] = name
    return {name: [_in_order(joined) for joined in _in_order(found[name])] for name in parameters}


def _in_order(numbered: dict[int, Any]) -> list[Any]:
    return [numbered[number] for number in sorted(numbered)]


def _only_stacks(converter: Any) -> bool:
    operations = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return operations == _STACKING[: len(converter.source_patterns)]


def has_codes(part: Any) -> bool:
    return isinstance(getattr(part, "weight", None), PackedWeight) or bool(installed_experts(part))


def as_codes(packed: PackedMatrix) -> QuantizedMatrix:
    """Takes a matrix that `StoredCodes` has installed."""
    weight = packed.weight
    assert weight.format is not None
    matrix = from_rows(weight.data, weight.format, weight.depth, weight.input_order)
    return matrix if weight.input_order is not None else take_inputs(matrix, slice(0, weight.inputs))


def codes_of(linear: Any) -> QuantizedMatrix | None:
    return as_codes(linear.weight.matrix) if has_codes(linear) else None


class ModuleWeights(Checkpoint):
    """A module's weights by their names, in which packed matrices are widened only while they are read."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._dtype = module.dtype
        for path, part in module.named_modules():
            for name, matrices in installed_experts(part).items():
                self._entries[f"{path}.{name}"] = functools.partial(self._widen_stack, matrices)
            if has_codes(part) and not stack_names(part):
                self._entries[f"{path}.weight"] = functools.partial(self._widen, part.weight.matrix)
        self._entries |= {name: tensor.detach for name, tensor in module.state_dict().items()}

    def _widen(self, matrix: PackedMatrix) -> torch.Tensor:
        return as_codes(matrix).dequantize().to(self._dtype)

    def _widen_stack(self, matrices: Sequence[PackedMatrix]) -> torch.Tensor:
        return torch.stack([self._widen(matrix) for matrix in matrices])

    def _load(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._entries[name]()
        return tensor
