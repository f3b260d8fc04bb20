"""Finds a checkpoint's files, on disk or on the Hugging Face hub. No torch."""

import contextlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.config import ExecutorConfig
from headrace.errors import StartupError, first_line
from headrace.models.support import check_supported

logger = logging.getLogger(__name__)

_INDEX, _PICKLE_INDEX = "model.safetensors.index.json", "pytorch_model.bin.index.json"
_HEADS = ["medusa_lm_head.safetensors", "model.safetensors"]
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_SMALL_FILES = [
    *_VOCABULARY_FILES,
    *("config.json", "generation_config.json", _INDEX, "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "merges.txt", "chat_template.jinja", "chat_template.json", "spiece.model", _PICKLE_INDEX),
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "*_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, a BOM and UTF-16 are detected
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path, pickled: bool = False) -> list[Path]:
    single = folder / ("pytorch_model.bin" if pickled else "model.safetensors")
    index = folder / (_PICKLE_INDEX if pickled else _INDEX)
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def stamp_of(paths: Iterable[Path]) -> object:
    """Changes when one of the files does."""
    stamp = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamp.append((path.name, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamp


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return any(folder.glob("chat_template.j*")) or (config.exists() and bool(read_json(config).get("chat_template")))


def find_checkpoint(model: str, revision: str | None = None, trust: ExecutorConfig | None = None) -> Path:
    """A folder with a supported model's files. Weights are downloaded only once the config has passed."""
    trust = trust or ExecutorConfig()
    folder = find_supported_config(model, revision, with_code=trust.trust_remote_code)

    def fetch(names: list[str]) -> None:
        if not _local(model).is_dir():
            from headrace.models.hub import download_if_present

            logger.info("downloading %s", model)
            # The snapshot's name is its commit, which keeps weights and config together if the branch moves.
            download_if_present(model, folder.name, names)

    def absent(pickled: bool) -> list[str]:
        return [path.name for path in weight_files(folder, pickled) if not path.exists()]

    for pickled in (False, True)[: 1 + trust.allow_pickle]:
        if absent(pickled):
            fetch(absent(pickled))
        if not absent(pickled):
            return folder
    raise StartupError(
        f"{model} has no {absent(False)[0]}; weights must be in safetensors unless allow_pickle is set, "
        "and downloaded if offline"
    )


def find_supported_config(model: str, revision: str | None = None, with_code: bool = False) -> Path:
    """A folder with a supported model's files, perhaps without the weights."""
    folder = find_small_files(model, revision, with_code)
    if not (folder / "config.json").exists():
        raise StartupError(f"{model} has no config.json, so it is not a Hugging Face checkpoint")
    check_supported(read_json(folder / "config.json"))
    return folder


def find_small_files(model: str, revision: str | None = None, with_code: bool = False) -> Path:
    """A folder with the configs and the tokenizer."""
    if _local(model).is_dir():
        if revision:
            raise StartupError(f"revision {revision!r} applies to hub models, and {model} is a folder")
        return _local(model).resolve()
    if model.startswith(("/", ".", "~")):
        raise StartupError(f"there is no folder {model}")
    from headrace.models.hub import download_matching

    return download_matching(model, revision, [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES)


def find_heads(model: str) -> Path:
    """The file with Medusa's heads."""
    folder = _local(model)
    if not folder.is_dir() and not model.startswith(("/", ".", "~")):
        from headrace.models.hub import download_matching

        folder = download_matching(model, None, _HEADS, quiet=False)
    for name in _HEADS:
        if (folder / name).exists():
            return folder / name
    raise StartupError(f"{model} has no {_HEADS[0]}; Medusa's heads must be in safetensors")


def _local(model: str) -> Path:
    return Path(model).expanduser()
