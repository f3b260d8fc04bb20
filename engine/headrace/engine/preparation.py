"""The work on a job's adapter, images and embeddings that precedes the scheduler."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from headrace.adapters.adapter import Adapter
from headrace.base.errors import RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.pooling_head import HeadLayer
from headrace.protocol.request import EngineRequest, LoraRequest, PromptEmbeddings, Tower
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments
from headrace_kernels import BLOCK_TOKENS

if TYPE_CHECKING:
    from headrace.transfer.connector import KvConnector


class Adapters(Protocol):
    def claim(self, use: LoraRequest) -> tuple[bool, Callable[[], Adapter]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Preparation:
    finish: Callable[[], tuple[EngineRequest, RequestAttachments]]
    """May raise `RequestError`."""
    lane: str | None = None
    """Which threads should call it, if it is slow."""


class Preparer:
    def __init__(
        self,
        model: ModelInfo,
        adapters: Adapters | None = None,
        tower: Tower | None = None,
        kv_connector: "KvConnector | None" = None,
        embedding_head: tuple[HeadLayer, ...] = (),
    ) -> None:
        self._embedding_head = embedding_head
        self._model, self._adapters, self.tower, self.kv_connector = model, adapters, tower, kv_connector

    def begin(self, request: EngineRequest) -> Preparation:
        """Called in the order of arrival, so that an adapter's id finds the weights that were sent just before."""
        if request.pooling is not None and self._embedding_head:
            request = replace(request, pooling=replace(request.pooling, head=self._embedding_head))
        try:
            is_ready, adapter = self._adapters.claim(request.lora) if request.lora and self._adapters else (True, None)
        except RequestError as error:
            return Preparation(_refusing(error))
        tower = (
            self.tower
            if request.images or (request.encoder_input and request.encoder_input.features is not None)
            else None
        )
        receive = self.kv_connector.expect() if request.ticket and self.kv_connector else None

        def finish() -> tuple[EngineRequest, RequestAttachments]:
            loaded, encoded = adapter() if adapter else None, tower(request, self._model) if tower else request
            attached = _attached(encoded, loaded)
            return encoded, receive(encoded, attached) if receive else attached

        slow = {"tower": tower, "transfers": receive, "tensors": not is_ready or request.prompt_embeddings is not None}
        return Preparation(finish, next(filter(slow.get, slow), None))

    def close(self) -> None:
        if self._adapters is not None:
            self._adapters.close()
        self._adapters = self.tower = None


def _refusing(error: RequestError) -> Callable[[], tuple[EngineRequest, RequestAttachments]]:
    def refuse() -> tuple[EngineRequest, RequestAttachments]:
        raise error

    return refuse


def _attached(request: EngineRequest, adapter: Adapter | None) -> RequestAttachments:
    if request.encoder_input is not None:
        token_ids = request.encoder_input.token_ids
        content = array("i", token_ids).tobytes() + (
            _digest(request.prompt_embeddings, token_ids) if request.prompt_embeddings else b""
        )
        return RequestAttachments(adapter, hashlib.sha256(array("i", [len(token_ids)]).tobytes() + content).digest())
    if request.prompt_embeddings is None:
        return RequestAttachments(adapter) if adapter else NO_ATTACHMENTS
    starts = range(0, len(request.prompt_token_ids), BLOCK_TOKENS)
    marks = (
        _digest(request.prompt_embeddings, request.prompt_token_ids[start : start + BLOCK_TOKENS]) for start in starts
    )
    return RequestAttachments(adapter, marks=dict(enumerate(marks)))


def _digest(table: PromptEmbeddings, token_ids: list[int]) -> bytes:
    """Empty if all ids are plain, so that those blocks keep the names that they have without a table."""
    places, rows = table.used_by(token_ids)
    return hashlib.sha256(rows.data).digest() if len(places) else b""
