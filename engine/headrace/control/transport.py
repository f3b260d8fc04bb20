"""The ways by which weights reach an engine. All carry plain bytes and JSON, so nothing is unpickled."""

import base64
import binascii
import contextlib
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from headrace.base.errors import RequestError, first_line
from headrace.base.messages import show
from headrace.base.option_types import Integer, ListOf, Text

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHARED_MEMORY_FOLDER = Path("/dev/shm")
_SEGMENT_NAME = re.compile(r"headrace-weights-[0-9a-f]{32}")
_COUNTER_NAME = re.compile(rb"/torch_[0-9_]+")
_ALIGNMENT = 64


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def as_tensors(given: Any) -> Mapping[str, Any]:
    """Accepts a mapping of tensors, the bytes of a safetensors file, or those bytes in base64."""
    if isinstance(given, Mapping):
        return given
    try:
        content = given.encode() if isinstance(given, str) else bytes(given)
        with contextlib.suppress(binascii.Error):
            content = base64.b64decode(content, validate=True)
        return safetensors.torch.load(content)
    except Exception as error:  # The library raises errors of several types.
        raise RequestError(f"tensors is no safetensors file: {first_line(error)}") from None


def describe(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def parse_tensor_spec(entry: Any) -> TensorSpec:
    try:
        shape = ListOf(Integer(1), 8).convert(entry["shape"])
        return TensorSpec(Text(256).convert(entry["name"]), _DTYPES[entry["dtype"]], shape)
    except (KeyError, TypeError, ValueError):
        raise RequestError(
            f"a tensor needs a name, a shape and one of the dtypes {', '.join(_DTYPES)}: {show(entry)}"
        ) from None


@contextlib.contextmanager
def share_weights(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[dict[str, Any]]]:
    """Gives handles that another process of this user can read until the block ends. GPU tensors are not copied."""
    segment = f"headrace-weights-{secrets.token_hex(16)}"
    handles = []
    kept_alive = []
    try:
        with os.fdopen(
            os.open(_SHARED_MEMORY_FOLDER / segment, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
        ) as file:
            for name, given in tensors.items():
                tensor = given.detach().contiguous()
                kept_alive.append(tensor)
                if tensor.is_cuda:
                    parts = tensor.untyped_storage()._share_cuda_()
                    cuda = [base64.b64encode(part).decode() if isinstance(part, bytes) else part for part in parts]
                    location: dict[str, Any] = {"cuda": cuda, "offset": tensor.storage_offset() * tensor.itemsize}
                else:
                    location = {"segment": segment, "offset": file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)}
                    file.write(tensor.flatten().view(torch.uint8).numpy().data)
                handles.append(describe(name, tensor) | location)
        yield handles
    finally:
        (_SHARED_MEMORY_FOLDER / segment).unlink(missing_ok=True)


def read_handle(handle: Mapping[str, Any]) -> torch.Tensor:
    """Copies the tensor that a handle of `share_weights` refers to into host memory."""
    name, dtype, shape = parse_tensor_spec(handle)
    try:
        offset = Integer(0, 2**60).convert(handle.get("offset", 0))
        size = math.prod(shape) * dtype.itemsize
        if "cuda" in handle:
            content = _from_cuda(handle["cuda"], offset, size)
        else:
            content = _from_segment(handle["segment"], offset, size)
        return content.view(dtype).view(shape)
    except (OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"the handle of {show(name)} cannot be read: {first_line(error)}") from None


def _from_segment(segment: str, offset: int, size: int) -> torch.Tensor:
    if not _SEGMENT_NAME.fullmatch(segment):
        raise ValueError("its segment was not made by share_weights")
    content = torch.empty(size, dtype=torch.uint8)
    with os.fdopen(os.open(_SHARED_MEMORY_FOLDER / segment, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        file.seek(offset)
        if file.readinto(content.numpy().data) != size:
            raise ValueError("its segment is too short")
    return content


def _from_cuda(parts: list[Any], offset: int, size: int) -> torch.Tensor:
    device, handle, length, start, counter, *rest = (
        base64.b64decode(part) if isinstance(part, str) else part for part in parts
    )
    if not torch.cuda.is_available():
        raise ValueError("the engine has no GPU")
    if not _COUNTER_NAME.fullmatch(counter):
        raise ValueError("it was not made by share_weights")
    storage = torch.UntypedStorage._new_shared_cuda(device, handle, length, start, counter, *rest)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[offset : offset + size].cpu()
