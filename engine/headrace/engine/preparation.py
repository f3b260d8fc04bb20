"""The work on a job's adapter, images and embeddings that precedes the scheduler."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from headrace.adapters.adapter import Adapter
from headrace.base.errors import RequestError
from headrace.media.tower import Tower
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.pooling_head import HeadLayer
from headrace.protocol.request import AdapterUse, Job, Table
from headrace.scheduling.state import NOTHING_ATTACHED, Attached
from headrace_kernels import BLOCK_TOKENS

if TYPE_CHECKING:
    from headrace.transfer.connector import Handover


class Adapters(Protocol):
    def claim(self, use: AdapterUse) -> tuple[bool, Callable[[], Adapter]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Preparation:
    finish: Callable[[], tuple[Job, Attached]]
    """May raise `RequestError`."""
    lane: str | None = None
    """Which threads should call it, if it is slow."""


class Preparer:
    def __init__(
        self,
        model: ModelInfo,
        adapters: Adapters | None = None,
        tower: Tower | None = None,
        handover: "Handover | None" = None,
        embedding_head: tuple[HeadLayer, ...] = (),
    ) -> None:
        self._embedding_head = embedding_head
        self._model, self._adapters, self.tower, self.handover = model, adapters, tower, handover

    def begin(self, job: Job) -> Preparation:
        """Called in the order of arrival, so that an adapter's id finds the weights that were sent just before."""
        if job.pooling is not None and self._embedding_head:
            job = replace(job, pooling=replace(job.pooling, head=self._embedding_head))
        try:
            is_ready, adapter = self._adapters.claim(job.adapter) if job.adapter and self._adapters else (True, None)
        except RequestError as error:
            return Preparation(_refusing(error))
        tower = self.tower if job.images or (job.source and job.source.features is not None) else None
        receive = self.handover.expect() if job.ticket and self.handover else None

        def finish() -> tuple[Job, Attached]:
            loaded, encoded = adapter() if adapter else None, tower(job, self._model) if tower else job
            attached = _attached(encoded, loaded)
            return encoded, receive(encoded, attached) if receive else attached

        slow = {"tower": tower, "transfers": receive, "tensors": not is_ready or job.table is not None}
        return Preparation(finish, next(filter(slow.get, slow), None))

    def close(self) -> None:
        if self._adapters is not None:
            self._adapters.close()
        self._adapters = self.tower = None


def _refusing(error: RequestError) -> Callable[[], tuple[Job, Attached]]:
    def refuse() -> tuple[Job, Attached]:
        raise error

    return refuse


def _attached(job: Job, adapter: Adapter | None) -> Attached:
    if job.source is not None:
        token_ids = job.source.token_ids
        content = array("i", token_ids).tobytes() + (_digest(job.table, token_ids) if job.table else b"")
        return Attached(adapter, hashlib.sha256(array("i", [len(token_ids)]).tobytes() + content).digest())
    if job.table is None:
        return Attached(adapter) if adapter else NOTHING_ATTACHED
    starts = range(0, len(job.prompt), BLOCK_TOKENS)
    marks = (_digest(job.table, job.prompt[start : start + BLOCK_TOKENS]) for start in starts)
    return Attached(adapter, marks=dict(enumerate(marks)))


def _digest(table: Table, token_ids: list[int]) -> bytes:
    """Empty if all ids are plain, so that those blocks keep the names that they have without a table."""
    places, rows = table.used_by(token_ids)
    return hashlib.sha256(rows.data).digest() if len(places) else b""
