"""Parses a request's JSON or form. Each of its fields is applied, known to change no answer, or refused."""

import io
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar, cast

import msgspec
import python_multipart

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

    is_form: ClassVar[bool] = False
    """Whether it is sent as `multipart/form-data`, which has only text and files."""
    engine_options: ClassVar[Collection[str]] = ()
    """These fields are request options of the native dialect, and go to the model as they are."""
    without_effect: ClassVar[Collection[str]] = ()
    """These fields change no answer."""
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """These fields are not supported, and may have only the listed values, which ask for nothing."""


BodyType = TypeVar("BodyType", bound=Body)


def parse_body(
    kind: type[BodyType], content: bytes | bytearray, content_type: str = ""
) -> tuple[BodyType, dict[str, Any]]:
    """Returns the declared fields, and the engine's options. A null stands for the default."""
    declared = {}
    options = {}
    for name, value in (_decode_form(content, content_type) if kind.is_form else _decode(content)).items():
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
    return convert(declared, kind, is_strict=not kind.is_form), options


def convert(value: Any, kind: Any, name: str = "", is_strict: bool = True) -> Any:
    """Checks a value against a type. `name` is the value's path in the body.

    Unless `is_strict`, a number or a flag may be given as text.
    """
    try:
        return msgspec.convert(value, kind, strict=is_strict, builtin_types=[bytes])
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


def _decode_form(content: bytes | bytearray, content_type: str) -> dict[str, Any]:
    """A name that ends with `[]` collects a list, and an empty text stands for the default."""
    if not content_type.lower().startswith("multipart/form-data"):
        raise ApiError("the body must be multipart/form-data, with the file in it")
    parts: list[tuple[str, str | bytes]] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        parts.append(((name or b"").decode(), value))
        if len(parts) > _MAX_FIELDS:
            raise ApiError(f"the body has over {_MAX_FIELDS} fields, which is the limit")

    _, parameters = python_multipart.multipart.parse_options_header(content_type)
    try:
        parser = python_multipart.FormParser(
            "multipart/form-data",
            lambda field: add(field.field_name, (field.value or b"").decode()),
            lambda file: add(file.field_name, cast(io.BytesIO, file.file_object).getvalue()),
            boundary=parameters.get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(content)},
        )
        parser.write(bytes(content))
        parser.finalize()
    except ValueError as error:
        raise ApiError(f"the body is not a valid form: {error}") from None
    values: dict[str, Any] = {}
    for name, value in parts:
        if name.endswith("[]"):
            values[name.removesuffix("[]")] = [member for other, member in parts if other == name]
        elif name in values:
            raise ApiError(f"the body has {show(name)} twice", param=name[:100])
        elif value != "":
            values[name] = value
    return values
