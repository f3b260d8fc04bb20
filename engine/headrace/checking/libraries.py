"""Keeps the reference libraries' absence, errors and noise from reaching the user as they are."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import transformers

from headrace.base.errors import HeadraceError, StartupError, first_line

_VERBOSITY_VARIABLE = "TRANSFORMERS_VERBOSITY"


def import_library(package: str) -> Any:
    """Imports a library that serving does not need, by the name under which pip installs it."""
    try:
        return importlib.import_module(package.replace("-", "_"))
    except ImportError as error:
        raise StartupError(
            f"this check compares with {package}, which cannot be imported ({first_line(error)}); "
            f"run `pip install {package}`"
        ) from None


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # A library reports what it cannot do with errors of many types.
        raise StartupError(
            f"cannot {action}, so there is nothing to compare with: {first_line(error)} "
            f"({_VERBOSITY_VARIABLE}=warning shows transformers' log)"
        ) from None


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """The libraries' advice is about how this package calls them, which the user cannot change."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if _VERBOSITY_VARIABLE not in os.environ:
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield
