"""What the engine reports of a request."""

from dataclasses import dataclass

import numpy as np

from headrace.api.result import FinishReason, RequestMetrics, TokenScores
from headrace.protocol.request import KvTransferTicket

FIRST_VERSION = "0"
"""Of the weights that an engine starts with."""


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_reason: str | int | None = None
    text_bytes: int | None = None
    """Where a stop string cuts the answer's bytes."""
    error: str | None = None
    refused: bool = False
    """The error is the request's own fault."""
    unavailable: bool = False
    """Or it will pass."""


@dataclass(frozen=True, slots=True)
class SessionInfo:
    id: str
    turn: int | None = None
    num_input_tokens: int = 0


@dataclass(frozen=True, slots=True)
class RequestSummary:
    num_cached_tokens: int = 0
    queue_seconds: float | None = None
    """None if the request never ran."""
    metrics: RequestMetrics | None = None
    session: SessionInfo | None = None
    num_input_tokens: int | None = None
    """With images and audio as the engine has encoded them."""
    weight_version: str | None = None
    ticket: KvTransferTicket | None = None
    replica: int | None = None


@dataclass(slots=True)
class EngineOutput:
    """News of one sequence. The last of a request carries its summary."""

    request_id: int
    index: int
    token_ids: list[int]
    finish: Finish | None = None
    summary: RequestSummary | None = None
    first_summary: RequestSummary | None = None
    """The same facts, with a request's first delta."""
    scores: list[TokenScores] | None = None
    prompt_scores: list[TokenScores] | None = None
    context_logits: np.ndarray | None = None
    verified: tuple[int, int] | None = None
    """Tokens drafted, and accepted."""
    beam: tuple[float, float] | None = None
    """Its cumulative log-prob and its score. A beam's delta holds all its tokens, and replaces the last one."""
    arrays: dict[str, np.ndarray] | None = None
    """With the summary, by the fields of `Result`."""
    is_single_token: bool = False
    """It promises that this output is one token of a request's only sequence, and holds nothing else."""
