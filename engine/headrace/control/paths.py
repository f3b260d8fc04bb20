"""Keeps the paths that operations name inside `control_folders`."""

from collections.abc import Sequence
from pathlib import Path

from headrace.base.errors import RequestError
from headrace.base.messages import show


class PathPolicy:
    def __init__(self, folders: Sequence[str] | None) -> None:
        """Without `folders`, the caller is the operator, and any path is allowed."""
        self._folders = None if folders is None else [Path(folder).expanduser().resolve() for folder in folders]

    def allowed(self, given: str | None) -> Path:
        """Resolves a path, following links, and then checks it. A relative path starts at the first folder."""
        try:
            path = self._folders[0] / str(given) if self._folders else Path(str(given)).expanduser()
            path = path.resolve()
        except (OSError, ValueError, RuntimeError):
            raise RequestError(f"{show(given)} is no path") from None
        if self._folders is not None and not any(map(path.is_relative_to, self._folders)):
            raise RequestError(f"{show(given)} lies outside the engine's control_folders")
        return path

    def writable(self, given: str | None) -> Path:
        """Checks a path as `allowed` does, and creates the folder."""
        folder = self.allowed(given)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise RequestError(f"{show(given)} cannot be a folder: {error.strerror}") from None
        return folder
