"""The kinds of value that an option takes. Each converts what a client gives, and describes itself for errors."""

import difflib
import inspect
import ipaddress
import itertools
import json
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.base.errors import RequestError, first_line

MAX_TEXT_BYTES = 2**26
MAX_JSON_DEPTH = 100
MAX_JSON_BRACKETS = 2**18
MAX_JSON_COMMAS = 2**21
_CHUNK_VALUES = 4096
_SHOWN_CHARACTERS = 60


def show(value: object) -> str:
    """A client's value, short and printable enough for a message."""
    text = repr(_beginning(value, _SHOWN_CHARACTERS)).encode(errors="backslashreplace").decode()
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."


def _beginning(value: Any, length: int) -> Any:
    """Returns a small value whose repr begins with the same `length` characters."""
    if isinstance(value, str | bytes):
        return value[: _SHOWN_CHARACTERS + 1]
    if type(value) not in (list, tuple, dict):
        return value
    members = []
    for member in value.items() if isinstance(value, dict) else value:
        if length <= 0:
            break
        if isinstance(value, dict):
            members.append((_beginning(member[0], length), _beginning(member[1], length - 1)))
        else:
            members.append(_beginning(member, length - 1))
        length -= len(repr(members[-1])) // 2  # Half of it stays below what a member really adds.
        length -= 1
    return type(value)(members)


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def parse_json(name: str, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            earlier = result.setdefault(key, value)
            if earlier is not value and earlier != value:
                raise ValueError(f"{show(key)} appears twice")
        return result

    if len(text) > MAX_TEXT_BYTES:
        raise RequestError(f"{name} has {len(text)} characters; the limit is {MAX_TEXT_BYTES}")
    # Parsing holds the GIL, and takes far more memory than the text, so the number of values is bounded first.
    num_brackets = text.count("[") + text.count("{")
    if num_brackets > MAX_JSON_BRACKETS:
        raise RequestError(f"{name} has {num_brackets} opening brackets; the limit is {MAX_JSON_BRACKETS}")
    if (num_commas := text.count(",")) > MAX_JSON_COMMAS:
        raise RequestError(f"{name} has {num_commas} commas; the limit is {MAX_JSON_COMMAS}")
    try:
        value = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON ({error}): {show(text)}") from None
    level = [value] if num_brackets > MAX_JSON_DEPTH else []
    containers = (dict, list)
    for _ in range(MAX_JSON_DEPTH):
        members = (one.values() if type(one) is dict else one for one in level if type(one) in containers)
        level = [member for own in members for member in own if type(member) in containers]
    if level:
        raise RequestError(f"{name} is nested more than {MAX_JSON_DEPTH} deep, which is the limit")
    return value


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:100], names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"the known ones are {', '.join(names)}"
    return f"unknown {what} {show(name)}; {hint}"


class Kind(ABC):
    """The values that an option takes. Each also takes their spelling as text, which is all that some clients send."""

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """Returns the value in its one normal form, or raises ValueError."""

    def convert_all(self, values: Iterable[Any]) -> list[Any]:
        """Works in chunks, because one call on a million values would hold the GIL, and with it every stream."""
        converted = []
        rest = iter(values)
        while chunk := list(itertools.islice(rest, _CHUNK_VALUES)):
            converted += self._convert_chunk(chunk)
        return converted

    def _convert_chunk(self, values: list[Any]) -> list[Any]:
        """Kinds that come by the hundred thousand do this without a call for each value."""
        return [self.convert(value) for value in values]

    @abstractmethod
    def __str__(self) -> str: ...


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


@dataclass(frozen=True)
class Integer(Kind):
    lowest: int
    highest: int = 2**31 - 1

    def convert(self, value: Any) -> int:
        if isinstance(value, str):
            try:
                value = int(value)
            except ValueError:
                value = float(value)
        if isinstance(value, float):
            _require(value.is_integer())
            value = int(value)
        _require(is_integer(value) and self.lowest <= value <= self.highest)
        return int(value)

    def _convert_chunk(self, values: list[Any]) -> list[int]:
        types = set(map(type, values))
        if types != {int} and not (types == {str} and all(map(str.isdecimal, values))):
            return super()._convert_chunk(values)
        integers = list(map(int, values))
        _require(self.lowest <= min(integers) and max(integers) <= self.highest)
        return integers

    def __str__(self) -> str:
        return f"an integer from {self.lowest} to {self.highest}"


@dataclass(frozen=True)
class Bytes(Kind):
    lowest: int = 0

    def convert(self, value: Any) -> int:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(iB|B)?", value.strip())):
            value = int(float(match[1]) * (1000 if match[3] == "B" else 1024) ** ("KMGT".index(match[2]) + 1))
        return Integer(self.lowest, 2**60).convert(value)

    def __str__(self) -> str:
        return f"a number of bytes from {self.lowest}, or a size like 4GiB"


