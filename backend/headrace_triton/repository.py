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
NVIDIAS_BACKENDS = ("tensorrtllm", "vllm")
GROUPS = ("native", "tensorrt_llm", "vllm")
"""What `--dialects` chooses from."""

_BACKEND_SOURCE = '''"""What Triton loads for `backend: "headrace"`. The rest is in the installed package."""

from headrace_triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class Layout:
    models: Path
    backends: Path

    @classmethod
    def under(cls, root: Path) -> "Layout":
        return cls(root / "model_repository", root / "backends")


@dataclass(frozen=True)
class Offer:
    """Which Triton models stand before an engine."""

    name: str = BACKEND
    groups: Collection[str] = GROUPS
    decoupled: bool = True
    """Of TensorRT-LLM's models."""
    replace_backends: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", self.name):
            raise StartupError(
                f"the name {self.name!r} cannot be a folder and part of a URL; use letters, digits, '_', '-' and '.'"
            )

    def configs(self, deployment: Deployment) -> dict[str, str]:
        parameters = {"model": deployment.model} | deployment.config.changed()

        def config(name: str, dialect: str, decoupled: bool, backend: str = BACKEND, **own: object) -> dict[str, str]:
            return {name: model_config(name, backend, DIALECTS[dialect], decoupled, parameters | own)}

        configs: dict[str, str] = {}
        if "tensorrt_llm" in self.groups:
            for name in ("preprocessing", "tensorrt_llm", "postprocessing", "tensorrt_llm_bls"):
                configs |= config(name, name, self.decoupled and name.startswith("tensorrt"))
            configs["ensemble"] = ensemble_config()
        if "vllm" in self.groups:
            # Triton's OpenAI frontend chooses its request format by the backend's name.
            backend = "vllm" if self.replace_backends else BACKEND
            configs |= config("vllm_model", "vllm", True, backend, REPORT_CUSTOM_METRICS=True)
        if "native" in self.groups:
            if self.name in configs:
                raise StartupError(f"the name {self.name!r} belongs to another dialect; leave that out of --dialects")
            configs |= config(self.name, "native", True) | config(f"{self.name}_unary", "native", False)
        if deployment.config.enable_control:
            configs |= config(f"{self.name}_control", "control", False)
        return configs


def is_repository(folder: Path) -> bool:
    return not (folder / "config.json").exists() and any(folder.glob("*/config.pbtxt"))


def write_models(models: Path, configs: dict[str, str], overwrite: bool = False) -> None:
    """Leaves other models in the repository alone."""
    paths = {models / name / "config.pbtxt": config for name, config in configs.items()}
    for path, config in paths.items():
        if not overwrite and path.exists() and path.read_bytes() != config.encode():
            raise StartupError(f"{path} exists and differs; add --force to replace it")
    for path, config in paths.items():
        _write(path, config)
        _write(path.parent / "1" / ".keep", "")  # Triton needs a version's folder, and git keeps no empty one


def write_backends(backends: Path, replace: bool) -> None:
    for name in (BACKEND, *NVIDIAS_BACKENDS * replace):
        if (backends / name).is_symlink():  # to the machine's own backend, which must stay as it is
            (backends / name).unlink()
        _write(backends / name / "model.py", _BACKEND_SOURCE)


def _write(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
