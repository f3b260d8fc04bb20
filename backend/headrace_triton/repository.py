"""Writes what a Triton needs to serve a model: a model repository and a backend directory."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from headrace.base.errors import StartupError
from headrace_triton.configs.deployment import Deployment
from headrace_triton.configs.writing import ensemble_config, model_config
from headrace_triton.dialects.catalog import DIALECTS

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

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", self.name):
            raise StartupError(
                f"the name {self.name!r} cannot be a folder and part of a URL; use letters, digits, '_', '-' and '.'"
            )

    def configs(self, deployment: Deployment) -> dict[str, str]:
        """Returns the text of each model's `config.pbtxt`, by the model's name."""
        parameters = {"model": deployment.model} | deployment.config.changed()
        configs: dict[str, str] = {}

        def add(name: str, dialect: str, decoupled: bool) -> None:
            configs[name] = model_config(name, BACKEND, DIALECTS[dialect], decoupled, parameters)

        if "tensorrt_llm" in self.dialect_groups:
            add("preprocessing", "preprocessing", decoupled=False)
            add("tensorrt_llm", "tensorrt_llm", self.decoupled)
            add("postprocessing", "postprocessing", decoupled=False)
            add("tensorrt_llm_bls", "tensorrt_llm_bls", self.decoupled)
            configs["ensemble"] = ensemble_config()
        if "vllm" in self.dialect_groups:
            # Triton's OpenAI frontend chooses its request format by the backend's name.
            backend = "vllm" if self.replace_backends else BACKEND
            vllm_parameters = parameters | {"REPORT_CUSTOM_METRICS": True}
            configs["vllm_model"] = model_config("vllm_model", backend, DIALECTS["vllm"], True, vllm_parameters)
        if "native" in self.dialect_groups:
            if self.name in configs:
                raise StartupError(f"the name {self.name!r} belongs to another dialect; leave that out of --dialects")
            add(self.name, "native", decoupled=True)
            add(f"{self.name}_unary", "native", decoupled=False)
        if deployment.config.enable_control:
            add(f"{self.name}_control", "control", decoupled=False)
        return configs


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
