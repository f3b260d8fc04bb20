"""Reads adapters from folders, as PEFT or NVIDIA's converter writes them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.adapters.adapter import AdapterWeights, LoraMatrices
from headrace.adapters.peft_tensors import AdapterTensors
from headrace.adapters.peft_weights import explain_errors, read_peft
from headrace.adapters.tensors import check_tensors, read_tensors
from headrace.base.errors import HeadraceError
from headrace.base.option_types import FiniteMatrix
from headrace.models.checkpoint.files import read_json, stamp_of
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.checkpoint.weights import Checkpoint, SafetensorsWeights, load_pickles
from headrace.models.families.spec import DecoderSpec
from headrace.protocol.model_info import AdapterInfo

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"
_CONVERTED_WEIGHTS = "model.lora_weights.npy"
_CONVERTED_CONFIG = "model.lora_config.npy"
TOKENIZER = "tokenizer.json"


def holds_adapter(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (_CONFIG, _CONVERTED_WEIGHTS))


def folder_stamp(folder: Path) -> object:
    """Returns a value that changes when the adapter's files do."""
    return stamp_of(folder / name for name in (_CONFIG, _WEIGHTS, _PICKLED, _CONVERTED_WEIGHTS, _CONVERTED_CONFIG))


@explain_errors()
def read_folder(folder: Path, info: AdapterInfo, source: WeightSource, allow_pickle: bool) -> AdapterWeights:
    if (folder / _CONVERTED_WEIGHTS).exists() and not (folder / _CONFIG).exists():
        return AdapterWeights(_read_converted(folder, info))
    weights = read_peft(read_json(folder / _CONFIG), _open_weights(folder, allow_pickle), info, source)
    if weights.embedding is not None and (folder / TOKENIZER).exists():
        return replace(weights, added_tokens=added_tokens_of(read_json(folder / TOKENIZER)))
    return weights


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


def saved_table_rows(folder: Path, spec: DecoderSpec, allow_pickle: bool) -> int:
    """Returns the most rows of an embedding or LM head that the adapter has, or 0 if it changes neither.

    A folder that cannot be read counts as 0, since reading the adapter itself will name the cause.
    """
    try:
        weights = _open_weights(folder, allow_pickle)
        return max((table.num_rows for table in AdapterTensors(weights, spec).tables.values()), default=0)
    except (HeadraceError, OSError):
        return 0


def added_tokens_of(tokenizer: Mapping[str, Any]) -> frozenset[tuple[int, str]]:
    """Takes a tokenizer in the `tokenizers` format, and returns the id and the text of each of its added tokens."""
    return frozenset((token["id"], token["content"]) for token in tokenizer.get("added_tokens") or ())
