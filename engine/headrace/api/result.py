"""The responses and results that a caller gets back."""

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
"""This is the `stop_reason` of a request that its deadline has aborted."""
OPERATOR = "operator"
"""This is the `stop_reason` of a request that a control operation has aborted."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A token with its log-prob at one position."""

    token_id: int
    logprob: float
    rank: int
    """The likeliest token has the rank 1."""
    text: str = field(default="", compare=False)
    """The characters that this token completes. The texts of the chosen tokens join to the output's text."""
    token_bytes: bytes = field(default=b"", compare=False)
    """The exact bytes that the token stands for, which may be part of a character."""


@dataclass(frozen=True, slots=True)
class Candidates:
    """A sequence of `Candidate`, kept as columns.

    A long output can have millions. As objects, they would make each garbage collection stop all streams for a second.
    """

    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()
    texts: tuple[str, ...] = field(default=(), compare=False)
    """This and `token_bytes` are empty if the model has no tokenizer."""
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
    """The log-probs and related values at one position of a sequence. What the request did not ask for is None."""

    chosen: Candidate
    others: Candidates = Candidates()
    """The likeliest tokens in order, and then those of `logprob_token_ids`. The chosen token is left out."""
    entropy: float | None = None
    num_nans: int | None = None
    logits: np.ndarray | None = None
    hidden_state: np.ndarray | None = None
    log_kept: float | None = None
    """With `logprobs_mode` normalized, the log of the probability mass that top-k, top-p and min-p have kept."""


@dataclass(frozen=True, slots=True)
class DraftStats:
    """Counts the draft tokens that speculative decoding has proposed and accepted for a request."""

    num_verifications: int = 0
    num_drafted: int = 0
    num_accepted: int = 0
    accepted_histogram: tuple[int, ...] = ()
    """Entry i is the number of verifications that accepted i tokens."""

    def plus(self, drafted: int, accepted: int) -> "DraftStats":
        """Returns these counts with one more verification."""
        histogram = list(self.accepted_histogram)
        while len(histogram) <= accepted:
            histogram.append(0)
        histogram[accepted] += 1
        return DraftStats(
            self.num_verifications + 1, self.num_drafted + drafted, self.num_accepted + accepted, tuple(histogram)
        )


@dataclass(frozen=True, slots=True)
class RequestEvent:
    kind: EventKind
    timestamp: float
    """The time of the event, in seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """The timeline of a request. The queue, prefill and decode times add up to its time in the engine."""

    stage: Stage
    events: list[RequestEvent]
    num_preemptions: int
    queue_seconds: float
    """The time spent waiting before the first step, and after each preemption."""
    prefill_seconds: float
    decode_seconds: float
    cached_tokens: dict[str, int]
    """The cached prompt tokens, by the tier that they came from: device, host, storage or peer."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = field(default=None, compare=False)
    """The call has an id only if the model writes one. Its chat template then needs that id back."""


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call that is being written. It becomes a `ToolCall` only if the model finishes it."""

    index: int
    """The index of the call among those that the sequence has begun, from 0."""
    name: str | None
    """Only the first delta of a call has its `name` and its `id`."""
    arguments: str
    """The pieces of one call join to its arguments as a JSON object."""
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of a transcript, with its times in seconds."""

    start: float
    end: float
    text: str
    token_ids: list[int]
    no_speech_prob: float | None = None
    """With `logprobs`, Whisper's probability that nobody speaks in the 30 seconds that the segment is from."""


@dataclass(frozen=True, slots=True)
class Entity:
    """A token, or a run of them, to which a token classifier has given a label."""

    label: str
    score: float
    start: int
    """This and `end` are offsets in the characters of the request's text."""
    end: int
    text: str


@dataclass(frozen=True)
class Completion:
    """One sequence of a request's output. When streaming, it holds only what is new."""

    index: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or token id that ended the sequence. After an abort, it may be "timeout" or "operator"."""
    scores: list[TokenScores] = field(default_factory=list)
    """There is an entry for each generated token, if the request asked for log-probs, logits or hidden states."""
    cumulative_logprob: float | None = None
    """The sum of the log-probs of all tokens generated so far. It is set for beams, and if log-probs are returned."""
    beam_score: float | None = None
    """A beam's `cumulative_logprob` under the length penalty."""
    reasoning: str = ""
    """The reasoning of a chat reply. Like the tool calls, it is not in `text`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)
    """The new parts of tool calls. Only a stream whose results are incremental has them."""


@dataclass(frozen=True)
class Result:
    """A request's whole output or, when streaming, the part that is new."""

    completions: list[Completion]
    is_final: bool
    num_input_tokens: int
    num_output_tokens: int
    """The number of tokens generated so far, over all of the request's results."""
    num_cached_tokens: int
    """The number of prompt tokens that came from the prefix cache."""
    prompt_scores: list[TokenScores] = field(default_factory=list)
    """Only the first result has `prompt_scores` and `context_logits`."""
    context_logits: np.ndarray | None = None
    drafts: DraftStats = field(default_factory=DraftStats)
    """The counts of speculative decoding so far."""
    metrics: RequestMetrics | None = field(default=None, compare=False)
    """The metrics as of the first token or, in the final result, as of the finish."""
    session_id: str | None = None
    session_turn: int | None = None
    """This request's turn in its session, which a later request may give as `continue_from`."""
    num_echoed_tokens: int = 0
    """With `echo`, the number of prompt tokens that precede each sequence's generated ones."""
    weight_version: str | None = None
    """The version of the weights as of the first token or, in the final result, as of the finish.

    It is None if the request never reached the scheduler.
    """
    replica: int | None = None
    """Behind a router, the replica that ran the request last."""
    kv_transfer_params: dict[str, Any] | None = None
    """The final result of a request with `do_remote_decode` has these parameters for the request to the peer."""
    embedding: np.ndarray | None = None
    """Only the final result has this field and those after it, up to `routed_experts`."""
    sparse_embedding: dict[int, float] | None = None
    """A sparse encoder's `embedding` without its zeros, by token id."""
    class_scores: np.ndarray | None = None
    labels: dict[str, float] | None = None
    """The probability of each of a classifier's labels, as transformers' pipeline gives it."""
    token_logits: np.ndarray | None = None
    """A token classifier's logits, with the shape [tokens, labels]."""
    entities: list[Entity] | None = None
    """A token classifier's findings in a text. Tokens with the label O are left out."""
    encoder_output: np.ndarray | None = None
    routed_experts: np.ndarray | None = None
    """The experts of all tokens but the last generated one, with the shape [tokens, MoE layers, top-k]."""
    segments: list[Segment] = field(default_factory=list)
    """The new segments of a transcript with timestamps."""
    language: str | None = None
    """The code of the language that Whisper has heard in an audio file, or was told."""
    audio_seconds: float | None = None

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
