"""The interface between the model runner and a draft head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from headrace.models.families.spec import DecoderSpec
from headrace.models.layers.network import ForwardPass
from headrace.models.layers.positions import RopeTable
from headrace.models.layers.recorder import ForwardContext
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Program


@dataclass(frozen=True)
class HeadPrograms:
    passes: Sequence[Program]
    """The pass for each depth of a draft. The last also serves all greater depths. Each ends by sampling."""
    kv_writer: Program | None = None
    """It follows every step's sampler, and stores the head's keys and values for that step's tokens."""
    rope_tables: Sequence[RopeTable] = ()


class DraftHead(Protocol):
    """A head whose weights are loaded. Its passes leave their logits in the buffer of the model's own."""

    taps: tuple[int, ...]
    """The hidden states that the model must keep for it, as in `ForwardContext.taps`."""
    digest: str
    """It identifies the weights that decide the head's keys and values."""

    @property
    def layer_spec(self) -> DecoderSpec | None:
        """If the head attends, this describes its layer on this rank. Otherwise, only rank 0 has the head."""

    def buffer_bytes(self, limits: BatchLimits) -> int: ...

    def build(self, context: ForwardContext, forward: ForwardPass) -> HeadPrograms: ...
