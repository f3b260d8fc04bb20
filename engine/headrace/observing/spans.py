"""OpenTelemetry spans, under the trace that a request names. The library is imported only if there is an endpoint."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from headrace.core.protocol import Observing
from headrace.errors import StartupError
from headrace.result import RequestMetrics


class Tracer:
    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._provider = TracerProvider(resource=Resource.create({"service.name": "headrace"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), schedule_delay_millis=1000))
        self._tracer = self._provider.get_tracer("headrace")

    def record(self, observing: Observing, metrics: RequestMetrics, facts: Mapping[str, Any]) -> None:
        """A span for the request, and under it one for each stretch in the queue, of prefill and of decode."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers = {"traceparent": observing.traceparent, "tracestate": observing.tracestate}
        parent = TraceContextTextMapPropagator().extract({name: value for name, value in headers.items() if value})
        moments = [(event.kind, int(event.timestamp * 1e9)) for event in metrics.events]
        attributes = {f"headrace.{name}": value for name, value in facts.items()}
        span = self._tracer.start_span("request", parent, trace.SpanKind.SERVER, attributes, start_time=moments[0][1])
        context, phase = trace.set_span_in_context(span), "prefill"
        for (kind, began), (_, ended) in pairwise(moments):
            phase = "decode" if kind == "first_token" else phase
            name = "queue" if kind in ("queued", "preempted") else phase
            self._tracer.start_span(name, context, start_time=began).end(ended)
        if facts["finish_reason"] == "error":
            span.set_status(trace.StatusCode.ERROR)
        span.end(moments[-1][1])

    def close(self) -> None:
        self._provider.shutdown()


def open_tracer(endpoint: str | None) -> Tracer | None:
    try:
        return Tracer(endpoint) if endpoint else None
    except ImportError:
        raise StartupError("otlp_endpoint needs OpenTelemetry: pip install 'headrace[tracing]'") from None
