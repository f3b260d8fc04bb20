"""Reads an engine's weights again, from its checkpoint and from the updates that have replaced some of them."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from headrace.base.errors import RequestError, StartupError
from headrace.base.messages import show, unknown_name
from headrace.models.checkpoint.weights import Checkpoint, DigestedWeights, MemoryWeights
from headrace.models.families.spec import DecoderSpec
from headrace.models.loading import Model
from headrace_kernels.formats import QuantizedMatrix


@dataclass(frozen=True)
class WeightSource:
    """Where the current weights can be found outside the device. An update makes a new source."""

    model: Model
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each tensor that was read when the model was loaded."""
    tied_aliases: Mapping[str, str]
    """Maps the name of a tied embedding that the checkpoint stores again to the name of its first copy."""
    fixed_because: str | None = None
    """Why the weights cannot be replaced, or None if they can."""
    known_digest: str | None = None
    replaced: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The tensors of all updates so far, by their names in the checkpoint."""

    @functools.cached_property
    def _checkpoint_names(self) -> dict[str, str]:
        """Maps each name without its prefix to the name in the checkpoint.

        A trainer's names may have another prefix, and may name a tied embedding several times.
        """
        spec = self.model.spec
        names = {self._without_prefix(name): self.tied_aliases.get(name, name) for name in self.shapes}
        embedding_names = [f"{name}.weight" for name in (*spec.names.embedding, *spec.names.head)]
        embedding = next((names[name] for name in embedding_names if name in names), None)
        if embedding and spec.tied_embeddings:
            return dict.fromkeys(embedding_names, embedding) | names
        return names

    def _without_prefix(self, name: str) -> str:
        return min((name.removeprefix(prefix) for prefix in self.model.spec.names.prefixes), key=len)

    def _checkpoint_name(self, name: str) -> str:
        if self._without_prefix(name) not in self._checkpoint_names:
            raise RequestError(unknown_name("weight", name, list(self.shapes)[:1000]))
        return self._checkpoint_names[self._without_prefix(name)]

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        """Checks that a tensor of this shape can replace the weight, and returns the checkpoint's name for it."""
        if self.fixed_because:
            raise RequestError(f"the weights cannot be replaced, since {self.fixed_because}")
        checkpoint_name = self._checkpoint_name(name)
        expected = self.shapes[checkpoint_name]
        if expected != shape:
            raise RequestError(f"the weight {show(name)} has the shape {list(shape)}, not {list(expected)}")
        return checkpoint_name

    def stage(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Checks the tensors of an update, and returns copies of them in host memory, by the checkpoint's names."""
        update = MemoryWeights(tensors)
        max_value = torch.finfo(self.model.dtype).max
        staged: dict[str, torch.Tensor] = {}
        for name in update:
            shape = tuple(update.stored(name).shape)
            checkpoint_name = self.check(str(name), shape)
            tensor = update.read(name, shape).clone(memory_format=torch.contiguous_format)
            if not all(abs(float(bound)) <= max_value for bound in tensor.aminmax()):
                raise RequestError(f"the weight {show(name)} has values that are not finite in {self.model.dtype}")
            if checkpoint_name not in staged:
                staged[checkpoint_name] = tensor
            elif not torch.equal(staged[checkpoint_name], tensor):
                raise RequestError(f"the weight {show(name)} is tied to {checkpoint_name}, but differs from it")
        if not staged:
            raise RequestError("the update has no tensors")
        return staged

    def stage_model(self, other: Model) -> dict[str, torch.Tensor]:
        """Stages all weights of another checkpoint, which must have the same architecture."""
        fields = zip(_comparable_fields(self.model.spec), _comparable_fields(other.spec), strict=False)
        if differing := next((theirs for ours, theirs in fields if ours != theirs), None):
            name, value = differing
            raise RequestError(f"the checkpoint is of another model: its {name} is {show(value)}")
        weights = other.weights
        assert isinstance(weights, Checkpoint)
        names = [name for name in weights if self._without_prefix(name) in self._checkpoint_names]
        staged = self.stage({name: weights.stored(name) for name in names})
        if missing := self.shapes.keys() - self.tied_aliases.keys() - staged.keys():
            raise RequestError(f"the checkpoint has no tensor {min(missing)}")
        return staged

    def updated(self, staged: Mapping[str, torch.Tensor]) -> Self:
        source = replace(self, known_digest=None, replaced={**self.replaced, **staged})
        source.check_restorable()
        return source

    def check_restorable(self) -> None:
        """Raises if the weights cannot be read again."""
        self.open()

    def open(self) -> Checkpoint:
        all_are_replaced = self.shapes.keys() <= self.replaced.keys() | self.tied_aliases.keys()
        if all_are_replaced:
            return _UpdatedWeights(self, None)
        if self.model.reopen is None:
            raise StartupError(f"the weights cannot be read again, since {self.fixed_because}")
        return _UpdatedWeights(self, self.model.reopen()) if self.replaced else self.model.reopen()

    def read(self, name: str) -> torch.Tensor:
        return self.open().stored(self._checkpoint_name(name))

    def tensors(self) -> dict[str, torch.Tensor]:
        weights = self.open()
        return {name: weights.stored(name) for name in sorted(self.shapes.keys() - self.tied_aliases.keys())}

    def digest(self) -> str:
        """Returns the digest that an engine with KV storage would compute while it loads these weights."""
        if self.known_digest:
            return self.known_digest
        digested = DigestedWeights(self.open())
        for name, shape in self.shapes.items():
            digested.read(name, shape)
        return digested.digest()

    def checksum(self) -> str:
        """Hashes the values alone, so that neither the stored dtype nor a prefix of the names changes the result."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors().items(), key=lambda entry: self._without_prefix(entry[0])):
            digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest()


class _UpdatedWeights(Checkpoint):
    """Reads a tensor from the updates if they have it, and otherwise from the checkpoint."""

    def __init__(self, source: WeightSource, base: Checkpoint | None) -> None:
        super().__init__()
        self._entries = {name: source.tied_aliases.get(name, name) for name in source.shapes}
        self._replaced = source.replaced
        self._base = base or MemoryWeights({})

    def _load(self, name: str) -> torch.Tensor:
        stored_name = self._entries[name]
        return self._replaced[stored_name] if stored_name in self._replaced else self._base.stored(stored_name)

    def quantized(self, name: str) -> QuantizedMatrix | None:
        stored_name = self._entries[name]
        return None if stored_name in self._replaced else self._base.quantized(stored_name)


def _comparable_fields(spec: DecoderSpec) -> Iterator[tuple[str, object]]:
    """Yields names and values. The numbers of layers and of modules come before the modules' own fields."""
    yield "num_layers", spec.num_layers
    rope_parameters = spec.rope_config and spec.rope_config.rope_parameters
    yield from (vars(spec) | {"rope_config": rope_parameters, "layers": None}).items()
    for layer in spec.layers:
        yield "kind of layer", [type(block.module).__name__ for block in layer]
        for block in layer:
            yield from (vars(block) | {"module": None} | vars(block.module)).items()
