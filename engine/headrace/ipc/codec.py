"""Encodes messages between processes as MessagePack, NumPy arrays included. Nothing is pickled."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base of all messages. Each is sent as an array that starts with the name of its class."""


def _pack_array(array: Any) -> Any:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.str, array.shape, msgspec.msgpack.Ext(0, content.data)


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, content = packed
    return np.frombuffer(content, dtype).reshape(shape)


encode = functools.partial(msgspec.msgpack.encode, enc_hook=_pack_array)


def decoder(kind: Any) -> Callable[[Any], Any]:
    # An array's bytes stay a view of the message. Copying an adapter's weights would hold the GIL and delay a step.
    return msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array, ext_hook=lambda _, content: content).decode
