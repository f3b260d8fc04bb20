"""The index that says where a GGUF model's tensors lie, by transformers' names. This module imports no torch."""

import hashlib
import os
from pathlib import Path
from typing import Literal, Self

import msgspec

from headrace.models.gguf.locating import GGUF_INDEX


class Swap(msgspec.Struct, frozen=True):
    """Reorders an axis from `start` on, by viewing it as [-1, first, second, inner] and swapping the middle two."""

    first: int
    second: int
    inner: int = 1
    start: int = 0


class Restoring(msgspec.Struct, frozen=True, omit_defaults=True):
    """Undoes what llama.cpp's converter did to a tensor."""

    outputs: Swap | None = None
    inputs: Swap | None = None
    function: Literal["less one", "log of negative"] | None = None
    added_axis: int | None = None


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    offset: int
    num_bytes: int
    ggml_type: int
    shape: tuple[int, ...]
    restoring: Restoring = Restoring()


class FileHeader(msgspec.Struct, frozen=True):
    """Tells whether a file is still the one that was indexed."""

    file_bytes: int
    header_bytes: int
    digest: str

    @classmethod
    def of(cls, path: Path, header_bytes: int) -> Self:
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(header_bytes)).hexdigest()
            return cls(os.fstat(file.fileno()).st_size, header_bytes, digest)


class Index(msgspec.Struct, frozen=True):
    weight_map: dict[str, str]
    """The name of each tensor's file, as in the index of a checkpoint in safetensors."""
    entries: dict[str, Entry]
    headers: dict[str, FileHeader]
    tokenizer_fault: str | None
    """Why the file's vocabulary could not be made into a tokenizer."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return msgspec.json.decode((folder / GGUF_INDEX).read_bytes(), type=cls)
