"""Merges the replicas' reports of one operation into one report."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.api.control_methods import Report

_SUMMED = (
    "requests",
    "blocks",
    "frozen_objects",
    "running",
    "waiting",
    "tokens_used",
    "tokens_capacity",
    "generation_tokens",
    "tokens_per_second",
    "cpu_memory",
    "gpu_memory",
    "kv_blocks_used",
    "kv_blocks_cached",
    "kv_blocks_capacity",
    "drafted",
    "accepted",
    "on_device",
    "slots",
    "open",
    "preemptions",
    "transfers_waiting",
    "transfer_blocks_held",
    "transfers",
    "transfer_failures",
    "transfer_bytes",
    "transfer_seconds",
)
_MERGERS: dict[str, Callable[[list[Any]], Any]] = dict.fromkeys(_SUMMED, sum)
_MERGERS |= {
    "cache_hit_rate": statistics.fmean,
    "oldest_seconds": max,
    "step_seconds": max,
    "tokens": lambda counts: np.sum(counts, axis=0).tolist(),
    "engine_pid": lambda _: os.getpid(),
}


def merge_reports(reports: Mapping[str, Report], names: Sequence[str]) -> Report:
    """Returns the totals, and each replica's report under "replicas". `names` includes those that do not serve."""
    replicas = []
    for name in names:
        entry = {"replica": name, "ready": name in reports} | reports.get(name, {})
        entry.pop("op", None)
        replicas.append(entry)
    return _totals(list(reports.values())) | {"replicas": replicas}


def _totals(reports: list[Report]) -> Report:
    return {key: _total(key, [report[key] for report in reports]) for key in reports[0]}


def _total(key: str, values: list[Any]) -> Any:
    """A key that has no merger gets the first replica's value."""
    if isinstance(values[0], dict) and key != "options":
        return _totals(values)
    if key in _MERGERS:
        return _MERGERS[key](values)
    return values[0]
