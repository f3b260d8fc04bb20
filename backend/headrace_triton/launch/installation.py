"""Finds a `tritonserver`: the machine's own, or the one that `headrace[server]` installs."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from headrace.base.errors import StartupError
from headrace_triton.repository import Layout

_CONTAINER_BINARIES = "/opt/tritonserver/bin"
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class Installation:
    binary: Path
    backend_files: Mapping[str, Path]
    """What goes into a backend directory beside ours, by its place there."""
    search_paths: Mapping[str, list[Path]] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)

    def add_backends(self, layout: Layout) -> None:
        for place, source in self.backend_files.items():
            target = layout.backends / place
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_symlink() or target.is_file():
                target.unlink()  # rather than overwrite, since a running server may have it mapped
            if source.is_file():
                shutil.copy(source, target)  # Triton refuses a library whose link leads out of its folder
            elif not target.exists():
                target.symlink_to(source)

    def command(self, layout: Layout) -> list[str]:
        return [str(self.binary), f"--model-repository={layout.models}", f"--backend-directory={layout.backends}"]

    def environment(self) -> dict[str, str]:
        """The variables that differ from this process's."""
        paths = {name: [*map(str, first), os.environ.get(name)] for name, first in self.search_paths.items()}
        return {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()} | dict(self.variables)


def find_installation() -> Installation:
    if own := shutil.which("tritonserver") or shutil.which("tritonserver", path=_CONTAINER_BINARIES):
        return _own(Path(own).resolve())
    return _embedded()


def _python_first() -> dict[str, list[Path]]:
    # The Python backend takes its packages from the first python3 on the path.
    return {"PATH": [Path(sys.executable).parent]}


def _own(binary: Path) -> Installation:
    backends = binary.parent.parent / "backends"
    if not (backends / "python").is_dir():
        raise StartupError(f"{binary} has no Python backend in {backends}; add it, or take that server off PATH")
    others = {backend.name: backend for backend in backends.iterdir() if backend.name != "headrace"}
    return Installation(binary, others, _python_first())


def _embedded() -> Installation:
    try:
        packages = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    except importlib.metadata.PackageNotFoundError:
        raise StartupError(
            "there is no tritonserver on PATH; install Headrace with its `server` extra, or use NVIDIA's container"
        ) from None
    numpy = importlib.metadata.version("numpy")
    if int(numpy.split(".")[0]) >= 2:
        raise StartupError(f"the embedded tritonserver aborts under numpy {numpy}; run `pip install 'numpy<2'`")

    root, version = packages / "pytriton" / "tritonserver", sysconfig.get_python_version()
    files = {
        f"python/{name}": root / "backends/python" / name
        for name in ("libtriton_python.so", "triton_python_backend_utils.py")
    }
    files[f"python/{_STUB}"] = root / "python_backend_stubs" / version / _STUB
    libraries = [packages / "nvidia_pytriton.libs", _libpython_folder(version)]
    variables = {"PYTHONHOME": sys.base_prefix}
    return Installation(root / "bin/tritonserver", files, _python_first() | {"LD_LIBRARY_PATH": libraries}, variables)


def _libpython_folder(version: str) -> Path:
    name, recorded = f"libpython{version}.so.1.0", Path(sysconfig.get_config_var("LIBDIR"))
    for folder in (recorded, recorded / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")):
        if (folder / name).exists():
            return folder
    raise StartupError(
        f"the embedded tritonserver needs {name}, which this Python lacks; install the package libpython{version}, "
        "or use a Python built with --enable-shared"
    )
