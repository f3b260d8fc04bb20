"""Collects figures cheaply, and hands them to Triton's metrics API when flushed."""

import dataclasses
import logging
import random
from collections import Counter, deque
from typing import Any, Literal, get_args

import triton_python_backend_utils as pb_utils

from headrace.core.protocol import LOAD_TOTALS, Load
from headrace.errors import first_line
from headrace_triton.metric_families import ENGINE_FAMILIES, HISTOGRAMS, OUTCOMES, PREFIX, Family

logger = logging.getLogger(__name__)

Outcome = Literal["success", "cancelled", "error", "unavailable"]

_MOST_GAPS_PER_FLUSH = 64  # Triton takes one observation a call, so a busy server reports a sample


class Metrics:
    """`note_ended` and `observe` may be called from any thread, and the rest from one."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._labels = labels
        self._families: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._outcomes: deque[Outcome] = deque()
        self._observations: deque[tuple[str, float]] = deque()
        self._gaps: list[float] = []
        self._loads: list[Load] = []
        self._gauges: dict[str, int] = {}
        self._enabled = True
        try:
            for outcome in get_args(Outcome):
                self._metrics[outcome] = self._open(OUTCOMES, outcome=outcome)
            for family in HISTOGRAMS:
                self._metrics[family.name] = self._open(family)
        except pb_utils.TritonModelException as error:
            logger.warning("Triton refused the metrics, so none are reported: %s", first_line(error))
            self._enabled = False

    def _open(self, family: Family, **labels: str) -> Any:
        if family.name not in self._families:
            kind = getattr(pb_utils.MetricFamily, family.kind)
            self._families[family.name] = pb_utils.MetricFamily(PREFIX + family.name, family.help, kind)
        buckets = {"buckets": list(family.buckets)} if family.buckets else {}
        return self._families[family.name].Metric(labels=self._labels | labels, **buckets)

    @property
    def has_news(self) -> bool:
        return bool(self._outcomes or self._observations or self._gaps or self._loads)

    def observe(self, histogram: str, seconds: float) -> None:
        self._observations.append((histogram, seconds))

    def note_token_gap(self, seconds: float) -> None:
        self._gaps.append(seconds)

    def note_ended(self, outcome: Outcome, seconds: float = 0.0, queue_seconds: float | None = None) -> None:
        if queue_seconds is not None:
            self.observe("queue_time_seconds", queue_seconds)
        if outcome == "success":
            self.observe("request_duration_seconds", seconds)
        self._outcomes.append(outcome)

    def note_load(self, load: Load | None) -> None:
        if load is not None:
            self._loads.append(load)

    def note_engine_lost(self) -> None:
        if self._gauges or self._loads:
            self.note_load(Load())

    def flush(self) -> None:
        outcomes = Counter(self._outcomes.popleft() for _ in range(len(self._outcomes)))
        observations = [self._observations.popleft() for _ in range(len(self._observations))]
        gaps, loads, self._gaps, self._loads = self._gaps, self._loads, [], []
        if not self._enabled:
            return
        if loads:
            self._report_engine(loads)
        for gap in random.sample(gaps, min(len(gaps), _MOST_GAPS_PER_FLUSH)):
            self._metrics["time_between_tokens_seconds"].observe(gap)
        for histogram, seconds in observations:
            self._metrics[histogram].observe(seconds)
        for outcome, count in outcomes.items():
            self._metrics[outcome].increment(count)

    def _report_engine(self, loads: list[Load]) -> None:
        for field, latest in dataclasses.asdict(loads[-1]).items():
            # Opened late, since only one of the models that share an engine is told its load.
            if field not in self._metrics:
                self._metrics[field] = self._open(ENGINE_FAMILIES[field])
            if field in LOAD_TOTALS:
                if growth := sum(getattr(load, field) for load in loads):
                    self._metrics[field].increment(growth)
            elif self._gauges.get(field) != latest:
                self._metrics[field].set(latest)
                self._gauges[field] = latest

    def close(self) -> None:
        # In this order, or Triton crashes at unload.
        self._metrics.clear()
        self._families.clear()
