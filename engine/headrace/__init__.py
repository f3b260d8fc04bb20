"""Headrace's engine as a library. Importing it does not import torch; starting an `Executor` does."""

from headrace.config import ExecutorConfig
from headrace.errors import HeadraceError, RequestError, StartupError, UnavailableError
from headrace.executor import Executor
from headrace.request import Request, SamplingConfig
from headrace.result import Candidate, Completion, DraftStats, Response, Result, TokenScores
from headrace.stats import IterationStats, RequestStats, RequestStatsPerIteration

__all__ = [
    "Candidate",
    "Completion",
    "DraftStats",
    "Executor",
    "ExecutorConfig",
    "HeadraceError",
    "IterationStats",
    "Request",
    "RequestError",
    "RequestStats",
    "RequestStatsPerIteration",
    "Response",
    "Result",
    "SamplingConfig",
    "StartupError",
    "TokenScores",
    "UnavailableError",
]
