"""Executes steps on a device. With its helpers, this is the only part of the step loop that touches tensors."""

import array
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.base.errors import HeadraceError
from headrace.kv.host_blocks import HostBlock
from headrace.models.heads.interface import DraftHead, HeadPrograms
from headrace.models.layers.decoder import Decoder
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.network import Network
from headrace.models.layers.programs import WITH_EXTRAS, program_variant
from headrace.models.layers.recorder import ForwardContext
from headrace.protocol.request import EncoderInput, EngineRequest, SamplingParams, StopParams
from headrace.runner.block_copier import BlockCopier
from headrace.runner.buckets import Buckets, warm_up_shapes
from headrace.runner.custom_processors import CustomProcessor
from headrace.runner.encoder_runner import EncoderRunner
from headrace.runner.logits_editor import LogitsEditor
from headrace.runner.media_writer import MediaWriter
from headrace.runner.row_copier import RowCopier
from headrace.runner.scorer import Scorer
from headrace.runner.sizing import Capacity
from headrace.runner.state_copier import StateCopier
from headrace.scheduling.step import (
    PLAIN_SAMPLING,
    DraftPass,
    Mask,
    RowSettings,
    SamplingMetadata,
    StepInput,
    StepOutput,
    bitmask_bytes,
)
from headrace_kernels import BLOCK_TOKENS, NO_TOKEN, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.interface import BlockFormat, Kernels, Program
from headrace_kernels.links import RowLinks
from headrace_kernels.sampling import SETTINGS, seed_keys
from headrace_kernels.streams import on_side_stream


