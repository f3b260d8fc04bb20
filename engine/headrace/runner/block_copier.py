"""Copies KV blocks: within the pool, and between it and host memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from headrace.kv.pages import HostBlock
from headrace_kernels.batch import Batch

_STAGING_BYTES = 2**27


def pinned_copy(content: np.ndarray) -> np.ndarray:
    page = torch.empty(len(content), dtype=torch.uint8, pin_memory=True).numpy()
    page[:] = content
    return page


def reserve_pinned(num_pages: int, page_bytes: int) -> None:
    """Pinning is slow, and torch keeps what was pinned once. So no step has to wait for it."""
    pages = [torch.empty(page_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(num_pages)]
    del pages


class BlockCopier:
    """On a GPU, pages are pinned, and cross the bus on a stream of their own while steps run.

    The steps' stream only moves blocks between the pool and two staging buffers.
    """

    def __init__(self, pool: torch.Tensor, batch: Batch, through_numpy: bool) -> None:
        self._blocks, self._batch = pool.flatten(1).view(torch.uint8), batch
        self._on_host = self._blocks.numpy() if through_numpy else None
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        self._unloaded: torch.cuda.Event | None = None

    @functools.cached_property
    def _outgoing(self) -> torch.Tensor:
        """Made at the first copy, since an engine may never have another tier."""
        return self._blocks.new_empty(
            min(max(_STAGING_BYTES // self._blocks.shape[1], 1), len(self._blocks)), self._blocks.shape[1]
        )

    @functools.cached_property
    def _incoming(self) -> torch.Tensor:
        staging = torch.empty_like(self._outgoing)
        # Its memory may have served a step that is still queued.
        self._unloaded = torch.cuda.current_stream().record_event() if self._stream else None
        return staging

    def copy(self, sources: list[int], targets: list[int]) -> None:
        if self._on_host is not None:
            self._on_host[targets] = self._on_host[sources]
        else:
            self._blocks[self._batch.upload(targets, np.int64)] = self._blocks[self._batch.upload(sources, np.int64)]

    def read(self, reads: Sequence[tuple[int, HostBlock]]) -> None:
        if self._on_host is not None:
            for block, page in reads:
                page.data = self._on_host[block].copy()
            return
        for indices, pages in self._in_parts(reads):
            self._join()  # the last part must have left the buffer
            staged = torch.index_select(self._blocks, 0, indices, out=self._outgoing[: len(pages)])
            with self._aside(torch.cuda.current_stream().record_event() if self._stream else None):
                for content, page in zip(staged, pages, strict=True):
                    target = torch.empty(len(content), dtype=torch.uint8, pin_memory=content.is_cuda)
                    page.data = target.copy_(content, non_blocking=True).numpy()
                    if self._stream:
                        page.wait = self._stream.record_event().synchronize

    def write(self, writes: Sequence[tuple[int, HostBlock]]) -> None:
        """The pages must live until the step has ended."""
        if self._on_host is not None:
            for block, page in writes:
                self._on_host[block] = page.data
            return
        incoming = self._incoming
        for indices, pages in self._in_parts(writes):
            with self._aside(self._unloaded):
                for staged, page in zip(incoming, pages, strict=False):
                    staged.copy_(torch.from_numpy(np.require(page.data, requirements="W")), non_blocking=True)
            self._join()
            self._blocks.index_copy_(0, indices, self._incoming[: len(pages)])
            self._unloaded = torch.cuda.current_stream().record_event() if self._stream else None

    def _in_parts(self, pairs: Sequence[tuple[int, HostBlock]]) -> Iterator[tuple[torch.Tensor, Sequence[HostBlock]]]:
        for start in range(0, len(pairs), len(self._outgoing)):
            blocks, pages = zip(*pairs[start : start + len(self._outgoing)], strict=True)
            yield self._batch.upload(blocks, np.int64), pages

    def _aside(self, after: torch.cuda.Event | None) -> contextlib.AbstractContextManager[object]:
        if self._stream is None:
            return contextlib.nullcontext()
        if after is not None:
            self._stream.wait_event(after)
        return torch.cuda.stream(self._stream)

    def _join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
