"""A kernel launch as data, so that the same description is run, counted, or compiled without a GPU."""

from dataclasses import dataclass, field
from typing import Any

import torch

from headrace_kernels.batch import Batch

_PROCESSORS_WITHOUT_GPU = 4


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    tensors: tuple[torch.Tensor | None, ...]
    constants: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)

    def __call__(self) -> None:
        self.kernel[self.grid](*self.tensors, **self.constants, **self.options)


class Workspace:
    """The batch of a program, and scratch memory that its calls share."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.processors = _PROCESSORS_WITHOUT_GPU
        if batch.device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(batch.device).multi_processor_count
        self._scratch: dict[tuple[Any, ...], torch.Tensor] = {}

    def scratch(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Zeroed once, and at the same address ever after, as graphs need."""
        key = (name, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = torch.zeros(shape, dtype=dtype, device=self.batch.device)
        return self._scratch[key]
