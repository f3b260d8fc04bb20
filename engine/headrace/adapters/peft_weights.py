"""Turns a PEFT adapter's tensors into what the slots hold: LoRA, DoRA, and saved or adapted embeddings and heads."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.adapters.adapter import AdapterWeights, LoraMatrices, split_by_part
from headrace.adapters.peft_config import PeftConfig
from headrace.adapters.peft_tensors import AdapterTensors, ModuleTensors
from headrace.base.errors import HeadraceError, first_line
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.layers.loader import stored_name
from headrace.protocol.model_info import AdapterInfo

_MAGNITUDES = "lora_magnitude_vector"
_TRAINED_ROWS = "token_adapter.trainable_tokens_delta"
_OF_LAYERS = {"lora_A.weight", "lora_B.weight", _MAGNITUDES}


@contextlib.contextmanager
def explain_errors() -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except (OSError, EOFError, ValueError, TypeError, AttributeError, IndexError, re.error) as error:
        raise HeadraceError(f"it is not as PEFT or NVIDIA's converter writes it ({first_line(error)})") from None


@explain_errors()
def read_peft(
    settings: Mapping[str, Any], weights: Checkpoint, info: AdapterInfo, source: WeightSource
) -> AdapterWeights:
    adapter = _Reader(PeftConfig(settings), AdapterTensors(weights, source.model.spec), info, source).read()
    if not adapter.arrays():
        raise HeadraceError("it holds no weights for the modules that its target_modules names")
    if not all(map(info.can_hold, adapter.arrays())):
        raise HeadraceError("it has values that are not finite in the engine's dtype")
    return adapter


class _Reader:
    def __init__(self, config: PeftConfig, tensors: AdapterTensors, info: AdapterInfo, source: WeightSource) -> None:
        self._config = config
        self._tensors = tensors
        self._info = info
        self._spec = source.model.spec
        self._open_model = functools.cache(source.open)
        self._has_read_model = False

    def read(self) -> AdapterWeights:
        pairs, factors = self._read_layers()
        embedding = self._read_table("embedding")
        head = self._read_table("head")
        num_rows = {self._spec.vocab_size if table is None else len(table) for table in (embedding, head)}
        if len(num_rows) > 1:
            raise HeadraceError(f"it gives the embedding and the LM head different sizes: {sorted(num_rows)}")
        self._config.check_saved_modules([module.path for module in self._tensors.tables.values()])
        return AdapterWeights(pairs, factors, embedding, head, depends_on_model=self._has_read_model)

    def _read_layers(self) -> tuple[LoraMatrices, dict[tuple[int, int], np.ndarray]]:
        unused = _parts_by_module(self._info)
        pairs: LoraMatrices = {}
        factors: dict[tuple[int, int], np.ndarray] = {}
        for tensors in self._tensors.layers:
            module = next((name for name in self._tensors.names_of(tensors) if name in unused), None)
            if module is None:
                raise HeadraceError(f"it changes {tensors.path}, which is no attention or MLP matrix of this model")
            if others := tensors.names.keys() - _OF_LAYERS:
                raise HeadraceError(
                    f"it saves {tensors.names[min(others)]}, but only embeddings and heads may be whole"
                )
            if not self._config.targets(tensors.path):
                continue
            index, parts = unused.pop(module)
            site = self._info.sites[index]
            if (rank := self._config.rank(tensors.path)) > self._info.max_rank:
                raise HeadraceError(f"it has the rank {rank}; the limit is {self._info.max_rank} (max_lora_rank)")
            lora_a, lora_b = self._read_pair(tensors, site.inputs, sum(site.widths[part] for part in parts))
            pairs |= split_by_part(index, site, parts, lora_a, lora_b)
            if self._config.uses_dora:
                matrix = self._model_matrix(module)
                merged = (matrix.T if self._spec.names.transposed else matrix) + lora_b @ lora_a
                by_part = split_by_part(index, site, parts, lora_a, _dora_factors(tensors, merged))
                factors |= {key: values for key, (_, values) in by_part.items()}
        if pairs and (missing := next(filter(self._config.requires, unused), None)):
            raise HeadraceError(f"it lacks {missing}, which its target_modules names, so it was made for another model")
        return pairs, factors

    def _read_pair(
        self, tensors: ModuleTensors, inputs: int, outputs: int, ending: str = "lora_{}.weight"
    ) -> tuple[np.ndarray, np.ndarray]:
        rank = self._config.rank(tensors.path)
        lora_a = tensors.read(ending.format("A"), rank, inputs)
        return lora_a, tensors.read(ending.format("B"), outputs, rank) * self._config.scale(tensors.path)

    def _read_table(self, kind: str) -> np.ndarray | None:
        """Returns the `embedding` or the `head` with all the adapter's changes merged, or None if it has none."""
        tables = self._tensors.tables
        own = tables.get(kind)
        # In a tied model, PEFT loads a base layer into both modules, and the embedding's trained rows too.
        tied = tables.get("head" if kind == "embedding" else "embedding") if self._spec.tied_embeddings else None
        tied_base = tied if tied and "base_layer" in (tied.whole_matrix or "") else None
        trained = next((one for one in (kind == "head" and tied, own) if one and _TRAINED_ROWS in one.names), None)
        if not (own or tied_base or trained):
            return None

        hidden_size = self._spec.hidden_size
        if (whole := own if own and own.whole_matrix else tied_base) and whole.whole_matrix:
            table = whole.read(whole.whole_matrix, whole.num_rows, hidden_size)
        else:
            names = self._spec.names
            table = self._model_matrix(*(names.head if kind == "head" else ()), *names.embedding)
        if trained:
            ids = self._config.trainable_tokens(trained.path, trained is tables.get("embedding"))
            if ids is None:
                raise HeadraceError(f"it has trained rows for {trained.path}, which trainable_token_indices lacks")
            table[ids] = trained.read(_TRAINED_ROWS, len(ids), hidden_size)
        if own and any(ending.startswith("lora_") for ending in own.names):
            # An embedding is a linear layer of one-hot inputs, whose matrix is stored transposed.
            matrix, ending = (table.T, "lora_embedding_{}") if kind == "embedding" else (table, "lora_{}.weight")
            lora_a, lora_b = self._read_pair(own, matrix.shape[1], len(matrix), ending)
            matrix += lora_b @ lora_a
            if self._config.uses_dora:
                matrix *= _dora_factors(own, matrix)[:, None]
        return table

    def _model_matrix(self, *modules: str) -> np.ndarray:
        """Returns a copy of the matrix of the first of these modules that the model stores."""
        self._has_read_model = True
        weights = self._open_model()
        name = stored_name(weights, self._spec, *(f"{module}.weight" for module in modules))
        return weights.stored(name).float().numpy().copy()


def _dora_factors(tensors: ModuleTensors, merged: np.ndarray) -> np.ndarray:
    """Returns what scales each row of the merged matrix to the length that the adapter has learned."""
    with np.errstate(divide="ignore", invalid="ignore"):
        factors: np.ndarray = tensors.read(_MAGNITUDES, len(merged)) / np.linalg.norm(merged, axis=1)
    return factors


def _parts_by_module(info: AdapterInfo) -> dict[str, tuple[int, list[int]]]:
    """Maps each module of the checkpoint to the index of its site, and to the parts of that site that it holds."""
    modules = {}
    for index, site in enumerate(info.sites):
        for part, module in enumerate(site.modules):
            parts = [part] if len(site.modules) > 1 else list(range(len(site.widths)))
            modules[module] = (index, parts)
    return modules