@dataclass(frozen=True)
class Number(Kind):
    lowest: float
    highest: float
    above_lowest: bool = False

    def convert(self, value: Any) -> float:
        value = float(value) if isinstance(value, str) else value
        _require(type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool)))
        _require(self.lowest <= value <= self.highest and not (self.above_lowest and value == self.lowest))
        return float(value)

    def _convert_chunk(self, values: list[Any]) -> list[float]:
        if not set(map(type, values)) <= {int, float}:
            return super()._convert_chunk(values)
        array = np.fromiter(values, np.float64)
        self.convert(array.min())  # A NaN makes the minimum NaN too.
        self.convert(array.max())
        return list(array.tolist())

    def __str__(self) -> str:
        if self.above_lowest:
            return f"a number above {self.lowest:g} and at most {self.highest:g}"
        return f"a number from {self.lowest:g} to {self.highest:g}"


class Flag(Kind):
    def convert(self, value: Any) -> bool:
        spelling = str(value).strip().lower()
        _require(spelling in ("true", "false", "1", "0"))
        return spelling in ("true", "1")

    def __str__(self) -> str:
        return "true or false"


@dataclass(frozen=True)
class Text(Kind):
    max_bytes: int | None = None
    may_be_empty: bool = False

    def convert(self, value: Any) -> str:
        value = value.__fspath__() if hasattr(value, "__fspath__") else value
        _require(isinstance(value, str) and len(value.encode()) <= (self.max_bytes or float("inf")))
        _require(bool(value) or self.may_be_empty)
        return str(value)

    def __str__(self) -> str:
        return f"UTF-8 text of 1 to {self.max_bytes} bytes" if self.max_bytes else "text"


@dataclass(frozen=True)
class Address(Kind):
    has_port: bool = False

    def convert(self, value: Any) -> str:
        host, _, port = str(value).strip().partition(":")
        _require(not ipaddress.IPv4Address(host).is_unspecified and bool(port) == self.has_port)
        return f"{host}:{Integer(1, 65535).convert(port)}" if port else host

    def __str__(self) -> str:
        return "a machine's IPv4 address" + " with a port, like 10.0.0.7:5600" * self.has_port


class Choice(Kind):
    """An `N` in a choice stands for a number."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def convert(self, value: Any) -> str:
        _require(isinstance(value, str) and bool(re.fullmatch("|".join(self.choices).replace("N", r"\d+"), value)))
        return str(value)

    def __str__(self) -> str:
        return f"one of {', '.join(self.choices)}"


@dataclass(frozen=True)
class Several(Kind):
    item: Kind
    most: int

    def convert(self, value: Any) -> tuple[Any, ...]:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        values = value if isinstance(value, list | tuple) else [value]
        _require(len(values) <= self.most)
        # Stock clients send "" for "none".
        given = (one for one in values if type(one) is int or one not in ("", b"", [], ()))
        return tuple(self.item.convert_all(given))

    def __str__(self) -> str:
        return f"up to {self.most} values, each {self.item}"


@dataclass(frozen=True)
class Distinct(Kind):
    """As text, a JSON list, or the values with commas between."""

    item: Kind

    def convert(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = parse_json("it", value) if value.lstrip().startswith("[") else value.split(",")
        values = Several(self.item, 4096).convert(value)
        _require(len(set(values)) == len(values))
        return values

    def __str__(self) -> str:
        return f"distinct values with commas between, each {self.item}"


@dataclass(frozen=True)
class OneOrList(Kind):
    """As text, a list has commas between its values."""

    item: Kind

    def convert(self, value: Any) -> Any:
        values = value.strip("[] ").split(",") if isinstance(value, str) else value
        converted = tuple(map(self.item.convert, values if isinstance(values, list | tuple) else [values]))
        _require(bool(converted))
        return converted if len(converted) > 1 else converted[0]

    def __str__(self) -> str:
        return f"{self.item}, or a list of those"


class JsonObject(Kind):
    def convert(self, value: Any) -> dict[str, Any]:
        value = parse_json("it", value) if isinstance(value, str) else value
        _require(isinstance(value, Mapping))
        return dict(value)

    def __str__(self) -> str:
        return "a JSON object"


class Tool(JsonObject):
    """In Python, a tool may also be a function with type hints and a docstring, as in transformers."""

    def convert(self, value: Any) -> dict[str, Any]:
        if not inspect.isroutine(value):
            return super().convert(value)
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return get_json_schema(value)
        except Exception as error:  # transformers has error types of its own for docstrings and type hints.
            raise RequestError(f"tools has a function that cannot be described: {first_line(error)}") from None


class ToolChoice(Text):
    """Also takes OpenAI's object that names a function."""

    def convert(self, value: Any) -> str:
        value = parse_json("tool_choice", value) if isinstance(value, str) and value.startswith("{") else value
        if isinstance(value, Mapping) and value.get("type") == "function":
            value = JsonObject().convert(value.get("function", value)).get("name")
        return super().convert(value)


