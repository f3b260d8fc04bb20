"""A front end's part: what a request says of how it is to be observed."""

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import show, unknown_name
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import ObservabilityParams


def resolve_observing(label: str, config: SamplingConfig, model: ModelInfo) -> ObservabilityParams:
    """Only the operator's names and values become labels, so no client can add series or text to the metrics."""
    for name, value in (config.labels or {}).items():
        if name not in model.metric_labels:
            raise RequestError(f"labels has an {unknown_name('name', str(name), model.metric_labels or ['none'])}")
        if value not in model.metric_labels[name]:
            raise RequestError(
                f"labels has {show(value)} as {name}; these are known: {', '.join(model.metric_labels[name])}"
            )
    return ObservabilityParams(label[:256], config.no_logs, config.traceparent, config.tracestate)
