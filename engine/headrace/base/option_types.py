"""The types of value that options take. Each converts what a client sends, and describes itself for docs and errors.

They are not built on msgspec or pydantic, because `Executor` must run where neither is installed. A library would also
replace little more than the range checks. msgspec, for one, refuses NumPy scalars, a single value in place of a list,
and the bounds of a 64-bit seed, so the conversions and the descriptions would all remain.
"""

import inspect
import ipaddress
import itertools
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.base.errors import RequestError, first_line
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show

_CHUNK_VALUES = 4096
_MAX_INT32 = 2**31 - 1
_MAX_STATED_NUMBER = 100_000
"""A `Number` whose upper bound is above this has it only to keep the arithmetic finite, and does not state it."""
_SIZE_PREFIXES = "KMGT"


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


class _UnstatedLimitError(ValueError):
    """A value is beyond a bound that its type's description leaves out. The message names the bound."""


class OptionType(ABC):
    """The values that an option takes. A type also takes their spelling as text, which is all that some clients send.

    `str(kind)` describes the values as a noun phrase, such as "an integer of at least 1".
    """

    @abstractmethod
    def convert(self, value: Any) -> Any:
        """Returns the value in its one normal form, or raises ValueError."""

    def convert_all(self, values: Iterable[Any]) -> list[Any]:
        """Converts in chunks, because one call on a million values would hold the GIL and stall every stream."""
        converted = []
        rest = iter(values)
        while chunk := list(itertools.islice(rest, _CHUNK_VALUES)):
            converted += self._convert_chunk(chunk)
        return converted

    def _convert_chunk(self, values: list[Any]) -> list[Any]:
        """Types that come in long lists override this, to avoid a call for each value."""
        return [self.convert(value) for value in values]

    def format(self, value: Any) -> str:
        """Spells a value for people to read."""
        if isinstance(value, tuple):
            return ", ".join(map(str, value))
        return str(value)

    def error_message(self, name: str, value: Any, error: Exception) -> str:
        """Returns the message for a value of the option `name` on which `convert` has raised `error`."""
        message = f"{name} must be {self}, not {show(value)}"
        if isinstance(error, _UnstatedLimitError):
            return f"{message}; {error}"
        return message

    @abstractmethod
    def __str__(self) -> str: ...


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _format_number(value: float) -> str:
    """Spells a number without an exponent or trailing zeros."""
    return np.format_float_positional(value, trim="-")


@dataclass(frozen=True)
class Integer(OptionType):
    lowest: int
    highest: int = _MAX_INT32

    def convert(self, value: Any) -> int:
        if isinstance(value, str):
            try:
                value = int(value)
            except ValueError:
                value = float(value)
        if isinstance(value, float):
            _require(value.is_integer())
            value = int(value)
        _require(is_integer(value))
        self._check_range(value, value)
        return int(value)

    def _convert_chunk(self, values: list[Any]) -> list[int]:
        types = set(map(type, values))
        if types != {int} and not (types == {str} and all(map(str.isdecimal, values))):
            return super()._convert_chunk(values)
        integers = list(map(int, values))
        self._check_range(min(integers), max(integers))
        return integers

    def _check_range(self, smallest: int, largest: int) -> None:
        if largest > self.highest >= _MAX_INT32:
            raise _UnstatedLimitError(f"the limit is {self.highest}")
        if smallest < self.lowest < -_MAX_INT32:
            raise _UnstatedLimitError(f"the limit is {self.lowest}")
        _require(self.lowest <= smallest and largest <= self.highest)

    def __str__(self) -> str:
        """Leaves out the bounds that come only from the width of a machine integer."""
        if self.highest < _MAX_INT32:
            return f"an integer from {self.lowest} to {self.highest}"
        if self.lowest < -_MAX_INT32:
            return "an integer"
        return f"an integer of at least {self.lowest}"


class TokenCount(Integer):
    """As text, it may have one of vLLM's suffixes: k and m are powers of 1000, and K and M of 1024."""

    def convert(self, value: Any) -> int:
        match = re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?)([kKmM])", value.strip()) if isinstance(value, str) else None
        if match:
            base = 1000 if match[2].islower() else 1024
            value = round(float(match[1]) * base ** (_SIZE_PREFIXES.index(match[2].upper()) + 1))
        return super().convert(value)

    def __str__(self) -> str:
        return f"{super().__str__()}, such as 4096, 4k (4,000) or 4K (4,096)"


