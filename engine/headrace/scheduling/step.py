"""The plain data that goes into a step of the model runner, and that comes out of it.

A sequence has a row of the runner's batch while it runs. An output is a position that gets logits. Outputs are
numbered through the step, in the order of its sequences.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from headrace.kv.host_blocks import BlockTransfers
from headrace.kv.manager import NULL_BLOCK, SequenceBlocks
from headrace.protocol.media import MropePositions
from headrace.protocol.request import EngineRequest, SamplingParams
from headrace_kernels.links import RowLinks
from headrace_kernels.scoring import ScoreQuery

NOT_FINITE = "every token is banned, or the model gave NaN or infinite logits; in float16, try bfloat16"
"""The error of a request for which the sampler has reported `NO_TOKEN`."""


@dataclass(frozen=True, slots=True)
class RowSettings:
    """The sampler's settings for one row of the batch."""

    row: int
    sampling: SamplingParams
    prompt_length: int
    sequence_index: int = 0


@dataclass(frozen=True, slots=True)
class StateCopy:
    """Moves recurrent state before a step's forward pass.

    A `load` copies a snapshot's blocks into a row, and a `save` a row into such blocks. A `fork` copies each source row
    into its target row, and reads all before it writes any.
    """

    kind: Literal["load", "save", "fork"]
    sources: Sequence[int]
    targets: Sequence[int]


@dataclass(frozen=True, slots=True)
class StepInput:
    """The scheduler's description of a step. It holds only what the device does not know yet, and is never changed."""

    rows: Sequence[int] = ()
    """The batch row of each scheduled sequence. The next four fields have one entry for each of these."""
    starts: Sequence[int] = ()
    """The position of the first token that the sequence computes."""
    counts: Sequence[int] = ()
    """How many tokens the sequence computes, its draft included."""
    outputs: Sequence[int] = ()
    """How many of those tokens, counted from the last, get logits."""
    samples: Sequence[bool] = ()
    """Whether the token that is sampled from the last output is appended to the sequence's row."""
    settings: Sequence[RowSettings] = ()
    token_writes: Sequence[tuple[int, int, list[int]]] = ()
    """Each entry is (row, position, token ids) of tokens to write into a row's history."""
    new_blocks: Sequence[tuple[int, int, int, int]] = ()
    """Each entry is (layer group, row, index in the block table, block)."""
    block_copies: Sequence[tuple[int, int]] = ()
    """Each entry is (source block, target block). All are read before any is written."""
    tree_mask: Mapping[int, int] = field(default_factory=dict)
    """For each token of the step that lies on a later branch of a draft, the bits of the earlier tokens to hide."""
    links: Sequence[tuple[int, RowLinks]] = ()
    """By row, the adapter slot and the cross-attention blocks of each sequence that is new in its row."""
    has_adapters: bool = False
    input_embeddings: Sequence[tuple[np.ndarray, Any]] = ()
    """Each entry has the indices of tokens in the step whose ids are past the vocabulary, and their embeddings."""
    mrope_positions: Sequence[tuple[int, MropePositions]] = ()
    """By row, the positions of each sequence that is new in its row, if its prompt has images."""
    bidirectional_spans: Sequence[tuple[int, int]] = ()
    """The start and the end of each run of the step's tokens that attend to each other in both directions."""
    encoder_inputs: Sequence[tuple[EngineRequest, RowLinks]] = ()
    """The requests whose inputs the encoder must read before the forward pass."""
    transfers: BlockTransfers = field(default_factory=BlockTransfers)
    """The copies to and from host memory. A step may consist of these alone."""
    state_copies: Sequence[StateCopy] = ()
    """These are made in order, after the transfers. A step may consist of these alone too."""
    draft_lengths: Mapping[int, int] = field(default_factory=dict)
    """By index into `rows`, how many tokens are a draft. A recurrent state does not take those in."""
    client_drafts: Sequence[int] = ()
    """The indices into `rows` of clients' drafts, in which the host may accept a token that was not sampled."""


@dataclass(frozen=True, slots=True)
class DraftPass:
    """One pass of a draft head. It runs between two steps, and each of its outputs guesses one token."""

    step: StepInput
    """The head reads the token after each of these positions, and appends its guess one further on."""
    sources: Sequence[int]
    """The row of each token's hidden state. At depth 0 that is a row of the last step, and else of the last pass."""
    depth: int


