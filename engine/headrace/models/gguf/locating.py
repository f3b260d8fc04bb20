"""Finds the files of a GGUF model, and the folder in the cache that stands for them. This module imports no torch."""

import contextlib
import glob
import hashlib
import json
import logging
import re
import subprocess
import tempfile
from pathlib import Path

from headrace.base.errors import StartupError
from headrace.ipc.processes import module_command
from headrace_kernels.cache import cache_folder

logger = logging.getLogger(__name__)

GGUF_INDEX = "gguf.index.json"

_REPOSITORY = r"(?P<repository>\w[\w.-]*/[\w.-]+)"
_BY_TYPE = re.compile(_REPOSITORY + r":(?P<type>[\w-]+)")
_BY_FILE = re.compile(_REPOSITORY + r"[/:](?P<file>.+\.gguf)")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_ANY_PART = "-?????-of-?????"


def names_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") or bool(_BY_TYPE.fullmatch(model))


def find_gguf(model: str, revision: str | None) -> Path:
    """`model` is a file, or a repository on the hub with a type after a colon or with a file's name after a slash."""
    path = Path(model).expanduser()
    if path.is_file():
        if revision:
            raise StartupError(f"revision {revision!r} applies to hub models, and {model} is a file")
    elif match := _BY_FILE.fullmatch(model) or _BY_TYPE.fullmatch(model):
        path = _download(match, revision)
    else:
        raise StartupError(f"there is no file {model}")
    folder = _folder_for(_parts_of(path.absolute()))
    if fault := json.loads((folder / GGUF_INDEX).read_bytes())["tokenizer_fault"]:
        logger.warning(
            "the tokenizer in %s is not used, since %s; the option tokenizer can name another", path.name, fault
        )
    return folder


def _download(match: re.Match[str], revision: str | None) -> Path:
    from headrace.models.checkpoint.hub import download_matching

    if match.re is _BY_FILE:
        wanted = match["file"]
        patterns = [_PART.sub(_ANY_PART, glob.escape(wanted))]
    else:
        in_any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in match["type"])
        wanted = f"GGUF file of the type {match['type']}"
        patterns = [f"*[-._]{in_any_case}{part}.gguf" for part in ("", _ANY_PART)]
    snapshot = download_matching(match["repository"], revision, patterns, quiet=False)
    # A vision tower's file is named like its model's.
    found = [path for pattern in patterns for path in snapshot.rglob(pattern) if "mmproj" not in path.name.lower()]
    if not found:
        raise StartupError(f"{match['repository']} has no {wanted}")
    return min(found, key=lambda path: (len(path.name), path))


def _parts_of(path: Path) -> list[Path]:
    match = _PART.search(path.name)
    if match is None:
        return [path]
    count = int(match[1])
    parts = [path.with_name(_PART.sub(f"-{number:05}-of-{count:05}", path.name)) for number in range(1, count + 1)]
    if missing := [part for part in parts if not part.is_file()]:
        raise StartupError(f"{missing[0]} is missing, which is one of the model's {count} files")
    return parts or [path]


def _folder_for(parts: list[Path]) -> Path:
    """The folder's path covers the files' status and the code that reads them, so a change of either makes another."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))))
    for part in parts:
        status = part.stat()
        digest.update(repr((part, status.st_ino, status.st_size, status.st_mtime_ns)).encode())
    folder = (cache_folder("gguf") / digest.hexdigest()[:16] / _PART.sub("", parts[0].name)).with_suffix("")
    if not (folder / GGUF_INDEX).exists():
        try:
            _unpack(parts, folder)
        except OSError as error:
            raise StartupError(
                f"cannot write {folder}: {error.strerror}; set XDG_CACHE_HOME to another folder"
            ) from None
    return folder.resolve()


def _unpack(parts: list[Path], folder: Path) -> None:
    """Another process does the work, since it needs torch, which this one may have no use for."""
    logger.info("reading the config and the tokenizer of %s", parts[0].name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unfinished = Path(scratch, folder.name)
        unfinished.mkdir()
        command = module_command("headrace.models.gguf.unpacking", [str(path) for path in (unfinished, *parts)])
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"its reader ended with status {result.returncode}"
            raise StartupError(f"cannot read {parts[0]}: {cause}")
        # Another process may have finished the same work first.
        with contextlib.suppress(OSError):
            unfinished.rename(folder)
