"""`request_type` and `context_phase_params`, whose opaque bytes are `kv_transfer_params` as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.base.errors import RequestError
from headrace.base.option_types import show

_WHOLE = "context_and_generation"
_KINDS = (_WHOLE, "context_only", "generation_only")


def packed(params: Mapping[str, Any]) -> list[int]:
    return list(json.dumps(params).encode())


def transfer_params(parameters: Mapping[str, Any], context: Sequence[int] | None) -> Mapping[str, Any] | None:
    if (kind := parameters.get("request_type", _WHOLE)) not in _KINDS:
        raise RequestError(f"request_type must be one of {', '.join(_KINDS)}, not {show(kind)}")
    if (kind == "generation_only") != bool(context):
        raise RequestError("context_phase_params must be given exactly if request_type is generation_only")
    if not context:
        return {"do_remote_decode": True} if kind == "context_only" else None
    try:
        params = json.loads(bytes(context).rstrip(b"\xff"))  # which pads the rows of a batch
    except (ValueError, TypeError, RecursionError):
        params = None
    if not isinstance(params, dict) or not params.get("do_remote_prefill"):
        raise RequestError("context_phase_params is not what a context_only request to Headrace returned")
    return params


def refuse_phases(parameters: Mapping[str, Any]) -> None:
    """For the models that lack the tensor."""
    if (kind := parameters.get("request_type", _WHOLE)) != _WHOLE:
        raise RequestError(f"request_type is {show(kind)}, which only the model tensorrt_llm over token ids can apply")
