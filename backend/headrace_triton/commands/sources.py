"""Turns a YAML config file and the `HEADRACE_*` variables into flags.

A flag wins over a variable, and that over the file.
"""

import argparse
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from headrace.base.errors import StartupError, first_line
from headrace.base.messages import show, unknown_name
from headrace.base.option_types import Flag
from headrace_triton.text_files import read_text_file

CONFIG_FLAG = "--config"

_PREFIX = "HEADRACE_"
_NO_SETTINGS = ("help", "config")
# `HEADRACE_API_KEY` is read with the other sources of keys.
_NO_VARIABLES = ("help", "api_key")


def with_other_sources(parser: argparse.ArgumentParser, arguments: Sequence[str], has_model: bool) -> list[str]:
    """Returns the command's arguments, followed by flags for what only the variables and the file set."""
    actions = parser._option_string_actions
    flags = [argument.partition("=")[0] for argument in arguments]
    taken = {actions[flag].dest for flag in flags if flag in actions} | ({"model_flag"} if has_model else set())
    variables = dict(_from_variables(parser))
    _, path = variables.pop(CONFIG_FLAG, ("", ""))
    path = _config_path(arguments) or path
    added = []
    for source in (variables, dict(_from_file(actions, Path(path).expanduser())) if path else {}):
        source = {flag: entry for flag, entry in source.items() if actions[flag].dest not in taken}
        for flag, (origin, value) in source.items():
            added += _as_arguments(actions[flag], flag, value, origin)
        taken |= {actions[flag].dest for flag in source}
    return [*arguments, *added]


def _config_path(arguments: Sequence[str]) -> str | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument(CONFIG_FLAG, nargs="?")
    path: str | None = finder.parse_known_args(arguments)[0].config
    return path


def _from_variables(parser: argparse.ArgumentParser) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Only a flag's own name counts. Kubernetes sets variables like `HEADRACE_PORT` for a service of that name."""
    for action in parser._actions:
        flag = action.option_strings[0] if action.option_strings else ""
        if not flag.startswith("--") or action.dest in _NO_VARIABLES or action.help == argparse.SUPPRESS:
            continue
        variable = _PREFIX + flag[2:].upper().replace("-", "_")
        value = os.environ.get(variable, "")
        if value and not (variable.endswith("_PORT") and value.startswith("tcp://")):
            yield flag, (variable, value)


def _from_file(actions: Mapping[str, argparse.Action], path: Path) -> Iterator[tuple[str, tuple[str, Any]]]:
    names = [flag[2:] for flag, action in actions.items() if flag.startswith("--") and action.dest not in _NO_SETTINGS]
    keys_by_dest: dict[str, str] = {}
    for key, value in _read_yaml(path):
        name = key.removeprefix("--").replace("_", "-")
        if name not in names:
            raise StartupError(f"in {path}, {unknown_name('setting', key, names)}")
        flag = f"--{name}"
        if actions[flag].dest in keys_by_dest:
            raise StartupError(f"in {path}, {keys_by_dest[actions[flag].dest]} and {key} set the same option")
        keys_by_dest[actions[flag].dest] = key
        if value is not None:
            yield flag, (f"in {path}, {key}", value)


def _read_yaml(path: Path) -> list[tuple[str, Any]]:
    """Returns the keys with their values. A single value stays text, since YAML would read a revision `0123` as 83."""
    try:
        loader = yaml.SafeLoader(read_text_file(path))
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must have a line 'name: value' for each option")
        return [(str(key.value), _value_of(loader, node)) for key, node in root.value]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold an API key.
        mark = getattr(error, "problem_mark", None)
        problem = f"{getattr(error, 'problem', '')} in line {mark.line + 1}" if mark else first_line(error)
        raise StartupError(f"{path} is not valid YAML: {problem}") from None


def _value_of(loader: Any, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":null", ":bool")):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(loader, member) for member in node.value]
    return loader.construct_object(node, deep=True)


def _as_arguments(action: argparse.Action, flag: str, value: Any, origin: str) -> list[str]:
    if action.nargs == 0:
        try:
            is_on = Flag().convert(value)
        except ValueError:
            raise StartupError(f"{origin} must be {Flag()}, not {show(value)}") from None
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        if is_on:
            return [flag]
        return [opposite] if opposite in action.option_strings else []
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={_as_text(member)}" for member in value]
    if isinstance(value, list) and not any(isinstance(member, list | dict) for member in value):
        return [f"{flag}={','.join(map(_as_text, value))}"]
    return [f"{flag}={_as_text(value)}"]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
