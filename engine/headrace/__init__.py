"""Headrace's engine as a library. Importing it does not import torch; starting an `Executor` does."""

from typing import TYPE_CHECKING, Any

from headrace.api.config import ExecutorConfig
from headrace.api.request import Request, SamplingConfig
from headrace.api.result import (
    Candidate,
    Completion,
    DraftStats,
    Entity,
    RequestEvent,
    RequestMetrics,
    Response,
    Result,
    Segment,
    TokenScores,
    ToolCall,
    ToolCallDelta,
)
from headrace.api.stats import IterationStats, RequestStats, RequestStatsPerIteration
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.text.parsers.output_parser import OutputParser, parse_output

if TYPE_CHECKING:
    from headrace.executor import Executor

__all__ = [
    "Candidate",
    "Completion",
    "DraftStats",
    "Entity",
    "Executor",
    "ExecutorConfig",
    "HeadraceError",
    "IterationStats",
    "OutputParser",
    "Request",
    "RequestError",
    "RequestEvent",
    "RequestMetrics",
    "RequestStats",
    "RequestStatsPerIteration",
    "Response",
    "Result",
    "SamplingConfig",
    "Segment",
    "StartupError",
    "TokenScores",
    "ToolCall",
    "ToolCallDelta",
    "UnavailableError",
    "parse_output",
]


def __getattr__(name: str) -> Any:
    """Imports `Executor` on first use. It brings the whole step loop, which a server's frontends never run."""
    if name != "Executor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from headrace.executor import Executor

    return Executor
