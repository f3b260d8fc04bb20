"""Sources of weights."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from headrace.errors import StartupError, first_line

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor: ...

    def close(self) -> None: ...


class SafetensorsWeights:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {first_line(error)}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}, which its config.json calls for")
        stored = self._files[name].get_slice(name).get_dtype()
        if stored not in _DTYPES:
            raise StartupError(f"the tensor {name} is stored as {stored}; only {', '.join(_DTYPES)} are supported")
        return _DTYPES[stored]

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self.dtype(name)
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor

    def close(self) -> None:
        """Unmaps the files, so that only the kernels' copy stays resident."""
        self._files.clear()


class DigestedWeights:
    """Hashes what is read, since two fine-tunes of one model differ in nothing else."""

    def __init__(self, source: Weights) -> None:
        self._source = source
        self._digests: set[bytes] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self._source.read(name, shape)
        digest = hashlib.sha256(f"{name} {tensor.dtype} {list(shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        self._digests.add(digest.digest())
        return tensor

    def close(self) -> None:
        self._source.close()

    def digest(self) -> str:
        return hashlib.sha256(b"".join(sorted(self._digests))).hexdigest()
