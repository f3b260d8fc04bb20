"""The replicas' reports of one operation, as one report."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.api.control_methods import Report

_SUMMED = (
    *("requests", "blocks", "frozen_objects", "running", "waiting", "tokens_used", "tokens_capacity"),
    *("generation_tokens", "tokens_per_second", "cpu_memory", "gpu_memory", "kv_blocks_used", "kv_blocks_cached"),
    *("kv_blocks_capacity", "drafted", "accepted", "on_device", "slots", "open", "preemptions"),
    *("transfers_waiting", "transfer_blocks_held", "transfers", "transfer_failures", "transfer_bytes"),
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


def merged(reports: Mapping[str, Report], names: Sequence[str]) -> Report:
    """What has no total is the first replica's. `names` has those that do not serve too."""
    each = [{"replica": name, "ready": name in reports} | reports.get(name, {}) for name in names]
    return _totals(list(reports.values())) | {
        "replicas": [{key: one[key] for key in one if key != "op"} for one in each]
    }


def _totals(reports: list[Report]) -> Report:
    def total(key: str, values: list[Any]) -> Any:
        return (
            _totals(values) if isinstance(values[0], dict) and key != "options" else _MERGERS.get(key, _first)(values)
        )

    return {key: total(key, [report[key] for report in reports]) for key in reports[0]}


def _first(values: list[Any]) -> Any:
    return values[0]
