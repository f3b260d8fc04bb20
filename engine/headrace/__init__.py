"""Headrace's engine as a library. Importing it does not import torch; starting an `Executor` does."""

from headrace.api.config import ExecutorConfig
from headrace.api.request import Request, SamplingConfig
from headrace.api.result import (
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
from headrace.api.stats import IterationStats, RequestStats, RequestStatsPerIteration
from headrace.base.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.executor import Executor
from headrace.text.parsers.output_parser import OutputParser, parse_output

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
