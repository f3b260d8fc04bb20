"""Finds the URL for spans, in `otlp_endpoint` or else in OpenTelemetry's environment variables."""

import os
from urllib.parse import urlsplit

from headrace.api.layer_configs import ObservabilityConfig
from headrace.base.errors import StartupError
from headrace.base.messages import show

_TRACES_PATH = "/v1/traces"


def traces_url(config: ObservabilityConfig) -> str | None:
    """Returns None if tracing is off."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower():
        return None
    if config.otlp_endpoint:
        return _with_default_path(config.otlp_endpoint)
    if url := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        return url
    if base := os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        return base.rstrip("/") + _TRACES_PATH
    return None


def environment_protocol() -> str:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    return protocol or "http/protobuf"


def _with_default_path(endpoint: str) -> str:
    """A URL without a path names a collector, which takes spans at the standard path."""
    try:
        url = urlsplit(endpoint)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise StartupError(f"otlp_endpoint must be a URL like http://127.0.0.1:4318, not {show(endpoint)}")
    return endpoint if url.path.strip("/") else url._replace(path=_TRACES_PATH).geturl()
