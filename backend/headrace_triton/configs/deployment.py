"""What decides which engine a Triton model attaches to."""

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
    model: str
    config: ExecutorConfig

    @classmethod
    def of(cls, values: Mapping[str, Any], *folders: Path) -> Self:
        """A value that names something in one of `folders` becomes its absolute path."""
        located = dict(values)
        for name in ("model", "tokenizer", "chat_template", "draft_model"):
            if values.get(name):
                located[name] = _located(values[name], folders)
        if adapters := ExecutorConfig.check_all({"lora": values.get("lora")}).get("lora"):
            located["lora"] = {name: _located(path, folders) for name, path in adapters.items()}
        if values.get("storage") and not is_url(storage := os.path.expanduser(str(values["storage"]))):
            located["storage"] = os.path.abspath(storage)  # it need not exist yet
        for name in ("request_dump_folder", "crash_dump_folder"):
            located[name] = values.get(name) and _absolute(values[name])
        for name in ("control_folders", "lora_folders"):
            checked = ExecutorConfig.check_all({name: values.get(name)})
            located[name] = [*map(_absolute, checked.get(name, ()))]
        return cls(str(located.pop("model")), ExecutorConfig.from_mapping(located))


def _located(value: Any, folders: Sequence[Path]) -> Any:
    found = next(filter(os.path.exists, (folder / os.path.expanduser(str(value)) for folder in folders)), None)
    return os.path.abspath(found) if found else value


def _absolute(path: object) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))
