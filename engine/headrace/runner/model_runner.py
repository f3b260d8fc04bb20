"""Executes steps on a device. With its helpers, the only part of the step loop that touches tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.base.errors import HeadraceError
from headrace.kv.pages import HostBlock
from headrace.models.layers.decoder import Decoder
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.models.layers.stack import Memory
from headrace.protocol.request import EncoderInput, EngineRequest, SamplingParams, StopParams
from headrace.runner.block_copier import BlockCopier
from headrace.runner.buckets import Buckets, warm_up_shapes
from headrace.runner.custom_processors import Processor
from headrace.runner.encoder_runner import EncoderRunner
from headrace.runner.logits_editor import LogitsEditor
from headrace.runner.rows import Rows
from headrace.runner.sizing import Capacity
from headrace.scheduling.step import PLAIN_SAMPLING, RowSettings, SamplingMetadata, StepInput, StepOutput
from headrace_kernels import BLOCK_TOKENS, NO_TOKEN, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.links import RowLinks
from headrace_kernels.sampling import SETTINGS, seed_keys
from headrace_kernels.streams import on_side_stream

_SAME_NAMES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"


Pools = tuple[torch.Tensor, torch.Tensor | None]
"""For self-attention and for cross-attention."""


def make_pools(kernels: Kernels, capacity: Capacity, attention: KvCacheSpec) -> Pools:
    sources = kernels.kv_pool(capacity.num_source_blocks + 1, attention.block) if capacity.max_encoder_len else None
    return kernels.kv_pool(capacity.num_blocks + 1, attention.block), sources


class ModelRunner:
    """Owns one more row and one more block than the scheduler knows of. Padding and warm-up steps use those."""

    def __init__(
        self,
        kernels: Kernels,
        network: Network,
        capacity: Capacity,
        processors: Mapping[str, Processor],
        attention: KvCacheSpec,
        pools: Pools,
        slots: ops.AdapterSlots | None = None,
    ) -> None:
        spec, limits = network.spec, capacity.limits
        self._kernels, self._on_gpu, self._spec = kernels, kernels.device.type == "cuda", spec
        self._batch = kernels.batch(limits, spec.num_heads // spec.num_kv_heads, spec.num_kv_heads)
        self._spare_row, self._spare_block = limits.rows - 1, capacity.num_blocks
        self._spare_source_block = capacity.num_source_blocks
        self._pool, cross_pool = pools
        self._mover = BlockCopier(self._pool, self._batch, kernels.has_own_threads)
        self._rows = Rows(self._batch, kernels.has_own_threads)
        memory = Memory(self._batch, self._pool, attention, slots, cross_pool)
        self._forward = network.build(memory)
        self._encoder = (
            EncoderRunner(kernels, network, memory) if isinstance(network, Decoder) and spec.encoder else None
        )
        self._editor = self._sampler = None
        self._logits = self._forward.logits
        if (logits := self._logits) is not None:
            self._editor = LogitsEditor(self._batch, logits, processors, kernels.has_own_threads)
        if sampling := [*([] if logits is None else [ops.Sample(logits)]), *self._forward.broadcast_sampled]:
            self._sampler = kernels.build(sampling, self._batch)
        replays = kernels.replays_shapes and spec.generates and isinstance(network, Decoder)
        self._buckets = Buckets(limits, spec) if replays else Buckets()
        self._expert_load = self._forward.expert_load
        self._reading = torch.cuda.Stream(kernels.device) if self._on_gpu else None

    def warm_up(self) -> None:
        """Runs every kind of step through the real path, so that no request waits for a compiler."""
        for index, program in enumerate(self._forward.programs):
            self._run_spare(BLOCK_TOKENS, has_adapters=bool(index))
            if self._kernels.compiles_by_shape:
                for shape in warm_up_shapes(self._batch.limits):
                    self._batch.describe_padding(shape)
                    program.run(shape)
            # Largest first, so that smaller graphs fit in the memory that it reserved.
            for shape in sorted(self._buckets.decodes + self._buckets.mixed, reverse=True):
                self._batch.describe_padding(shape)
                program.capture(shape)
        if self._encoder and self._kernels.compiles_by_shape:
            self._encoder.warm_up(self._spare_source_block)

    def probe(self) -> None:
        """Runs a step that touches no request. Raises if the device cannot."""
        if NO_TOKEN in self._run_spare(1, has_adapters=False).sampled:
            raise HeadraceError("the model gives NaN for any input")

    def _run_spare(self, most_tokens: int, has_adapters: bool) -> StepOutput:
        limits, row = self._batch.limits, self._spare_row
        count = min(most_tokens, limits.tokens, limits.length)
        links = RowLinks(0, count, (self._spare_source_block,))
        request = EngineRequest(0, [], StopParams(0), encoder_input=EncoderInput([0] * count))
        step = StepInput(
            rows=[row],
            starts=[0],
            counts=[count],
            outputs=[1],
            samples=[True],
            settings=[RowSettings(row, SamplingParams(), 1)],
            new_blocks=[(group, row, 0, self._spare_block) for group in range(limits.num_layer_groups)],
            links=[(row, links)],
            has_adapters=has_adapters,
            encoder_inputs=[(request, links)] if self._encoder else [],
        )
        return self.launch(step)()

    def expert_load(self) -> np.ndarray | None:
        """May be called from another thread. It does not wait for the steps in flight."""
        if self._expert_load is None:
            return None
        with on_side_stream(self._reading):
            return self._expert_load.cpu().numpy().copy()

    def launch(self, step: StepInput, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        with torch.cuda.device(self._batch.device) if self._on_gpu else contextlib.nullcontext():
            self._move_blocks(step)
            if not step.rows:
                if step.transfers.writes and self._on_gpu:
                    torch.cuda.current_stream().synchronize()  # no later event would keep their pages alive
                return lambda: StepOutput([])
            forward, num_outputs = self._forward, sum(step.outputs)
            encoded = (
                self._encoder.run(step.encoder_inputs, step.has_adapters)
                if self._encoder and step.encoder_inputs
                else {}
            )
            self._update_rows(step, sampling)
            shape = self._describe(step)
            forward.programs[step.has_adapters].run(shape)
            raw, hidden = self._read(self._logits, sampling.raw), self._read(forward.states, sampling.hidden)
            routes = self._read_routes(shape.tokens) if sampling.reads_routes else None
            errors = self._editor.apply(sampling.edits) if self._editor and sampling.edits else {}
            if self._sampler and num_outputs:
                self._sampler.run(StepShape(shape.tokens, shape.spans, num_outputs))
            processed = self._read(self._logits, sampling.processed)
            # Copies, since the next step overwrites the buffers. The caller waits for these alone.
            sampled = self._batch.read_sampled(num_outputs)
            copied = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def outcome() -> StepOutput:
            if copied is not None:
                copied.synchronize()
            return StepOutput(sampled.tolist(), raw, processed, hidden, errors, routes, encoded)

        return outcome

    def note_sampled(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """(row, position, id) of tokens that another rank sampled."""
        if entries:
            self._batch.write_each(entries)

    def read_blocks(self, blocks: list[int]) -> np.ndarray:
        """Waits for them."""
        pages = [HostBlock() for _ in blocks]
        with torch.cuda.device(self._batch.device) if self._on_gpu else contextlib.nullcontext():
            self._mover.read(list(zip(blocks, pages, strict=True)))
        pages[-1].wait()
        return np.stack([page.data for page in pages if page.data is not None])

    def free(self) -> None:
        """Lets go of the weights, the pool and the graphs. No step can run afterwards."""
        for name in ("_forward", "_editor", "_sampler", "_logits", "_encoder", "_rows", "_mover", "_pool", "_batch"):
            vars(self).pop(name, None)

    def close(self) -> None:
        self._kernels.close()
        self.free()
        torch.cuda.empty_cache()

    def _move_blocks(self, step: StepInput) -> None:
        """In this order, since a block that is read or copied may already have its next owner."""
        if step.transfers.reads:
            self._mover.read(step.transfers.reads)
        if step.block_copies:
            self._mover.copy(*map(list, zip(*step.block_copies, strict=True)))
        if step.transfers.writes:
            self._mover.write(step.transfers.writes)

    def _update_rows(self, step: StepInput, sampling: SamplingMetadata) -> None:
        for settings in (*step.settings, *sampling.settings):
            self._batch.write_settings(settings.row, _packed(settings))
        for write in step.token_writes:
            self._batch.write_tokens(*write)
        if step.new_blocks:
            self._batch.assign_blocks(step.new_blocks)
        for link in step.links:
            self._batch.link(*link)
        for tokens, values in step.input_embeddings:
            self._rows.write(self._forward.inputs, tokens, values * self._spec.input_embedding_scale)

    def _read(self, buffer: torch.Tensor | None, outputs: list[int]) -> dict[int, np.ndarray]:
        if buffer is None or not outputs:
            return {}
        return dict(zip(outputs, self._rows.read(buffer, outputs), strict=True))

    def _read_routes(self, num_tokens: int) -> np.ndarray:
        assert self._forward.routes is not None
        routes = self._forward.routes[:, :num_tokens]
        return routes.to("cpu", non_blocking=True).numpy() if self._on_gpu else routes.numpy().copy()

    def _describe(self, step: StepInput) -> StepShape:
        count = len(step.rows)
        if sum(step.counts) == sum(step.samples) == count:
            padding = self._buckets.decode_size(count) - count
            return self._batch.describe_decodes(
                [*step.rows, *[self._spare_row] * padding], [*step.starts, *[0] * padding]
            )
        rows, starts, counts, outputs = np.array([step.rows, step.starts, step.counts, step.outputs], np.int32)
        padded = self._buckets.mixed_shape(sum(step.counts), sum(step.outputs))
        return self._batch.describe_step(rows, starts, counts, np.array(step.samples), outputs, step.tree_mask, padded)


def _packed(row: RowSettings) -> NDArray[np.void]:
    settings = np.zeros((), SETTINGS)
    for name in _SAME_NAMES:
        settings[name] = getattr(row.sampling, name)
    settings["counted_from"] = 0 if row.sampling.penalize_prompt else row.prompt_length
    settings["key_low"], settings["key_high"] = seed_keys(row.sampling.seed + row.sequence_index)
    return settings
