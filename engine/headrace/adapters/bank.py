"""The device's slots for adapters, and the layout that fills one with a single copy."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from headrace.adapters.adapter import Adapter, Pairs
from headrace.protocol.model_info import AdapterInfo
from headrace_kernels.interface import Kernels
from headrace_kernels.streams import on_side_stream

_RANK_STEP = 8


def _padded(rank: int) -> int:
    return -(-rank // _RANK_STEP) * _RANK_STEP


def _ranks(pairs: Pairs) -> dict[int, int]:
    ranks: dict[int, int] = {}
    for (site, _), (down, _) in sorted(pairs.items(), key=lambda item: item[0]):
        ranks[site] = max(ranks.get(site, 0), _padded(len(down)))
    return ranks


class Bank:
    def __init__(self, kernels: Kernels, info: AdapterInfo, num_slots: int) -> None:
        self._kernels, self.info, self._sites, rank = kernels, info, info.sites, _padded(info.max_rank)
        self.slots = kernels.adapter_slots(
            num_slots, self._size(enumerate([rank] * len(info.sites))), len(info.sites), rank
        )
        self._copier = ThreadPoolExecutor(1, "headrace-adapter-copies")
        self._stream = torch.cuda.Stream(kernels.device) if kernels.device.type == "cuda" else None

    def _size(self, ranks: Iterable[tuple[int, int]]) -> int:
        sites = self._sites
        return sum(self._kernels.adapter_size(sites[index].inputs, sites[index].widths, rank) for index, rank in ranks)

    def bytes_for(self, pairs: Pairs) -> int:
        return self._size(_ranks(pairs).items()) * self._kernels.dtype.itemsize

    def pack(self, pairs: Pairs, pinned_as: str | None) -> Adapter:
        ranks, is_pinned = _ranks(pairs), self._stream is not None
        values = torch.empty(self._size(ranks.items()), dtype=self._kernels.dtype, pin_memory=is_pinned)
        directory, start = torch.zeros(len(self.info.sites), 2, dtype=torch.int32, pin_memory=is_pinned), 0
        for index, rank in ranks.items():
            site = self._sites[index]
            downs, ups = (
                torch.zeros(len(site.widths), rank, site.inputs),
                [torch.zeros(one, rank) for one in site.widths],
            )
            for part in (part for part in range(len(ups)) if (index, part) in pairs):
                down, up = pairs[index, part]
                downs.numpy()[part, : len(down)], ups[part].numpy()[:, : len(down)] = down, up
            packed = self._kernels.pack_adapter(downs.flatten(0, 1), ups)
            values[start : start + len(packed)], directory[index] = packed, torch.tensor([start, rank])
            start += len(packed)
        digest = hashlib.sha256(directory.numpy().data)
        digest.update(values.view(torch.uint8).numpy().data)
        return Adapter(digest.digest(), values, directory, pinned_as)

    def load(self, slot: int, adapter: Adapter) -> Future[None]:
        """On a thread and a stream of its own, so that steps go on. No step in flight may use the slot."""
        return self._copier.submit(self._copy, slot - 1, adapter)

    def _copy(self, index: int, adapter: Adapter) -> None:
        targets = self.slots.values[index, : len(adapter.values)], self.slots.directory[index]
        for target, source in zip(targets, (adapter.values, adapter.directory), strict=True):
            if self._stream is None:
                target.view(torch.uint8).numpy()[:] = source.view(torch.uint8).numpy()  # wakes none of torch's threads
            else:
                with on_side_stream(self._stream):
                    target.copy_(source)

    def close(self) -> None:
        self._copier.shutdown()
        del self.slots


MakeBank = Callable[[Kernels, AdapterInfo, int], Bank]
