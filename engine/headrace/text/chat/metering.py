"""Bounds the time and the output of a chat template, which is a program whose input the client chooses."""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.utils import Namespace

from headrace.base.errors import RequestError

MAX_RENDER_SECONDS = 3
MAX_RENDERED_CHARACTERS = 2**26
_MAX_REPEATED_LENGTH = 2**20
_MAX_EXPONENT = 1024
_STEPS_PER_CLOCK_READING = 32
_STEP_FILTER = "headrace_step"
_DICT_ATTRIBUTES = frozenset(dir(dict))


class RenderLimitError(RequestError):
    """Rendering has passed a limit, so trying another spelling of the messages is pointless."""


@dataclass
class Meter:
    """Counts the CPU time of this thread alone, so a busy machine refuses no more than an idle one."""

    deadline: float = field(default_factory=lambda: time.thread_time() + MAX_RENDER_SECONDS)
    num_steps: int = 0


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
_compiling = threading.Lock()


def render_metered(source: str, messages: list[Any], arguments: dict[str, Any], meter: Meter) -> str:
    # The import takes a second, so models that never see a chat do without it.
    from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

    # transformers caches one compiled template for each source, and renders with the one that is changed here.
    with _compiling:
        template = _compile_jinja_template(source)
        if _STEP_FILTER not in template.environment.filters:
            _add_metering(template, source)
    token = _meter.set(meter)
    try:
        rendered = render_jinja_template([messages], chat_template=source, **arguments)
    finally:
        _meter.reset(token)
    texts = rendered[0]
    return texts[0]  # There is one text for each conversation.


def _add_metering(template: Any, source: str) -> None:
    """Recompiles the template with a step in each loop and macro. Outside `render_metered`, it acts as before."""
    environment = template.environment
    environment.filters[_STEP_FILTER] = _step
    environment.intercepted_binops = frozenset(("*", "**"))
    environment.binop_table |= {"*": _multiply, "**": _power}
    environment.getattr = functools.partial(_get_attribute, environment.getattr)
    tree = environment.parse(source)
    for block in list(tree.find_all((nodes.For, nodes.Macro))):
        step = nodes.ExprStmt(nodes.Filter(nodes.Const(None), _STEP_FILTER, [], [], None, None))
        block.body.insert(0, step.set_lineno(block.lineno).set_environment(environment))
    write = environment.from_string(tree).root_render_func

    def write_bounded(context: Any) -> Iterator[str]:
        length = 0
        for text in write(context):
            length += len(text)
            _require(length <= MAX_RENDERED_CHARACTERS, f"writes more than {MAX_RENDERED_CHARACTERS} characters")
            yield text

    template.root_render_func = write_bounded


@jinja2.pass_context  # Jinja would otherwise call the filter only once, while it compiles.
def _step(context: Any, value: None) -> None:
    meter = _meter.get()
    if meter is None:
        return
    meter.num_steps += 1
    if meter.num_steps % _STEPS_PER_CLOCK_READING == 0:
        _require(time.thread_time() <= meter.deadline, f"takes more than {MAX_RENDER_SECONDS} s of processor time")


def _get_attribute(sandboxed: Callable[[Any, str], Any], owner: Any, name: str) -> Any:
    """Reads a field of a message or a namespace, which the sandbox always allows, without its slow checks."""
    if type(owner) is dict:
        if name in owner and name not in _DICT_ATTRIBUTES:
            return owner[name]
    elif issubclass(type(owner), Namespace) and not name.startswith("_"):
        try:
            return getattr(owner, name)
        except AttributeError:
            return sandboxed(owner, name)
    return sandboxed(owner, name)


def _multiply(left: Any, right: Any) -> Any:
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, Sized) and isinstance(count, int):
            fits = len(repeated) * count <= _MAX_REPEATED_LENGTH
            _require(fits, f"repeats a value to a length of more than {_MAX_REPEATED_LENGTH}")
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    _require(exponent <= _MAX_EXPONENT, f"uses an exponent of more than {_MAX_EXPONENT}")
    return base**exponent


def _require(is_within_limit: bool, excess: str) -> None:
    if not is_within_limit and _meter.get() is not None:
        raise RenderLimitError(f"for these messages the chat template {excess}, which is the limit")
