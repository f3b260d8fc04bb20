"""From a request's arrays to each row's Python values. What is too large is refused before it is read."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import RequestError
from headrace_triton.configs.reading import ModelConfig


def split_rows(config: ModelConfig, arrays: dict[str, Any]) -> list[dict[str, Any]]:
    size = sum(array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0) for array in arrays.values())
    if size > (limit := config.deployment.config.max_request_bytes):
        raise RequestError(f"the request's tensors have {size} bytes; the limit is {limit} (max_request_bytes)")
    if not config.dialect.batched:
        return [arrays]
    count = max(map(len, arrays.values()), default=0)
    if not count:
        raise RequestError("the request has no rows")
    return [{name: array[row, ...] for name, array in arrays.items()} for row in range(count)]


def read_row(config: ModelConfig, arrays: Mapping[str, Any]) -> dict[str, Any]:
    tensors = config.inputs
    for name in sorted(arrays.keys() - tensors.keys()):
        raise RequestError(f"{name} is in the model config, but Headrace does not support it")
    for name in sorted(config.required - arrays.keys()):
        raise RequestError(f"{name} is required")
    return {name: tensors[name].read(array) for name, array in arrays.items()}
