"""Reads what a request has beside its tensors: its parameters, who has sent it, and how it is to be observed."""

import contextlib
import json
from typing import Any

from headrace.base.errors import RequestError, first_line
from headrace_triton.api_keys import AUTHORIZATION

MAX_PARAMETERS = 256
MAX_PARAMETER_BYTES = 2**24
_OBSERVABILITY_OPTIONS = ("no_logs", "no_metrics", "labels", "traceparent", "tracestate")


def read_parameters(request: Any) -> tuple[dict[str, Any], int]:
    """Returns the parameters, and their size as JSON."""
    try:
        text = request.parameters() or "{}"
        size = len(text.encode())
        if size > MAX_PARAMETER_BYTES:
            raise RequestError(
                f"the request parameters have {size} bytes; the limit is {MAX_PARAMETER_BYTES}, "
                "and max_request_bytes counts them too"
            )
        # Counting the keys first spares parsing a million of them. A quote inside a string has a backslash before it.
        if text.count('":') - text.count('\\":') > MAX_PARAMETERS:
            raise RequestError(f"the request has more than {MAX_PARAMETERS} parameters, which is the limit")
        parameters = dict(json.loads(text))
    except RequestError:
        raise
    except ValueError as error:
        cause = first_line(error)
        raise RequestError(f"the request parameters must be UTF-8 text or finite numbers: {cause}") from None
    if len(parameters) > MAX_PARAMETERS:
        raise RequestError(f"the request has more than {MAX_PARAMETERS} parameters, which is the limit")
    return parameters, size


def pop_authorization(parameters: dict[str, Any]) -> object:
    """Removes every spelling of the header, so that no message can quote it, and returns the last value or None."""
    values = [parameters.pop(name) for name in list(parameters) if name.lower() == AUTHORIZATION]
    return values[-1] if values else None


def pop_observability_options(parameters: dict[str, Any], traced_request: Any) -> dict[str, Any]:
    """Removes and returns the options for logs, metrics and traces, which are request parameters in every dialect.

    Triton makes parameters of the headers that it is told to forward. Its own trace of `traced_request` wins over
    those.
    """
    names = [name for name in parameters if name.lower() in _OBSERVABILITY_OPTIONS]
    options = {name.lower(): parameters.pop(name) for name in names}
    # There may be no request or no trace, or the trace may not be OpenTelemetry's.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        context = json.loads(traced_request.trace().get_context())
        options |= {name: context[name] for name in ("traceparent", "tracestate") if context.get(name)}
    return {name: value for name, value in options.items() if value != ""}
