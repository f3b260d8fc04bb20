"""Writes what a Triton needs to serve a model: a model repository and a backend directory."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headrace.base.errors import StartupError
from headrace_triton.configs.deployment import Deployment
from headrace_triton.configs.writing import ensemble_config, model_config, names_model
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.text_files import read_text_file

BACKEND = "headrace"
_NVIDIA_BACKENDS = ("tensorrtllm", "vllm")
DIALECT_GROUPS = ("native", "tensorrt_llm", "vllm")
"""The values of `--dialects`. Each stands for all Triton models of one interface."""

_BACKEND_SOURCE = '''"""What Triton loads for `backend: "headrace"`. The rest is in the installed package."""

from headrace_triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class Layout:
    """The paths of a model repository and of a backend directory."""

    models: Path
    backends: Path

    @classmethod
    def under(cls, root: Path) -> "Layout":
        return cls(root / "model_repository", root / "backends")


@dataclass(frozen=True)
class ServedModels:
    """Says which Triton models stand before an engine."""

    name: str = BACKEND
    dialect_groups: Collection[str] = DIALECT_GROUPS
    decoupled: bool = True
    """Whether the TensorRT-LLM models stream."""
    replace_backends: bool = False
    """Whether Headrace is installed under the names of NVIDIA's backends too."""
    served_names: Sequence[str] = ()
    """The names by which the OpenAI gateway serves the model."""
    prefix: str = ""
    """The prefix of the Triton models' names in all dialects but the native one. The rest of each name is fixed."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", self.name):
            raise StartupError(
                f"the name {self.name!r} cannot be a folder and part of a URL; use letters, digits, '_', '-' and '.'"
            )

    def configs(self, deployment: Deployment) -> dict[str, str]:
        """Returns the text of each model's `config.pbtxt`, by the model's name."""
        parameters = {"model": deployment.model} | deployment.config.changed()
        configs: dict[str, str] = {}

        prefix = self.prefix

        def add(name: str, dialect: str, decoupled: bool, backend: str = BACKEND, **settings: object) -> None:
            configs[name] = model_config(name, backend, DIALECTS[dialect], decoupled, parameters | settings)

        if "tensorrt_llm" in self.dialect_groups:
            add(f"{prefix}preprocessing", "preprocessing", decoupled=False)
            add(f"{prefix}tensorrt_llm", "tensorrt_llm", self.decoupled)
            add(f"{prefix}postprocessing", "postprocessing", decoupled=False)
            add(f"{prefix}tensorrt_llm_bls", "tensorrt_llm_bls", self.decoupled)
            configs[f"{prefix}ensemble"] = ensemble_config(prefix)
        if "vllm" in self.dialect_groups:
            # Triton's OpenAI frontend chooses its request format by the backend's name.
            backend = "vllm" if self.replace_backends else BACKEND
            add(f"{prefix}vllm_model", "vllm", True, backend, REPORT_CUSTOM_METRICS=True)
        if "native" in self.dialect_groups:
            if self.name in configs:
                raise StartupError(f"the name {self.name!r} belongs to another dialect; leave that out of --dialects")
            names: dict[str, Any] = {"served_model_name": list(self.served_names)} if self.served_names else {}
            add(self.name, "native", True, **names)
            add(f"{self.name}_unary", "native", False, **names)
        if deployment.config.enable_control:
            add(f"{self.name}_control", "control", decoupled=False)
        return configs

    def beside_others(self, models: Path, deployment: Deployment, overwrite: bool) -> Self:
        """Returns names that keep the checkpoint's configs apart from those of others in the repository `models`.

        With `overwrite`, it takes others' names, unless it has been given names of its own before.
        """
        name = self.name
        if name == BACKEND:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(deployment.model).name).lstrip(".-")[:150] or "model"
        apart = dataclasses.replace(self, name=name, prefix=f"{name}_")
        added = apart._owners(models, deployment, apart.configs(deployment).keys() - self.configs(deployment).keys())
        taken = self._owners(models, deployment, self.configs(deployment))
        if not any(added) and (overwrite or all(taken)):
            return self
        if not overwrite and not all(apart._owners(models, deployment, apart.configs(deployment))):
            raise StartupError(f"the name {name!r} belongs to another checkpoint in {models}; choose one with --name")
        return apart

    def _owners(self, models: Path, deployment: Deployment, names: Collection[str]) -> list[bool]:
        """For each of these models that the repository has, says whether it serves the deployment's checkpoint."""
        paths = [models / name / "config.pbtxt" for name in names if name != f"{self.prefix}ensemble"]
        texts = [read_text_file(path, replace_errors=True) for path in paths if path.exists()]
        return [names_model(text, deployment.model) for text in texts]


def is_repository(folder: Path) -> bool:
    return not (folder / "config.json").exists() and any(folder.glob("*/config.pbtxt"))


def write_models(models: Path, configs: dict[str, str], overwrite: bool = False) -> None:
    """Writes each config into its model's folder, and leaves the repository's other models alone."""
    paths = {models / name / "config.pbtxt": config for name, config in configs.items()}
    for path, config in paths.items():
        if not overwrite and path.exists() and path.read_bytes() != config.encode():
            raise StartupError(f"{path} exists and differs; add --force to replace it")
    for path, config in paths.items():
        _write(path, config)
        _write(path.parent / "1" / ".keep", "")  # Triton needs a version's folder, and git keeps no empty one.


def write_backends(backends: Path, replace: bool) -> None:
    """With `replace`, Headrace is installed under the names of NVIDIA's backends too."""
    names = [BACKEND, *_NVIDIA_BACKENDS] if replace else [BACKEND]
    for name in names:
        # A link leads to the machine's own backend, which must stay as it is.
        if (backends / name).is_symlink():
            (backends / name).unlink()
        _write(backends / name / "model.py", _BACKEND_SOURCE)


def _write(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
