"""A kernel launch as data, so that the same description is run, counted, or compiled without a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace_kernels.cuda import disk_cache
from headrace_kernels.cuda.batch import CudaBatch
from headrace_kernels.cuda.choices import Choices

disk_cache.install()

Action = Callable[[], None]

# One streaming multiprocessor has so many registers.
_REGISTERS = 65536


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, and waits until all earlier kernels have ended.

    With programmatic dependent launch, a kernel starts while earlier ones still run. Every program must call this
    before it writes anything, and before it reads anything that a kernel writes.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


def head_strides(**views: torch.Tensor | None) -> dict[str, Any]:
    """Returns the constants `NAME_ROW` and `NAME_HEAD` for each view of the shape [rows, heads, width]."""
    return {
        f"{name.upper()}_{axis}": 0 if view is None else view.stride(index)
        for name, view in views.items()
        for index, axis in enumerate(("ROW", "HEAD"))
    }


def perform(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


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

    def with_pdl(self, enabled: bool) -> Self:
        """Sets the constant `PDL`, which every kernel takes, together with the launch option that goes with it."""
        return replace(
            self, constants=self.constants | {"PDL": enabled}, options=self.options | {"launch_pdl": enabled}
        )

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants, **self.compiler_options)


class Workspace:
    """The batch of a program, and scratch memory that its calls share."""

    def __init__(self, batch: CudaBatch, choices: Choices) -> None:
        self.batch = batch
        self.choices = choices
        self.gpu = batch.gpu
        self.deterministic = batch.deterministic
        self.uses_flash = False
        """Whether torch's flash attention takes a step's long prompt, in the layers where it is faster."""
        self._scratch: dict[tuple[Any, ...], torch.Tensor] = {}

    def finish(self, actions: Sequence[Action]) -> list[Action]:
        """Returns the actions with the launch options that depend on the GPU."""
        return [action.with_pdl(self.gpu.has_pdl) if isinstance(action, Launch) else action for action in actions]

    def scratch(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns scratch memory that is zeroed once, and keeps its address ever after, as graphs need."""
        key = (name, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = torch.zeros(shape, dtype=dtype, device=self.batch.device)
        return self._scratch[key]
