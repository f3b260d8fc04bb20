"""What the engine reports about a request, as plain data."""

from dataclasses import dataclass

import numpy as np

from headrace.api.result import FinishReason, RequestMetrics
from headrace.protocol.request import KvTransferTicket

INITIAL_WEIGHT_VERSION = "0"
"""The version of the weights that an engine starts with."""


@dataclass(frozen=True, slots=True)
class Finish:
    """Says why a sequence has finished."""

    reason: FinishReason
    stop_reason: str | int | None = None
    text_bytes: int | None = None
    """The length in bytes to which a stop string cuts the output's text."""
    error: str | None = None
    is_request_error: bool = False
    """The error is the request's own fault."""
    is_retryable: bool = False
    """The error is temporary, so the same request may succeed later."""


@dataclass(frozen=True, slots=True)
class SessionInfo:
    id: str
    turn: int | None = None
    num_input_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RequestSummary:
    """What the engine knows about a request as a whole."""

    num_cached_tokens: int = 0
    queue_seconds: float | None = None
    """This is None if the request never ran."""
    metrics: RequestMetrics | None = None
    session: SessionInfo | None = None
    num_input_tokens: int | None = None
    """The length of the prompt after the engine has encoded its images or audio."""
    weight_version: str | None = None
    kv_ticket: KvTransferTicket | None = None
    replica: int | None = None


@dataclass(frozen=True, slots=True)
class ScoreArrays:
    logits: np.ndarray | None
    hidden_state: np.ndarray | None


@dataclass(frozen=True, slots=True)
class TranscriptUpdate:
    seconds: float
    """The length of the whole recording."""
    language: str | None
    segments: list[tuple[float, float, int]]
    """Each new segment's start and end in seconds, and the number of the output's tokens that belong to it."""
    no_speech_prob: float | None = None
    """With log-probs, Whisper's probability that nobody speaks in the window of these segments."""


@dataclass(slots=True)
class EngineOutput:
    """What is new in one sequence. The last output of a request carries its summary."""

    request_id: int
    index: int
    token_ids: list[int]
    finish: Finish | None = None
    summary: RequestSummary | None = None
    first_summary: RequestSummary | None = None
    """The first output of a request carries the summary as of that moment."""
    scores: list[bytes] | None = None
    """For each token, its log-probs as the kernels have recorded them. The frontend unpacks them."""
    score_arrays: list[ScoreArrays] | None = None
    """For each token, the arrays that go with its log-probs, if the request wants any."""
    prompt_scores: list[bytes] | None = None
    context_logits: np.ndarray | None = None
    draft_counts: tuple[int, int] | None = None
    """The numbers of draft tokens that the step has proposed and accepted."""
    beam_scores: tuple[float, float] | None = None
    """A beam's cumulative log-prob and score. Its output holds all its tokens, and replaces the previous one."""
    arrays: dict[str, np.ndarray] | None = None
    """The arrays that come with the summary, each under the name of its field in `Result`."""
    transcript: TranscriptUpdate | None = None


class SingleToken(EngineOutput):
    """One token of a request's only sequence, with its log-probs and nothing else.

    Most outputs are of this kind. It holds no list, and its other fields are constants, so it is far cheaper to build.
    """

    __slots__ = ("record", "token_id")
    index = 0
    finish = None
    summary = None
    first_summary = None
    score_arrays = None
    prompt_scores = None
    context_logits = None
    draft_counts = None
    beam_scores = None
    transcript = None
    arrays = None

    def __init__(self, request_id: int, token_id: int, record: bytes | None) -> None:
        self.request_id = request_id
        self.token_id = token_id
        self.record = record

    @property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return [self.token_id]

    @property
    def scores(self) -> list[bytes] | None:  # type: ignore[override]
        return None if self.record is None else [self.record]
