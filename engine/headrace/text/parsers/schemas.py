"""Reads from a JSON schema what the parsers and the grammars need, and closes its objects to unnamed keys."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from headrace.base.errors import RequestError

_MAX_BRANCHES = 1000
MAX_CLOSING_STEPS = 2**19
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_ASK_FOR_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "propertyNames"}


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def resolve(reference: Any, root: Any) -> Any:
    """Returns the schema that a local `$ref` points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            is_index = key.isascii() and key.isdecimal() and len(key) < 10 and key == str(int(key))
            target = target[int(key)] if is_index and int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
        if target is None:
            break
    return target


def parts_of(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """Yields the schema, and those that it refers to or combines, all of which describe the same value."""
    waiting = [schema]
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_BRANCHES:
        part = waiting.pop()
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        branches = [branch for name in _COMBINATIONS for branch in _as_list(part.get(name))]
        waiting += reversed([resolve(part.get("$ref"), root), *branches])


def types_of(schema: Any, root: Any) -> set[str]:
    """Returns the JSON types that a value may have. The set is empty if the schema names none."""
    types: set[str] = set()
    for part in parts_of(schema, root):
        declared = part.get("type")
        types.update(name for name in _as_list(declared) or [declared] if isinstance(name, str))
        values = [part["const"]] if "const" in part else _as_list(part.get("enum"))
        types.update(_JSON_TYPES.get(type(value), "string") for value in values)
        if part.get("nullable"):
            types.add("null")
    if "number" in types:
        types.add("integer")
    return types


def properties_of(schema: Any, root: Any) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for part in parts_of(schema, root):
        if isinstance(part.get("properties"), Mapping):
            properties |= part["properties"]
    return properties


class ParameterTypes:
    """Looks up the types of each of a tool's parameters once, however often the model writes it."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self._cache: dict[str, set[str]] = {}

    @functools.cached_property
    def _properties(self) -> dict[str, Any]:
        return properties_of(self._schema, self._schema)

    def of(self, key: str) -> set[str]:
        if key not in self._cache:
            self._cache[key] = types_of(self._properties.get(key), self._schema)
        return self._cache[key]


def close_schema(schema: Any) -> Any:
    """Returns the schema with unnamed keys forbidden in each object that lists properties and asks for no others."""
    try:
        return _Closer(schema).close(schema)
    except RecursionError:
        raise RequestError("the schema is nested too deeply, counting the $refs that it combines") from None


class _Closer:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._inlining: list[int] = []
        self._num_inlined = 0
        self._num_steps = 0

    def _count_steps(self, schema: Mapping[str, Any]) -> None:
        """A part is read or copied for each `$ref` that reaches it, so the work can grow faster than the schema."""
        self._num_steps += len(schema) + sum(len(value) for value in schema.values() if isinstance(value, list | dict))
        if self._num_steps > MAX_CLOSING_STEPS:
            raise RequestError(
                f"the schema has more than {MAX_CLOSING_STEPS} entries once its $refs are combined, which is the limit"
            )

    def close(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.close(item) for item in schema]
        if not isinstance(schema, Mapping):
            return schema
        if not self._shares_its_keys(schema):
            result = self._close_members(schema)
            for name in schema.keys() & _COMBINATIONS:
                result[name] = self.close(schema[name])
            return self._forbid_other_keys(result, [schema])
        # Closing each part would forbid the keys of the others, so the whole is closed over all their keys.
        parts = list(parts_of(schema, self._root))
        for part in parts:
            self._count_steps(part)
        return self._forbid_other_keys(self._left_open(schema), parts)

    def _shares_its_keys(self, schema: Mapping[str, Any]) -> bool:
        """Whether several schemas together give one object its keys."""
        num_sources = len(schema.keys() & {"$ref", "anyOf", "oneOf"}) + len(_as_list(schema.get("allOf")))
        if schema.keys() & {"properties", "required", *_ASK_FOR_OTHER_KEYS}:
            num_sources += 1
        return num_sources > 1

    def _close_members(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        self._count_steps(schema)
        result = dict(schema)
        for name in schema.keys() & _HOLD_SCHEMAS:
            result[name] = self.close(schema[name])
        for name in schema.keys() & _HOLD_SCHEMAS_BY_NAME:
            if isinstance(schema[name], Mapping):
                result[name] = {key: self.close(member) for key, member in schema[name].items()}
        return result

    def _left_open(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        result = self._close_members(schema)
        for name in schema.keys() & _COMBINATIONS:
            if isinstance(schema[name], list):
                result[name] = [self._left_open(branch) for branch in schema[name]]
        target = resolve(schema.get("$ref"), self._root)
        if target is not None and id(target) not in self._inlining and self._num_inlined < _MAX_BRANCHES:
            # The target is closed where it is defined, so an open copy takes the reference's place.
            self._num_inlined += 1
            self._inlining.append(id(target))
            result["allOf"] = [self._left_open(target), *_as_list(result.get("allOf"))]
            self._inlining.pop()
            del result["$ref"]
        return result

    def _forbid_other_keys(self, result: dict[str, Any], parts: list[Mapping[str, Any]]) -> dict[str, Any]:
        declared = result.get("properties", {})
        if not isinstance(declared, Mapping) or any(part.keys() & _ASK_FOR_OTHER_KEYS for part in parts):
            return result
        if any("patternProperties" in part for part in parts[1:]):
            return result
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), Mapping)]
        required = [name for part in parts for name in _as_list(part.get("required")) if isinstance(name, str)]
        names = dict.fromkeys([*(name for properties in listed for name in properties), *required])
        min_properties = result.get("minProperties")
        if not listed or (isinstance(min_properties, int) and min_properties > len(names)):
            return result
        return result | {"properties": {name: declared.get(name, {}) for name in names}, "additionalProperties": False}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
