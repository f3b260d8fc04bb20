"""Grammars that are costly in different ways, and a view of the processes that compile them."""

import contextlib

import psutil

from headrace.decoding.grammar_workers.processes import FORK_SERVER

AMBIGUOUS = {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}
LONG_WORD = {"regex": "[a-z]{400}"}


def reference_chain(depth, leaf=None):
    """A schema that reaches its only type through this many references."""
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{depth}": leaf or {"type": "boolean"}}}


def doubling(letter="a"):
    """A terminal of 2 ** 60 letters, whose compile would never end."""
    rules = "".join(f"T{index}: T{index + 1} T{index + 1}\n" for index in range(60))
    return {"grammar": f'start: T0\n{rules}T60: "{letter}"'}


def grammar_processes(parent):
    """The fork servers below a process, and their workers."""
    found = {}
    for process in parent.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if FORK_SERVER in process.cmdline():
                found[process] = process.ppid()
    pids = {process.pid for process in found}
    servers = [process for process, ppid in found.items() if ppid not in pids]
    return servers, [process for process, ppid in found.items() if ppid in pids]
