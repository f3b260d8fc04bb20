"""Requests and their sequences, while the engine has them. Only the scheduler changes their tokens and counters."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from headrace.adapters.adapter import Adapter
from headrace.api.result import EventKind
from headrace.kv.host_blocks import HostBlock
from headrace.kv.manager import SequenceBlocks
from headrace.kv.storage.tier import StorageFetch
from headrace.protocol.load import TIERS
from headrace.protocol.output import Finish
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace_kernels.links import RowLinks
from headrace_kernels.scoring import ScoreQuery

StopCheck = Callable[[list[int], int], Finish | None]
"""Takes a sequence's tokens, which have grown by one, and how many of them are output. Says if the sequence ends."""


@dataclass(frozen=True, slots=True)
class RequestAttachments:
    """What was prepared for a request before it reached the scheduler."""

    adapter: Adapter | None = None
    encoder_input_digest: bytes = b""
    marks: Mapping[int, bytes] | None = None
    """By block index, a digest of the prompt embeddings in that block."""
    received: list[HostBlock] = field(default_factory=list)
    """The blocks that a peer has sent. They can be found by their hashes until this list is cleared."""

    @property
    def context(self) -> bytes:
        """Identifies what changes all of the request's KV blocks. It is a part of their hashes, which storage keeps."""
        adapter_part = b"adapter" + self.adapter.digest if self.adapter else b""
        return adapter_part + self.encoder_input_digest


NO_ATTACHMENTS = RequestAttachments()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Pace:
    """What the pacer has measured of a request that may be costly, or of all the rows of one large batch."""

    max_tokens: int
    """The most tokens in its next step, however cheap they seem."""
    token_seconds: float = 0.0


@dataclass(slots=True, eq=False)
class RequestState:
    """A request in the scheduler. Its sequences are admitted and preempted together."""

    params: EngineRequest
    arrived_at: float
    arrival_index: int
    attachments: RequestAttachments = NO_ATTACHMENTS
    sequences: list["Sequence"] = field(default_factory=list)
    events: list[tuple[EventKind, float]] = field(default_factory=list)
    """What has happened to the request, with the times of the monotonic clock."""
    cached_tokens: list[int] = field(default_factory=lambda: [0] * len(TIERS))
    """How many prompt tokens came from each tier of the cache."""
    num_preemptions: int = 0
    num_overtakes: int = 0
    """How many later requests have started while this one was the oldest in the queue."""
    is_promoted: bool = False
    """A request that has been overtaken too often goes before all others, whatever its priority."""
    fetch: StorageFetch | None = None
    """The read of its prefix from storage, if one has begun."""
    needs_last_token: bool = False
    """It starts as a copy of `params.needs_last_token`, which is too slow to compute in each step."""
    reads_last_token: bool = False
    """A copy of `params.reads_last_token`, for the same reason."""
    is_plain: bool = False
    """A copy of `params.is_plain`, for the same reason."""
    check_stop: StopCheck = field(init=False)
    """The fast path calls this for a token that may stop. Whoever adds the request must set it before the next step."""
    forced_tokens: Callable[[int], list[int]] | None = None
    """If the request has a grammar, this takes a sequence's index, and gives the tokens that must come next."""
    checks_every_token: bool = False
    """Whether it has stop strings or stop sequences, so that a token may stop it without being a stop token."""
    score_query: ScoreQuery | None = None
    """The log-probs that the fast path asks of the kernels for each new token, if any."""
    next_scored: int | None = None
    """The first position of the prompt whose logits are wanted, and that no planned step gives yet."""
    fork_at: int | None = None
    """While this is set, only the first unfinished sequence runs. The others will share this many of its tokens."""
    ticket: KvTransferTicket | None = None
    is_blocked: bool = False
    """While this is set, the request keeps its rows and blocks but sits out of steps, as it waits for a mask."""
    lane: str = ""
    """Lanes take turns, and priorities count only within one. Each tenant has one, and another for large batches."""
    pace: Pace | None = None
    """Only a request that may be costly has a pace."""
    was_crowded_out: bool = False
    """Whether its long prompt let shorter ones go first in the last step, and they took most of the budget."""
    output_tokens_at_start: int = 0
    """The value of `num_output_tokens` when the request was last admitted."""

    @classmethod
    def of(
        cls,
        params: EngineRequest,
        arrived_at: float,
        arrival_index: int,
        blocks: list[SequenceBlocks],
        attachments: RequestAttachments,
    ) -> Self:
        """`blocks` has an empty entry for each sequence."""
        request = cls(params, arrived_at, arrival_index, attachments, events=[("queued", arrived_at)])
        request.needs_last_token = params.needs_last_token
        request.reads_last_token = params.reads_last_token
        request.checks_every_token = bool(params.stopping.strings or params.stopping.sequences)
        request.is_plain = params.is_plain
        if params.logprobs.context_logits:
            request.next_scored = params.history_length
        elif params.logprobs.num_prompt_logprobs is not None:
            request.next_scored = params.logprobs.prompt_start - 1
        for index, own_blocks in enumerate(blocks):
            request.sequences.append(Sequence(request, index, list(params.prompt_token_ids), own_blocks))
        # A request that another replica has begun goes on as if it had been preempted.
        for sequence, output_token_ids in zip(request.sequences, params.resumed_token_ids, strict=False):
            request.num_preemptions = 1
            if output_token_ids is None:
                sequence.finish = Finish("stop")
            else:
                sequence.token_ids += output_token_ids
        return request

    def record_event(self, kind: EventKind) -> None:
        self.events.append((kind, time.monotonic()))

    @property
    def started_at(self) -> float | None:
        """When the request was first admitted, or None if it has not been."""
        if len(self.events) < 2:
            return None
        kind, moment = self.events[1]
        return moment if kind == "scheduled" else None

    @property
    def sort_key(self) -> tuple[bool, int, int]:
        """The request with the lowest key starts first, and is preempted last."""
        if self.is_promoted:
            return False, 0, self.arrival_index
        return True, self.params.priority, self.arrival_index

    @property
    def num_output_tokens(self) -> int:
        """The length of the longest answer so far."""
        return max(sequence.num_output_tokens for sequence in self.sequences)

    @property
    def unfinished(self) -> list["Sequence"]:
        return [sequence for sequence in self.sequences if sequence.finish is None]


