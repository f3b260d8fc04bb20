"""Parses the JSON body of a request. Each of its fields is applied, known to change no answer, or refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

import msgspec

from headrace.base.errors import RequestError
from headrace.base.json_parsing import check_json_size
from headrace.base.messages import show, unknown_name
from headrace_triton.gateway.errors import ApiError

_MAX_FIELDS = 256
_FIELDS_WITH_MEANINGFUL_NULLS = ("guided_json", "chat_template_kwargs")


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """An object of settings inside a body. A key that it does not declare is refused."""


class Body(msgspec.Struct, kw_only=True):
    """A subclass declares the fields that the gateway reads, and lists the others that it accepts."""

    model: str | None = None
    request_id: str | None = None

    engine_options: ClassVar[Collection[str]] = ()
    """These fields are request options of the native dialect, and go to the model as they are."""
    without_effect: ClassVar[Collection[str]] = ()
    """These fields change no answer."""
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """These fields are not supported, and may have only the listed values, which ask for nothing."""


BodyType = TypeVar("BodyType", bound=Body)


def parse_body(kind: type[BodyType], content: bytes | bytearray) -> tuple[BodyType, dict[str, Any]]:
    """Returns the declared fields, and the engine's options. A null stands for the default."""
    declared = {}
    options = {}
    for name, value in _decode(content).items():
        if value is None or name in kind.without_effect:
            continue
        if isinstance(value, dict) and name not in _FIELDS_WITH_MEANINGFUL_NULLS:
            value = {key: member for key, member in value.items() if member is not None}
        if name in kind.__struct_fields__:
            declared[name] = value
        elif name in kind.engine_options:
            options[name] = value
        elif name not in kind.fixed:
            known = [*kind.__struct_fields__, *kind.engine_options, *kind.without_effect]
            raise ApiError(unknown_name("field", name, known), param=name[:100], code="unknown_parameter")
        elif value not in kind.fixed[name]:
            raise unsupported(name, value)
    return convert(declared, kind), options


def convert(value: Any, kind: Any, name: str = "") -> Any:
    """Checks a value against a type. `name` is the value's path in the body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path = f"{name}{place.removesuffix('`')}".removeprefix(".")
        problem = problem[:300].replace(" | null", "")
        missing = re.fullmatch(r"Object missing required field `(\w+)`", problem)
        if missing and not path:
            raise ApiError(f"{missing[1]} is required", param=missing[1]) from None
        raise ApiError(f"{path} is not valid: {problem}", param=path) from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None


def unsupported(name: str, value: Any) -> ApiError:
    return ApiError(f"{name} is {show(value)}, which is not supported", param=name, code="unsupported_value")


def _decode(content: bytes | bytearray) -> dict[str, Any]:
    try:
        text = content.decode("utf-8-sig")
        check_json_size("the body", text)
        values = msgspec.json.decode(text)
    except RequestError as error:
        raise ApiError(str(error)) from None
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    if not isinstance(values, dict):
        raise ApiError(f"the body must be a JSON object, not {show(values)}")
    if len(values) > _MAX_FIELDS:
        raise ApiError(f"the body has {len(values)} fields; the limit is {_MAX_FIELDS}")
    return values
