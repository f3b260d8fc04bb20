"""Reads API keys from flags, files and the environment. No message here quotes a key, or what may be one."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from headrace.base.errors import StartupError
from headrace_triton.api_keys import KEY_VARIABLE, check_key, split_keys
from headrace_triton.text_files import read_text_file

KEY_FLAG = "--api-key"
KEY_FILE_FLAG = "--api-key-file"

_VERBATIM = "\0"
"""It starts the file that `hide_keys` writes, in which a key may begin with a comment's sign."""


def hide_keys() -> None:
    """If this process's command line has keys, replaces the process with one that reads them from a file in memory."""
    arguments = sys.argv[1:]
    interpreter_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    keys, others, position = _take_keys(arguments)
    if not keys:
        return
    descriptor = os.memfd_create("headrace-keys", flags=0)
    with open(descriptor, "w", closefd=False) as file:
        file.write(_VERBATIM + "\n".join(keys))
    others.insert(position, f"{KEY_FILE_FLAG}=/proc/self/fd/{descriptor}")
    os.execv(sys.executable, [sys.executable, *interpreter_arguments, *others])


def _take_keys(arguments: Sequence[str]) -> tuple[list[str], list[str], int]:
    """Returns the keys, the other arguments, and the position among those where the last key stood."""
    keys: list[str] = []
    others: list[str] = []
    position = 0
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, key = argument.partition("=")
        if argument == "--":
            others += [argument, *remaining]
        elif flag.replace("_", "-") == KEY_FLAG:
            if not equals:
                key = next(remaining, "")
            if not key or (not equals and key.startswith("--")):
                raise StartupError(f"{KEY_FLAG} needs a key")
            keys.append(check_key(key))
            position = len(others)
        else:
            others.append(argument)
    return keys, others, position


def read_keys(given: Sequence[str], files: Sequence[str]) -> list[str]:
    """Returns the keys of the flags, then of the files, then of the variable, which no child will inherit."""
    keys = list(given)
    for file in files:
        keys += _read_key_file(file)
    keys += split_keys(os.environ.pop(KEY_VARIABLE, ""))
    return [check_key(key) for key in keys]


def _read_key_file(path: str) -> list[str]:
    try:
        text = read_text_file(Path(path).expanduser(), replace_errors=True)
    except OSError as error:
        raise StartupError(f"cannot read the file that {KEY_FILE_FLAG} names: {error.strerror}") from None
    if text.startswith(_VERBATIM) and path.startswith("/proc/self/fd/"):
        os.close(int(Path(path).name))
        return text.removeprefix(_VERBATIM).split()
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()]
    keys = [line for line in lines if line]
    if not keys:
        raise StartupError(f"{path} has no API key; write one on each line")
    try:
        return [check_key(key) for key in keys]
    except StartupError as error:
        raise StartupError(f"in {path}, {error}") from None
