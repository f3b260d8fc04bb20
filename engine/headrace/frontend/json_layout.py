"""The keys of vLLM's `structured_outputs` that adjust a constraint rather than name one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import RequestError
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show
from headrace.base.option_types import Flag

_MAX_PATTERN_LENGTH = 1024
# The last two ask for what always holds: objects are closed, and there is no second grammar backend to fall back to.
_FLAGS = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")
LAYOUT_KEYS = ("whitespace_pattern", *_FLAGS)


@dataclass(frozen=True)
class JsonLayout:
    whitespace_pattern: str | None = None
    """A regex for what may stand between two JSON tokens. None keeps the default layout."""

    def applied_to(self, schema_text: str) -> str:
        """Returns the schema with this layout in `x-guidance`, which is where llguidance reads its options."""
        if self.whitespace_pattern is None:
            return schema_text
        schema = parse_json("structured_outputs has a json that", schema_text)
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
            raise RequestError(f"structured_outputs must have a schema as json, not {show(schema)}")
        options = {"whitespace_pattern": self.whitespace_pattern, "item_separator": ",", "key_separator": ":"}
        return json.dumps(schema | {"x-guidance": schema.get("x-guidance", {}) | options})


def split_layout(given: Mapping[str, Any]) -> tuple[dict[str, Any], JsonLayout]:
    """Separates the keys that name a constraint from those that adjust it. `given` holds no None."""
    constraint = {key: value for key, value in given.items() if key not in LAYOUT_KEYS}
    flags = {key for key in _FLAGS if _is_set(key, given.get(key, False))}
    pattern = given.get("whitespace_pattern")
    if pattern is not None and not (isinstance(pattern, str) and len(pattern) <= _MAX_PATTERN_LENGTH):
        raise RequestError(
            f"structured_outputs must have a regex of up to {_MAX_PATTERN_LENGTH} characters as whitespace_pattern, "
            f"not {show(pattern)}"
        )
    if "disable_any_whitespace" in flags:
        if pattern:
            raise RequestError("structured_outputs cannot have both disable_any_whitespace and whitespace_pattern")
        pattern = ""
    if pattern is not None and not constraint:
        raise RequestError("structured_outputs sets the whitespace of JSON, but has neither json nor json_object")
    return constraint, JsonLayout(pattern)


def _is_set(key: str, value: Any) -> bool:
    try:
        return Flag().convert(value)
    except ValueError:
        raise RequestError(f"structured_outputs must have {Flag()} as {key}, not {show(value)}") from None
