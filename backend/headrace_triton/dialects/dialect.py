"""The types that all dialects share. A dialect turns tensors into a request, and the request's results into tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.api.request import Request
from headrace.api.result import Result
from headrace.base.errors import RequestError, StartupError
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show
from headrace.base.options import Options
from headrace.integration import InputProcessor
from headrace_triton.dialects.tensors import Tensor

Outputs = dict[str, Any]
"""The output tensors of one response by name, as nested lists or arrays in the shapes that are sent."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The parameters of a model config that belong to its dialect rather than to the engine."""

    error = StartupError


@dataclass(frozen=True)
class Incoming:
    """A Triton request, or one row of a batched one, whose tensors have been read into Python values."""

    inputs: Mapping[str, Any]
    parameters: Mapping[str, Any]
    settings: Any
    """An instance of the dialect's own subclass of `Settings`."""
    input_processor: InputProcessor
    batch_index: int | None = None
    """The row's index in its Triton request, or None if the request has no other row."""


@dataclass(slots=True)
class RowTimes:
    """When a row arrived and got its tokens, by the monotonic clock."""

    arrived: float
    queue_seconds: float = 0.0
    first_token: float | None = None
    last_token: float | None = None


@dataclass(frozen=True)
class ParsedRow:
    """The request that a dialect has made of one row, and how to answer it."""

    request: Request
    render: Callable[[Result, RowTimes], list[Outputs]]
    """It turns a result into one response, or into one for each sequence."""
    client_names: Mapping[str, str] = field(default_factory=dict)
    """What the client calls the `prompt` and each option. Error messages use these names."""
    cancel_is_error: bool = False
    reports_timeout: bool = False
    """Whether its responses say that an answer was cut short. If not, a deadline or an abort is an error."""
    cancel_handle: str | None = None
    """Its responses carry this name, by which a later step of an ensemble can cancel it."""


def _default_padding(name: str, first_row: Outputs) -> int:
    return -1


@dataclass(frozen=True)
class Dialect:
    """The interface of one kind of Triton model."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    parse: Callable[[Incoming], ParsedRow] | None = None
    transform: Callable[[Incoming], Outputs] | None = None
    """Answers a request without the engine. A model that needs only the tokenizer has this in place of `parse`."""
    task_input: str | None = None
    """A request with this input asks for something other than a run of the model, such as `transform`."""
    list_inputs: tuple[str, ...] = ()
    """Each element of such an input becomes a row, and all rows share one response."""
    settings: type[Settings] = Settings
    batched: bool = False
    """Whether the tensors have a batch axis, along which each row is a request to the engine."""
    stop_input: str | None = None
    """A request in which this input is true only cancels the open request that has the same id."""
    stop_is_error: bool = False
    """Whether such a stop request is answered with an error rather than with an empty response."""
    cancel_handle_input: str | None = None
    """If a Triton request with this input is cancelled, so is the engine request whose handle the input holds."""
    inline_bytes: int = 2**14
    """A larger request is prepared by a worker thread, so that it holds up no other."""
    padding: Callable[[str, Outputs], Any] = _default_padding
    """Where rows share one response, it gives the value that pads an output, from its name and the first row."""

    def transform_for(self, inputs: Mapping[str, Any]) -> Callable[[Incoming], Outputs] | None:
        """Returns `transform` if it answers a row with these inputs, or None if the engine does."""
        return self.transform if self.parse is None or self.task_input in inputs else None


@contextlib.contextmanager
def using_client_names(client_names: Mapping[str, str]) -> Iterator[None]:
    """An error about an option starts with the option's name. This puts the client's own name for it there."""
    try:
        yield
    except RequestError as error:
        name, _, rest = str(error).partition(" ")
        raise RequestError(f"{client_names.get(name, name)} {rest}") from None


def client_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request parameters without those that Triton itself has added."""
    return {name: value for name, value in parameters.items() if name != "id" and not name.startswith("triton_")}


def parse_json_object(name: str, text: str) -> Mapping[str, Any]:
    """Reads the input `name`, which holds a JSON object. Blank text counts as an empty object."""
    parsed = parse_json(name, text) if text.strip() else {}
    if not isinstance(parsed, dict):
        raise RequestError(f"{name} must be a JSON object, not {show(parsed)}")
    return parsed
