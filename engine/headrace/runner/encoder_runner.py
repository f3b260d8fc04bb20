"""Runs an encoder-decoder's encoder on packed inputs, and leaves their keys and values in the cross-attention pool."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from headrace.models.layers.decoder import Decoder
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.layers.stack import Memory
from headrace.protocol.request import EngineRequest
from headrace.runner.buckets import warm_up_shapes
from headrace.runner.rows import Rows
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels
from headrace_kernels.links import RowLinks


class EncoderRunner:
    def __init__(self, kernels: Kernels, decoder: Decoder, memory: Memory) -> None:
        """`memory` is the decoder's. The encoder's own keys and values last one layer, in a small pool."""
        spec, outer = decoder.spec.encoder, memory.batch.limits
        assert spec is not None
        limits = BatchLimits(
            outer.rows, outer.encoder_tokens, outer.max_encoder_len, max_encoder_len=outer.max_encoder_len
        )
        self._batch = kernels.batch(limits, group=1, num_kv_heads=spec.num_kv_heads)
        block = kernels.block_format(1, spec.num_kv_heads, spec.head_dim)
        pool: torch.Tensor = kernels.kv_pool(limits.tokens // BLOCK_TOKENS + limits.rows, block)
        plan = KvCacheSpec((None,) * spec.num_layers, 0, [[0]], block, limits.length, memory.attention.fp8)
        self._forward = decoder.build_encoder(replace(memory, batch=self._batch, pool=pool, attention=plan))
        self._rows = Rows(self._batch, kernels.has_own_threads)

    def warm_up(self, spare_block: int) -> None:
        """Runs passes of every size. Their keys and values go into a block that no request has."""
        self._batch.link(self._batch.limits.rows - 1, RowLinks(0, 1, (spare_block,)))
        for shape in warm_up_shapes(self._batch.limits):
            self._batch.describe_padding(shape)
            for program in self._forward.programs:
                program.run(shape)

    def run(self, sources: Sequence[tuple[EngineRequest, RowLinks]], has_adapters: bool) -> dict[int, np.ndarray]:
        """Returns the outputs that were asked for, by job."""
        batch, forward, entries, first = self._batch, self._forward, list[tuple[int, int, int, int]](), 0
        wanted = {}
        for row, (request, links) in enumerate(sources):
            assert request.encoder_input is not None
            batch.write_tokens(row, 0, request.encoder_input.token_ids)
            batch.link(row, links)
            entries += [(0, row, index, len(entries) + index) for index in range(len(links.source_blocks))]
            if request.prompt_embeddings is not None:
                places, values = request.prompt_embeddings.used_by(request.encoder_input.token_ids)
                self._rows.write(forward.inputs, first + places, values)
            if request.encoder_input.returns_output:
                wanted[request.id] = np.arange(first, first + links.length)
            first += links.length
        batch.assign_blocks(entries)
        counts = np.array([links.length for _, links in sources], np.int32)
        shape = batch.describe_step(np.arange(len(counts), dtype=np.int32), 0 * counts, counts, counts < 0)
        forward.programs[has_adapters].run(shape)
        return {request_id: self._rows.read(forward.states, tokens) for request_id, tokens in wanted.items()}
