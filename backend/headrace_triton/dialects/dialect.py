"""What a dialect is. Its tensors are declared once; configs, completion and the docs' tables derive from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import RequestError
from headrace.options import show
from headrace.request import Request, Result

_NUMPY_TYPES = {"STRING": np.object_, "INT32": np.int32, "BOOL": np.bool_}


@dataclass(frozen=True)
class Tensor:
    name: str
    data_type: str
    dims: tuple[int, ...]
    help: str

    def described(self) -> dict[str, Any]:
        """As a model config has it."""
        return {"name": self.name, "data_type": f"TYPE_{self.data_type}", "dims": list(self.dims)}

    def read(self, array: NDArray[Any]) -> Any:
        """Python values: one if the tensor has room for only one, else a list."""
        values = array.ravel().tolist()
        if self.data_type == "STRING":
            values = [self._decode(value) for value in values]
        return values[0] if self.dims == (1,) else values

    def write(self, values: list[Any]) -> NDArray[Any]:
        if self.data_type == "STRING":
            values = [value.encode() for value in values]
        return np.array(values, _NUMPY_TYPES[self.data_type])

    def _decode(self, value: bytes) -> str:
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            found = show(value[error.start : error.end])
            raise RequestError(f"{self.name} is not valid UTF-8: it has {found} at byte {error.start}") from None


@dataclass(frozen=True)
class Parsed:
    request: Request
    prompt_name: str
    """The input that held the prompt, for errors to name."""


@dataclass(frozen=True)
class Dialect:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    parse: Callable[[Mapping[str, Any], Mapping[str, Any]], Parsed]
    """Takes the inputs that are present, and the request's parameters."""
    render: Callable[[Result], dict[str, list[Any]]]
