"""The commands that rank 0 sends to its followers, and their replies.

A command travels with an id. Unless that is 0, the follower replies with a `Done` that has the same id.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from headrace.ipc.codec import Message, decoder
from headrace.kv.host_blocks import BlockTransfers, HostBlock
from headrace.protocol.media import MropePositions
from headrace.protocol.request import EngineRequest
from headrace.runner.sizing import Capacity
from headrace.scheduling.step import StateCopy, StepInput
from headrace_kernels.links import RowLinks


class Open(Message):
    """Opens the checkpoint and the device."""

    checkpoint: str
    options: str
    """The options that differ from their defaults, as JSON."""


class Join(Message):
    """Joins the process groups and loads the weights. The reply's value is the memory that is left."""

    store_port: int


class Build(Message):
    """Builds the worker."""

    capacity: Capacity


class Run(Message):
    """Runs a step. It has the fields of `StepInput` that a rank needs if it does not sample, and gets no reply."""

    token_writes: Sequence[tuple[int, int, list[int]]]
    block_copies: Sequence[tuple[int, int]]
    new_blocks: Sequence[tuple[int, int, int, int]]
    rows: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    outputs: Sequence[int]
    samples: Sequence[bool]
    tree_mask: Mapping[int, int]
    links: Sequence[tuple[int, RowLinks]]
    has_adapters: bool
    input_embeddings: Sequence[tuple[np.ndarray, np.ndarray]]
    mrope_positions: Sequence[tuple[int, MropePositions]]
    bidirectional_spans: Sequence[tuple[int, int]]
    encoder_inputs: Sequence[tuple[EngineRequest, RowLinks]]
    state_copies: Sequence[StateCopy]
    draft_lengths: Mapping[int, int]
    client_drafts: Sequence[int]
    sampled: list[tuple[int, int, int]] = msgspec.field(default_factory=list)
    """In a pipeline, each entry is (row, position, token id) of a token that an earlier step has sampled."""
    writes: list[tuple[int, np.ndarray]] = msgspec.field(default_factory=list)
    """The device blocks to fill, each with this rank's part of the host block."""

    @classmethod
    def of(cls, step: StepInput) -> Self:
        return cls(
            token_writes=step.token_writes,
            block_copies=step.block_copies,
            new_blocks=step.new_blocks,
            rows=step.rows,
            starts=step.starts,
            counts=step.counts,
            outputs=step.outputs,
            samples=step.samples,
            tree_mask=step.tree_mask,
            links=step.links,
            has_adapters=step.has_adapters,
            input_embeddings=step.input_embeddings,
            mrope_positions=step.mrope_positions,
            bidirectional_spans=step.bidirectional_spans,
            encoder_inputs=step.encoder_inputs,
            state_copies=step.state_copies,
            draft_lengths=step.draft_lengths,
            client_drafts=step.client_drafts,
        )

    def step(self) -> StepInput:
        return StepInput(
            token_writes=self.token_writes,
            block_copies=self.block_copies,
            new_blocks=self.new_blocks,
            rows=self.rows,
            starts=self.starts,
            counts=self.counts,
            outputs=self.outputs,
            samples=self.samples,
            tree_mask=self.tree_mask,
            links=self.links,
            has_adapters=self.has_adapters,
            input_embeddings=self.input_embeddings,
            mrope_positions=self.mrope_positions,
            bidirectional_spans=self.bidirectional_spans,
            encoder_inputs=self.encoder_inputs,
            state_copies=self.state_copies,
            draft_lengths=self.draft_lengths,
            client_drafts=self.client_drafts,
            transfers=BlockTransfers(writes=[(block, HostBlock(content)) for block, content in self.writes]),
        )


class Draft(Message):
    """Runs a pass of the draft head. It has the fields of `DraftPass`, and gets no reply."""

    run: Run
    sources: Sequence[int]
    depth: int


class ReadBlocks(Message):
    """Copies KV blocks to the host. The reply's array has a row for each."""

    blocks: list[int]


class Release(Message):
    """Calls `Worker.release`."""

    tags: list[str]


class Resume(Message):
    """Calls `Worker.resume`."""

    tags: list[str]


class UpdateWeights(Message):
    """Calls `Worker.load_weights`."""

    names: list[str]
    """The weights that differ from the checkpoint's. A rank asks for those that it needs, one at a time."""


class Checksum(Message):
    """Calls `Worker.checksum`, whose result is the reply's value."""


class LoadAdapter(Message):
    """Copies the rank's part of a LoRA adapter into a slot."""

    slot: int
    pairs: list[tuple[int, int, np.ndarray, np.ndarray]]
    """Each entry is (site, part, down matrix, up matrix) of the whole adapter."""
    factors: list[tuple[int, int, np.ndarray]]
    """Each entry is (site, part, DoRA's factors)."""
    embeddings: list[np.ndarray]
    """This holds the adapter's embedding, if it has one. Only rank 0 needs its LM head."""


class Weight(Message):
    """Carries the tensor that a `WantWeight` has asked for."""

    safetensors: bytes


class Ping(Message):
    """Does nothing. It fails to be sent if the rank has gone."""


class Stop(Message):
    """Ends the follower's process."""


class Hello(Message):
    """A follower's first message."""

    rank: int


class Done(Message):
    """Says that a command has been carried out."""

    command_id: int
    value: Any = None
    array: np.ndarray | None = None


class WantWeight(Message):
    """Asks rank 0 for an updated weight."""

    name: str


class Failed(Message):
    """Says why the follower is about to exit."""

    reason: str


Command = (
    Open
    | Join
    | Build
    | Run
    | Draft
    | ReadBlocks
    | Release
    | Resume
    | UpdateWeights
    | Checksum
    | LoadAdapter
    | Weight
    | Ping
    | Stop
)
Reply = Hello | Done | WantWeight | Failed
decode_command = decoder(tuple[int, Command])
decode_reply = decoder(Reply)