@dataclass(frozen=True, slots=True)
class DraftResult:
    """What a proposer may learn from a sequence's last step."""

    accepted: int
    """How many draft tokens were accepted."""
    sampled: dict[tuple[int, ...], int]
    """The token that was sampled after each node of the draft, by the node's path."""


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """One continuation of a request's prompt. A request has several with `n` or with beam search."""

    request: RequestState
    index: int
    token_ids: list[int]
    """The prompt, and the output tokens that the host has seen."""
    blocks: SequenceBlocks
    row: int | None = None
    is_resident: bool = False
    """Whether it holds its blocks and attachments. It then also has a row, unless its request is wide."""
    links: RowLinks = field(default_factory=RowLinks)
    num_computed_tokens: int = 0
    """The tokens whose KV is in the pool, or will be once the steps in flight have run."""
    num_pending_tokens: int = 0
    """The tokens that steps in flight are sampling. Only the device knows them."""
    steps_in_flight: int = 0
    finish: Finish | None = None
    row_is_stale: bool = True
    """Whether the device has yet to be told this row's tokens, settings and blocks."""
    last_token_is_stale: bool = False
    """Whether the last token is another than the one that the device appended to the row."""
    is_verifying: bool = False
    """Whether a step with a draft of this sequence is in flight."""
    draft_result: DraftResult | None = None
    fast_decode_until: int = 0
    """While `num_computed_tokens` is below this, the sequence may take the fast path for plain decodes."""
    branch_point: int = 0
    """After this many blocks, it parts from the cached tokens of others, so a snapshot there is likely to be used."""
    snapshots: list[int] = field(default_factory=list)
    """For its latest snapshots of a recurrent state, the numbers of blocks that they cover."""

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.params.prompt_token_ids)

    @property
    def length(self) -> int:
        """The number of tokens, with those that steps in flight are sampling."""
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_new_tokens(self) -> int:
        """How many tokens must be computed before the next can be sampled. It is 0 if the sequence cannot run now."""
        request = self.request
        if self.finish is not None or request.is_blocked:
            return 0
        # A request for no output tokens still computes its prompt.
        if self.num_output_tokens + self.num_pending_tokens >= max(request.params.stopping.max_tokens, 1):
            return 0
        if self.num_pending_tokens and (request.needs_last_token or self.is_verifying):
            return 0
        if request.fork_at is not None and self is not next(other for other in request.sequences if not other.finish):
            return 0
        return self.length - self.num_computed_tokens
