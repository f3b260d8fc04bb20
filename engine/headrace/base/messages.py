"""Helps to write error messages about values that a client has sent."""

import difflib
from collections.abc import Iterable
from typing import Any

_SHOWN_CHARACTERS = 60


def show(value: object) -> str:
    """Returns the repr of a client's value, made short and printable enough for a message."""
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


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for a name that is not known, with the nearest known name if there is one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:100], names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"the known ones are {', '.join(names)}"
    return f"unknown {what} {show(name)}; {hint}"
