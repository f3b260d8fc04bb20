"""What rank 0 and the others say to each other."""

from typing import Any, Self

import msgspec
import numpy as np

from headrace.ipc.codec import Message, decoder
from headrace.kv.pages import BlockTransfers, HostBlock
from headrace.protocol.request import EngineRequest
from headrace.runner.sizing import Capacity
from headrace.scheduling.step import StepInput
from headrace_kernels.links import RowLinks


class Open(Message):
    checkpoint: str
    options: str


class Join(Message):
    """Join the groups, and load. The answer is the memory that is left."""

    store_port: int


class Build(Message):
    capacity: Capacity


class Run(Message):
    """What a rank that does not sample needs of a step. It has no answer."""

    token_writes: list[tuple[int, int, list[int]]]
    block_copies: list[tuple[int, int]]
    new_blocks: list[tuple[int, int, int, int]]
    rows: list[int]
    starts: list[int]
    counts: list[int]
    outputs: list[int]
    samples: list[bool]
    tree_mask: dict[int, int]
    links: list[tuple[int, RowLinks]]
    has_adapters: bool
    input_embeddings: list[tuple[np.ndarray, np.ndarray]]
    encoder_inputs: list[tuple[EngineRequest, RowLinks]]
    sampled: list[tuple[int, int, int]] = msgspec.field(default_factory=list)
    """(row, position, id), from earlier steps."""
    writes: list[tuple[int, np.ndarray]] = msgspec.field(default_factory=list)

    @classmethod
    def of(cls, step: StepInput) -> Self:
        return cls(*(getattr(step, name) for name in _OF_THE_STEP))

    def step(self) -> StepInput:
        writes = [(block, HostBlock(content)) for block, content in self.writes]
        return StepInput(
            **{name: getattr(self, name) for name in _OF_THE_STEP}, transfers=BlockTransfers(writes=writes)
        )


_OF_THE_STEP = [name for name in Run.__struct_fields__ if name not in ("sampled", "writes")]


class Read(Message):
    """The answer has a row for each block."""

    blocks: list[int]


class Release(Message):
    tags: list[str]


class Resume(Message):
    tags: list[str]


class Update(Message):
    names: list[str]
    """Of the weights that are no longer the checkpoint's. A rank asks for those that it needs, one at a time."""


class Checksum(Message):
    pass


class FillSlot(Message):
    slot: int
    pairs: list[tuple[int, int, np.ndarray, np.ndarray]]


class Weight(Message):
    """Answers `Want`."""

    safetensors: bytes


class Ping(Message):
    """Fails to be sent if the rank has gone."""


class Stop(Message):
    pass


class Hello(Message):
    rank: int


class Done(Message):
    number: int
    value: Any = None
    array: np.ndarray | None = None


class Want(Message):
    name: str


class Failed(Message):
    reason: str


Order = Open | Join | Build | Run | Read | Release | Resume | Update | Checksum | FillSlot | Weight | Ping | Stop
Answer = Hello | Done | Want | Failed
decode_order, decode_answer = decoder(tuple[int, Order]), decoder(Answer)