@dataclass(frozen=True)
class ByTokenId(Kind):
    item: Kind
    most: int

    def convert(self, value: Any) -> dict[int, Any]:
        given = JsonObject().convert(value)
        _require(len(given) <= self.most)
        return dict(zip(Integer(0).convert_all(given), self.item.convert_all(given.values()), strict=True))

    def __str__(self) -> str:
        return f"a JSON object from up to {self.most} token ids to {self.item}"


@dataclass(frozen=True)
class InJson(Kind):
    """For a list that may come as text."""

    inner: Kind

    def convert(self, value: Any) -> Any:
        return self.inner.convert(parse_json("it", value) if isinstance(value, str) else value)

    def __str__(self) -> str:
        return f"a JSON list of {self.inner}"


class Matrix(Kind):
    def convert(self, value: Any) -> NDArray[np.float32]:
        try:
            matrix = np.asarray(value, np.float32)
        except (TypeError, OverflowError):
            raise ValueError from None
        _require(matrix.ndim == 2 and matrix.size > 0 and bool(np.isfinite(matrix.max(axis=1)).all()))
        return matrix

    def __str__(self) -> str:
        return "rows of numbers, each with a finite maximum"


class FiniteMatrix(Matrix):
    def convert(self, value: Any) -> NDArray[np.float32]:
        # A torch tensor may be in bfloat16, which NumPy lacks.
        matrix = super().convert(value.detach().float().cpu() if hasattr(value, "detach") else value)
        _require(bool(np.isfinite(matrix.min())))
        return matrix

    def __str__(self) -> str:
        return "rows of finite numbers"


class TextOrIds(Kind):
    def convert(self, value: Any) -> str | tuple[int, ...]:
        return Text().convert(value) if isinstance(value, str) else Several(Integer(0), 2**20).convert(value)

    def __str__(self) -> str:
        return "text, or token ids"


class Content(Kind):
    def convert(self, value: Any) -> str | bytes:
        _require(isinstance(value, str | bytes | bytearray | memoryview))
        return value if isinstance(value, str) else bytes(value)

    def __str__(self) -> str:
        return "a file's bytes, or those in base64"


@dataclass(frozen=True)
class Names(Kind):
    choices: tuple[str, ...] = ()

    def convert(self, value: Any) -> tuple[str, ...]:
        listed = parse_json("it", value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        names = tuple(name.strip() for names in Several(Text(), 2**16).convert(listed) for name in names.split(","))
        _require(not self.choices or (bool(names) and set(names) <= set(self.choices)))
        return names

    def __str__(self) -> str:
        return f"some of {', '.join(self.choices)}" if self.choices else "names, with commas between"


class LabelValues(Kind):
    def convert(self, value: Any) -> dict[str, tuple[str, ...]]:
        labels = {name: Names().convert(values) for name, values in JsonObject().convert(value).items()}
        _require(all(re.fullmatch("[a-z][a-z0-9_]*", name) and name not in ("model", "version") for name in labels))
        _require(all(values and all(re.fullmatch(r"[\w.:/-]+", one) for one in values) for values in labels.values()))
        return labels

    def __str__(self) -> str:
        return "a JSON object from lower-case names, other than model and version, to lists of plain words"


class Tensors(Kind):
    def convert(self, value: Any) -> Any:
        _require(isinstance(value, Mapping | str | bytes | bytearray | memoryview | np.ndarray))
        return value

    def __str__(self) -> str:
        return "a safetensors file, or in Python, a mapping of tensors"


class NamedPaths(Kind):
    def convert(self, value: Any) -> dict[str, str]:
        pairs: list[tuple[str, Any]] = []
        for one in value if isinstance(value, list | tuple) else [value]:
            is_pair = isinstance(one, str) and not one.lstrip().startswith("{")
            pairs += [one.partition("=")[::2]] if is_pair else JsonObject().convert(one).items()
        _require(len(dict(pairs)) == len(pairs))
        return {Text(256).convert(name): Text().convert(path) for name, path in pairs}

    def __str__(self) -> str:
        return "NAME=DIR, or a JSON object from distinct names to folders"
