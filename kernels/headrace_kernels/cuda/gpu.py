"""The facts about a GPU that decide tiles and grids."""

from dataclasses import dataclass
from typing import Self

import torch
import triton


@dataclass(frozen=True)
class Gpu:
    processors: int
    """The number of streaming multiprocessors."""
    capability: int
    """The compute capability without its dot, such as 90 for an H100."""
    is_interpreted: bool = False
    name: str = ""
    cache_bytes: int = 0
    """The size of the L2 cache."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """On a CPU, the interpreter runs the kernels as they would be planned for a small Hopper GPU."""
        if device.type != "cuda":
            return cls(processors=4, capability=90, is_interpreted=True)
        properties = torch.cuda.get_device_properties(device)
        return cls(
            processors=properties.multi_processor_count,
            capability=10 * properties.major + properties.minor,
            is_interpreted=triton.knobs.runtime.interpret,
            name=properties.name,
            cache_bytes=properties.L2_cache_size,
        )

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start while the one before it still runs (programmatic dependent launch)."""
        return self.capability >= 90 and not self.is_interpreted

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether a program may have 227 KiB of shared memory. Every other GPU allows at least 99 KiB."""
        return 90 <= self.capability < 110
