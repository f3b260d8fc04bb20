"""The messages between the frontends and the engine's process. A router uses the same ones with its replicas."""

import json
from collections import defaultdict
from typing import Any, Literal

import msgspec
import numpy as np

from headrace.base.errors import HeadraceError, RequestError, UnavailableError
from headrace.ipc.codec import Message, decoder
from headrace.protocol.load import EngineLoad
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.output import EngineOutput, SingleToken
from headrace.protocol.request import EngineRequest


class Hello(Message):
    rank: int | None = None
    """None asks for no load reports. The earliest frontend of the lowest rank reports the engine's metrics."""


class Submit(Message):
    requests: list[EngineRequest]


class Cancel(Message):
    request_id: int


class CancelByHandle(Message):
    """Cancels the request with this `cancel_handle`, whichever frontend has submitted it."""

    handle: str


class Control(Message):
    id: int
    op: str
    arguments: str
    """They are sent as JSON, whose numbers have no size limit."""
    tensors: np.ndarray | None = None

    @classmethod
    def of(cls, control_id: int, op: str, arguments: dict[str, Any], tensors: bytes | None) -> "Control":
        return cls(control_id, op, json.dumps(arguments), np.frombuffer(tensors, np.uint8) if tensors else None)


class Goodbye(Message):
    """The frontend detaches. Its open requests are cancelled."""


class Welcome(Message):
    """Answers `Hello` once the engine serves."""

    model: ModelInfo


class StepOutputs(Message):
    """The outputs of one step. Read it with `unpack_outputs`."""

    outputs: list[EngineOutput] = msgspec.field(default_factory=list)
    single_tokens: dict[int, int] = msgspec.field(default_factory=dict)
    """By request id, the token of each output that holds nothing else. Most do, and are far cheaper to send so."""
    single_scores: dict[int, bytes] = msgspec.field(default_factory=dict)
    """By request id, the log-probs of those single tokens that have any."""

    def add(self, output: EngineOutput) -> None:
        if type(output) is SingleToken:
            self.single_tokens[output.request_id] = output.token_id
            if output.record is not None:
                self.single_scores[output.request_id] = output.record
        else:
            self.outputs.append(output)


def unpack_outputs(reports: list[StepOutputs]) -> list[EngineOutput]:
    """Returns the outputs of several steps, in order for each request. A request's single tokens merge into one."""
    outputs = []
    pending = defaultdict[int, list[int]](list)
    pending_scores = defaultdict[int, list[bytes]](list)

    def merged(request_id: int, token_ids: list[int]) -> EngineOutput:
        scores = pending_scores.pop(request_id, None)
        if len(token_ids) == 1:
            return SingleToken(request_id, token_ids[0], scores[0] if scores else None)
        return EngineOutput(request_id, 0, token_ids, scores=scores)

    for report in reports:
        for request_id, token_id in report.single_tokens.items():
            pending[request_id].append(token_id)
        for request_id, record in report.single_scores.items():
            pending_scores[request_id].append(record)
        for output in report.outputs:
            if output.request_id in pending:
                outputs.append(merged(output.request_id, pending.pop(output.request_id)))
            outputs.append(output)
    for request_id, token_ids in pending.items():
        outputs.append(merged(request_id, token_ids))
    return outputs


class LoadReport(Message):
    load: EngineLoad
    growth: EngineLoad | None
    """The counters' growth since the last report. Only the frontend that reports the engine's metrics gets it."""


class Refusal(Message):
    request_id: int
    reason: str


class Reply(Message):
    control_id: int
    text: str
    """The report as JSON, or the error's message."""
    error: Literal["request", "unavailable", "engine"] | None = None


ERRORS = {"request": RequestError, "unavailable": UnavailableError, "engine": HeadraceError}


class Ping(Message):
    """It is ignored. The engine sends it to find out whether a frontend has died."""


class Heartbeat(Message):
    """Tells the router that a replica makes progress."""


ToEngine = Hello | Submit | Cancel | CancelByHandle | Control | Goodbye
FromEngine = Welcome | StepOutputs | LoadReport | Refusal | Reply | Ping | Heartbeat
decode_to_engine = decoder(ToEngine)
decode_from_engine = decoder(FromEngine)
