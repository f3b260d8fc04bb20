"""Where spans are sent, by the option and by OpenTelemetry's environment variables."""

import os

import pytest

from headrace import ExecutorConfig, StartupError
from headrace.engine.tracing import open_tracer
from headrace.engine.tracing_endpoint import traces_url

BASE = "http://127.0.0.1:4318"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("endpoint", "variables", "wanted"),
    [
        (None, {}, None),
        (BASE, {}, f"{BASE}/v1/traces"),
        (f"{BASE}/?key=1", {}, f"{BASE}/v1/traces?key=1"),
        (f"{BASE}/spans", {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{BASE}/other"}, f"{BASE}/spans"),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{BASE}/otlp/"}, f"{BASE}/otlp/v1/traces"),
        (None, {"OTEL_EXPORTER_OTLP_ENDPOINT": BASE, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{BASE}/t"}, f"{BASE}/t"),
        (BASE, {"OTEL_SDK_DISABLED": "True"}, None),
        (BASE, {"OTEL_TRACES_EXPORTER": "none"}, None),
    ],
)
def test_the_url_of_spans(monkeypatch, endpoint, variables, wanted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert traces_url(ExecutorConfig(otlp_endpoint=endpoint).observability_config) == wanted


@pytest.mark.parametrize("endpoint", ["127.0.0.1:4318", "grpc://127.0.0.1:4317", "http://["])
def test_an_endpoint_that_is_no_http_url_is_refused(endpoint):
    with pytest.raises(StartupError, match="otlp_endpoint must be a URL like"):
        traces_url(ExecutorConfig(otlp_endpoint=endpoint).observability_config)


def test_variables_that_ask_for_grpc_are_named_and_do_not_stop_the_start(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", BASE)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    assert open_tracer(ExecutorConfig().observability_config) is None
    assert "ask for gRPC" in caplog.text
