"""The work on a request's LoRA adapter, images, embeddings and KV transfer that comes before the scheduler."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from headrace.adapters.adapter import Adapter
from headrace.base.errors import RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.pooling_head import HeadLayer
from headrace.protocol.request import EngineRequest, LoraRequest, MultimodalEncoder, PromptEmbeddings
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments
from headrace_kernels import BLOCK_TOKENS

if TYPE_CHECKING:
    from headrace.transfer.connector import KvConnector


class Adapters(Protocol):
    def claim(self, lora: LoraRequest, /) -> tuple[bool, Callable[[], Adapter]]:
        """Returns whether the adapter is loaded already, and a function that gives it, loading it if need be."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Preparation:
    finish: Callable[[], tuple[EngineRequest, RequestAttachments]]
    """It does the remaining work, and may raise `RequestError`."""
    lane: str | None = None
    """The name of the thread pool that should call `finish`, or None if that is quick."""


class Preparer:
    def __init__(
        self,
        model: ModelInfo,
        adapters: Adapters | None = None,
        tower: MultimodalEncoder | None = None,
        kv_connector: "KvConnector | None" = None,
        embedding_head: tuple[HeadLayer, ...] = (),
    ) -> None:
        self._embedding_head = embedding_head
        self._model = model
        self._adapters = adapters
        self.tower = tower
        self.kv_connector = kv_connector

    def begin(self, request: EngineRequest) -> Preparation:
        """Call it in the order of arrival, so that an adapter's id finds the weights that were sent just before."""
        if request.pooling is not None and self._embedding_head:
            request = replace(request, pooling=replace(request.pooling, head=self._embedding_head))
        is_adapter_ready = True
        load_adapter = None
        if request.lora and self._adapters:
            try:
                is_adapter_ready, load_adapter = self._adapters.claim(request.lora)
            except RequestError as error:
                return Preparation(_refusing(error))
        has_features = request.encoder_input is not None and request.encoder_input.features is not None
        tower = self.tower if request.images or has_features else None
        receive_kv = self.kv_connector.make_receiver() if request.kv_ticket and self.kv_connector else None

        def finish() -> tuple[EngineRequest, RequestAttachments]:
            adapter = load_adapter() if load_adapter else None
            encoded = tower(request, self._model) if tower else request
            attachments = _attachments_of(encoded, adapter)
            if receive_kv:
                attachments = receive_kv(encoded, attachments)
            return encoded, attachments

        if tower:
            return Preparation(finish, "tower")
        if receive_kv:
            return Preparation(finish, "transfers")
        if not is_adapter_ready or request.prompt_embeddings is not None:
            return Preparation(finish, "tensors")
        return Preparation(finish)

    def close(self) -> None:
        if self._adapters is not None:
            self._adapters.close()
        self._adapters = None
        self.tower = None


def _refusing(error: RequestError) -> Callable[[], tuple[EngineRequest, RequestAttachments]]:
    def refuse() -> tuple[EngineRequest, RequestAttachments]:
        raise error

    return refuse


def _attachments_of(request: EngineRequest, adapter: Adapter | None) -> RequestAttachments:
    """Adds the digests of all that the request's KV cache depends on besides its tokens. They go into block hashes."""
    embeddings = request.prompt_embeddings
    if request.encoder_input is not None:
        token_ids = request.encoder_input.token_ids
        content = array("i", [len(token_ids)]).tobytes() + array("i", token_ids).tobytes()
        if embeddings:
            content += _digest(embeddings, token_ids)
        return RequestAttachments(adapter, hashlib.sha256(content).digest())
    if embeddings is None:
        return RequestAttachments(adapter) if adapter else NO_ATTACHMENTS
    prompt = request.prompt_token_ids
    starts = range(0, len(prompt), BLOCK_TOKENS)
    digests = (_digest(embeddings, prompt[start : start + BLOCK_TOKENS]) for start in starts)
    return RequestAttachments(adapter, marks=dict(enumerate(digests)))


def _digest(embeddings: PromptEmbeddings, token_ids: list[int]) -> bytes:
    """It is empty if no id refers to an embedding, so that such blocks have the same hashes as in a plain prompt."""
    positions, rows = embeddings.lookup(token_ids)
    return hashlib.sha256(rows.data).digest() if len(positions) else b""
