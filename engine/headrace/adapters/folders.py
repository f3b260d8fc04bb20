"""Adapters in folders: PEFT's, and those that NVIDIA's converter writes."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.adapters.adapter import Pairs, split_pair
from headrace.adapters.peft_config import PeftConfig
from headrace.adapters.tensors import check_tensors, read_tensors
from headrace.base.errors import HeadraceError, first_line
from headrace.base.option_types import FiniteMatrix
from headrace.models.checkpoint.files import read_json, stamp_of
from headrace.models.checkpoint.weights import Checkpoint, SafetensorsWeights, unpickled
from headrace.protocol.model_info import AdapterInfo

_CONFIG, _WEIGHTS, _PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_CONVERTED = "model.lora_weights.npy", "model.lora_config.npy"
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def holds_adapter(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (_CONFIG, _CONVERTED[0]))


def folder_stamp(folder: Path) -> object:
    """Changes when the adapter's files do."""
    return stamp_of(folder / name for name in (_CONFIG, _WEIGHTS, _PICKLED, *_CONVERTED))


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except (OSError, EOFError, ValueError, TypeError, AttributeError, IndexError, re.error) as error:
        raise HeadraceError(f"it is not as PEFT or NVIDIA's converter writes it ({first_line(error)})") from None


@_explaining()
def read_folder(folder: Path, info: AdapterInfo, prefixes: Sequence[str], allow_pickle: bool) -> Pairs:
    if (folder / _CONVERTED[0]).exists() and not (folder / _CONFIG).exists():
        weights, rows = (np.load(folder / name, allow_pickle=False) for name in _CONVERTED)
        matrix = FiniteMatrix().convert(weights.reshape(-1, weights.shape[-1]))
        check_tensors(matrix, listed := rows.reshape(-1, rows.shape[-1]).tolist(), info)
        return read_tensors(matrix, listed, info)
    return read_peft(read_json(folder / _CONFIG), _open_weights(folder, allow_pickle), info, prefixes)


def _open_weights(folder: Path, allow_pickle: bool) -> Checkpoint:
    if (folder / _WEIGHTS).exists():
        return SafetensorsWeights([folder / _WEIGHTS])
    if allow_pickle and (folder / _PICKLED).exists():
        return unpickled([folder / _PICKLED])
    raise HeadraceError(f"{folder} has no {_WEIGHTS}; weights must be in safetensors unless allow_pickle is set")


@_explaining()
def read_peft(settings: Mapping[str, Any], weights: Checkpoint, info: AdapterInfo, prefixes: Sequence[str]) -> Pairs:
    config = PeftConfig(settings)
    unused = {
        module: (index, [part] if len(site.modules) > 1 else list(range(len(site.widths))))
        for index, site in enumerate(info.sites)
        for part, module in enumerate(site.modules)
    }
    pairs: Pairs = {}
    for path in dict.fromkeys(match[1] if (match := _NAME.fullmatch(name)) else name for name in weights):
        module = next((own for prefix in ("", *prefixes) if (own := path.removeprefix(prefix)) in unused), None)
        if module is None:
            raise HeadraceError(f"it changes {path}, which is no attention or MLP matrix of this model")
        if not config.targets(path):
            continue
        index, parts = unused.pop(module)
        site = info.sites[index]
        rank = config.rank(path)
        if rank > info.max_rank:
            raise HeadraceError(f"it has the rank {rank}; the limit is {info.max_rank} (max_lora_rank)")
        down = _matrix(weights, f"base_model.model.{path}.lora_A.weight", rank, site.inputs)
        up = _matrix(weights, f"base_model.model.{path}.lora_B.weight", sum(site.widths[part] for part in parts), rank)
        pairs |= split_pair(index, site, parts, down, up * config.scale(path))
    if not pairs:
        raise HeadraceError("it holds no weights for the modules that its target_modules names")
    if not all(info.can_hold(matrix) for pair in pairs.values() for matrix in pair):
        raise HeadraceError("it has values that are not finite in the engine's dtype")
    if missing := next(filter(config.requires, unused), None):
        raise HeadraceError(f"it lacks {missing}, which its target_modules names, so it was made for another model")
    return pairs


def _matrix(weights: Checkpoint, name: str, *shape: int) -> np.ndarray:
    if name not in weights:
        raise HeadraceError(f"it has no tensor {name}")
    if (tensor := weights.stored(name)).shape != shape:
        raise HeadraceError(f"its tensor {name} has shape {list(tensor.shape)}, but this model needs {list(shape)}")
    return weights.read(name, shape).float().numpy().copy()  # the file may be rewritten while it is mapped
