"""Where an engine's weights can be read again: its checkpoint, under the tensors that have replaced some."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from headrace.base.errors import RequestError, StartupError
from headrace.base.option_types import show, unknown_name
from headrace.models.checkpoint.weights import Checkpoint, DigestedWeights, MemoryWeights
from headrace.models.families.spec import DecoderSpec
from headrace.models.loading import Model


@dataclass(frozen=True)
class WeightSource:
    model: Model
    shapes: Mapping[str, tuple[int, ...]]
    """Of all that loading read."""
    twins: Mapping[str, str]
    """Tied tables that the checkpoint holds again, and the first of each."""
    fixed_because: str | None = None
    known_digest: str | None = None
    replaced: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @functools.cached_property
    def _own_names(self) -> dict[str, str]:
        """A trainer's names may have another prefix, and name a tied table several times."""
        spec, names = self.model.spec, {self._bare(name): self.twins.get(name, name) for name in self.shapes}
        tables = [f"{name}.weight" for name in (*spec.names.embedding, *spec.names.head)]
        table = next((names[name] for name in tables if name in names), None)
        return dict.fromkeys(tables, table) | names if table and spec.tied_embeddings else names

    def _bare(self, name: str) -> str:
        return min((name.removeprefix(prefix) for prefix in self.model.spec.names.prefixes), key=len)

    def _own_name(self, name: str) -> str:
        if self._bare(name) not in self._own_names:
            raise RequestError(unknown_name("weight", name, list(self.shapes)[:1000]))
        return self._own_names[self._bare(name)]

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        """Returns the checkpoint's name for it."""
        if self.fixed_because:
            raise RequestError(f"the weights cannot be replaced, since {self.fixed_because}")
        if self.shapes[own := self._own_name(name)] != shape:
            raise RequestError(f"the weight {show(name)} has the shape {list(shape)}, not {list(self.shapes[own])}")
        return own

    def stage(self, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Checked copies in host memory."""
        given, staged, largest = MemoryWeights(tensors), dict[str, torch.Tensor](), torch.finfo(self.model.dtype).max
        for name in given:
            own = self.check(str(name), shape := tuple(given.stored(name).shape))
            tensor = given.read(name, shape).clone(memory_format=torch.contiguous_format)
            if not all(abs(float(bound)) <= largest for bound in tensor.aminmax()):
                raise RequestError(f"the weight {show(name)} has values that are not finite in {self.model.dtype}")
            if staged.setdefault(own, tensor) is not tensor and not torch.equal(staged[own], tensor):
                raise RequestError(f"the weight {show(name)} is tied to {own}, but differs from it")
        if not staged:
            raise RequestError("the update has no tensors")
        return staged

    def stage_model(self, other: Model) -> dict[str, torch.Tensor]:
        ours, theirs, weights = _facts(self.model.spec), _facts(other.spec), other.weights
        for name in (name for name in ours if ours[name] != theirs[name]):
            raise RequestError(f"the checkpoint is of another model: its {name} is {show(theirs[name])}")
        assert isinstance(weights, Checkpoint)
        staged = self.stage({name: weights.stored(name) for name in weights if self._bare(name) in self._own_names})
        for name in sorted(self.shapes.keys() - self.twins.keys() - staged.keys()):
            raise RequestError(f"the checkpoint has no tensor {name}")
        return staged

    def updated(self, staged: Mapping[str, torch.Tensor]) -> Self:
        source = replace(self, known_digest=None, replaced={**self.replaced, **staged})
        source.check_restorable()
        return source

    def check_restorable(self) -> None:
        self.open()

    def open(self) -> Checkpoint:
        is_whole = self.shapes.keys() <= self.replaced.keys() | self.twins.keys()
        if is_whole:
            return _Layered(self, None)
        if self.model.reopen is None:
            raise StartupError(f"the weights cannot be read again, since {self.fixed_because}")
        return _Layered(self, self.model.reopen()) if self.replaced else self.model.reopen()

    def read(self, name: str) -> torch.Tensor:
        return self.open().stored(self._own_name(name))

    def tensors(self) -> dict[str, torch.Tensor]:
        weights = self.open()
        return {name: weights.stored(name) for name in sorted(self.shapes.keys() - self.twins.keys())}

    def digest(self) -> str:
        """What loading them for an engine with storage gives."""
        if self.known_digest:
            return self.known_digest
        digested = DigestedWeights(self.open())
        for name, shape in self.shapes.items():
            digested.read(name, shape)
        return digested.digest()

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors().items(), key=lambda entry: self._bare(entry[0])):
            digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest()


class _Layered(Checkpoint):
    def __init__(self, source: WeightSource, base: Checkpoint | None) -> None:
        super().__init__()
        self._entries = {name: source.twins.get(name, name) for name in source.shapes}
        self._replaced, self._base = source.replaced, base or MemoryWeights({})

    def _load(self, name: str) -> torch.Tensor:
        own = self._entries[name]
        return self._replaced[own] if own in self._replaced else self._base.stored(own)


def _facts(spec: DecoderSpec) -> dict[str, object]:
    return vars(spec) | {"rope_config": spec.rope_config and spec.rope_config.rope_parameters}
