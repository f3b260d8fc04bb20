"""What a running sequence holds besides its row and blocks: its adapter's slot, and its encoded source."""

from headrace.adapters.slots import SlotCache
from headrace.kv.cross_attention import CrossAttentionPool
from headrace.protocol.request import EngineRequest
from headrace.scheduling.state import RequestState
from headrace.scheduling.step import StepInput
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.links import RowLinks


def source_name(request: RequestState) -> bytes:
    """The root of its blocks' names covers the salt, the adapter and the source."""
    wants_output = (
        request.params.encoder_input is not None and request.params.encoder_input.returns_output
    )  # which the pool does not keep
    return request.sequences[0].blocks.root + b"%d" % request.arrival_index * wants_output


class Attachments:
    def __init__(
        self, slots: SlotCache | None = None, sources: CrossAttentionPool | None = None, budget: int = 0
    ) -> None:
        """An encoder cannot take its input in chunks, so it has a `budget` of tokens a step to itself."""
        self.slots, self.sources, self._budget = slots, sources, budget
        self._unencoded: list[tuple[EngineRequest, RowLinks]] = []

    def begin_step(self) -> None:
        if self.slots is not None and self.slots.loading:
            self.slots.begin_step()

    def is_loading(self, request: RequestState) -> bool:
        adapter = request.attachments.adapter
        return adapter is not None and self.slots is not None and adapter.digest in self.slots.loading

    def needs_slot(self, request: RequestState) -> bool:
        adapter = request.attachments.adapter
        return adapter is not None and self.slots is not None and self.slots.needs_spare(adapter)

    def source_blocks(self, request: RequestState) -> int:
        source = request.params.encoder_input
        return -(-len(source.token_ids) // BLOCK_TOKENS) if source is not None else 0

    def source_blocks_needed(self, request: RequestState) -> int:
        if self.sources is None or self.sources.is_held(source_name(request)):
            return 0
        return self.source_blocks(request)

    def make_room(self, request: RequestState) -> bool:
        """Says whether the request could start in this step."""
        adapter, source = request.attachments.adapter, request.params.encoder_input
        if adapter is not None and self.slots is not None and not self.slots.fetch(adapter):
            return False
        if source is None or self.sources is None or source_name(request) in self.sources:
            return True
        spent, length = sum(links.length for _, links in self._unencoded), len(source.token_ids)
        return spent + length <= self._budget and self.sources.has_room(length)

    def hold(self, request: RequestState) -> RowLinks:
        engine_request, adapter = request.params, request.attachments.adapter
        slot = self.slots.hold(adapter) if adapter is not None and self.slots is not None else 0
        if engine_request.encoder_input is None or self.sources is None:
            return RowLinks(slot, len(engine_request.prompt_token_ids) if engine_request.pooling else 0)
        name, length = source_name(request), len(engine_request.encoder_input.token_ids)
        is_new, links = name not in self.sources, RowLinks(slot, length, self.sources.hold(name, length))
        self._unencoded += [(engine_request, links)] * is_new
        return links

    def release(self, request: RequestState) -> None:
        if request.attachments.adapter is not None and self.slots is not None:
            self.slots.release(request.attachments.adapter)
        if self.sources is not None:
            self.sources.release(source_name(request))

    def describe(self, step: StepInput) -> None:
        if step.rows:
            step.has_adapters = self.slots is not None and self.slots.num_refs > 0
            step.encoder_inputs, self._unencoded = self._unencoded, []

    def flush(self) -> None:
        if self.sources is not None:
            self.sources.flush()
