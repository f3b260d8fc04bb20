"""Parses a client's JSON within limits on its size and depth."""

import json
from typing import Any

from headrace.base.errors import RequestError
from headrace.base.messages import show

MAX_TEXT_BYTES = 2**25
MAX_JSON_DEPTH = 100
MAX_JSON_BRACKETS = 2**18
MAX_JSON_COMMAS = 2**21


def parse_json(name: str, text: str) -> Any:
    """Parses `text`, or raises a RequestError that calls it `name`."""
    num_brackets = check_json_size(name, text)
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON ({error}): {show(text)}") from None
    if num_brackets > MAX_JSON_DEPTH and _is_too_deep(value):
        raise RequestError(f"{name} is nested more than {MAX_JSON_DEPTH} deep, which is the limit")
    return value


def check_json_size(name: str, text: str) -> int:
    """Refuses a text that would cost too much to parse. Returns the number of its opening brackets."""
    if len(text) > MAX_TEXT_BYTES:
        raise RequestError(f"{name} has {len(text)} characters; the limit is {MAX_TEXT_BYTES}")
    # Parsing holds the GIL, and takes far more memory than the text, so the number of values is bounded first.
    num_brackets = text.count("[") + text.count("{")
    if num_brackets > MAX_JSON_BRACKETS:
        raise RequestError(f"{name} has {num_brackets} opening brackets; the limit is {MAX_JSON_BRACKETS}")
    num_commas = text.count(",")
    if num_commas > MAX_JSON_COMMAS:
        raise RequestError(f"{name} has {num_commas} commas; the limit is {MAX_JSON_COMMAS}")
    return num_brackets


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object. A key may only be repeated with an equal value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        earlier = result.setdefault(key, value)
        if earlier is not value and earlier != value:
            raise ValueError(f"{show(key)} appears twice")
    return result


def _is_too_deep(value: Any) -> bool:
    containers = (dict, list)
    level = [value] if type(value) in containers else []
    for _ in range(MAX_JSON_DEPTH):
        contents = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for children in contents for child in children if type(child) in containers]
    return bool(level)
