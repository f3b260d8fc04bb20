"""The files that an engine reads as it starts. Frontends share an engine only while none of them has changed."""

import os
from importlib.machinery import PathFinder
from pathlib import Path

from headrace.api.config import ExecutorConfig
from headrace.models.checkpoint.draft_files import draft_files
from headrace.models.checkpoint.files import (
    checkpoint_files,
    find_small_files,
    tokenizer_files,
)


def files_read(checkpoint: Path, config: ExecutorConfig) -> list[Path]:
    """Lists the files. Those of adapters are left out, since a running engine reads them again when they change."""
    paths = checkpoint_files(checkpoint, config.trust_remote_code)
    if config.tokenizer:
        paths += tokenizer_files(find_small_files(config.tokenizer), config.trust_remote_code)
    if config.chat_template:
        template = os.path.expanduser(config.chat_template)
        if os.path.isfile(template):
            paths.append(Path(template))
    paths += draft_files(config.speculative_config, config.load_config)
    for processor in (config.logits_processors or "").split(","):
        # Each entry has the form name=module:attribute.
        module = processor.partition("=")[2].partition(":")[0]
        paths += _source_files(module.strip())
    return paths


def defining_files(checkpoint: Path, config: ExecutorConfig) -> list[Path]:
    """Lists the files that decide what a checkpoint's weights compute: its configs, its code and its embedding head."""
    paths = checkpoint_files(checkpoint, config.trust_remote_code)
    head = [path for path in paths if path.parent.name.endswith(("_Dense", "_LayerNorm")) and path.parent != checkpoint]
    return sorted({*head, *(path for path in paths if path.name == "config.json" or path.suffix == ".py")})


def adapter_files(folder: Path) -> list[Path]:
    """Lists the files that an adapter may be read from, in PEFT's layout or in that of NVIDIA's converter."""
    peft_names = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
    return [folder / name for name in (*peft_names, "model.lora_weights.npy", "model.lora_config.npy")]


def _source_files(module: str) -> list[Path]:
    """Lists the files of a module and of its packages. Nothing is imported, since the module may import torch."""
    paths = []
    search_path = None
    for name in filter(None, module.split(".")):
        spec = PathFinder.find_spec(name, search_path)
        if spec is None:
            break
        if spec.origin:
            paths.append(Path(spec.origin))
        search_path = list(spec.submodule_search_locations or ())
    return paths
