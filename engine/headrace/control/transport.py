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
from typing import Any

import safetensors.torch
import torch

from headrace.base.errors import RequestError, first_line
from headrace.base.option_types import Integer, Several, Text, show

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")}
_SEGMENTS, _SEGMENT_NAME = Path("/dev/shm"), re.compile(r"headrace-weights-[0-9a-f]{32}")
_COUNTER_NAME = re.compile(rb"/torch_[0-9_]+")
_ALIGNMENT = 64

Described = tuple[str, torch.dtype, tuple[int, ...]]


def as_tensors(given: Any) -> Mapping[str, Any]:
    """Of a mapping, a safetensors file's bytes, or those in base64."""
    if isinstance(given, Mapping):
        return given
    try:
        content = given.encode() if isinstance(given, str) else bytes(given)
        with contextlib.suppress(binascii.Error):
            content = base64.b64decode(content, validate=True)
        return safetensors.torch.load(content)
    except Exception as error:  # of several types
        raise RequestError(f"tensors is no safetensors file: {first_line(error)}") from None


def describe(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def described(entry: Any) -> Described:
    try:
        shape = Several(Integer(1), 8).convert(entry["shape"])
        return Text(256).convert(entry["name"]), _DTYPES[entry["dtype"]], shape
    except (KeyError, TypeError, ValueError):
        raise RequestError(
            f"a tensor needs a name, a shape and one of the dtypes {', '.join(_DTYPES)}: {show(entry)}"
        ) from None


@contextlib.contextmanager
def share_weights(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[dict[str, Any]]]:
    """Gives handles that another process of this user can read until the block ends. A GPU's are not copied."""
    segment, handles, kept = f"headrace-weights-{secrets.token_hex(16)}", [], []
    try:
        with os.fdopen(os.open(_SEGMENTS / segment, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            for name, given in tensors.items():
                kept.append(tensor := given.detach().contiguous())
                if tensor.is_cuda:
                    parts = tensor.untyped_storage()._share_cuda_()
                    cuda = [base64.b64encode(one).decode() if isinstance(one, bytes) else one for one in parts]
                    place: dict[str, Any] = {"cuda": cuda, "offset": tensor.storage_offset() * tensor.itemsize}
                else:
                    place = {"segment": segment, "offset": file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)}
                    file.write(tensor.flatten().view(torch.uint8).numpy().data)
                handles.append(describe(name, tensor) | place)
        yield handles
    finally:
        (_SEGMENTS / segment).unlink(missing_ok=True)


def read_handle(handle: Mapping[str, Any]) -> torch.Tensor:
    """A copy in host memory."""
    name, dtype, shape = described(handle)
    try:
        offset, size = Integer(0, 2**60).convert(handle.get("offset", 0)), math.prod(shape) * dtype.itemsize
        content = (
            _from_cuda(handle["cuda"], offset, size)
            if "cuda" in handle
            else _from_segment(handle["segment"], offset, size)
        )
        return content.view(dtype).view(shape)
    except (OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"the handle of {show(name)} cannot be read: {first_line(error)}") from None


def _from_segment(segment: str, offset: int, size: int) -> torch.Tensor:
    if not _SEGMENT_NAME.fullmatch(segment):
        raise ValueError("its segment was not made by share_weights")
    content = torch.empty(size, dtype=torch.uint8)
    with os.fdopen(os.open(_SEGMENTS / segment, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        file.seek(offset)
        if file.readinto(content.numpy().data) != size:
            raise ValueError("its segment is too short")
    return content


def _from_cuda(parts: list[Any], offset: int, size: int) -> torch.Tensor:
    device, handle, length, start, counter, *rest = (
        base64.b64decode(one) if isinstance(one, str) else one for one in parts
    )
    if not torch.cuda.is_available():
        raise ValueError("the engine has no GPU")
    if not _COUNTER_NAME.fullmatch(counter):
        raise ValueError("it was not made by share_weights")
    storage = torch.UntypedStorage._new_shared_cuda(device, handle, length, start, counter, *rest)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[offset : offset + size].cpu()
