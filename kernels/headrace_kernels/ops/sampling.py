"""Calls that act on logits."""

from dataclasses import dataclass

from torch import Tensor

from headrace_kernels.ops.common import Rows


@dataclass(frozen=True)
class Sample:
    """Picks a token for each output into `Batch.sampled`, and appends it to the row's history if it is kept.

    It first applies the penalties to `logits`, in place, for the ids in the history.
    """

    logits: Tensor
    rows: Rows = Rows.OUTPUTS
    shift: int = 0
    """The token is for the position that lies so many past the next one, and has that position's noise."""


@dataclass(frozen=True)
class Mask:
    """Sets the logits of the tokens that are not allowed to minus infinity. The shape's outputs count the masks."""

    logits: Tensor
    bitmask: Tensor
    """Each int32 row has the index of an output, and then a bit for each token, which is set if it is allowed."""
    rows: Rows = Rows.OUTPUTS


@dataclass(frozen=True)
class Score:
    """Carries out the tasks of `headrace_kernels.scoring`, after `Sample`. The shape's outputs count the tasks."""

    logits: Tensor
    saved_logits: Tensor
    tasks: Tensor
    records: Tensor
    """The int32 words of the records, and of the ids that tasks name."""
    rows: Rows = Rows.OUTPUTS
