"""Collects figures cheaply, and hands them to Triton's metrics API when flushed."""

import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.core.load import LOAD_TOTALS, Load
from headrace.errors import first_line
from headrace_triton.metrics.families import OF_THE_ENGINE, Family, Source, of_experts, of_replica

logger = logging.getLogger(__name__)

# Triton takes one observation a call, so of events that come with every token, a busy server reports a sample.
_SAMPLED, _SAMPLES_PER_SECOND, _MOST_SAVED_SAMPLES = ("token gap", "accepted"), 20, 32


@dataclass
class _Series:
    metric: Any
    kind: str
    source: Source
    value: float | None = None
    samples_paid_until: float = 0.0

    def update(self, events: Mapping[str, list[float]], load: Load | None) -> None:
        if not isinstance(self.source, str):
            if load is not None and (value := self.source(load)) != self.value:
                if self.kind == "GAUGE":
                    self.metric.set(value)
                else:  # a total that has fallen is a new engine's
                    self.metric.increment(value - earlier if value > (earlier := self.value or 0) else value)
                self.value = value
        elif self.kind == "HISTOGRAM":
            values = events.get(self.source, [])
            for value in self._sample(values) if self.source in _SAMPLED else values:
                self.metric.observe(value)
        elif (growth := sum(events.get(self.source, ()))) > 0:  # Triton raises for less, which would end the model
            self.metric.increment(growth)

    def _sample(self, values: list[float]) -> list[float]:
        now = time.monotonic()
        paid_until = max(self.samples_paid_until, now - _MOST_SAVED_SAMPLES / _SAMPLES_PER_SECOND)
        count = min(len(values), int((now - paid_until) * _SAMPLES_PER_SECOND))
        self.samples_paid_until = paid_until + count / _SAMPLES_PER_SECOND
        return random.sample(values, count)


class Reporter:
    """`note` may be called from any thread, and the rest from one."""

    def __init__(self, families: Iterable[Family], labels: dict[str, str]) -> None:
        self._labels = labels
        self._families: dict[str, Any] = {}
        self._events: deque[tuple[str, float]] = deque()
        self._load: Load | None = None
        self._enabled = True
        self._own = self._open(families)
        self._own_families = set(self._families)
        self._of_the_engine: list[_Series] = []
        self._replicas: set[str] = set()

    def _open(self, families: Iterable[Family]) -> list[_Series]:
        try:
            return [self._series(one, value) for one in families for value in one.series] if self._enabled else []
        except pb_utils.TritonModelException as error:
            logger.warning("Triton refused the metrics, so none are reported: %s", first_line(error))
            self._enabled = False
            return []

    def _series(self, family: Family, value: str) -> _Series:
        if family.name not in self._families:
            kind = getattr(pb_utils.MetricFamily, family.kind)
            self._families[family.name] = pb_utils.MetricFamily(family.name, family.help, kind)
        buckets = {"buckets": list(family.buckets)} if family.buckets else {}
        labels = self._labels | ({family.label: value} if family.label else {})
        return _Series(self._families[family.name].Metric(labels=labels, **buckets), family.kind, family.series[value])

    @property
    def has_news(self) -> bool:
        return bool(self._events or self._load)

    def note(self, event: str, value: float = 1) -> None:
        self._events.append((event, value))

    def note_load(self, load: Load, growth: Load | None) -> None:
        """Of the models that share an engine, only the one that is told the growth reports the engine's metrics."""
        self._load = load
        families = *OF_THE_ENGINE, of_experts(len(load.expert_tokens))
        if growth is None:
            self._close_engine_metrics()
        elif not self._of_the_engine:
            self._of_the_engine = self._open(families)
        earlier, self._replicas = self._replicas, self._replicas | load.replicas.keys() if growth else set()
        self._of_the_engine += self._open(one for name in self._replicas - earlier for one in of_replica(name))
        for expert, count in enumerate(growth.expert_tokens if growth else ()):
            self.note(f"expert {expert}", count)
        for name in LOAD_TOTALS if growth else ():
            self.note(name, getattr(growth, name))

    def _close_engine_metrics(self) -> None:
        """Triton keeps a metric for as long as its family lives, so the families must go too."""
        self._of_the_engine = []
        for name in self._families.keys() - self._own_families:
            del self._families[name]

    def note_engine_lost(self) -> None:
        self._load = Load()

    def flush(self) -> None:
        events: dict[str, list[float]] = defaultdict(list)
        for event, value in (self._events.popleft() for _ in range(len(self._events))):
            events[event].append(value)
        load, self._load = self._load, None
        for series in (*self._own, *self._of_the_engine):
            series.update(events, load)

    def close(self) -> None:
        # In this order, or Triton crashes at unload.
        self._own, self._of_the_engine = [], []
        self._families.clear()