def block_table_entries(row: int, blocks: SequenceBlocks, first_index: int = 0) -> list[tuple[int, int, int, int]]:
    """Lists a sequence's blocks from `first_index` on, in the form of `StepInput.new_blocks`."""
    return [
        (group, row, index, table[index])
        for index in range(first_index, len(blocks))
        for group, table in enumerate(blocks.block_tables)
        if table[index] != NULL_BLOCK
    ]


@dataclass(frozen=True, slots=True)
class Ban:
    """Sets the logits of these ids to minus infinity."""

    token_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Mask:
    """Bans each id whose bit is clear. The lowest bit comes first, and the length is `bitmask_bytes`."""

    allowed: bytes | bytearray


def bitmask_bytes(vocab_size: int) -> int:
    """Returns the length of a mask, which is made of whole 32-bit words."""
    return (vocab_size + 31) // 32 * 4


@dataclass(frozen=True, slots=True)
class Bias:
    """Adds the values to the logits of these ids."""

    token_ids: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, slots=True)
class Process:
    """Calls the operator's logits processor of this name with the sequence's tokens."""

    name: str
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class BanUnlessLikeliest:
    """Leaves a token open only if it is the model's own first choice, so that a later mask cannot push it there."""

    token_id: int


@dataclass(frozen=True, slots=True)
class Redirect:
    """Bans the sources, and raises the target's logit to the highest of theirs."""

    sources: Sequence[int]
    target: int


@dataclass(frozen=True, slots=True)
class TextOrTimestamp:
    """Allows only these two ranges of ids. If the timestamps together are likelier than any other id, one must come.

    It sees the logits as all other edits leave them.
    """

    text: range
    timestamps: range


LogitsEdit = Ban | Mask | Bias | Process | BanUnlessLikeliest | Redirect | TextOrTimestamp


@dataclass(slots=True)
class SamplingMetadata:
    """What decoding wants done around the sampler of a step that is already planned."""

    edits: list[tuple[int, LogitsEdit]] = field(default_factory=list)
    """The changes to make to the logits before sampling, each with the index of its output."""
    settings: list[RowSettings] = field(default_factory=list)
    """These replace the settings that the rows have, as top-p decay needs."""
    scores: defaultdict[ScoreQuery, list[int]] = field(default_factory=lambda: defaultdict(list))
    """For each kind of log-probs, the outputs of which the host wants them."""
    raw: list[int] = field(default_factory=list)
    """The outputs whose logits the host wants as the model gave them."""
    processed: list[int] = field(default_factory=list)
    """The outputs whose logits the host wants after the edits and the penalties."""
    hidden: list[int] = field(default_factory=list)
    """The outputs whose last hidden states the host wants."""
    token_states: dict[int, range] = field(default_factory=dict)
    """Where the model keeps a state for each token, an output's entry in `StepOutput.hidden` has these tokens'."""
    reads_routes: bool = False
    """Whether the host wants the experts that each token of the step was routed to."""


PLAIN_SAMPLING = SamplingMetadata()
"""For a step of which the host wants only the sampled ids. It must not be changed."""


@dataclass(slots=True)
class StepOutput:
    """What a step has computed. The first six fields are indexed by output."""

    sampled: list[int]
    scores: dict[ScoreQuery, dict[int, bytes]] = field(default_factory=dict)
    """The records that answer each query, as `headrace_kernels.scoring` defines them."""
    raw: dict[int, np.ndarray] = field(default_factory=dict)
    processed: dict[int, np.ndarray] = field(default_factory=dict)
    hidden: dict[int, np.ndarray] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    """The messages of the operator's logits processors that have failed."""
    routes: np.ndarray | None = None
    """The chosen experts, with the shape [layers, tokens of the step, top-k]."""
    encoded: dict[int, np.ndarray] = field(default_factory=dict)
    """By request id, the encoder's output for the requests that have asked for it."""


class StepRunner(Protocol):
    """Executes steps. `ModelRunner` is the real one."""

    def execute_model(self, step: StepInput) -> None:
        """Starts a step's forward pass. `sample_tokens` must follow before the next step."""

    def sample_tokens(self, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        """Starts the rest of that step, and returns a function that waits for its output."""

    def draft(self, draft_pass: DraftPass, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        """Starts a pass of the draft head, and returns a function that waits for its sampled ids and its scores."""

    def probe(self) -> None:
        """Runs a step that touches no request, and raises if the device cannot."""

    def close(self) -> None: ...
