"""Disaggregated prefill and decode in TensorRT-LLM's terms, where prefill is the context phase.

The parameter `request_type` chooses the phase. The opaque bytes of `context_phase_params` are `kv_transfer_params` as
JSON.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.base.errors import RequestError
from headrace.base.messages import show

_BOTH_PHASES = "context_and_generation"
_REQUEST_TYPES = (_BOTH_PHASES, "context_only", "generation_only")
_ROW_PADDING = b"\xff"


def pack_transfer_params(params: Mapping[str, Any]) -> list[int]:
    return list(json.dumps(params).encode())


def unpack_transfer_params(parameters: Mapping[str, Any], packed: Sequence[int] | None) -> Mapping[str, Any] | None:
    """Returns the option `kv_transfer_params`. `packed` is the input `context_phase_params`."""
    request_type = parameters.get("request_type", _BOTH_PHASES)
    if request_type not in _REQUEST_TYPES:
        raise RequestError(f"request_type must be one of {', '.join(_REQUEST_TYPES)}, not {show(request_type)}")
    if (request_type == "generation_only") != bool(packed):
        raise RequestError("context_phase_params must be given exactly if request_type is generation_only")
    if not packed:
        return {"do_remote_decode": True} if request_type == "context_only" else None
    try:
        params = json.loads(bytes(packed).rstrip(_ROW_PADDING))
    except (ValueError, TypeError, RecursionError):
        params = None
    if not isinstance(params, dict) or not params.get("do_remote_prefill"):
        raise RequestError("context_phase_params is not what a context_only request to Headrace returned")
    return params


def refuse_phases(parameters: Mapping[str, Any]) -> None:
    """The text models lack `context_phase_params`, so they cannot run one phase alone."""
    request_type = parameters.get("request_type", _BOTH_PHASES)
    if request_type != _BOTH_PHASES:
        raise RequestError(
            f"request_type is {show(request_type)}, which only the model tensorrt_llm over token ids can apply"
        )