@dataclass(frozen=True)
class Bytes(OptionType):
    """A size in bytes. As text, it may have a unit: KB and so on are powers of 1000, and K or KiB of 1024."""

    lowest: int = 0
    highest: int = 2**60

    def convert(self, value: Any) -> int:
        if isinstance(value, str):
            match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(iB|B)?", value.strip())
            if match:
                number, prefix, suffix = match.groups()
                base = 1000 if suffix == "B" else 1024
                value = int(float(number) * base ** (_SIZE_PREFIXES.index(prefix) + 1))
        return Integer(self.lowest, self.highest).convert(value)

    def format(self, value: int) -> str:
        for power in range(len(_SIZE_PREFIXES), 0, -1):
            if value and value % 1024**power == 0:
                return f"{value // 1024**power} {_SIZE_PREFIXES[power - 1]}iB"
        return str(value)

    def __str__(self) -> str:
        minimum = f", at least {self.format(self.lowest)}" if self.lowest > 1 else ""
        size = "a positive number of bytes" if self.lowest == 1 else "a number of bytes"
        return f"{size} or a size like 4GiB{minimum}"


@dataclass(frozen=True)
class Number(OptionType):
    lowest: float
    highest: float
    above_lowest: bool = False

    def convert(self, value: Any) -> float:
        value = float(value) if isinstance(value, str) else value
        _require(type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool)))
        if value > self.highest > _MAX_STATED_NUMBER:
            raise _UnstatedLimitError(f"the limit is {self.highest:g}")
        _require(self.lowest <= value <= self.highest and not (self.above_lowest and value == self.lowest))
        return float(value)

    def _convert_chunk(self, values: list[Any]) -> list[float]:
        if not set(map(type, values)) <= {int, float}:
            return super()._convert_chunk(values)
        array = np.fromiter(values, np.float64)
        self.convert(array.min())  # A NaN makes the minimum NaN too.
        self.convert(array.max())
        return list(array.tolist())

    def format(self, value: float) -> str:
        return _format_number(value)

    def __str__(self) -> str:
        lowest = _format_number(self.lowest)
        if self.highest <= _MAX_STATED_NUMBER:
            highest = _format_number(self.highest)
            if self.above_lowest:
                return f"a number above {lowest} and at most {highest}"
            return f"a number from {lowest} to {highest}"
        if self.lowest == -np.inf:
            return "a number"
        return f"a number above {lowest}" if self.above_lowest else f"a number of at least {lowest}"


class Flag(OptionType):
    def convert(self, value: Any) -> bool:
        spelling = str(value).strip().lower()
        _require(spelling in ("true", "false", "1", "0"))
        return spelling in ("true", "1")

    def format(self, value: bool) -> str:
        return "true" if value else "false"

    def __str__(self) -> str:
        return "true or false"


@dataclass(frozen=True)
class Text(OptionType):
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
class Address(OptionType):
    has_port: bool = False

    def convert(self, value: Any) -> str:
        host, _, port = str(value).strip().partition(":")
        _require(not ipaddress.IPv4Address(host).is_unspecified and bool(port) == self.has_port)
        return f"{host}:{Integer(1, 65535).convert(port)}" if port else host

    def __str__(self) -> str:
        if self.has_port:
            return "a machine's IPv4 address with a port, like 10.0.0.7:5600"
        return "a machine's IPv4 address"


class Choice(OptionType):
    """One of a few words. An `N` in a choice stands for any number, as in `cuda:N`."""

    def __init__(self, *choices: str, aliases: Mapping[str, str] | None = None) -> None:
        """`aliases` has other spellings of some of the choices."""
        self.choices = choices
        self._aliases = aliases or {}

    def convert(self, value: Any) -> str:
        value = self._aliases.get(value, value) if isinstance(value, str) else value
        _require(isinstance(value, str) and bool(re.fullmatch("|".join(self.choices).replace("N", r"\d+"), value)))
        return str(value)

    def __str__(self) -> str:
        return f"one of {', '.join(self.choices)}"


@dataclass(frozen=True)
class ListOf(OptionType):
    """A list of values. A single value counts as a list of one."""

    item: OptionType
    max_length: int

    def convert(self, value: Any) -> tuple[Any, ...]:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        values = value if isinstance(value, list | tuple) else [value]
        _require(len(values) <= self.max_length)
        # Triton's stock clients send "" for an empty list.
        given = (entry for entry in values if type(entry) is int or entry not in ("", b"", [], ()))
        return tuple(self.item.convert_all(given))

    def __str__(self) -> str:
        return f"up to {self.max_length} values, each {self.item}"


