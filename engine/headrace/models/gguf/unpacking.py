"""Writes the folder that stands for a GGUF model. Run as a program, it takes that folder and the model's files."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import msgspec

from headrace.base.errors import StartupError, first_line
from headrace.models.gguf.architectures import Architecture, architecture_of
from headrace.models.gguf.index import Entry, FileHeader, Index
from headrace.models.gguf.locating import GGUF_INDEX
from headrace.models.gguf.vocabulary import generation_config, write_tokenizer

_ROPE_FACTORS = "rope_freqs.weight"


def unpack(folder: Path, parts: Sequence[Path]) -> None:
    readers = {f"model-{number}.gguf": _open(part) for number, part in enumerate(parts, start=1)}
    first = next(iter(readers.values()))
    metadata = {key: field.contents() for key, field in first.fields.items()}
    tensors = {tensor.name: (file, tensor) for file, reader in readers.items() for tensor in reader.tensors}
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise StartupError(f"it is one of {metadata.get('split.count')} files, which must keep their numbered names")
    rope_factors = tensors.pop(_ROPE_FACTORS)[1].data.tolist() if _ROPE_FACTORS in tensors else None
    shapes = {name: _shape_of(tensor) for name, (_, tensor) in tensors.items()}
    architecture = architecture_of(metadata, shapes, rope_factors)

    generation = generation_config(metadata)
    token_ids = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    headers = {}
    for (file, reader), part in zip(readers.items(), parts, strict=True):
        (folder / file).symlink_to(part)
        headers[file] = FileHeader.of(part, int(reader.data_offset))
    # The folder is still empty but for the links, so transformers finds no other tokenizer's files beside the model.
    index = Index({}, {}, headers, write_tokenizer(folder / next(iter(readers)), metadata))
    (folder / "config.json").write_text(json.dumps(architecture.config | token_ids, indent=1))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=1))
    for file, tensor in tensors.values():
        for name, entry in _entries_of(tensor, architecture):
            index.weight_map[name] = file
            index.entries[name] = entry
    (folder / GGUF_INDEX).write_bytes(msgspec.json.encode(index))


def _open(path: Path) -> Any:
    try:
        reader = gguf.GGUFReader(path)
    except OSError as error:
        raise StartupError(f"{path.name}: {error.strerror}") from None
    except Exception as error:  # The reader fails in many ways when it runs off a file's end.
        raise StartupError(f"{path.name} is truncated, damaged, or no GGUF file ({first_line(error)})") from None
    if reader.byte_order != "I":
        raise StartupError(f"{path.name} has the byte order of another processor")
    return reader


def _shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(reversed(tensor.shape.tolist()))


def _entries_of(tensor: Any, architecture: Architecture) -> Iterator[tuple[str, Entry]]:
    """A stack of experts gives an entry for each expert, and a merged tensor one for each of its parts."""
    shape = _shape_of(tensor)
    num_experts, (num_outputs, *inputs) = (shape[0], shape[1:]) if "_exps." in tensor.name else (1, shape)
    row_bytes = int(tensor.n_bytes) // (num_experts * num_outputs)
    for part, rows in architecture.parts_of(tensor.name, num_outputs).items():
        if named := architecture.transformers_name(part):
            _check_type(tensor)
            name, restoring = named
            for expert in range(num_experts):
                offset = int(tensor.data_offset) + (expert * num_outputs + rows.start) * row_bytes
                entry = Entry(offset, len(rows) * row_bytes, int(tensor.tensor_type), (len(rows), *inputs), restoring)
                yield name.format(expert), entry


def _check_type(tensor: Any) -> None:
    try:
        gguf.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:1], tensor.tensor_type)
    except NotImplementedError:
        kind = tensor.tensor_type.name
        raise StartupError(f"the tensor {tensor.name} has the type {kind}, which is not supported") from None


if __name__ == "__main__":
    try:
        unpack(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
    except StartupError as failure:
        sys.exit(str(failure))
