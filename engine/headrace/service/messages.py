"""What front ends and the engine process say to each other, as MessagePack."""

import functools
import json
from typing import Any, Literal

import msgspec
import numpy as np

from headrace.core.protocol import Delta, Job, Load, ModelInfo


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    rank: int | None = None
    """None asks for no load reports. Of the others, the lowest that came first speaks for the engine."""


class Submit(_Message):
    jobs: list[Job]


class Cancel(_Message):
    job_id: int


class Control(_Message):
    id: int
    op: str
    arguments: str
    """As JSON, whose numbers have no limit."""
    tensors: np.ndarray | None = None

    @classmethod
    def of(cls, control_id: int, op: str, arguments: dict[str, Any], tensors: bytes | None) -> "Control":
        return cls(control_id, op, json.dumps(arguments), np.frombuffer(tensors, np.uint8) if tensors else None)


class Goodbye(_Message):
    pass


class Welcome(_Message):
    model: ModelInfo


class Report(_Message):
    deltas: list[Delta] = msgspec.field(default_factory=list)
    bare: dict[int, int] = msgspec.field(default_factory=dict)
    """By job, the token of a delta that holds nothing else. Most do, and are far cheaper to read this way."""

    def add(self, delta: Delta) -> None:
        if delta.is_bare:
            self.bare[delta.job_id] = delta.token_ids[0]
        else:
            self.deltas.append(delta)


class LoadReport(_Message):
    load: Load
    growth: Load | None
    """With the counts since the last report. Only the front end that speaks for the engine gets it."""


class Refusal(_Message):
    job_id: int
    reason: str


class Reply(_Message):
    control_id: int
    text: str
    """The report as JSON, or the error's message."""
    error: Literal["request", "unavailable", "engine"] | None = None


class Ping(_Message):
    """Fails to be sent if the front end has died."""


ToEngine = Hello | Submit | Cancel | Control | Goodbye
FromEngine = Welcome | Report | LoadReport | Refusal | Reply | Ping


def _pack_array(array: Any) -> Any:
    return array.dtype.str, array.shape, msgspec.msgpack.Ext(0, np.ascontiguousarray(array).data.cast("B"))


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, content = packed
    return np.frombuffer(content, dtype).reshape(shape)


encode = functools.partial(msgspec.msgpack.encode, enc_hook=_pack_array)
# An extension's bytes come as a view. Copying an adapter's would hold the interpreter lock, and with it a step.
_decoder = functools.partial(msgspec.msgpack.Decoder, dec_hook=_unpack_array, ext_hook=lambda _, content: content)
decode_to_engine, decode_from_engine = _decoder(ToEngine).decode, _decoder(FromEngine).decode
