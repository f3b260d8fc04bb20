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
    """A `tritonserver` binary, and what it needs to run the Python backend."""

    binary: Path
    backend_files: Mapping[str, Path]
    """What goes into a backend directory beside Headrace's backend, by its path there."""
    search_paths: Mapping[str, list[Path]] = field(default_factory=dict)
    """By environment variable, the folders that go before those that it has."""
    variables: Mapping[str, str] = field(default_factory=dict)

    def add_backends(self, layout: Layout) -> None:
        for relative_path, source in self.backend_files.items():
            target = layout.backends / relative_path
            target.parent.mkdir(parents=True, exist_ok=True)
            # A file is not overwritten, since a running server may have it mapped.
            if target.is_symlink() or target.is_file():
                target.unlink()
            if source.is_file():
                shutil.copy(source, target)  # Triton refuses a library whose link leads out of its folder.
            elif not target.exists():
                target.symlink_to(source)

    def command(self, layout: Layout) -> list[str]:
        return [str(self.binary), f"--model-repository={layout.models}", f"--backend-directory={layout.backends}"]

    def environment(self) -> dict[str, str]:
        """Returns the variables that differ from this process's."""
        environment = {}
        for name, folders in self.search_paths.items():
            entries = [str(folder) for folder in folders]
            if inherited := os.environ.get(name):
                entries.append(inherited)
            environment[name] = os.pathsep.join(entries)
        return environment | dict(self.variables)


def find_installation() -> Installation:
    binary = shutil.which("tritonserver") or shutil.which("tritonserver", path=_CONTAINER_BINARIES)
    if binary:
        return _system_installation(Path(binary).resolve())
    return _embedded_installation()


def _python_first() -> dict[str, list[Path]]:
    # The Python backend takes its packages from the first python3 on the path.
    return {"PATH": [Path(sys.executable).parent]}


def _system_installation(binary: Path) -> Installation:
    backends = binary.parent.parent / "backends"
    if not (backends / "python").is_dir():
        raise StartupError(f"{binary} has no Python backend in {backends}; add it, or take that server off PATH")
    others = {backend.name: backend for backend in backends.iterdir() if backend.name != "headrace"}
    return Installation(binary, others, _python_first())


def _embedded_installation() -> Installation:
    try:
        packages = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    except importlib.metadata.PackageNotFoundError:
        raise StartupError(
            "there is no tritonserver on PATH; install Headrace with its `server` extra, or use NVIDIA's container"
        ) from None
    numpy_version = importlib.metadata.version("numpy")
    if int(numpy_version.split(".")[0]) >= 2:
        raise StartupError(f"the embedded tritonserver aborts under numpy {numpy_version}; run `pip install 'numpy<2'`")

    root = packages / "pytriton" / "tritonserver"
    version = sysconfig.get_python_version()
    files = {
        f"python/{name}": root / "backends/python" / name
        for name in ("libtriton_python.so", "triton_python_backend_utils.py")
    }
    files[f"python/{_STUB}"] = root / "python_backend_stubs" / version / _STUB
    libraries = [packages / "nvidia_pytriton.libs", _libpython_folder(version)]
    variables = {"PYTHONHOME": sys.base_prefix}
    return Installation(root / "bin/tritonserver", files, _python_first() | {"LD_LIBRARY_PATH": libraries}, variables)


def _libpython_folder(version: str) -> Path:
    name = f"libpython{version}.so.1.0"
    libdir = Path(sysconfig.get_config_var("LIBDIR"))
    for folder in (libdir, libdir / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")):
        if (folder / name).exists():
            return folder
    raise StartupError(
        f"the embedded tritonserver needs {name}, which this Python lacks; install the package libpython{version}, "
        "or use a Python built with --enable-shared"
    )