@dataclass(frozen=True)
class KvPools:
    """The tensors of the KV cache. Each has one block more than the scheduler knows of."""

    self_attention: torch.Tensor
    cross_attention: torch.Tensor | None
    states: torch.Tensor | None
    """The recurrent state of each row of the batch."""

    @classmethod
    def allocate(cls, kernels: Kernels, capacity: Capacity, kv_spec: KvCacheSpec) -> Self:
        cross_attention = None
        if capacity.max_encoder_len:
            cross_attention = kernels.kv_pool(capacity.num_cross_blocks + 1, kv_spec.block)
        states = None
        if capacity.layout.snapshot_blocks:
            state_format = BlockFormat((capacity.layout.state_bytes // 4,), torch.float32)
            states = kernels.kv_pool(capacity.limits.rows, state_format)
        return cls(kernels.kv_pool(capacity.num_blocks + 1, kv_spec.block), cross_attention, states)


@dataclass(frozen=True)
class RunnerSetup:
    """All that a model runner is built from. The runner does not keep this, so that `free` can drop every part."""

    kernels: Kernels
    network: Network
    capacity: Capacity
    processors: Mapping[str, CustomProcessor]
    kv_spec: KvCacheSpec
    pools: KvPools
    adapter_slots: ops.AdapterSlots | None
    head: DraftHead | None = None


class _ExecutedStep(NamedTuple):
    """What sampling must know of the forward pass that has just been started."""

    step: StepInput
    shape: StepShape
    encoded: dict[int, np.ndarray]


_NOTHING_EXECUTED = _ExecutedStep(StepInput(), StepShape(0, 0, 0), {})


class ModelRunner:
    """Owns one more row and one more block than the scheduler knows of. Padding and dummy steps use those."""

    def __init__(self, setup: RunnerSetup) -> None:
        kernels = setup.kernels
        network = setup.network
        spec = network.spec
        limits = setup.capacity.limits
        self._kernels = kernels
        self._on_gpu = kernels.device.type == "cuda"
        self._adapter_slots = setup.adapter_slots
        self._is_freed = False
        self._spare_row = limits.rows - 1
        self._spare_block = setup.capacity.num_blocks
        self._spare_cross_block = setup.capacity.num_cross_blocks

        head = setup.head
        max_group = max(spec.max_group, head.layer_spec.max_group if head and head.layer_spec else 1)
        self._batch = kernels.batch(limits, max_group, spec.num_kv_heads)
        self._pool = setup.pools.self_attention
        self._block_copier = BlockCopier(self._pool, self._batch, kernels.has_own_threads)
        self._row_copier = RowCopier(self._batch, kernels.has_own_threads)
        memory = ForwardContext(
            self._batch, self._pool, setup.kv_spec, setup.adapter_slots, setup.pools.cross_attention, setup.pools.states
        )
        self._state_copier: StateCopier | None = None
        if setup.pools.states is not None:
            self._state_copier = StateCopier(setup.pools.states, self._pool, self._batch, kernels.has_own_threads)
        self._forward = network.build(replace(memory, taps=head.taps if head else ()))
        self._head = head.build(memory, self._forward) if head else HeadPrograms(())
        self._forward = replace(self._forward, rope_tables=[*self._forward.rope_tables, *self._head.rope_tables])
        self._media_writer = MediaWriter(spec, self._forward, self._batch, self._row_copier)
        self._encoder: EncoderRunner | None = None
        if isinstance(network, Decoder) and spec.encoder:
            self._encoder = EncoderRunner(kernels, network, memory)
        self._logits = self._forward.logits
        self._editor: LogitsEditor | None = None
        self._scorer: Scorer | None = None
        if self._logits is not None:
            self._editor = LogitsEditor(kernels, self._batch, self._logits, setup.processors)
            self._scorer = Scorer(kernels, self._batch, self._logits)
        self._sampler = self._build_sampler()

        self._executed = _NOTHING_EXECUTED
        uses_graphs = kernels.replays_shapes and spec.generates and isinstance(network, Decoder)
        self._buckets = Buckets(limits) if uses_graphs else Buckets()
        self._expert_load = self._forward.expert_load
        self._side_stream = torch.cuda.Stream(kernels.device) if self._on_gpu else None

    def execute_model(self, step: StepInput) -> None:
        """Starts a step's forward pass. `sample_tokens` must follow before the next step."""
        _, shape, encoded = _NOTHING_EXECUTED
        with self._on_device():
            self._copy_blocks(step)
            if step.rows:
                variant = program_variant(step.has_adapters, self._adapter_slots)
                if self._encoder and step.encoder_inputs:
                    encoded = self._encoder.run(step.encoder_inputs, variant)
                self._update_rows(step)
                shape = self._prepare_inputs(step)
                self._forward.programs[variant].run(shape)
        self._executed = _ExecutedStep(step, shape, encoded)

    def sample_tokens(self, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        """Starts the rest of the step, and returns a function that waits for its output."""
        step, shape, encoded = self._executed
        self._executed = _NOTHING_EXECUTED
        num_outputs = sum(step.outputs)
        scorer = self._scorer if sampling.scores else None
        with self._on_device():
            raw = self._read_outputs(self._logits, sampling.raw)
            hidden = self._read_outputs(self._forward.states, sampling.hidden)
            for output, tokens in sampling.token_states.items():
                hidden[output] = self._row_copier.read(self._forward.states, tokens)
            routes = self._read_routes(sum(step.counts)) if sampling.reads_routes else None
            if scorer:
                scorer.save_logits(sampling.scores)
            errors = self._editor.apply(sampling.edits) if self._editor and sampling.edits else {}
            for settings in sampling.settings:
                self._batch.write_settings(settings.row, _pack_settings(settings))
            self._batch.tables.flush()
            if self._sampler and num_outputs:
                self._sampler.run(shape)
            collect_scores = scorer.score(sampling.scores) if scorer else dict
            processed = self._read_outputs(self._logits, sampling.processed)
            wait_for_sampled = self._read_sampled(num_outputs)
            if self._head.kv_writer and step.rows:
                self._head.kv_writer.run(shape)
        return lambda: StepOutput(wait_for_sampled(), collect_scores(), raw, processed, hidden, errors, routes, encoded)

    def draft(self, draft_pass: DraftPass, sampling: SamplingMetadata = PLAIN_SAMPLING) -> Callable[[], StepOutput]:
        """Starts a pass of the draft head, and returns a function that waits for its sampled ids and its scores."""
        step = draft_pass.step
        passes = self._head.passes
        with self._on_device():
            self._update_rows(step)
            self._batch.tables.write("draft_sources", 0, draft_pass.sources)
            passes[min(draft_pass.depth, len(passes) - 1)].run(self._prepare_inputs(step))
            collect_scores = self._scorer.score(sampling.scores) if self._scorer and sampling.scores else dict
            wait_for_sampled = self._read_sampled(sum(step.outputs))
        return lambda: StepOutput(wait_for_sampled(), collect_scores())

    def warm_up(self) -> None:
        """Runs every kind of step through the real path, so that no request waits for a compiler."""
        logits_size = 0 if self._logits is None else self._logits.shape[1]
        sampling = SamplingMetadata(edits=[(0, Mask(b"\xff" * bitmask_bytes(logits_size)))])
        if self._scorer:
            self._scorer.warm_up()
        # Only a backend that replays graphs needs to prepare the program for adapters' extras ahead of its use.
        for index, program in enumerate(
            self._forward.programs[: None if self._kernels.replays_shapes else WITH_EXTRAS]
        ):
            program.tune()
            self._run_dummy_step(BLOCK_TOKENS, index > 0, sampling)
            self._prepare_shapes(program, self._sampler if index == 0 else None)
        for program in filter(None, [self._head.kv_writer, *self._head.passes]):
            program.tune()
            self._prepare_shapes(program)
        if self._encoder and self._kernels.compiles_by_shape:
            self._encoder.warm_up(self._spare_cross_block)

    def probe(self) -> None:
        """Runs a step that touches no request, and raises if the device cannot."""
        if NO_TOKEN in self._run_dummy_step(1, has_adapters=False).sampled:
            raise HeadraceError("the model gives NaN for any input")

    def expert_load(self) -> np.ndarray | None:
        """Returns how many tokens each expert has had. Any thread may call it, and it waits for no step in flight."""
        if self._expert_load is None:
            return None
        with on_side_stream(self._side_stream):
            return self._expert_load.cpu().numpy().copy()

    def write_sampled(self, entries: Sequence[tuple[int, int, int]]) -> None:
        """Writes the tokens that another rank has sampled into their rows. Each entry is (row, position, token id)."""
        if entries:
            self._batch.write_each(entries)

    def read_blocks(self, blocks: list[int]) -> np.ndarray:
        """Copies KV blocks to the host and waits for them. The result has a row for each."""
        host_blocks = [HostBlock() for _ in blocks]
        with self._on_device():
            self._block_copier.read(list(zip(blocks, host_blocks, strict=True)))
        host_blocks[-1].wait()
        return np.stack([host_block.data for host_block in host_blocks if host_block.data is not None])

    def free(self) -> None:
        """Lets go of the weights, the pool and the graphs, even if others still refer to the runner.

        No step can run afterwards.
        """
        if self._is_freed:
            return
        self._is_freed = True
        del self._media_writer, self._head
        del self._forward, self._encoder, self._editor, self._scorer, self._sampler, self._logits
        del self._row_copier, self._block_copier, self._state_copier, self._pool, self._batch, self._adapter_slots

    def close(self) -> None:
        self._kernels.close()
        self.free()
        torch.cuda.empty_cache()

    def _prepare_shapes(self, program: Program, sampler: Program | None = None) -> None:
        if self._kernels.compiles_by_shape:
            for shape in warm_up_shapes(self._batch.limits):
                self._batch.describe_padding(shape)
                program.run(shape)
        for shape in self._buckets.captured_shapes():
            self._batch.describe_padding(shape)
            program.capture(shape)
            if sampler:
                sampler.capture(shape)

    def _read_sampled(self, num_outputs: int) -> Callable[[], list[int]]:
        """All results are copies, since the next step overwrites the buffers. The wait is for those made so far."""
        sampled = self._batch.read_sampled(num_outputs)
        copied = torch.cuda.current_stream(self._batch.device.index).record_event() if self._on_gpu else None

        def wait() -> list[int]:
            if copied is not None:
                copied.synchronize()
            token_ids: list[int] = sampled.tolist()
            return token_ids

        return wait

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._batch.device.index) if self._on_gpu else contextlib.nullcontext()

    def _build_sampler(self) -> Program | None:
        """A rank without logits samples nothing, but it may have to receive the ids that rank 0 has sampled."""
        calls: list[ops.Op] = []
        if self._logits is not None:
            calls.append(ops.Sample(self._logits))
        calls += self._forward.broadcast_sampled
        return self._kernels.build(calls, self._batch) if calls else None

    def _run_dummy_step(
        self, max_tokens: int, has_adapters: bool, sampling: SamplingMetadata = PLAIN_SAMPLING
    ) -> StepOutput:
        limits = self._batch.limits
        row = self._spare_row
        num_tokens = min(max_tokens, limits.tokens, limits.length, limits.max_encoder_len or max_tokens)
        links = RowLinks(0, num_tokens, (self._spare_cross_block,))
        request = EngineRequest(0, [], StopParams(0), encoder_input=EncoderInput([0] * num_tokens))
        step = StepInput(
            rows=[row],
            starts=[0],
            counts=[num_tokens],
            outputs=[1],
            samples=[True],
            settings=[RowSettings(row, SamplingParams(), 1)],
            new_blocks=[(group, row, 0, self._spare_block) for group in range(limits.num_layer_groups)],
            links=[(row, links)],
            has_adapters=has_adapters,
            encoder_inputs=[(request, links)] if self._encoder else [],
        )
        self.execute_model(step)
        wait = self.sample_tokens(sampling)
        return wait()

    def _copy_blocks(self, step: StepInput) -> None:
        """The order matters, since a block that is read or copied may already have its next owner."""
        if step.transfers.reads:
            self._block_copier.read(step.transfers.reads)
        if step.block_copies:
            sources, targets = zip(*step.block_copies, strict=True)
            self._block_copier.copy(list(sources), list(targets))
        if step.transfers.writes:
            self._block_copier.write(step.transfers.writes)
        for copy in step.state_copies:
            if self._state_copier:
                self._state_copier.copy(copy)
            elif self._forward.fork_states:
                self._forward.fork_states(copy.sources, copy.targets)

    def _update_rows(self, step: StepInput) -> None:
        for settings in step.settings:
            self._batch.write_settings(settings.row, _pack_settings(settings))
        for row, position, token_ids in step.token_writes:
            self._batch.write_tokens(row, position, token_ids)
        if step.new_blocks:
            self._batch.assign_blocks(step.new_blocks)
        for row, links in step.links:
            self._batch.link(row, links)
        self._media_writer.write(step)

    def _prepare_inputs(self, step: StepInput) -> StepShape:
        """Tells the device which tokens the step computes, and returns the step's shape, padded to a graph's."""
        num_rows = len(step.rows)
        num_tokens = sum(step.counts)
        if num_tokens == num_rows and all(step.samples) and not step.tree_mask:
            padding = self._buckets.decode_size(num_rows) - num_rows
            return self._batch.describe_decodes(
                [*step.rows, *[self._spare_row] * padding], [*step.starts, *[0] * padding]
            )
        columns = array.array("i", [*step.rows, *step.starts, *step.counts, *step.outputs, *step.samples])
        rows, starts, counts, outputs, samples = np.frombuffer(columns, np.int32).reshape(5, num_rows)
        if self._head.kv_writer:
            # What is sampled within a draft replaces it in the row, so that the head reads each true next token.
            for index in step.draft_lengths.keys() - step.client_drafts:
                samples[index] += step.draft_lengths[index]
        padded = self._buckets.mixed_shape(num_tokens, sum(step.outputs))
        return self._batch.describe_step(
            rows, starts, counts, samples, outputs, step.tree_mask, padded, step.draft_lengths
        )

    def _read_outputs(self, buffer: torch.Tensor | None, outputs: list[int]) -> dict[int, np.ndarray]:
        if buffer is None or not outputs:
            return {}
        return dict(zip(outputs, self._row_copier.read(buffer, outputs), strict=True))

    def _read_routes(self, num_tokens: int) -> np.ndarray:
        assert self._forward.routes is not None
        routes = self._forward.routes[:, :num_tokens]
        return routes.to("cpu", non_blocking=True).numpy() if self._on_gpu else routes.numpy().copy()


def _pack_settings(settings: RowSettings) -> NDArray[np.void]:
    """Returns the record that the sampling kernels read."""
    sampling = settings.sampling
    record = np.zeros((), SETTINGS)
    record["temperature"] = sampling.temperature
    record["top_k"] = sampling.top_k
    record["top_p"] = sampling.top_p
    record["min_p"] = sampling.min_p
    record["repetition_penalty"] = sampling.repetition_penalty
    record["presence_penalty"] = sampling.presence_penalty
    record["frequency_penalty"] = sampling.frequency_penalty
    record["counted_from"] = 0 if sampling.penalize_prompt else settings.prompt_length
    record["key_low"], record["key_high"] = seed_keys(sampling.seed + settings.sequence_index)
    return record
