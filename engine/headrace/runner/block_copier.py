"""Copies KV blocks within the pool, and between the pool and host memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from headrace.kv.host_blocks import HostBlock
from headrace_kernels.batch import Batch

_STAGING_BYTES = 2**27


def pinned_copy(content: np.ndarray) -> np.ndarray:
    pinned = torch.empty(len(content), dtype=torch.uint8, pin_memory=True).numpy()
    pinned[:] = content
    return pinned


def reserve_pinned(num_blocks: int, block_bytes: int) -> None:
    """Pins memory for host blocks, so that no step waits for that. It is slow, but torch keeps what it has pinned."""
    buffers = [torch.empty(block_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(num_blocks)]
    del buffers


class BlockCopier:
    """On a GPU, host blocks are pinned, and cross the bus on a copy stream while steps run.

    The stream of the steps only moves blocks between the pool and two staging buffers, one for each direction.
    """

    def __init__(self, pool: torch.Tensor, batch: Batch, through_numpy: bool) -> None:
        """`through_numpy` is for CPU kernels with their own threads, with which torch's threads would compete."""
        self._blocks = pool.flatten(1).view(torch.uint8)
        self._batch = batch
        self._numpy_blocks = self._blocks.numpy() if through_numpy else None
        self._copy_stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        self._incoming_is_free: torch.cuda.Event | None = None

    @functools.cached_property
    def _outgoing(self) -> torch.Tensor:
        """The staging buffers are made at the first copy, since an engine may never have another tier."""
        num_blocks, block_bytes = self._blocks.shape
        num_staged = min(max(_STAGING_BYTES // block_bytes, 1), num_blocks)
        return self._blocks.new_empty(num_staged, block_bytes)

    @functools.cached_property
    def _incoming(self) -> torch.Tensor:
        staging = torch.empty_like(self._outgoing)
        # Its memory may have served a step that is still queued.
        self._incoming_is_free = self._record_step_event()
        return staging

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copies within the pool. All sources are read before any target is written."""
        if self._numpy_blocks is not None:
            self._numpy_blocks[targets] = self._numpy_blocks[sources]
        else:
            self._blocks[self._batch.upload(targets, np.int64)] = self._blocks[self._batch.upload(sources, np.int64)]

    def read(self, reads: Sequence[tuple[int, HostBlock]]) -> None:
        """Starts to copy device blocks into host blocks. The `wait` of each says when it is filled."""
        if self._numpy_blocks is not None:
            for block, host_block in reads:
                host_block.data = self._numpy_blocks[block].copy()
            return
        for indices, host_blocks in self._chunks(reads):
            self._wait_for_copy_stream()  # The previous chunk must have left the staging buffer.
            staged = torch.index_select(self._blocks, 0, indices, out=self._outgoing[: len(host_blocks)])
            with self._on_copy_stream(after=self._record_step_event()):
                for content, host_block in zip(staged, host_blocks, strict=True):
                    target = torch.empty(len(content), dtype=torch.uint8, pin_memory=content.is_cuda)
                    host_block.data = target.copy_(content, non_blocking=True).numpy()
                    if self._copy_stream:
                        host_block.wait = self._copy_stream.record_event().synchronize

    def write(self, writes: Sequence[tuple[int, HostBlock]]) -> None:
        """Starts to fill device blocks from host blocks, which must live until the step has ended."""
        if self._numpy_blocks is not None:
            for block, host_block in writes:
                self._numpy_blocks[block] = host_block.data
            return
        incoming = self._incoming
        for indices, host_blocks in self._chunks(writes):
            with self._on_copy_stream(after=self._incoming_is_free):
                for staged, host_block in zip(incoming, host_blocks, strict=False):
                    staged.copy_(torch.from_numpy(np.require(host_block.data, requirements="W")), non_blocking=True)
            self._wait_for_copy_stream()
            self._blocks.index_copy_(0, indices, incoming[: len(host_blocks)])
            self._incoming_is_free = self._record_step_event()

    def _chunks(self, pairs: Sequence[tuple[int, HostBlock]]) -> Iterator[tuple[torch.Tensor, Sequence[HostBlock]]]:
        """Splits copies into chunks that fit a staging buffer. Yields the device blocks and host blocks of each."""
        chunk_size = len(self._outgoing)
        for start in range(0, len(pairs), chunk_size):
            blocks, host_blocks = zip(*pairs[start : start + chunk_size], strict=True)
            yield self._batch.upload(blocks, np.int64), host_blocks

    def _record_step_event(self) -> torch.cuda.Event | None:
        """Marks what has been queued on the stream of the steps so far."""
        return torch.cuda.current_stream().record_event() if self._copy_stream else None

    def _on_copy_stream(self, after: torch.cuda.Event | None) -> contextlib.AbstractContextManager[object]:
        if self._copy_stream is None:
            return contextlib.nullcontext()
        if after is not None:
            self._copy_stream.wait_event(after)
        return torch.cuda.stream(self._copy_stream)

    def _wait_for_copy_stream(self) -> None:
        """Makes the stream of the steps wait, and not the host."""
        if self._copy_stream is not None:
            torch.cuda.current_stream().wait_stream(self._copy_stream)
