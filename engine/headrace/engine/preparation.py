"""The work on a request's LoRA adapter, media, embeddings and KV transfer that comes before the scheduler."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, cast

from headrace.adapters.adapter import Adapter
from headrace.base.errors import RequestError, UnavailableError
from headrace.engine.transcription import Transcription
from headrace.protocol.media import PromptEmbeddings
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.pooling_head import HeadLayer
from headrace.protocol.request import EngineRequest, LoraRequest, MultimodalEncoder
from headrace.scheduling.state import NO_ATTACHMENTS, RequestAttachments
from headrace_kernels import BLOCK_TOKENS

if TYPE_CHECKING:
    from headrace.media.whisper import WhisperTower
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

    def begin(self, request: EngineRequest, transcription: Transcription | None = None) -> Preparation:
        """Call it in the order of arrival, so that an adapter's id finds the weights that were sent just before.

        With a `transcription`, what is prepared is its next window.
        """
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
        needs_tower = bool(request.media or has_features or transcription)
        tower = self.tower if needs_tower else None
        if needs_tower and tower is None:
            return Preparation(_refusing(UnavailableError("media cannot be encoded while the weights are released")))
        receive_kv = self.kv_connector.make_receiver() if request.kv_ticket and self.kv_connector else None

        def finish() -> tuple[EngineRequest, RequestAttachments]:
            adapter = load_adapter() if load_adapter else None
            encoded = transcription.next_window(cast("WhisperTower", tower)) if transcription else request
            if tower:
                encoded = tower(encoded, self._model)
            attachments = _attachments_of(encoded, adapter)
            if receive_kv:
                attachments = receive_kv(encoded, attachments)
            return encoded, attachments

        if tower:
            # A window of a recording that has been read must not wait for other files.
            return Preparation(finish, "tensors" if transcription and transcription.has_begun else "media")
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


def _refusing(error: Exception) -> Callable[[], tuple[EngineRequest, RequestAttachments]]:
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
    if embeddings is None and request.mrope_positions is None:
        return RequestAttachments(adapter) if adapter else NO_ATTACHMENTS
    return RequestAttachments(adapter, marks=_marks(request))


def _marks(request: EngineRequest) -> dict[int, bytes]:
    embeddings = request.prompt_embeddings
    positions = request.mrope_positions
    prompt = request.prompt_token_ids
    blocks = [slice(start, start + BLOCK_TOKENS) for start in range(0, len(prompt), BLOCK_TOKENS)]
    marks = {index: _digest(embeddings, prompt[block]) if embeddings else b"" for index, block in enumerate(blocks)}
    for index, block in enumerate(blocks):
        if positions is not None and positions.cos_sin is not None:
            marks[index] += hashlib.sha256(positions.cos_sin[block].tobytes() + b"%d" % positions.delta).digest()
        elif positions is not None and positions.axes is not None and marks[index]:
            marks[index] += hashlib.sha256(positions.axes[block].tobytes()).digest()
    # The keys of an image's first block depend on all of the image. Those of later blocks have it in their chain.
    for start, end in request.bidirectional_spans:
        assert embeddings is not None
        marks[start // BLOCK_TOKENS] += _digest(embeddings, prompt[start:end])
    return marks


def _digest(embeddings: PromptEmbeddings, token_ids: list[int]) -> bytes:
    """It is empty if no id refers to an embedding, so that such blocks have the same hashes as in a plain prompt."""
    positions, rows = embeddings.lookup(token_ids)
    return hashlib.sha256(rows.data).digest() if len(positions) else b""
