"""Runs an encoder-decoder's encoder on packed inputs, and leaves their keys and values in the cross-attention pool."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from headrace.models.layers.block_layout import lay_out_blocks
from headrace.models.layers.decoder import Decoder
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.recorder import ForwardContext
from headrace.protocol.request import EngineRequest
from headrace.runner.buckets import warm_up_shapes
from headrace.runner.row_copier import RowCopier
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.interface import Kernels
from headrace_kernels.links import RowLinks


class EncoderRunner:
    def __init__(self, kernels: Kernels, decoder: Decoder, memory: ForwardContext) -> None:
        """`memory` is the decoder's. The encoder's own keys and values last for one layer, in a small pool."""
        spec = decoder.spec.encoder
        assert spec is not None
        decoder_limits = memory.batch.limits
        max_length = decoder_limits.max_encoder_len
        limits = BatchLimits(decoder_limits.rows, decoder_limits.encoder_tokens, max_length, max_encoder_len=max_length)
        self._batch = kernels.batch(limits, group=1, num_kv_heads=spec.num_kv_heads)
        windows = (None,) * spec.num_layers
        groups, block_format, caches = lay_out_blocks(spec, windows, kernels, is_8_bit=False)
        pool: torch.Tensor = kernels.kv_pool(limits.tokens // BLOCK_TOKENS + limits.rows, block_format)
        kv_spec = KvCacheSpec(windows, 0, groups, block_format, limits.length, memory.kv_cache_spec.fp8, caches=caches)
        self._forward = decoder.build_encoder(replace(memory, batch=self._batch, pool=pool, kv_cache_spec=kv_spec))
        self._row_copier = RowCopier(self._batch, kernels.has_own_threads)

    def warm_up(self, spare_block: int) -> None:
        """Runs passes of every size. Their keys and values go into a block that no request has."""
        for program in self._forward.programs:
            program.tune()
        self._batch.link(self._batch.limits.rows - 1, RowLinks(0, 1, (spare_block,)))
        for shape in warm_up_shapes(self._batch.limits):
            self._batch.describe_padding(shape)
            for program in self._forward.programs:
                program.run(shape)

    def run(self, inputs: Sequence[tuple[EngineRequest, RowLinks]], variant: int) -> dict[int, np.ndarray]:
        """Encodes the inputs in one pass. Returns, by request id, the encoder's outputs that were asked for.

        `variant` is an index into the pass's programs.
        """
        new_blocks: list[tuple[int, int, int, int]] = []
        wanted_tokens = {}
        first_token = 0
        for row, (request, links) in enumerate(inputs):
            encoder_input = request.encoder_input
            assert encoder_input is not None
            self._batch.write_tokens(row, 0, encoder_input.token_ids)
            self._batch.link(row, links)
            first_block = len(new_blocks)
            new_blocks += [(0, row, index, first_block + index) for index in range(len(links.source_blocks))]
            if request.prompt_embeddings is not None:
                positions, embeddings = request.prompt_embeddings.lookup(encoder_input.token_ids)
                self._row_copier.write(self._forward.inputs, first_token + positions, embeddings)
            if encoder_input.returns_output:
                wanted_tokens[request.id] = np.arange(first_token, first_token + links.length)
            first_token += links.length
        self._batch.assign_blocks(new_blocks)
        shape = self._prepare_inputs([links.length for _, links in inputs])
        self._forward.programs[variant].run(shape)
        states = self._forward.states
        return {request_id: self._row_copier.read(states, tokens) for request_id, tokens in wanted_tokens.items()}

    def _prepare_inputs(self, lengths: list[int]) -> StepShape:
        """Describes a step in which each row is computed whole, and none samples."""
        rows = np.arange(len(lengths), dtype=np.int32)
        starts = np.zeros(len(lengths), np.int32)
        samples = np.zeros(len(lengths), np.bool_)
        return self._batch.describe_step(rows, starts, np.array(lengths, np.int32), samples)
