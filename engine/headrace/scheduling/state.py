"""Requests and their sequences, while the engine has them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from headrace.adapters.adapter import Adapter
from headrace.api.result import EventKind
from headrace.kv.manager import SequenceBlocks
from headrace.kv.pages import HostBlock
from headrace.kv.storage.tier import Fetch
from headrace.protocol.load import TIERS
from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace_kernels.links import RowLinks


@dataclass(frozen=True, slots=True)
class RequestAttachments:
    """What was prepared for a job before it reached the scheduler."""

    adapter: Adapter | None = None
    encoder_input_digest: bytes = b""
    marks: Mapping[int, bytes] | None = None
    received: list[HostBlock] = field(default_factory=list)
    """From a peer. They can be found by name until this is cleared."""

    @property
    def context(self) -> bytes:
        return (b"adapter" + self.adapter.digest if self.adapter else b"") + self.encoder_input_digest


NO_ATTACHMENTS = RequestAttachments()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Pace:
    """What the pacer has measured of a request that may be costly, or of all the rows of one large batch."""

    max_tokens: int
    """The most tokens in its next step, however cheap they seem."""
    token_seconds: float = 0.0


@dataclass(slots=True, eq=False)
class RequestState:
    """Its sequences are admitted and preempted together."""

    params: EngineRequest
    arrived_at: float
    arrival_index: int
    attachments: RequestAttachments = NO_ATTACHMENTS
    sequences: list["Sequence"] = field(default_factory=list)
    events: list[tuple[EventKind, float]] = field(default_factory=list)
    """By the monotonic clock."""
    cached_tokens: list[int] = field(default_factory=lambda: [0] * len(TIERS))
    """By tier."""
    num_preemptions: int = 0
    num_overtakes: int = 0
    is_promoted: bool = False
    fetch: Fetch | None = None
    needs_last_token: bool = False
    may_coast: bool = False
    next_scored: int | None = None
    """The first place of the prompt whose logits are wanted, and that no step has yet been planned to give."""
    fork_at: int | None = None
    """While set, only the first unfinished sequence runs. The others will share this many of its tokens."""
    ticket: KvTransferTicket | None = None
    is_blocked: bool = False
    """While this is set, the request keeps its rows and blocks but sits out of steps, as it waits for a mask."""
    lane: str = ""
    """Lanes take turns, and priorities count only within one. Each tenant has one, and another for large batches."""
    pace: Pace | None = None
    """An ordinary request has none."""
    was_crowded_out: bool = False
    """Its long prompt let shorter ones go first in the last step, and they took most of the budget."""
    generated_at_start: int = 0
    """What `num_generated` was when it last started."""

    @classmethod
    def of(
        cls,
        engine_request: EngineRequest,
        arrived_at: float,
        serial: int,
        blocks: list[SequenceBlocks],
        attached: RequestAttachments,
    ) -> Self:
        request = cls(engine_request, arrived_at, serial, attached, events=[("queued", arrived_at)])
        request.needs_last_token = engine_request.needs_last_token
        request.may_coast = engine_request.is_plain and engine_request.num_sequences == 1
        if engine_request.logprobs.context_logits or engine_request.logprobs.prompt_top is not None:
            request.next_scored = (
                engine_request.history_length
                if engine_request.logprobs.context_logits
                else engine_request.logprobs.prompt_start - 1
            )
        request.sequences = [
            Sequence(request, index, list(engine_request.prompt_token_ids), own) for index, own in enumerate(blocks)
        ]
        for sequence, answer in zip(
            request.sequences, engine_request.resumed_token_ids, strict=False
        ):  # it goes on as if preempted
            sequence.token_ids += answer or ()
            sequence.finish, request.num_preemptions = Finish("stop") if answer is None else None, 1
        return request

    def note(self, kind: EventKind) -> None:
        self.events.append((kind, time.monotonic()))

    @property
    def started_at(self) -> float | None:
        return self.events[1][1] if len(self.events) > 1 and self.events[1][0] == "scheduled" else None

    @property
    def sort_key(self) -> tuple[bool, int, int]:
        """The lowest starts first, and is preempted last."""
        return not self.is_promoted, 0 if self.is_promoted else self.params.priority, self.arrival_index

    @property
    def num_output_tokens(self) -> int:
        return max(sequence.num_output_tokens for sequence in self.sequences)

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.finish is None]


@dataclass(frozen=True, slots=True)
class DraftResult:
    """What a proposer may learn from a sequence's last step."""

    accepted: int
    sampled: dict[tuple[int, ...], int]
    """After each node of the draft."""
    hidden_state: np.ndarray | None


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: RequestState
    index: int
    token_ids: list[int]
    blocks: SequenceBlocks
    row: int | None = None
    is_resident: bool = False
    """It holds its blocks and attachments. It also has a row, unless its request is wide."""
    links: RowLinks = field(default_factory=RowLinks)
    num_computed_tokens: int = 0
    """Tokens whose KV is in the pool, or will be once the steps in flight have run."""
    num_pending_tokens: int = 0
    """Tokens that steps in flight are sampling. Only the device knows them."""
    steps_in_flight: int = 0
    finish: Finish | None = None
    row_is_stale: bool = True
    """The device has not been told this row's tokens, settings and blocks."""
    last_token_is_stale: bool = False
    """The host chose it, or it is not the last that the device sampled."""
    is_verifying: bool = False
    draft_result: DraftResult | None = None
    coasts_until: int = 0
    """While `num_computed` is below this, its gap is one token, for which the device needs no block and no word."""

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.params.prompt_token_ids)

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_new_tokens(self) -> int:
        """Tokens to compute before the next one can be sampled: a prompt, part of one, or the last token."""
        request = self.request
        if self.finish is not None or self.num_output_tokens + self.num_pending_tokens >= (
            request.params.stopping.max_tokens or 1
        ):
            return 0
        if request.is_blocked:
            return 0
        if self.num_pending_tokens and (request.needs_last_token or self.is_verifying):
            return 0
        if request.fork_at is not None and self is not next(one for one in request.sequences if not one.finish):
            return 0
        return self.length - self.num_computed_tokens
