"""What a running sequence holds besides its row and its blocks: its adapter's slot, and its cross-attention blocks."""

import math

from headrace.adapters.slots import SlotCache
from headrace.kv.cross_attention import CrossAttentionPool
from headrace.protocol.request import EngineRequest
from headrace.scheduling.state import RequestState
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.links import RowLinks


def encoder_input_key(request: RequestState) -> bytes:
    """Requests with the same key share cross-attention blocks. It covers the salt, the adapter and the input."""
    key = request.sequences[0].blocks.root_hash
    encoder_input = request.params.encoder_input
    if encoder_input is not None and encoder_input.returns_output:
        # The pool does not keep the encoder's output, so the encoder must run for this very request.
        key += b"%d" % request.arrival_index
    return key


class Attachments:
    def __init__(
        self, slots: SlotCache | None = None, cross_pool: CrossAttentionPool | None = None, encoder_budget: int = 0
    ) -> None:
        """An encoder cannot take its input in chunks, so it has a budget of tokens for each step to itself."""
        self.slots = slots
        self.cross_pool = cross_pool
        self._encoder_budget = encoder_budget
        self._encoder_inputs: list[tuple[EngineRequest, RowLinks]] = []

    @property
    def has_adapters(self) -> bool:
        """Whether any running sequence uses an adapter."""
        return self.slots is not None and self.slots.num_refs > 0

    def begin_step(self) -> None:
        if self.slots is not None and self.slots.loading:
            self.slots.begin_step()

    def is_loading(self, request: RequestState) -> bool:
        """Whether the request's adapter is still being copied to its slot."""
        adapter = request.attachments.adapter
        return adapter is not None and self.slots is not None and adapter.digest in self.slots.loading

    def needs_slot(self, request: RequestState) -> bool:
        adapter = request.attachments.adapter
        return adapter is not None and self.slots is not None and self.slots.needs_spare(adapter)

    def cross_blocks(self, request: RequestState) -> int:
        """Says how many cross-attention blocks the request's encoder input fills."""
        encoder_input = request.params.encoder_input
        return 0 if encoder_input is None else math.ceil(len(encoder_input.token_ids) / BLOCK_TOKENS)

    def cross_blocks_needed(self, request: RequestState) -> int:
        """Says how many of those would come from the free ones."""
        if self.cross_pool is None or self.cross_pool.is_held(encoder_input_key(request)):
            return 0
        return self.cross_blocks(request)

    def make_room(self, request: RequestState) -> bool:
        """Starts to load the request's adapter if need be, and says whether the request could start in this step."""
        adapter = request.attachments.adapter
        if adapter is not None and self.slots is not None and not self.slots.fetch(adapter):
            return False
        encoder_input = request.params.encoder_input
        if encoder_input is None or self.cross_pool is None or encoder_input_key(request) in self.cross_pool:
            return True
        spent = sum(links.length for _, links in self._encoder_inputs)
        length = len(encoder_input.token_ids)
        return spent + length <= self._encoder_budget and self.cross_pool.has_room(length)

    def hold(self, request: RequestState) -> RowLinks:
        """Takes a reference to the request's attachments for one of its sequences."""
        params = request.params
        adapter = request.attachments.adapter
        slot = 0
        if adapter is not None and self.slots is not None:
            slot = self.slots.acquire(adapter)
        if params.encoder_input is None or self.cross_pool is None:
            return RowLinks(slot, len(params.prompt_token_ids) if params.pooling else 0)
        key = encoder_input_key(request)
        length = len(params.encoder_input.token_ids)
        is_encoded = key in self.cross_pool
        links = RowLinks(slot, length, self.cross_pool.hold(key, length))
        if not is_encoded:
            self._encoder_inputs.append((params, links))
        return links

    def release(self, request: RequestState) -> None:
        if request.attachments.adapter is not None and self.slots is not None:
            self.slots.release(request.attachments.adapter)
        if self.cross_pool is not None:
            is_transcribed = request.params.recording is not None and not request.unfinished
            self.cross_pool.release(encoder_input_key(request), is_disposable=is_transcribed)

    def take_encoder_inputs(self) -> list[tuple[EngineRequest, RowLinks]]:
        """Returns the requests that the encoder must read before the next forward pass."""
        encoder_inputs = self._encoder_inputs
        self._encoder_inputs = []
        return encoder_inputs

    def flush(self) -> None:
        if self.cross_pool is not None:
            self.cross_pool.flush()
