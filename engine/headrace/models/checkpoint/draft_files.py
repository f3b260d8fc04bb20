"""Finds the files that the option `draft_model` names, and tells what they hold. This module imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.api.layer_configs import LoadConfig, SpeculativeConfig
from headrace.base.errors import StartupError
from headrace.models.checkpoint.files import (
    checkpoint_files,
    find_checkpoint,
    find_small_files,
    read_json,
    with_weights,
)

_MEDUSA_FILES = ["medusa_lm_head.safetensors", "model.safetensors"]


def is_eagle3(raw_config: Mapping[str, Any]) -> bool:
    """The heads of EAGLE-3's authors name Llama's architecture, and differ from Llama only in `draft_vocab_size`."""
    names = f"{raw_config.get('architectures')} {raw_config.get('speculators_model_type')}"
    return "eagle3" in names.lower() or "draft_vocab_size" in raw_config


def method_of(draft_model: str, config: SpeculativeConfig) -> str:
    """Returns the value of `speculation` that uses these files."""
    if config.speculation != "auto":
        return config.speculation
    if config.medusa_choices or (Path(draft_model).expanduser() / _MEDUSA_FILES[0]).exists():
        return "medusa"
    raw_config = read_json(find_small_files(draft_model) / "config.json")
    if is_eagle3(raw_config):
        return "eagle3"
    return "medusa" if "medusa_num_heads" in raw_config or raw_config.get("model_type") == "medusa" else "draft"


def find_eagle3(name: str, allow_pickle: bool) -> Path:
    """Returns the folder with the head's config and weights."""
    folder = find_small_files(name)
    if not is_eagle3(read_json(folder / "config.json")):
        raise StartupError(f"{name} is no EAGLE-3 head, since its config.json has no draft_vocab_size")
    return with_weights(name, folder, allow_pickle)


def find_medusa_heads(model: str) -> Path:
    """Returns the file with Medusa's heads."""
    folder = Path(model).expanduser()
    if not folder.is_dir() and not model.startswith(("/", ".", "~")):
        from headrace.models.checkpoint.hub import download_matching

        folder = download_matching(model, None, _MEDUSA_FILES, quiet=False)
    for name in _MEDUSA_FILES:
        if (folder / name).exists():
            return folder / name
    raise StartupError(f"{model} has no {_MEDUSA_FILES[0]}; Medusa's heads must be in safetensors")


def draft_files(config: SpeculativeConfig, load: LoadConfig) -> list[Path]:
    if not config.draft_model:
        return []
    match method_of(config.draft_model, config):
        case "medusa":
            return [find_medusa_heads(config.draft_model)]
        case "eagle3":
            return checkpoint_files(find_eagle3(config.draft_model, load.allow_pickle), False)
        case "draft":
            folder = find_checkpoint(config.draft_model, None, load.trust_remote_code, load.allow_pickle)
            return checkpoint_files(folder, load.trust_remote_code)
    return []
