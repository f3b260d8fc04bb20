"""Records all of a checkpoint but the values of its weights, so that an engine can restart when it is gone.

Such an engine starts from a stand-in: a folder with the recorded configs and tokenizer, in which a weight file that
is gone or has another layout is replaced by a sparse file of zeros. It never serves those zeros, since their digest
is not the recorded one. It is there to take the operator's next weights, or to load the ones that were spooled.
"""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.control.saved_state import Extent, Spool
from headrace.ipc.processes import make_scratch_folder
from headrace.models.checkpoint.files import checkpoint_files, weight_files

logger = logging.getLogger(__name__)

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 10**8  # This is the limit of the safetensors format.


@dataclass(frozen=True)
class _Layout:
    size: int
    header: bytes
    """It is empty for a pickle, which has no stand-in."""


@dataclass(frozen=True)
class CheckpointSkeleton:
    """Files are named by their paths inside the checkpoint's folder."""

    small_files: dict[str, bytes]
    weight_files: dict[str, _Layout]

    @classmethod
    def of(cls, folder: Path, config: ExecutorConfig) -> Self:
        """Raises `OSError` or `StartupError` if the checkpoint cannot be read."""
        is_pickled = not all(map(Path.exists, weight_files(folder)))
        weights = weight_files(folder, is_pickled)
        skeleton = cls({}, {})
        for path in checkpoint_files(folder, config.trust_remote_code):
            name = os.path.relpath(path, folder)
            if name.startswith("../"):
                raise StartupError(f"{path} lies outside the checkpoint's folder")
            if path in weights:
                skeleton.weight_files[name] = _layout_of(path)
            else:
                skeleton.small_files[name] = path.read_bytes()
        return skeleton

    def write_stand_in(self, original: Path, folder: Path) -> None:
        for name in (*self.small_files, *self.weight_files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in self.small_files.items():
            (folder / name).write_bytes(content)
        for name, layout in self.weight_files.items():
            if not layout.header or _has_layout(original / name, layout):
                (folder / name).symlink_to(original / name)
            else:
                (folder / name).write_bytes(layout.header)
                os.truncate(folder / name, layout.size)


def spool_skeleton(checkpoint: Path, config: ExecutorConfig, spool: Spool) -> Extent | None:
    """Writes the skeleton to the spool, or returns None if that fails. A restart then needs the checkpoint."""
    with contextlib.suppress(OSError, StartupError, UnicodeError):
        return spool.write(memoryview(msgspec.msgpack.encode(CheckpointSkeleton.of(checkpoint, config))))
    return None


def folder_for_restart(checkpoint: Path, config: ExecutorConfig, spool: Spool, extent: Extent) -> Path | None:
    """Returns the checkpoint if it still has the recorded skeleton, or else a stand-in, or None if that fails."""
    try:
        skeleton = msgspec.msgpack.decode(spool.read(extent), type=CheckpointSkeleton)
        with contextlib.suppress(OSError, StartupError):
            if CheckpointSkeleton.of(checkpoint, config) == skeleton:
                return checkpoint
        folder = make_scratch_folder()
        skeleton.write_stand_in(checkpoint, folder)
    except OSError as error:
        logger.warning("the configs of the first start cannot be restored: %s", error.strerror)
        return None
    logger.warning(
        "%s is gone or has changed, so the configs and the tokenizer of the first start are used", checkpoint
    )
    return folder


def _layout_of(path: Path) -> _Layout:
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        return _Layout(size, b"")
    with path.open("rb") as file:
        length = file.read(_LENGTH_BYTES)
        return _Layout(size, length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES)))


def _has_layout(path: Path, layout: _Layout) -> bool:
    with contextlib.suppress(OSError):
        return _layout_of(path) == layout
    return False
