"""The device's slots for adapters, and the layout that fills a slot with a single copy."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from headrace.adapters.adapter import Adapter, LoraMatrices
from headrace.protocol.model_info import AdapterInfo
from headrace_kernels.interface import Kernels
from headrace_kernels.streams import on_side_stream

_RANK_MULTIPLE = 8


class AdapterBank:
    """Packs adapters in host memory, and copies them into slots. A `SlotCache` chooses the slots."""

    def __init__(self, kernels: Kernels, info: AdapterInfo, num_slots: int) -> None:
        self.info = info
        self._kernels = kernels
        self._sites = info.sites
        """These have the sizes on this rank, even if a subclass sets `info` to that of the whole model."""
        max_rank = _pad_rank(info.max_rank)
        slot_size = self._num_values(dict.fromkeys(range(len(info.sites)), max_rank))
        self.slots = kernels.adapter_slots(num_slots, slot_size, len(info.sites), max_rank)
        self._copier = ThreadPoolExecutor(1, "headrace-adapter-copies")
        self._stream = torch.cuda.Stream(kernels.device) if kernels.device.type == "cuda" else None

    def bytes_for(self, pairs: LoraMatrices) -> int:
        """Returns the host memory that the adapter takes once it is packed."""
        return self._num_values(_ranks_by_site(pairs)) * self._kernels.dtype.itemsize

    def pack(self, pairs: LoraMatrices, pinned_as: str | None) -> Adapter:
        """The digest is a part of the hashes of stored KV blocks, so the packed bytes must not change."""
        ranks = _ranks_by_site(pairs)
        pin_memory = self._stream is not None
        values = torch.empty(self._num_values(ranks), dtype=self._kernels.dtype, pin_memory=pin_memory)
        directory = torch.zeros(len(self.info.sites), 2, dtype=torch.int32, pin_memory=pin_memory)
        start = 0
        for site_index, rank in ranks.items():
            packed = self._pack_site(pairs, site_index, rank)
            values[start : start + len(packed)] = packed
            directory[site_index] = torch.tensor([start, rank])
            start += len(packed)
        digest = hashlib.sha256(directory.numpy().data)
        digest.update(values.view(torch.uint8).numpy().data)
        return Adapter(digest.digest(), values, directory, pinned_as)

    def _pack_site(self, pairs: LoraMatrices, site_index: int, rank: int) -> torch.Tensor:
        """Zeros pad the matrices to `rank`, and stand for the projections that the adapter leaves alone."""
        site = self._sites[site_index]
        padded_a = torch.zeros(len(site.widths), rank, site.inputs)
        padded_b = [torch.zeros(width, rank) for width in site.widths]
        for part in range(len(site.widths)):
            if (site_index, part) in pairs:
                lora_a, lora_b = pairs[site_index, part]
                padded_a.numpy()[part, : len(lora_a)] = lora_a
                padded_b[part].numpy()[:, : len(lora_a)] = lora_b
        return self._kernels.pack_adapter(padded_a.flatten(0, 1), padded_b)

    def _num_values(self, ranks_by_site: Mapping[int, int]) -> int:
        return sum(
            self._kernels.adapter_size(self._sites[index].inputs, self._sites[index].widths, rank)
            for index, rank in ranks_by_site.items()
        )

    def load(self, slot: int, adapter: Adapter) -> Future[None]:
        """Copies on a thread and a stream of its own, so that steps go on. No step in flight may use the slot."""
        return self._copier.submit(self._copy, slot - 1, adapter)

    def _copy(self, index: int, adapter: Adapter) -> None:
        self._copy_tensor(self.slots.values[index, : len(adapter.values)], adapter.values)
        self._copy_tensor(self.slots.directory[index], adapter.directory)

    def _copy_tensor(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._stream is None:
            # A copy through numpy wakes none of torch's threads.
            target.view(torch.uint8).numpy()[:] = source.view(torch.uint8).numpy()
        else:
            with on_side_stream(self._stream):
                target.copy_(source)

    def close(self) -> None:
        self._copier.shutdown()
        del self.slots


MakeBank = Callable[[Kernels, AdapterInfo, int], AdapterBank]


def _ranks_by_site(pairs: LoraMatrices) -> dict[int, int]:
    """Returns the padded rank of each site that the adapter changes, in the order of the sites."""
    ranks: dict[int, int] = {}
    for site_index, part in sorted(pairs):
        lora_a, _ = pairs[site_index, part]
        ranks[site_index] = max(ranks.get(site_index, 0), _pad_rank(len(lora_a)))
    return ranks


def _pad_rank(rank: int) -> int:
    return -(-rank // _RANK_MULTIPLE) * _RANK_MULTIPLE
