"""Turns a request's arrays into each row's Python values. What is too large is refused before it is read."""

from collections.abc import Mapping
from typing import Any

from headrace.base.errors import RequestError
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.dialects.tensors import MAX_STRINGS, size_in_bytes

MAX_LIST_ELEMENTS = 2048
MAX_REPEATED_BYTES = 2**26
"""What the elements of a list share, such as the query and the options, counts once for each of them."""


def checked_size(config: ModelConfig, arrays: dict[str, Any], parameter_bytes: int) -> int:
    """Returns the request's size in bytes. Raises `RequestError` if it is past a limit."""
    for name, array in arrays.items():
        if array.dtype == object and array.size > MAX_STRINGS:
            raise RequestError(f"{name} has {array.size} strings; the limit is {MAX_STRINGS}")
    size = parameter_bytes + sum(map(size_in_bytes, arrays.values()))
    limit = config.deployment.config.max_request_bytes
    if size > limit:
        raise RequestError(
            f"the request's tensors and parameters have {size} bytes; the limit is {limit} (max_request_bytes)"
        )
    return size


def find_list(config: ModelConfig, arrays: Mapping[str, Any]) -> str | None:
    """Returns the name of the input whose elements become the request's rows, if there is one."""
    return next((name for name in config.dialect.list_inputs if name in arrays), None)


def split_list(name: str, arrays: dict[str, Any], size: int) -> tuple[list[dict[str, Any]], int]:
    """Takes the request's size. Returns a row for each element of the input `name`, and the size of all rows."""
    elements = arrays[name].ravel()
    count = len(elements)
    if not 1 <= count <= MAX_LIST_ELEMENTS:
        raise RequestError(f"{name} has {count} elements; it needs 1 to {MAX_LIST_ELEMENTS}")
    repeated = (size - size_in_bytes(elements)) * (count - 1)
    if repeated > MAX_REPEATED_BYTES:
        raise RequestError(
            f"{name} has {count} elements, for which the request's other inputs and options would be repeated to "
            f"{repeated} bytes; the limit is {MAX_REPEATED_BYTES}"
        )
    return [arrays | {name: elements[index : index + 1]} for index in range(count)], size + repeated


def split_rows(config: ModelConfig, arrays: dict[str, Any]) -> list[dict[str, Any]]:
    if not config.dialect.batched:
        return [arrays]
    num_rows = max(map(len, arrays.values()), default=0)
    if not num_rows:
        raise RequestError("the request has no rows")
    return [{name: array[row, ...] for name, array in arrays.items()} for row in range(num_rows)]


def read_row(config: ModelConfig, arrays: Mapping[str, Any]) -> dict[str, Any]:
    tensors = config.inputs
    if unknown := arrays.keys() - tensors.keys():
        raise RequestError(f"{min(unknown)} is in the model config, but Headrace does not support it")
    if missing := config.required_inputs - arrays.keys():
        raise RequestError(f"{min(missing)} is required")
    return {name: tensors[name].read(array) for name, array in arrays.items()}
