"""Finds what a test needs from the names that its code uses, so that no list of quick tests is kept by hand."""

import inspect
import subprocess
from pathlib import Path

from support import checkpoints
from support.serving import Server

_TESTS = Path(__file__).parents[1]


def needed_markers(item):
    """Returns those of `server`, `hub` and `lengthy` that apply. A test that starts programs is lengthy."""
    functions = [item.function]
    for definitions in item._fixtureinfo.name2fixturedefs.values():
        functions.append(definitions[-1].func)
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()

    markers = set()
    for value in _reachable([*functions, *parameters]):
        if value is Server:
            markers.add("server")
        elif isinstance(value, str) and value in checkpoints.HUB_MODELS:
            markers.add("hub")
        elif value is subprocess:
            markers.add("lengthy")
    if "cuda" in item.nodeid or hasattr(item.function, "hypothesis"):
        markers.add("lengthy")  # The CUDA kernels run in an interpreter, and a property test has many examples.
    return markers


def _reachable(roots):
    """Yields the roots, and every global that a function of the tests among them names, however indirectly."""
    pending = list(roots)
    visited = set()
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        yield value
        if function := _as_function_of_the_tests(value):
            scope = function.__globals__
            pending += [scope[name] for name in _names_in(function.__code__) if name in scope]


def _as_function_of_the_tests(value):
    """Looks through decorators. Returns None for anything else, a library's function included."""
    if not callable(value):
        return None
    if hasattr(value, "hypothesis"):
        value = value.hypothesis.inner_test
    function = inspect.unwrap(value)
    if inspect.isfunction(function) and function.__code__.co_filename.startswith(str(_TESTS)):
        return function
    return None


def _names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)
