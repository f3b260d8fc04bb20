"""What a dialect is: a translation of tensors into the engine's requests, and of its results back."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.api.request import Request
from headrace.api.result import Result
from headrace.base.errors import RequestError, StartupError
from headrace.base.options import Options
from headrace.integration import InputProcessor
from headrace_triton.dialects.tensors import Tensor

Outputs = dict[str, Any]
"""Nested lists or arrays, in the shapes that are sent."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The parameters of a model config that belong to its dialect rather than to the engine."""

    error = StartupError


@dataclass(frozen=True)
class Incoming:
    """A request, or one row of a batched one."""

    inputs: Mapping[str, Any]
    parameters: Mapping[str, Any]
    settings: Any
    input_processor: InputProcessor
    batch_index: int | None = None
    """None if there is no other row."""


@dataclass(slots=True)
class Times:
    """Of one row, by the monotonic clock."""

    arrived: float
    queue_seconds: float = 0.0
    first_token: float | None = None
    last_token: float | None = None


@dataclass(frozen=True)
class Row:
    request: Request
    render: Callable[[Result, Times], list[Outputs]]
    """Gives one response, or one for each sequence."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What the client calls the `prompt` and each option, for errors to name."""
    cancel_is_error: bool = False
    reports_timeout: bool = False
    """Whether its responses say that an answer was cut short. If not, a deadline or an abort is an error."""
    cancel_handle: str | None = None
    """Its responses carry this name, by which a later step of an ensemble can cancel it."""


@dataclass(frozen=True)
class Dialect:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    parse: Callable[[Incoming], Row] | None = None
    transform: Callable[[Incoming], Outputs] | None = None
    """Instead of `parse`, for a model that answers by itself and needs only the tokenizer."""
    settings: type[Settings] = Settings
    batched: bool = False
    stop_input: str | None = None
    """When true, the request is a message that cancels the open one with the same id."""
    stop_is_error: bool = False
    cancel_handle_input: str | None = None
    """If a request with this input is cancelled, so is the job that the input names."""
    inline_bytes: int = 2**14
    """A larger request is prepared by a worker, so that it holds up no other."""
    padding: Callable[[str, Outputs], Any] = lambda name, first: -1
    """Where rows share one response: what pads an output, given the first row's."""


@contextlib.contextmanager
def client_names(names: Mapping[str, str]) -> Iterator[None]:
    """An error about an option starts with its name. This puts the client's own name for it there."""
    try:
        yield
    except RequestError as error:
        name, _, rest = str(error).partition(" ")
        raise RequestError(f"{names.get(name, name)} {rest}") from None


def client_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that Triton itself puts there."""
    return {name: value for name, value in parameters.items() if name != "id" and not name.startswith("triton_")}
