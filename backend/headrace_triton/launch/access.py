"""The arguments that make Triton pass headers to the models, and keep tenants out of its administration."""

import secrets
from collections.abc import Sequence

from headrace.base.errors import StartupError
from headrace.integration import is_loopback
from headrace_triton.api_keys import AUTHORIZATION, KEY_VARIABLE
from headrace_triton.launch.endpoints import triton_option, triton_options
from headrace_triton.launcher_link import CLIENT_PARAMETER

_ADMINISTRATION = ("shared-memory", "trace", "logging", "model-repository")
_RESTRICTING_FLAGS = {"http": "--http-restricted-api", "grpc": "--grpc-restricted-protocol"}
# A header's name cannot have spaces, so it does no harm that the process list shows the value.
_IMPOSSIBLE_HEADER = "closed while the server has API keys"


def check_anonymous(addresses: Sequence[str]) -> None:
    """Refuses to let a server without API keys listen on any address other than loopback."""
    exposed = [address for address in addresses if not is_loopback(address)]
    if exposed:
        raise StartupError(
            f"anyone who can reach {exposed[0]} could use this server; give it keys with --api-key, --api-key-file or "
            f"{KEY_VARIABLE}, or add --allow-anonymous"
        )


def forwarding_arguments(service: str, given: Sequence[str], has_keys: bool, traces: bool) -> list[str]:
    """Returns arguments that forward headers. They must follow the `given` ones, whose pattern they include."""
    names = [CLIENT_PARAMETER]
    if has_keys:
        names.append(AUTHORIZATION)
    if traces:
        names += ["traceparent", "tracestate"]
    flag = f"--{service}-header-forward-pattern"
    pattern = f"(?i:^({'|'.join(names)})$)"
    if given_pattern := triton_option(given, flag):
        pattern += f"|(?:{given_pattern})"
    return [f"{flag}={pattern}"]


def restricting_arguments(service: str, given: Sequence[str]) -> list[str]:
    """Returns arguments that close each administrative API that the operator has not put behind a header."""
    flag = _RESTRICTING_FLAGS[service]
    restricted = {api for value in triton_options(given, flag) for api in value.partition(":")[0].split(",")}
    closed = [api for api in _ADMINISTRATION if api not in restricted]
    if not closed:
        return []
    return [f"{flag}={','.join(closed)}:{_IMPOSSIBLE_HEADER}={secrets.token_hex(16)}"]
