"""Sorts the tensors of a PEFT adapter by the module that they belong to."""

import re
from dataclasses import dataclass, field

import numpy as np

from headrace.base.errors import HeadraceError
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.families.spec import DecoderSpec

WHOLE_MATRIX = ("weight", "modules_to_save.weight", "base_layer.weight", "token_adapter.base_layer.weight")
"""The endings under which PEFT saves a whole embedding or LM head. The first that is there counts."""
_TENSOR_NAME = re.compile(
    r"base_model\.model\.(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?"
    r"|token_adapter\.trainable_tokens_delta|(?:token_adapter\.)?base_layer\.weight"
    r"|(?:modules_to_save\.|original_module\.)?weight)"
)


@dataclass(frozen=True)
class ModuleTensors:
    weights: Checkpoint
    path: str
    """The module's name in the model that the adapter was trained on."""
    vocab_size: int
    names: dict[str, str] = field(default_factory=dict)
    """The names of the module's tensors, by their endings."""

    @property
    def whole_matrix(self) -> str | None:
        return next((ending for ending in WHOLE_MATRIX if ending in self.names), None)

    @property
    def num_rows(self) -> int:
        """The number of rows that the module has, if it is an embedding or an LM head."""
        ending = self.whole_matrix
        shape = self.weights.stored(self.names[ending]).shape if ending else ()
        return shape[0] if shape else self.vocab_size

    def read(self, ending: str, *shape: int) -> np.ndarray:
        if ending not in self.names:
            raise HeadraceError(f"it has no tensor base_model.model.{self.path}.{ending}")
        name = self.names[ending]
        tensor = self.weights.stored(name)
        if tensor.shape != shape:
            raise HeadraceError(f"its tensor {name} has shape {list(tensor.shape)}, but this model needs {list(shape)}")
        # The result is a copy, since the file may be rewritten while it is mapped.
        return self.weights.read(name, shape).float().numpy().copy()


class AdapterTensors:
    def __init__(self, weights: Checkpoint, spec: DecoderSpec) -> None:
        self._prefixes = ("", *spec.names.prefixes)
        by_path: dict[str, ModuleTensors] = {}
        for name in weights:
            match = _TENSOR_NAME.fullmatch(name)
            if match is None:
                raise HeadraceError(f"it changes {name}, which is no attention or MLP matrix of this model")
            module = by_path.setdefault(match[1], ModuleTensors(weights, match[1], spec.vocab_size))
            module.names[match[2].replace("vector.weight", "vector")] = name

        self.tables: dict[str, ModuleTensors] = {}
        """The tensors of the `embedding` and of the `head`, if the adapter has any and the model is a plain decoder."""
        self.layers: list[ModuleTensors] = []
        for module in by_path.values():
            names = set(self.names_of(module))
            kind = (
                "head" if names & set(spec.names.head) else "embedding" if names & set(spec.names.embedding) else None
            )
            if kind and spec.generates and not spec.encoder:
                self.tables[kind] = module
            else:
                self.layers.append(module)

    def names_of(self, module: ModuleTensors) -> list[str]:
        """Returns the names that the module may have in the family's description."""
        return [module.path.removeprefix(prefix) for prefix in self._prefixes]
