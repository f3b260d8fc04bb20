"""Writes what a Triton needs to serve a model: a model repository and a backend directory."""

import re
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import StartupError
from headrace_triton.dialects.native import NATIVE
from headrace_triton.model_config import BACKEND, Deployment, write_config

_BACKEND_SOURCE = '''"""What Triton loads for `backend: "headrace"`. The rest is in the installed package."""

from headrace_triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def models(self) -> Path:
        return self.root / "model_repository"

    @property
    def backends(self) -> Path:
        return self.root / "backends"


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", name):
        raise StartupError(
            f"the name {name!r} cannot be a folder and part of a URL; use letters, digits, '_', '-' and '.'"
        )


def write_repository(layout: Layout, name: str, deployment: Deployment, overwrite: bool = False) -> None:
    """Leaves other models in the repository alone."""
    check_name(name)
    config_path, config = layout.models / name / "config.pbtxt", write_config(name, NATIVE, deployment)
    if not overwrite and config_path.exists() and config_path.read_bytes() != config.encode():
        raise StartupError(f"{config_path} exists and differs; add --force to replace it")
    files = {
        config_path: config,
        # Triton needs a version's folder, and git keeps no empty one.
        layout.models / name / "1" / ".keep": "",
        layout.backends / BACKEND / "model.py": _BACKEND_SOURCE,
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
