"""Collects events cheaply, and hands them to Triton's metrics API when it is flushed."""

import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.base.errors import first_line
from headrace.protocol.load import LOAD_TOTALS, EngineLoad
from headrace_triton.metrics.families import (
    ENGINE_FAMILIES,
    Family,
    ValueSource,
    expert_event,
    expert_family,
    replica_families,
)

logger = logging.getLogger(__name__)

# Triton takes one observation a call, so of events that come with every token, a busy server reports a sample.
_SAMPLED_EVENTS = ("token gap", "accepted")
_SAMPLES_PER_SECOND = 20
_MAX_SAMPLE_BURST = 32


@dataclass
class _Series:
    """One of Triton's metric objects, and where its values come from."""

    metric: Any
    kind: str
    source: ValueSource
    last_value: float | None = None
    samples_spent_until: float = 0.0
    """The allowance of samples grows with time, and has been used up to this time of the monotonic clock."""

    def update(self, events: Mapping[str, list[float]], load: EngineLoad | None) -> None:
        if not isinstance(self.source, str):
            if load is not None:
                self._set(self.source(load))
            return
        values = events.get(self.source, [])
        if self.kind == "HISTOGRAM":
            if self.source in _SAMPLED_EVENTS:
                values = self._sample(values)
            for value in values:
                self.metric.observe(value)
            return
        growth = sum(values)
        # Triton raises for a negative increment, which would end the model.
        if growth > 0:
            self.metric.increment(growth)

    def _set(self, value: float) -> None:
        if value == self.last_value:
            return
        if self.kind == "GAUGE":
            self.metric.set(value)
        else:
            earlier = self.last_value or 0
            # A total that has fallen belongs to a new engine.
            self.metric.increment(value - earlier if value > earlier else value)
        self.last_value = value

    def _sample(self, values: list[float]) -> list[float]:
        now = time.monotonic()
        spent_until = max(self.samples_spent_until, now - _MAX_SAMPLE_BURST / _SAMPLES_PER_SECOND)
        count = min(len(values), int((now - spent_until) * _SAMPLES_PER_SECOND))
        self.samples_spent_until = spent_until + count / _SAMPLES_PER_SECOND
        return random.sample(values, count)


class MetricsReporter:
    """Any thread may call `record`. One thread calls the other methods."""

    def __init__(self, families: Iterable[Family], labels: dict[str, str]) -> None:
        self._labels = labels
        self._triton_families: dict[str, Any] = {}
        self._events: deque[tuple[str, float]] = deque()
        self._load: EngineLoad | None = None
        self._is_enabled = True
        self._model_series = self._open(families)
        self._model_family_names = set(self._triton_families)
        self._engine_series: list[_Series] = []
        self._replicas: set[str] = set()

    @property
    def needs_flush(self) -> bool:
        return bool(self._events or self._load)

    def record(self, event: str, value: float = 1) -> None:
        self._events.append((event, value))

    def record_load(self, load: EngineLoad, growth: EngineLoad | None) -> None:
        """Of the models that share an engine, only the one that is told the growth reports the engine's metrics."""
        self._load = load
        if growth is None:
            self._close_engine_metrics()
            return
        if not self._engine_series:
            self._engine_series = self._open([*ENGINE_FAMILIES, expert_family(len(load.expert_tokens))])
        for replica in load.replicas.keys() - self._replicas:
            self._replicas.add(replica)
            self._engine_series += self._open(replica_families(replica))
        for expert, num_tokens in enumerate(growth.expert_tokens):
            self.record(expert_event(expert), num_tokens)
        for name in LOAD_TOTALS:
            self.record(name, getattr(growth, name))

    def record_engine_lost(self) -> None:
        self._load = EngineLoad()

    def flush(self) -> None:
        events: dict[str, list[float]] = defaultdict(list)
        for _ in range(len(self._events)):
            event, value = self._events.popleft()
            events[event].append(value)
        load = self._load
        self._load = None
        for series in (*self._model_series, *self._engine_series):
            series.update(events, load)

    def close(self) -> None:
        # The series must go before their families, or Triton crashes when it unloads the model.
        self._model_series = []
        self._engine_series = []
        self._triton_families.clear()

    def _open(self, families: Iterable[Family]) -> list[_Series]:
        if not self._is_enabled:
            return []
        try:
            return [self._open_series(family, value) for family in families for value in family.series]
        except pb_utils.TritonModelException as error:
            logger.warning("Triton refused the metrics, so none are reported: %s", first_line(error))
            self._is_enabled = False
            return []

    def _open_series(self, family: Family, label_value: str) -> _Series:
        if family.name not in self._triton_families:
            kind = getattr(pb_utils.MetricFamily, family.kind)
            self._triton_families[family.name] = pb_utils.MetricFamily(family.name, family.help, kind)
        triton_family = self._triton_families[family.name]
        labels = dict(self._labels)
        if family.label:
            labels[family.label] = label_value
        if family.buckets:
            metric = triton_family.Metric(labels=labels, buckets=list(family.buckets))
        else:
            metric = triton_family.Metric(labels=labels)
        return _Series(metric, family.kind, family.series[label_value])

    def _close_engine_metrics(self) -> None:
        """Triton keeps a metric for as long as its family lives, so the families must go too."""
        self._engine_series = []
        self._replicas.clear()
        for name in self._triton_families.keys() - self._model_family_names:
            del self._triton_families[name]
