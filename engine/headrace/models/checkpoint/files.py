"""Finds a checkpoint's files, on disk or on the Hugging Face hub. This module imports no torch."""

import contextlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.base.errors import StartupError, first_line
from headrace.models.checkpoint.support import check_supported
from headrace.models.gguf.locating import GGUF_INDEX, find_gguf, names_gguf

logger = logging.getLogger(__name__)

_INDEX_ENDING = ".safetensors.index.json"
_INDEX = f"model{_INDEX_ENDING}"
_PICKLE_INDEX = "pytorch_model.bin.index.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "*.spm", "bpe.codes"),
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# These are all the files that are read besides weights and code. The list decides both what is downloaded, and which
# files start a new engine when they change.
_SMALL_FILES = [
    *_TOKENIZER_FILES,
    *_TEMPLATE_FILES,
    *("config.json", "config.[0-9]*.json", "generation_config.json", "adapter_config.json", _INDEX, _PICKLE_INDEX),
    *(GGUF_INDEX, "hf_quant_config.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *(f"*_{module}/config.json" for module in ("Pooling", "Normalize", "Dense", "LayerNorm")),
    *(f"*_{module}/config.json" for module in ("SpladePooling", "LogitScore")),
    *(f"*_{module}/model.safetensors" for module in ("Dense", "LayerNorm")),
]


def read_text(path: Path) -> str:
    """Reads a text file that a user may have saved. It must be UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path, pickled: bool = False) -> list[Path]:
    """Returns the paths that the weights should have, whether or not the files exist."""
    path = _weights_or_index(folder, pickled)
    if path.suffix != ".json" or not path.exists():
        return [path]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"{path} must have a weight_map from the names of tensors to the names of files")
    return [folder / name for name in sorted(set(shards.values()))]


def is_gguf(folder: Path) -> bool:
    """Whether the folder stands for a GGUF model."""
    return (folder / GGUF_INDEX).exists()


def has_safetensors(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def _weights_or_index(folder: Path, pickled: bool) -> Path:
    """Returns the file that transformers would open first."""
    if is_gguf(folder):
        return folder / GGUF_INDEX
    if named := read_json(folder / "config.json").get("transformers_weights"):
        path = Path(str(named))
        if path.is_absolute() or ".." in path.parts or not path.name.endswith((".safetensors", _INDEX_ENDING)):
            raise StartupError(f"transformers_weights must name safetensors or their index in {folder}, not {named!r}")
        return folder / path
    single = folder / ("pytorch_model.bin" if pickled else "model.safetensors")
    index = folder / (_PICKLE_INDEX if pickled else _INDEX)
    return index if index.exists() and not single.exists() else single


def stamp_of(paths: Iterable[Path]) -> object:
    """Returns a value that changes when one of the files does."""
    stamp = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamp.append((path.name, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamp


def checkpoint_files(folder: Path, with_code: bool) -> list[Path]:
    """Returns the files of a checkpoint's folder that an engine reads."""
    is_pickled = not has_safetensors(folder)
    weights = [_weights_or_index(folder, is_pickled), *weight_files(folder, is_pickled)]
    return list(dict.fromkeys(_matching(folder, _SMALL_FILES, with_code) + weights))


def tokenizer_files(folder: Path, with_code: bool) -> list[Path]:
    """Returns the files that an engine reads from a folder that only provides the tokenizer and its chat templates."""
    return _matching(folder, (*_TOKENIZER_FILES, *_TEMPLATE_FILES, "config.json"), with_code)


def have_same_tokenizer(first: Path, second: Path) -> bool:
    def contents(folder: Path) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in _matching(folder, _TOKENIZER_FILES, with_code=False)}

    return first.samefile(second) or contents(first) == contents(second)


def _matching(folder: Path, patterns: Iterable[str], with_code: bool) -> list[Path]:
    wanted = [*patterns, "*.py"] if with_code else patterns
    return sorted({path for pattern in wanted for path in folder.glob(pattern)})


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    has_file = bool(_matching(folder, _TEMPLATE_FILES, with_code=False))
    return has_file or (config.exists() and bool(read_json(config).get("chat_template")))


def find_checkpoint(
    model: str, revision: str | None = None, trust_remote_code: bool = False, allow_pickle: bool = False
) -> Path:
    """Returns a folder with a supported model's files. Weights are downloaded only once the config has passed."""
    return with_weights(model, find_supported_config(model, revision, with_code=trust_remote_code), allow_pickle)


def with_weights(model: str, folder: Path, allow_pickle: bool) -> Path:
    """Downloads the weights into the folder that has the model's config, unless they are there."""
    if _missing_weights(folder, pickled=False) and not (_as_path(model).is_dir() or is_gguf(folder)):
        _download_weights(model, folder, allow_pickle)
    missing = _missing_weights(folder, pickled=False)
    if missing and (not allow_pickle or _missing_weights(folder, pickled=True)):
        raise StartupError(f"{model} has no {missing[0]}; weights must be in safetensors unless allow_pickle is set")
    return folder


def _missing_weights(folder: Path, pickled: bool) -> list[str]:
    return [os.path.relpath(path, folder) for path in weight_files(folder, pickled) if not path.exists()]


def _download_weights(model: str, snapshot: Path, allow_pickle: bool) -> None:
    from headrace.models.checkpoint.hub import download_if_present, hub_answers

    if allow_pickle and not _missing_weights(snapshot, pickled=True) and not hub_answers(model):
        return  # The cached pickles serve, since the hub cannot say whether it has safetensors.
    logger.info("downloading %s", model)
    # The snapshot's name is its commit, which keeps weights and config together if the branch moves.
    if named_index := [name for name in _missing_weights(snapshot, pickled=False) if name.endswith(_INDEX_ENDING)]:
        download_if_present(model, snapshot.name, named_index)
    download_if_present(model, snapshot.name, _missing_weights(snapshot, pickled=False))
    if allow_pickle and _missing_weights(snapshot, pickled=False):
        download_if_present(model, snapshot.name, _missing_weights(snapshot, pickled=True))


def find_supported_config(model: str, revision: str | None = None, with_code: bool = False) -> Path:
    """Returns a folder with a supported model's files, perhaps without the weights."""
    folder = find_small_files(model, revision, with_code)
    if not (folder / "config.json").exists():
        raise StartupError(
            f"{model} has no config.json, so it is not a Hugging Face checkpoint; "
            "for GGUF, name the file, or the repository and the type, as in REPOSITORY:Q4_K_M"
        )
    check_supported(read_json(folder / "config.json"))
    return folder


def find_small_files(model: str, revision: str | None = None, with_code: bool = False) -> Path:
    """Returns a folder with the configs and the tokenizer."""
    if _as_path(model).is_dir():
        if revision:
            raise StartupError(f"revision {revision!r} applies to hub models, and {model} is a folder")
        return _as_path(model).resolve()
    if names_gguf(model):
        return find_gguf(model, revision)
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"there is no folder {model}")
    from headrace.models.checkpoint.hub import download_matching

    return download_matching(model, revision, [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES)


def _as_path(model: str) -> Path:
    return Path(model).expanduser()
