"""Reads what a request has beside its tensors: its parameters, who has sent it, and how it is to be observed."""

import contextlib
import json
from typing import Any

from headrace.base.errors import RequestError, first_line
from headrace_triton.api_keys import AUTHORIZATION
from headrace_triton.launcher_link import CLIENT_PARAMETER

MAX_PARAMETERS = 256
MAX_PARAMETER_BYTES = 2**24
_FROM_HEADERS = (AUTHORIZATION, CLIENT_PARAMETER)
_MAX_HEADER_BYTES = 4096
_OBSERVABILITY_OPTIONS = ("no_logs", "no_metrics", "labels", "traceparent", "tracestate")


def read_parameters(request: Any) -> tuple[dict[str, Any], int]:
    """Returns the parameters, and their size as JSON. Those that `serve` makes of headers count toward no limit."""
    try:
        text = request.parameters() or "{}"
        size = len(text.encode())
        _check_size(size, slack=_MAX_HEADER_BYTES)
        # Counting the keys first spares parsing a million of them. A quote inside a string has a backslash before it.
        _check_count(text.count('":') - text.count('\\":') - len(_FROM_HEADERS))
        parameters = dict(json.loads(text))
    except RequestError:
        raise
    except ValueError as error:
        cause = first_line(error)
        raise RequestError(f"the request parameters must be UTF-8 text or finite numbers: {cause}") from None
    added = [f',"{name}":"{parameters[name]}"' for name in _FROM_HEADERS if isinstance(parameters.get(name), str)]
    size -= min(sum(map(len, added)), _MAX_HEADER_BYTES)
    _check_size(size)
    _check_count(len(parameters) - len(added))
    return parameters, size


def _check_size(size: int, slack: int = 0) -> None:
    if size > MAX_PARAMETER_BYTES + slack:
        raise RequestError(
            f"the request parameters have {size} bytes; the limit is {MAX_PARAMETER_BYTES}, "
            "and max_request_bytes counts them too"
        )


def _check_count(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise RequestError(f"the request has more than {MAX_PARAMETERS} parameters, which is the limit")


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
