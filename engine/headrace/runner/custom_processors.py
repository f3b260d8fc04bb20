"""Logits processors: the operator's own code, which requests choose by name."""

import importlib.metadata
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import StartupError, first_line

ENTRY_POINTS = "headrace.logits_processors"


@dataclass(frozen=True)
class Processor:
    function: Callable[[Any, Any], Any]

    @property
    def batched(self) -> bool:
        return bool(getattr(self.function, "batched", False))

    def __call__(self, histories: list[list[int]], rows: list[Any]) -> None:
        """The function changes its rows, or returns new ones."""
        results = self.function(histories, rows) if self.batched else [self.function(histories[0], rows[0])]
        for row, result in zip(rows, [None] * len(rows) if results is None else results, strict=True):
            if result is not None:
                row.copy_(result)


def load_processors(configured: str | None) -> dict[str, Processor]:
    paths = {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    for item in configured.split(",") if configured else ():
        name, _, path = (part.strip() for part in item.partition("="))
        if not name or not path:
            raise StartupError(f"logits_processors has {item!r}, which is not NAME=MODULE:OBJECT")
        paths[name] = path
    return {name: Processor(_load(name, path)) for name, path in paths.items()}


def _load(name: str, path: str) -> Any:
    try:
        function = pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the module
        raise StartupError(f"cannot load the logits processor {name!r} from {path}: {first_line(error)}") from None
    if not callable(function):
        raise StartupError(f"the logits processor {name!r} is {path}, which cannot be called")
    return function
