"""What a caller gets back."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from headrace.api.stats import Stage
from headrace.base.errors import HeadraceError

FinishReason = Literal["stop", "length", "abort", "error"]
EventKind = Literal["queued", "scheduled", "preempted", "first_token", "finished"]
TIMEOUT = "timeout"
"""The `stop_reason` of a request that its deadline aborted."""
OPERATOR = "operator"
"""That of one that an operation aborted."""


@dataclass(frozen=True, slots=True)
class Candidate:
    token_id: int
    logprob: float
    rank: int
    """1 is the likeliest."""
    text: str = field(default="", compare=False)
    """The characters that this token completes, so the chosen tokens' texts join to the text."""
    token_bytes: bytes = field(default=b"", compare=False)
    """Exactly what the token stands for, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class Candidates:
    """A sequence of `Candidate`, kept as columns.

    A long answer can have millions. As objects, they would make each garbage collection stop all streams for a second.
    """

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()
    texts: tuple[str, ...] = field(default=(), compare=False)
    """Like `token_bytes`, it is empty if the model has no tokenizer."""
    token_bytes: tuple[bytes, ...] = field(default=(), compare=False)

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[Candidate]:
        return itertools.starmap(Candidate, self.rows())

    def __getitem__(self, index: int | slice) -> Candidate | list[Candidate]:
        return list(self)[index]

    def rows(self) -> Iterator[tuple[int, float, int, str, bytes]]:
        """Yields the fields of each candidate, which is faster than making the objects."""
        texts = self.texts or itertools.repeat("")
        token_bytes = self.token_bytes or itertools.repeat(b"")
        return zip(self.token_ids, self.logprobs, self.ranks, texts, token_bytes, strict=False)


@dataclass(frozen=True, slots=True)
class TokenScores:
    """One place of a sequence. What the request did not ask for is None."""

    chosen: Candidate
    others: Candidates = Candidates()
    """The likeliest in order, and then `logprob_token_ids`, without the chosen one."""
    entropy: float | None = None
    num_nans: int | None = None
    logits: np.ndarray | None = None
    hidden_state: np.ndarray | None = None
    log_kept: float | None = None
    """In the mode `normalized`, the log of the probability that top-k and the like kept."""


@dataclass(frozen=True, slots=True)
class DraftStats:
    num_verifications: int = 0
    num_drafted: int = 0
    num_accepted: int = 0
    accepted_histogram: tuple[int, ...] = ()
    """How many verifications accepted 0 tokens, 1, and so on."""

    def plus(self, drafted: int, accepted: int) -> "DraftStats":
        histogram = [*self.accepted_histogram, *[0] * (accepted + 1 - len(self.accepted_histogram))]
        histogram[accepted] += 1
        return DraftStats(
            self.num_verifications + 1, self.num_drafted + drafted, self.num_accepted + accepted, tuple(histogram)
        )


@dataclass(frozen=True, slots=True)
class RequestEvent:
    kind: EventKind
    timestamp: float
    """Seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """The three times add up to the request's stay in the engine."""

    stage: Stage
    events: list[RequestEvent]
    num_preemptions: int
    queue_seconds: float
    """Before its first step, and after each preemption."""
    prefill_seconds: float
    decode_seconds: float
    cached_tokens: dict[str, int]
    """By the tier that they came from: device, host, storage or peer."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False)
    """Only where the model writes one, which its chat template then needs back."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call that is being written. It becomes a `ToolCall` only if the model finishes it."""

    index: int
    """Numbers the calls that a sequence has begun, from 0."""
    name: str | None
    """In a call's first delta only, like `id`."""
    arguments: str
    """The pieces of one call join to its arguments as a JSON object."""
    id: str | None = None


@dataclass(frozen=True)
class Completion:
    """One sequence of an answer. When streaming, only what is new."""

    index: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or id that ended it, or with `abort`, "timeout" or "operator"."""
    scores: list[TokenScores] = field(default_factory=list)
    """For each new token, if the request asked for any score."""
    cumulative_logprob: float | None = None
    """Of all its new tokens so far, if they are scored or it is a beam."""
    beam_score: float | None = None
    """That sum under the length penalty."""
    reasoning: str = ""
    """Of a chat. Like the tool calls, it is not in `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)
    """Only in a stream whose results hold what is new."""


@dataclass(frozen=True)
class Result:
    completions: list[Completion]
    is_final: bool
    num_input_tokens: int
    num_output_tokens: int
    """So far, over all of the request's results."""
    num_cached_tokens: int
    """Prompt tokens that came from the cache."""
    prompt_scores: list[TokenScores] = field(default_factory=list)
    """In the first result only, like `context_logits`."""
    context_logits: np.ndarray | None = None
    drafts: DraftStats = field(default_factory=DraftStats)
    """So far."""
    metrics: RequestMetrics | None = field(default=None, compare=False)
    """As of the first token, and in the final result, of the end."""
    session_id: str | None = None
    session_turn: int | None = None
    """This request's number in its session, for `continue_from`."""
    num_echoed_tokens: int = 0
    """With `echo`, the prompt's ids that precede each sequence's own."""
    weight_version: str | None = None
    """As of the first token, and in the final result, of the end. None if it never reached the scheduler."""
    replica: int | None = None
    """Behind a router, the one that answered last."""
    kv_transfer_params: dict[str, Any] | None = None
    """In the final result of a request with `do_remote_decode`: what the request to the peer needs."""
    embedding: np.ndarray | None = None
    """In the final result only, like the next three."""
    class_scores: np.ndarray | None = None
    encoder_output: np.ndarray | None = None
    routed_experts: np.ndarray | None = None
    """[tokens, layers with experts, choices], for the prompt and all new tokens but the last."""

    @property
    def text(self) -> str:
        return self.completions[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.completions[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completions[0].finish_reason


@dataclass(frozen=True)
class Response:
    """Holds a result or an error. An error is a request's last response."""

    request_id: int
    client_id: Any = None
    result: Result | None = None
    error: HeadraceError | None = None

    @property
    def is_final(self) -> bool:
        return self.result is None or self.result.is_final

    @property
    def error_msg(self) -> str | None:
        return None if self.error is None else str(self.error)

    def has_error(self) -> bool:
        return self.error is not None
