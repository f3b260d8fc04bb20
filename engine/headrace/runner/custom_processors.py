"""Loads the operator's own logits processors, which requests choose by name."""

import importlib.metadata
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import StartupError, first_line

ENTRY_POINTS = "headrace.logits_processors"


@dataclass(frozen=True)
class CustomProcessor:
    """A function of a sequence's tokens and its logits, or of lists of both if its attribute `batched` is true."""

    function: Callable[[Any, Any], Any]

    @property
    def batched(self) -> bool:
        return bool(getattr(self.function, "batched", False))

    def __call__(self, histories: list[list[int]], rows: list[Any]) -> None:
        """Changes rows of logits in place. The function may do that itself, or return new rows."""
        results = self.function(histories, rows) if self.batched else [self.function(histories[0], rows[0])]
        if results is None:
            return
        for row, result in zip(rows, results, strict=True):
            if result is not None:
                row.copy_(result)


def load_processors(configured: str | None) -> dict[str, CustomProcessor]:
    """Imports the installed entry points, and what the option `logits_processors` names, which takes precedence."""
    paths = {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if configured:
        for item in configured.split(","):
            name, _, path = (part.strip() for part in item.partition("="))
            if not name or not path:
                raise StartupError(f"logits_processors has {item!r}, which is not NAME=MODULE:OBJECT")
            paths[name] = path
    return {name: CustomProcessor(_import_function(name, path)) for name, path in paths.items()}


def _import_function(name: str, path: str) -> Any:
    try:
        function = pkgutil.resolve_name(path)
    except Exception as error:  # Importing runs the module, which may raise anything.
        raise StartupError(f"cannot load the logits processor {name!r} from {path}: {first_line(error)}") from None
    if not callable(function):
        raise StartupError(f"the logits processor {name!r} is {path}, which cannot be called")
    return function
