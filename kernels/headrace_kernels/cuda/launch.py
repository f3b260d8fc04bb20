"""A kernel launch as data, so that the same description is run, counted, or compiled without a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace_kernels.batch import Batch

Action = Callable[[], None]

_PROCESSORS_WITHOUT_GPU = 4
_REGISTERS = 65536  # of one processor


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[torch.Tensor | int | None, ...]
    constants: dict[str, Any]
    options: dict[str, int] = field(default_factory=dict)

    @property
    def compiler_options(self) -> dict[str, int]:
        # Left to itself, ptxas spills registers to fit more programs on a processor.
        registers = min(255, _REGISTERS // (32 * self.options.get("num_warps", 4)))
        return {"enable_fp_fusion": True, "maxnreg": registers} | self.options

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants, **self.compiler_options)


class Workspace:
    """The batch of a program, and scratch memory that its calls share."""

    def __init__(self, batch: Batch, deterministic: bool) -> None:
        self.batch, self.deterministic = batch, deterministic
        self.processors, self.capability = _PROCESSORS_WITHOUT_GPU, 90
        if batch.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(batch.device)
            self.processors, self.capability = gpu.multi_processor_count, 10 * gpu.major + gpu.minor
        self._scratch: dict[tuple[Any, ...], torch.Tensor] = {}

    def scratch(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Zeroed once, and at the same address ever after, as graphs need."""
        key = (name, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = torch.zeros(shape, dtype=dtype, device=self.batch.device)
        return self._scratch[key]
