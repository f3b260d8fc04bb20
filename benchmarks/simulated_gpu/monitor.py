"""What the simulated GPUs have seen."""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable


class Monitor:
    def __init__(self) -> None:
        self.computes = os.environ.get("TRITON_INTERPRET") == "1"
        """Whether the GPUs compute. If not, they are stubs."""
        self.faults: list[str] = []
        self.on_fault: Callable[[str], object] = self.faults.append
        self.counts = Counter[str]()
        """What the host has asked of the GPUs. Work that is captured counts only as its graph's replay."""
        self.torch_seconds = 0.0
        """The time inside calls of torch. Nearly all of it is the simulation's own."""
        self.compiled: list[str] = []
        """The name of the kernel of each compilation."""
        self.contexts: set[int] = set()
        """The GPUs on which this process has made a context."""

    def report(self, fault: str) -> None:
        frames = [frame for frame in traceback.extract_stack() if "/headrace" in frame.filename]
        places = (f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames[-3:]))
        self.on_fault(f"{fault} (at {', '.join(places)})" if frames else fault)

    def take_faults(self) -> list[str]:
        faults = list(dict.fromkeys(self.faults))
        self.faults.clear()
        return faults


def is_called_from(qualified_name: str) -> bool:
    return any(frame.f_code.co_qualname == qualified_name for frame, _ in traceback.walk_stack(sys._getframe()))


monitor = Monitor()
