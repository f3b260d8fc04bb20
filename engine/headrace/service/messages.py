"""What front ends and the engine process say to each other, as MessagePack."""

import msgspec

from headrace.core.protocol import Delta, Job, Load, ModelInfo


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    pass


class Submit(_Message):
    jobs: list[Job]


class Cancel(_Message):
    job_id: int


class Goodbye(_Message):
    pass


class Welcome(_Message):
    model: ModelInfo


class Report(_Message):
    deltas: list[Delta]
    load: Load | None = None
    """Only the longest-attached front end gets it, with the counts since the last report."""


class Refusal(_Message):
    job_id: int
    reason: str


ToEngine = Hello | Submit | Cancel | Goodbye
FromEngine = Welcome | Report | Refusal

encode = msgspec.msgpack.encode
decode_to_engine = msgspec.msgpack.Decoder(ToEngine).decode
decode_from_engine = msgspec.msgpack.Decoder(FromEngine).decode
