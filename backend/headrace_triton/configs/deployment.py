"""A checkpoint and the engine's options, which together decide which engine a Triton model attaches to."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headrace.api.config import LIBRARY_ONLY, ExecutorConfig
from headrace.integration import is_url

SERVED_OPTIONS = [option for option in ExecutorConfig.declared() if option.name not in LIBRARY_ONLY]
DEPLOYMENT_NAMES = ("model", *(option.name for option in SERVED_OPTIONS))


@dataclass(frozen=True)
class Deployment:
    """Triton models with equal deployments share an engine."""

    model: str
    config: ExecutorConfig

    @classmethod
    def of(cls, values: Mapping[str, Any], *folders: Path) -> Self:
        """A value that names something in one of `folders` becomes its absolute path."""
        resolved = dict(values)
        for name in ("model", "tokenizer", "chat_template", "draft_model"):
            if values.get(name):
                resolved[name] = _find_in(folders, values[name])
        if adapters := ExecutorConfig.check_all({"lora": values.get("lora")}).get("lora"):
            resolved["lora"] = {name: _find_in(folders, path) for name, path in adapters.items()}
        # The remaining paths need not exist yet, so they are not searched for.
        if values.get("storage") and not is_url(os.path.expanduser(str(values["storage"]))):
            resolved["storage"] = _absolute(values["storage"])
        for name in ("request_dump_folder", "crash_dump_folder"):
            if values.get(name):
                resolved[name] = _absolute(values[name])
        for name in ("control_folders", "lora_folders"):
            checked = ExecutorConfig.check_all({name: values.get(name)})
            resolved[name] = [_absolute(path) for path in checked.get(name, ())]
        model = str(resolved.pop("model"))
        return cls(model, ExecutorConfig.from_mapping(resolved))


def _find_in(folders: Sequence[Path], value: Any) -> Any:
    """Returns a value that is no path, such as a Hugging Face name, as it is."""
    for folder in folders:
        path = folder / os.path.expanduser(str(value))
        if os.path.exists(path):
            return os.path.abspath(path)
    return value


def _absolute(path: object) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))
