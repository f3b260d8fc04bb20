"""Headrace's engine as a library. Importing it does not import torch; starting an `Executor` does."""

from headrace.config import ExecutorConfig
from headrace.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.executor import Executor
from headrace.request import Request, SamplingConfig
from headrace.result import (
    Candidate,
    Completion,
    DraftStats,
    RequestEvent,
    RequestMetrics,
    Response,
    Result,
    TokenScores,
    ToolCall,
    ToolCallDelta,
)
from headrace.stats import IterationStats, RequestStats, RequestStatsPerIteration
from headrace.text.structure import OutputParser, parse_output

__all__ = [
    "Candidate",
    "Completion",
    "DraftStats",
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
    "StartupError",
    "TokenScores",
    "ToolCall",
    "ToolCallDelta",
    "UnavailableError",
    "parse_output",
]
