"""The control model: who may use it, and how its requests reach the engine."""

import hmac
import os
from collections.abc import Sequence
from typing import Any

from headrace.api.operations import parse_operation
from headrace.base.errors import RequestError, StartupError
from headrace.base.json_parsing import parse_json
from headrace.integration import Control, is_loopback
from headrace_triton.launch.endpoints import triton_option

TOKEN_VARIABLE = "HEADRACE_CONTROL_TOKEN"
PUBLIC_ADDRESS_VARIABLE = "HEADRACE_PUBLIC_ADDRESS"
"""Under `headrace serve`, it holds the address of the proxy that stands before Triton's Unix socket."""


def check_exposure(addresses: Sequence[str]) -> None:
    """Refuses a control model that other machines could reach without a token."""
    if not os.environ.get(TOKEN_VARIABLE) and not all(map(is_loopback, addresses)):
        raise StartupError(f"the control model needs a token on an address other than loopback; set {TOKEN_VARIABLE}")


def listening_addresses(triton_arguments: Sequence[str]) -> list[str]:
    """Returns the addresses on which a tritonserver takes requests. By default, it listens on all of them."""

    def is_on(service: str, default: str) -> bool:
        return (triton_option(triton_arguments, f"--allow-{service}") or default).lower() not in ("false", "off", "0")

    services = [service for service in ("http", "grpc") if is_on(service, "true")]
    services += [service for service in ("sagemaker", "vertex-ai") if is_on(service, "false")]
    addresses = [triton_option(triton_arguments, f"--{service}-address") or "0.0.0.0" for service in services]
    return [
        os.environ.get(PUBLIC_ADDRESS_VARIABLE, address) if address.startswith("unix:") else address
        for address in addresses
    ]


def read_control(control_id: int, text: str, tensors: Any) -> Control:
    """Checks the token before anything else is said about the request."""
    try:
        given = parse_json("request", text)
    except RequestError:
        given = None  # The parser's error would quote the token.
    if not isinstance(given, dict):
        raise RequestError('request must be a JSON object, as in {"op": "flush_cache"}')
    token = str(given.pop("token", ""))
    expected = os.environ.get(TOKEN_VARIABLE)
    if expected and not hmac.compare_digest(token.encode(errors="replace"), os.fsencode(expected)):
        raise RequestError("the token is missing or wrong")
    op = given.pop("op", None)
    if "tensors" in given:
        raise RequestError("tensors is an input of its own, beside request")
    if tensors is not None:
        given["tensors"] = tensors
    operation = parse_operation(op, given)
    arguments = {name: value for name, value in operation.changed().items() if name != "tensors"}
    return Control.of(control_id, operation.op, arguments, tensors)
