"""OpenTelemetry spans, under the trace that a request names. The library is imported only if there is an endpoint."""

import logging
import os
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from headrace.api.layer_configs import ObservabilityConfig
from headrace.api.result import RequestMetrics
from headrace.base.errors import StartupError
from headrace.engine.tracing_endpoint import environment_protocol, traces_url
from headrace.protocol.request import ObservabilityParams

logger = logging.getLogger(__name__)

_EXPORT_DELAY_MILLISECONDS = 1000
_INSTALL_ADVICE = "pip install 'headrace[tracing]'"


class Tracer:
    def __init__(self, endpoint: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # An argument would win over the library's environment variables, so defaults are passed only without them.
        is_named = "service.name" in OTELResourceDetector().detect().attributes
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_DELAY_MILLISECONDS
        self._provider = TracerProvider(resource=Resource.create({} if is_named else {"service.name": "headrace"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint), schedule_delay_millis=delay))
        self._tracer = self._provider.get_tracer("headrace")

    def record(self, params: ObservabilityParams, metrics: RequestMetrics, entry: Mapping[str, Any]) -> None:
        """Sends a span for the request, with a child span for each period of queueing, of prefill and of decode."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers = {"traceparent": params.traceparent, "tracestate": params.tracestate}
        parent = TraceContextTextMapPropagator().extract({name: value for name, value in headers.items() if value})
        events = [(event.kind, int(event.timestamp * 1e9)) for event in metrics.events]
        attributes = {f"headrace.{name}": value for name, value in entry.items()}
        span = self._tracer.start_span("request", parent, trace.SpanKind.SERVER, attributes, start_time=events[0][1])
        context = trace.set_span_in_context(span)
        phase = "prefill"
        for (kind, began), (_, ended) in pairwise(events):
            if kind == "first_token":
                phase = "decode"
            name = "queue" if kind in ("queued", "preempted") else phase
            self._tracer.start_span(name, context, start_time=began).end(ended)
        if entry["finish_reason"] == "error":
            span.set_status(trace.StatusCode.ERROR)
        span.end(events[-1][1])

    def close(self) -> None:
        self._provider.shutdown()


def open_tracer(config: ObservabilityConfig) -> Tracer | None:
    """A cluster may set the environment variables for all its programs, so they alone never stop the start."""
    url = traces_url(config)
    if url is None:
        return None
    if not config.otlp_endpoint and environment_protocol() == "grpc":
        logger.warning("no spans are sent, since the OTEL_* variables ask for gRPC; set otlp_endpoint to an HTTP port")
        return None
    try:
        return Tracer(url)
    except ImportError:
        if config.otlp_endpoint:
            raise StartupError(f"otlp_endpoint needs OpenTelemetry: {_INSTALL_ADVICE}") from None
        logger.warning("no spans are sent, though the OTEL_* variables name a collector: %s", _INSTALL_ADVICE)
        return None
