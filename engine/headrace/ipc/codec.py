"""MessagePack for our messages, with NumPy's arrays. Nothing is pickled."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


def _pack_array(array: Any) -> Any:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.str, array.shape, msgspec.msgpack.Ext(0, content.data)


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, content = packed
    return np.frombuffer(content, dtype).reshape(shape)


encode = functools.partial(msgspec.msgpack.encode, enc_hook=_pack_array)


def decoder(kind: Any) -> Callable[[Any], Any]:
    # An extension's bytes come as a view. Copying an adapter's would hold the interpreter lock, and with it a step.
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array, ext_hook=lambda _, content: content).decode
