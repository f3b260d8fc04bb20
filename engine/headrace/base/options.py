"""Options declared once, as dataclass fields. Checks, flags, config parameters and docs tables derive from them."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from headrace.base.errors import HeadraceError
from headrace.base.option_types import Kind, show, unknown_name


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str


def option(default: Any, kind: Kind, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks its fields when it is made. None stands for a field's default."""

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
        except (ValueError, OverflowError):
            raise cls.error(f"{declared.name} must be {declared.kind}, not {show(value)}") from None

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
        """The options that differ from their defaults."""

        def differs(value: Any, default: Any) -> bool:
            return value is not None if default is None else bool(value != default)

        return {
            one.name: getattr(self, one.name)
            for one in self.declared()
            if differs(getattr(self, one.name), one.default)
        }
