"""Reads adapters from folders, as PEFT or NVIDIA's converter writes them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.adapters.adapter import LoraMatrices, split_by_part
from headrace.adapters.peft_config import PeftConfig
from headrace.adapters.tensors import check_tensors, read_tensors
from headrace.base.errors import HeadraceError, first_line
from headrace.base.option_types import FiniteMatrix
from headrace.models.checkpoint.files import read_json, stamp_of
from headrace.models.checkpoint.weights import Checkpoint, SafetensorsWeights, load_pickles
from headrace.protocol.model_info import AdapterInfo

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"
_CONVERTED_WEIGHTS = "model.lora_weights.npy"
_CONVERTED_CONFIG = "model.lora_config.npy"
_LORA_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def holds_adapter(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (_CONFIG, _CONVERTED_WEIGHTS))


def folder_stamp(folder: Path) -> object:
    """Returns a value that changes when the adapter's files do."""
    return stamp_of(folder / name for name in (_CONFIG, _WEIGHTS, _PICKLED, _CONVERTED_WEIGHTS, _CONVERTED_CONFIG))


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except (OSError, EOFError, ValueError, TypeError, AttributeError, IndexError, re.error) as error:
        raise HeadraceError(f"it is not as PEFT or NVIDIA's converter writes it ({first_line(error)})") from None


@_explain_errors()
def read_folder(folder: Path, info: AdapterInfo, prefixes: Sequence[str], allow_pickle: bool) -> LoraMatrices:
    if (folder / _CONVERTED_WEIGHTS).exists() and not (folder / _CONFIG).exists():
        return _read_converted(folder, info)
    return read_peft(read_json(folder / _CONFIG), _open_weights(folder, allow_pickle), info, prefixes)


def _read_converted(folder: Path, info: AdapterInfo) -> LoraMatrices:
    weights = np.load(folder / _CONVERTED_WEIGHTS, allow_pickle=False)
    config = np.load(folder / _CONVERTED_CONFIG, allow_pickle=False)
    matrix = FiniteMatrix().convert(weights.reshape(-1, weights.shape[-1]))
    rows = config.reshape(-1, config.shape[-1]).tolist()
    check_tensors(matrix, rows, info)
    return read_tensors(matrix, rows, info)


def _open_weights(folder: Path, allow_pickle: bool) -> Checkpoint:
    if (folder / _WEIGHTS).exists():
        return SafetensorsWeights([folder / _WEIGHTS])
    if allow_pickle and (folder / _PICKLED).exists():
        return load_pickles([folder / _PICKLED])
    raise HeadraceError(f"{folder} has no {_WEIGHTS}; weights must be in safetensors unless allow_pickle is set")


@_explain_errors()
def read_peft(
    settings: Mapping[str, Any], weights: Checkpoint, info: AdapterInfo, prefixes: Sequence[str]
) -> LoraMatrices:
    """`prefixes` are those that the family's module names may have in the model that the adapter was trained on."""
    config = PeftConfig(settings)
    unused = _parts_by_module(info)
    pairs: LoraMatrices = {}
    for path in dict.fromkeys(map(_module_path, weights)):
        candidates = (path.removeprefix(prefix) for prefix in ("", *prefixes))
        module = next((candidate for candidate in candidates if candidate in unused), None)
        if module is None:
            raise HeadraceError(f"it changes {path}, which is no attention or MLP matrix of this model")
        if not config.targets(path):
            continue
        index, parts = unused.pop(module)
        site = info.sites[index]
        rank = config.rank(path)
        if rank > info.max_rank:
            raise HeadraceError(f"it has the rank {rank}; the limit is {info.max_rank} (max_lora_rank)")
        num_outputs = sum(site.widths[part] for part in parts)
        lora_a = _read_matrix(weights, f"base_model.model.{path}.lora_A.weight", rank, site.inputs)
        lora_b = _read_matrix(weights, f"base_model.model.{path}.lora_B.weight", num_outputs, rank)
        pairs |= split_by_part(index, site, parts, lora_a, lora_b * config.scale(path))
    if not pairs:
        raise HeadraceError("it holds no weights for the modules that its target_modules names")
    if not all(info.can_hold(matrix) for pair in pairs.values() for matrix in pair):
        raise HeadraceError("it has values that are not finite in the engine's dtype")
    if missing := next(filter(config.requires, unused), None):
        raise HeadraceError(f"it lacks {missing}, which its target_modules names, so it was made for another model")
    return pairs


def _parts_by_module(info: AdapterInfo) -> dict[str, tuple[int, list[int]]]:
    """Maps each module of the checkpoint to the index of its site, and to the parts of that site that it holds."""
    modules = {}
    for index, site in enumerate(info.sites):
        for part, module in enumerate(site.modules):
            parts = [part] if len(site.modules) > 1 else list(range(len(site.widths)))
            modules[module] = (index, parts)
    return modules


def _module_path(tensor_name: str) -> str:
    """Returns the module that a LoRA matrix belongs to. Any other tensor keeps its name, for an error to cite."""
    match = _LORA_TENSOR_NAME.fullmatch(tensor_name)
    return match[1] if match else tensor_name


def _read_matrix(weights: Checkpoint, name: str, *shape: int) -> np.ndarray:
    if name not in weights:
        raise HeadraceError(f"it has no tensor {name}")
    tensor = weights.stored(name)
    if tensor.shape != shape:
        raise HeadraceError(f"its tensor {name} has shape {list(tensor.shape)}, but this model needs {list(shape)}")
    # The result is a copy, since the file may be rewritten while it is mapped.
    return weights.read(name, shape).float().numpy().copy()
