"""What several kinds of kernel calls share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from headrace_kernels.formats.matrix import ROUND, Format


class Rows(IntEnum):
    """Says which of a step's counts is the number of rows that a call covers. It is an index into a `StepShape`."""

    TOKENS = 0
    SPANS = 1
    OUTPUTS = 2


@dataclass(frozen=True)
class Weight:
    """A matrix of `outputs` by `inputs`, in the layout of the backend that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None
    """The scales of 8-bit codes, as `quantize` gives them, unless the backend keeps them in `data`."""
    format: Format | None = None
    """For a `QuantizedMatrix`, this says what the bytes of `data` hold."""
    input_order: Tensor | None = None
    """The int32 input that each column of such a matrix multiplies, or -1 for none, if columns are not inputs."""

    @property
    def depth(self) -> int:
        """The number of columns that a quantized matrix is padded to."""
        return -(-self.inputs // ROUND) * ROUND if self.input_order is None else len(self.input_order)


@dataclass(frozen=True)
class Exchange:
    """Work with other devices. The host calls `action` with the count of rows, unless that is 0."""

    action: Callable[[int], object]
    rows: Rows = Rows.TOKENS
    is_capturable: bool = False
    """Whether `action` only queues work on the device that depends on the count alone, so that a graph can hold it."""

    def run(self, shape: Sequence[int]) -> None:
        if count := shape[self.rows]:
            self.action(count)
