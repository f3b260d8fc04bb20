"""Guards for the shared memory through which Triton and a model's process pass every tensor."""

import contextlib
import shutil
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from headrace.base.errors import UnavailableError
from headrace_triton.dialects.tensors import MAX_STRINGS, size_in_bytes

_FOLDER = "/dev/shm"
_SMALL_BYTES = 2**16  # A response of this size fits into the pool that a model starts with.
_SLACK_BYTES = 2**16  # The names and shapes of a response's tensors take less than this.
_PLENTY_BYTES = 2**28  # This much is left for what other models and requests take meanwhile.
_NO_MODEL = "headrace-no-such-model"
_LENGTH = struct.Struct("<I")
_large_send_lock = threading.Lock()


def room_for(arrays: Iterable[NDArray[Any]]) -> contextlib.AbstractContextManager[None]:
    """Inside this context, a response of these arrays can be sent. Raises `UnavailableError` if it cannot.

    Triton closes a request before it finds that its last response does not fit, and the client then never hears back.
    """
    size = sum(map(size_in_bytes, arrays))
    return contextlib.nullcontext() if size <= _SMALL_BYTES else _reserved(size)


@contextlib.contextmanager
def _reserved(size: int) -> Iterator[None]:
    """Large responses go one at a time, so that one of Triton's threads stays free for the streams."""
    with _large_send_lock:
        if shutil.disk_usage(_FOLDER).free < size + _PLENTY_BYTES:
            _grow_pool(size)
        yield


def _grow_pool(size: int) -> None:
    """A request to a model that does not exist is copied into the pool, which grows for it and never shrinks."""
    filler = pb_utils.Tensor("filler", np.zeros(size + _SLACK_BYTES, np.uint8))
    probe = pb_utils.InferenceRequest(model_name=_NO_MODEL, inputs=[filler], requested_output_names=[])
    if "shared memory" in probe.exec().error().message():
        raise UnavailableError(
            f"the response has {size} bytes, and {_FOLDER} has no room for it; ask for less, or give the server more "
            "shared memory, as with Docker's --shm-size"
        )


def bound_string_tensors() -> None:
    """Triton unpacks a request's strings in Python before the model sees it, which takes a second for each million."""
    unpack = pb_utils.deserialize_bytes_tensor

    def unpack_unless_too_many(packed: NDArray[np.uint8]) -> Any:
        return _TooManyStrings() if _has_too_many_strings(packed) else unpack(packed)

    pb_utils.deserialize_bytes_tensor = unpack_unless_too_many


def _has_too_many_strings(packed: NDArray[np.uint8]) -> bool:
    if len(packed) <= MAX_STRINGS * _LENGTH.size:
        return False
    offset = 0
    for _ in range(MAX_STRINGS):
        if offset + _LENGTH.size > len(packed):
            return False
        offset += _LENGTH.size + _LENGTH.unpack_from(packed.data, offset)[0]
    return offset < len(packed)


class _TooManyStrings:
    """Becomes a tensor of empty strings that takes no memory. The model then refuses the request for its shape."""

    def reshape(self, shape: list[int]) -> NDArray[np.object_]:
        return np.broadcast_to(np.array(b"", object), shape)