@dataclass(frozen=True)
class Distinct(OptionType):
    """A list without repeats. As text, it is a JSON list or has commas between its values."""

    item: OptionType

    def convert(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = parse_json("it", value) if value.lstrip().startswith("[") else value.split(",")
        values = ListOf(self.item, 4096).convert(value)
        _require(len(set(values)) == len(values))
        return values

    def __str__(self) -> str:
        return f"distinct comma-separated values, each {self.item}"


@dataclass(frozen=True)
class OneOrList(OptionType):
    """A single value or a list of them. As text, a list has commas between its values."""

    item: OptionType

    def convert(self, value: Any) -> Any:
        values = value.strip("[] ").split(",") if isinstance(value, str) else value
        converted = tuple(map(self.item.convert, values if isinstance(values, list | tuple) else [values]))
        _require(bool(converted))
        return converted if len(converted) > 1 else converted[0]

    def __str__(self) -> str:
        return f"{self.item}, or a list of those"


class JsonObject(OptionType):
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
    """A mode or a tool's name. It also takes OpenAI's object that names a function."""

    def convert(self, value: Any) -> str:
        value = parse_json("tool_choice", value) if isinstance(value, str) and value.startswith("{") else value
        if isinstance(value, Mapping) and value.get("type") == "function":
            value = JsonObject().convert(value.get("function", value)).get("name")
        return super().convert(value)


@dataclass(frozen=True)
class ByTokenId(OptionType):
    item: OptionType
    max_length: int

    def convert(self, value: Any) -> dict[int, Any]:
        given = JsonObject().convert(value)
        _require(len(given) <= self.max_length)
        return dict(zip(Integer(0).convert_all(given), self.item.convert_all(given.values()), strict=True))

    def __str__(self) -> str:
        return f"a JSON object from up to {self.max_length} token ids to {self.item}"


@dataclass(frozen=True)
class InJson(OptionType):
    """A list that may also come as JSON text."""

    inner: OptionType

    def convert(self, value: Any) -> Any:
        return self.inner.convert(parse_json("it", value) if isinstance(value, str) else value)

    def __str__(self) -> str:
        return f"a JSON list of {self.inner}"


class Matrix(OptionType):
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


class TextOrIds(OptionType):
    def convert(self, value: Any) -> str | tuple[int, ...]:
        return Text().convert(value) if isinstance(value, str) else ListOf(Integer(0), 2**20).convert(value)

    def __str__(self) -> str:
        return "text, or token ids"


class Content(OptionType):
    def convert(self, value: Any) -> str | bytes:
        _require(isinstance(value, str | bytes | bytearray | memoryview))
        return value if isinstance(value, str) else bytes(value)

    def __str__(self) -> str:
        return "a file's bytes, or those in base64"


@dataclass(frozen=True)
class Names(OptionType):
    choices: tuple[str, ...] = ()

    def convert(self, value: Any) -> tuple[str, ...]:
        listed = parse_json("it", value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        names = tuple(name.strip() for names in ListOf(Text(), 2**16).convert(listed) for name in names.split(","))
        _require(not self.choices or (bool(names) and set(names) <= set(self.choices)))
        return names

    def __str__(self) -> str:
        return f"some of {', '.join(self.choices)}" if self.choices else "comma-separated names"


class LabelValues(OptionType):
    def convert(self, value: Any) -> dict[str, tuple[str, ...]]:
        labels = {name: Names().convert(values) for name, values in JsonObject().convert(value).items()}
        _require(all(re.fullmatch("[a-z][a-z0-9_]*", name) and name not in ("model", "version") for name in labels))
        for values in labels.values():
            _require(bool(values) and all(re.fullmatch(r"[\w.:/-]+", word) for word in values))
        return labels

    def __str__(self) -> str:
        return "a JSON object from lower-case names, other than model and version, to lists of plain words"


class Tensors(OptionType):
    def convert(self, value: Any) -> Any:
        _require(isinstance(value, Mapping | str | bytes | bytearray | memoryview | np.ndarray))
        return value

    def __str__(self) -> str:
        return "a safetensors file, or in Python, a mapping of tensors"


class NamedPaths(OptionType):
    def convert(self, value: Any) -> dict[str, str]:
        pairs: list[tuple[str, Any]] = []
        for entry in value if isinstance(value, list | tuple) else [value]:
            if isinstance(entry, str) and not entry.lstrip().startswith("{"):
                name, _, path = entry.partition("=")
                pairs.append((name, path))
            else:
                pairs += JsonObject().convert(entry).items()
        _require(len(dict(pairs)) == len(pairs))
        return {Text(256).convert(name): Text().convert(path) for name, path in pairs}

    def __str__(self) -> str:
        return "NAME=DIR, or a JSON object from distinct names to folders"
