"""Reads tensors by name, from safetensors files, from pickles or from memory."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from headrace.base.errors import StartupError, first_line
from headrace.base.messages import show
from headrace_kernels.formats import QuantizedMatrix

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_dtype(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise StartupError(f"the tensor {name} is stored as {tensor.dtype}, which config.json does not explain")


class Weights(Protocol):
    """What the weight loader reads from."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor: ...

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> QuantizedMatrix | None: ...

    def close(self) -> None: ...


class Checkpoint(ABC):
    """Weights whose names can be listed."""

    method: str | None = None
    """The value of the option `quantization` that names the format, if the weights are stored quantized."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    @abstractmethod
    def _load(self, name: str) -> torch.Tensor: ...

    def stored(self, name: str) -> torch.Tensor:
        """Returns a tensor of any type and shape. No kernel takes float64, so that is narrowed."""
        if name not in self._entries:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        tensor = self._load(name)
        return tensor.float() if tensor.dtype == torch.float64 else tensor

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Returns a floating-point tensor that must have this shape."""
        tensor = self.stored(name)
        check_dtype(name, tensor)
        if tensor.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor

    def quantized(self, name: str) -> QuantizedMatrix | None:
        """Returns the codes of a tensor that is stored quantized, and None for any other.

        A stack of the shape [experts, inputs, outputs] comes as one matrix, with the outputs of each expert in turn.
        """
        return None

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> QuantizedMatrix | None:
        """Does what `quantized` does, for a tensor that must have this shape."""
        matrix = self.quantized(name) if name in self._entries else None
        expected = (shape[0] * shape[2], shape[1]) if len(shape) == 3 else shape
        if matrix is not None and matrix.shape != expected:
            raise StartupError(
                f"the tensor {name} has shape {list(matrix.shape)}, but config.json implies {list(expected)}"
            )
        return matrix

    def close(self) -> None:
        """Unmaps the files, so that only the kernels' copy stays resident."""
        self._entries.clear()


class SafetensorsWeights(Checkpoint):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {first_line(error)}") from None
            self._entries |= dict.fromkeys(file.keys(), file)

    def _load(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._entries[name].get_tensor(name)
        return tensor


class MemoryWeights(Checkpoint):
    def __init__(self, tensors: Mapping[str, Any]) -> None:
        super().__init__()
        if not isinstance(tensors, Mapping):
            raise StartupError(f"weights must map names to tensors, not be {show(tensors)}")
        self._entries |= tensors

    def _load(self, name: str) -> torch.Tensor:
        try:
            return torch.as_tensor(self._entries[name]).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise StartupError(f"the weight {name} is no tensor with data: {first_line(error)}") from None


class RenamedWeights(Checkpoint):
    """Presents the tensors whose names start with one prefix under another."""

    def __init__(self, source: Checkpoint, stored_prefix: str, prefix: str) -> None:
        super().__init__()
        self._source = source
        for name in source:
            renamed = prefix + name.removeprefix(stored_prefix) if name.startswith(stored_prefix) else name
            self._entries[renamed] = name

    def _load(self, name: str) -> torch.Tensor:
        return self._source.stored(self._entries[name])

    def close(self) -> None:
        super().close()
        self._source.close()


def load_pickles(paths: Sequence[Path]) -> MemoryWeights:
    tensors: dict[str, Any] = {}
    for path in paths:
        try:
            tensors |= torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # The unpickler raises errors of many types.
            raise StartupError(f"cannot read {path}: {first_line(error)}") from None
    return MemoryWeights(tensors)


class DigestedWeights:
    """Records the weights that are read. It may hash them, since two fine-tunes differ in nothing else."""

    def __init__(self, source: Weights, hashes: bool = True) -> None:
        self._source = source
        self._hashes = hashes
        self._digests: set[bytes] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self._source.read(name, shape)
        self.shapes[name] = shape
        if self._hashes:
            digest = hashlib.sha256(f"{name} {tensor.dtype} {list(shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
            self._digests.add(digest.digest())
        return tensor

    def note(self, name: str, shape: tuple[int, ...]) -> None:
        """Records a weight that has no part in the digest."""
        self.shapes[name] = shape

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> QuantizedMatrix | None:
        matrix = self._source.read_quantized(name, shape)
        if matrix is not None:
            self.shapes[name] = shape
            if self._hashes:
                # The digest covers the weights that the codes stand for, however they are kept.
                self.read(name, shape)
        return matrix

    def close(self) -> None:
        self._source.close()

    def digest(self) -> str:
        return hashlib.sha256(b"".join(sorted(self._digests))).hexdigest()
