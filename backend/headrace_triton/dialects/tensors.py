"""A tensor is declared once. Configs, the reading of requests and the docs' tables derive from that declaration."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.base.errors import RequestError
from headrace.base.json_parsing import MAX_TEXT_BYTES
from headrace.base.messages import show

ONE = (1,)
ANY = (-1,)
MATRIX = (-1, -1)

MAX_ELEMENTS = 2**22
"""The most elements of a tensor that becomes a Python list."""
MAX_ROWS = 2**16
"""The most rows of a matrix that becomes a list of lists."""
MAX_STRINGS = 2**15
"""The most elements of a STRING tensor, over all of a request's rows."""


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a Triton model."""

    name: str
    data_type: str
    dims: tuple[int, ...]
    """The shape without the batch axis. A size of -1 may be any."""
    help: str = ""
    """It is empty for a tensor of one of NVIDIA's backends, which NVIDIA documents."""
    required: bool = False
    option: str | None = None
    """The field of `SamplingConfig` that takes the input's value as it is."""
    needs: str | None = None
    """The feature that Headrace lacks for this input. Such an input is refused unless it is empty."""
    binary: bool = False
    """Whether its strings or numbers are the content of a file or an image, and so stay as they are."""

    def as_config(self) -> dict[str, Any]:
        """Returns the declaration in the form that a model config has."""
        return {"name": self.name, "data_type": f"TYPE_{self.data_type}", "dims": list(self.dims)}

    def read(self, array: NDArray[Any]) -> Any:
        """Returns a single Python value if the tensor has room for only one, and otherwise a list or an array."""
        if self.needs is not None:
            if array.size:
                raise RequestError(unsupported(self.name, array.item(0), self.needs))
            return None
        if len(self.dims) > 1:
            return self._read_matrix(array)
        if self.binary and array.dtype.kind == "f":
            return array.ravel().copy()
        self._check_size(array)
        values = array.ravel().tolist()
        if array.dtype == np.object_ and not self.binary:
            values = [self._decode(value) for value in values]
        if self.dims != ONE:
            return values
        if len(values) != 1:
            raise RequestError(f"{self.name} must have 1 element, not {len(values)}")
        return values[0]

    def _read_matrix(self, array: NDArray[Any]) -> Any:
        if not array.size and array.shape[0] > MAX_ROWS:
            raise RequestError(f"{self.name} has {array.shape[0]} empty rows; the limit is {MAX_ROWS}")
        if array.dtype.kind == "f" or self.binary:
            return array.copy()  # A view's memory would be freed with the Triton request.
        if array.shape[0] > MAX_ROWS:
            raise RequestError(f"{self.name} has {array.shape[0]} rows; the limit is {MAX_ROWS}")
        self._check_size(array)
        return array.tolist()

    def _check_size(self, array: NDArray[Any]) -> None:
        if array.size > MAX_ELEMENTS:
            raise RequestError(f"{self.name} has {array.size} elements; the limit is {MAX_ELEMENTS}")

    def _decode(self, value: bytes) -> str:
        if len(value) > MAX_TEXT_BYTES:
            raise RequestError(f"{self.name} has {len(value)} bytes; the limit is {MAX_TEXT_BYTES}")
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            found = show(value[error.start : error.end])
            raise RequestError(f"{self.name} is not valid UTF-8: it has {found} at byte {error.start}") from None


def unsupported(name: str, value: object, feature: str) -> str:
    return f"{name} has {show(value)}, which needs {feature}; Headrace does not support that"


def direct_options(tensors: Iterable[Tensor], inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the options that inputs set as they are, and for each option the name of the input that set it."""
    options: dict[str, Any] = {}
    input_names: dict[str, str] = {}
    for tensor in tensors:
        if tensor.option is not None and tensor.name in inputs:
            value = inputs[tensor.name]
            earlier = options.setdefault(tensor.option, value)
            if tensor.option in input_names and earlier != value:
                other = input_names[tensor.option]
                raise RequestError(f"{tensor.name} is {show(value)}, but {other}, the same option, is {show(earlier)}")
            input_names[tensor.option] = tensor.name
    return options, input_names


def size_in_bytes(array: NDArray[Any]) -> int:
    return array.nbytes + sum(map(len, array.flat)) if array.dtype == object else array.nbytes


def stack_padded(arrays: Iterable[Any], padding: Any, max_bytes: float = math.inf) -> NDArray[Any]:
    """Joins arrays along the first axis, and pads each other axis to its longest."""
    parts = [np.asarray(array) for array in arrays]
    shape = np.max([part.shape for part in parts], axis=0)
    shape[0] = sum(map(len, parts))
    dtype = np.result_type(*parts)
    size = math.prod(shape.tolist()) * dtype.itemsize
    if size > max_bytes:
        raise RequestError(f"an output has {size} bytes with its rows padded to one length; the limit is {max_bytes}")
    joined = np.full(shape, padding, dtype)
    start = 0
    for part in parts:
        joined[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return joined
