"""Options declared once, as dataclass fields. Checks, flags, config parameters and docs tables derive from them."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from headrace.base.errors import HeadraceError
from headrace.base.messages import unknown_name
from headrace.base.option_types import OptionType


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: OptionType
    help: str

    @property
    def default_text(self) -> str:
        """The default as people read it, such as "16 GiB" or "true". It is empty if there is no default."""
        return "" if self.default is None else self.kind.format(self.default)

    def is_default(self, value: Any) -> bool:
        if self.default is None:
            return value is None  # The value may be an array, for which == is elementwise.
        return bool(value == self.default)


def option(default: Any, kind: OptionType, help: str) -> Any:
    """Declares a field of an `Options` class."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A dataclass that validates and normalizes its fields when it is made. None stands for a field's default."""

    error: ClassVar[type[HeadraceError]]

    def __post_init__(self) -> None:
        for declared in self.declared():
            object.__setattr__(self, declared.name, self.check(declared, getattr(self, declared.name)))

    @classmethod
    @functools.cache
    def declared(cls) -> list[Option]:
        return [Option(field.name, field.default, **field.metadata) for field in dataclasses.fields(cls)]

    @classmethod
    def check(cls, declared: Option, value: Any) -> Any:
        if value is None or value is declared.default:
            return declared.default
        try:
            return declared.kind.convert(value)
        except (ValueError, OverflowError) as error:
            raise cls.error(declared.kind.error_message(declared.name, value, error)) from None

    @classmethod
    def check_all(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Checks values that came by name, and leaves out those that are None."""
        known = {declared.name: declared for declared in cls.declared()}
        for name in values:
            if name not in known:
                raise cls.error(unknown_name("option", name, known))
        return {name: cls.check(known[name], value) for name, value in values.items() if value is not None}

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.check_all(values))

    def changed(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        changed = {}
        for declared in self.declared():
            value = getattr(self, declared.name)
            if not declared.is_default(value):
                changed[declared.name] = value
        return changed
