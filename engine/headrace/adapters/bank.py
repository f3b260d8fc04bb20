"""The device's slots for adapters, and the layout that fills a slot with a single copy."""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from headrace.adapters.adapter import Adapter, AdapterWeights, LoraMatrices
from headrace.protocol.model_info import AdapterInfo, LoraSite
from headrace_kernels import ops
from headrace_kernels.interface import Kernels
from headrace_kernels.streams import on_side_stream

_RANK_MULTIPLE = 8


class AdapterBank:
    """Packs adapters in host memory, and copies them into slots. A `SlotCache` chooses the slots."""

    def __init__(
        self, kernels: Kernels, info: AdapterInfo, num_slots: int, holds_tables: tuple[bool, bool] = (True, True)
    ) -> None:
        """`holds_tables` says whether this rank needs the embeddings of adapters, and whether it needs their heads."""
        self.info = info
        self._kernels = kernels
        self._sites = info.sites
        """These have the sizes on this rank, even if a subclass sets `info` to that of the whole model."""
        max_rank = _pad_rank(info.max_rank)
        slot_size = self._num_values(dict.fromkeys(range(len(info.sites)), max_rank))
        *site_starts, num_gains = itertools.accumulate((sum(site.widths) for site in info.sites), initial=0)
        embeddings, heads = (
            kernels.saved_tables(num_slots, *info.table_shape) if info.table_shape and is_held else None
            for is_held in holds_tables
        )
        gains = kernels.buffer(num_slots, num_gains, torch.float32)
        self._extras = ops.AdapterExtras(gains, site_starts, embeddings, heads)
        self.slots = replace(
            kernels.adapter_slots(num_slots, slot_size, len(info.sites), max_rank), extras=self._extras
        )
        self._copier = ThreadPoolExecutor(1, "headrace-adapter-copies")
        self._stream = torch.cuda.Stream(kernels.device) if kernels.device.type == "cuda" else None

    def bytes_for(self, weights: AdapterWeights) -> int:
        """Returns the host memory that the adapter takes once it is packed."""
        num_values = self._num_values(_ranks_by_site(weights.pairs))
        num_values += sum(table.size for table in (weights.embedding, weights.head) if table is not None)
        return num_values * self._kernels.dtype.itemsize + (self._extras.gains[0].nbytes if weights.factors else 0)

    def pack(self, weights: AdapterWeights, pinned_as: str | None) -> Adapter:
        """The digest is a part of the hashes of stored KV blocks, so the packed bytes must not change."""
        pairs = weights.pairs
        ranks = _ranks_by_site(pairs)
        pin_memory = self._stream is not None
        values = torch.empty(self._num_values(ranks), dtype=self._kernels.dtype, pin_memory=pin_memory)
        directory = torch.zeros(len(self.info.sites), 2, dtype=torch.int32, pin_memory=pin_memory)
        start = 0
        for site_index, rank in ranks.items():
            packed = self._pack_site(weights, site_index, rank)
            values[start : start + len(packed)] = packed
            directory[site_index] = torch.tensor([start, rank])
            start += len(packed)
        digest = hashlib.sha256(directory.numpy().data)
        digest.update(values.view(torch.uint8).numpy().data)
        extras: dict[str, Any] = {"gains": self._pack_gains(weights)} if weights.factors else {}
        for name, tables in (("embedding", self._extras.embeddings), ("head", self._extras.heads)):
            if tables and (table := getattr(weights, name)) is not None:
                extras[name] = torch.tensor(table, dtype=self._kernels.dtype)
        for name, tensor in extras.items():
            digest.update(f"{name} {len(tensor)}".encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
        return Adapter(digest.digest(), values, directory, pinned_as, **extras)

    def _pack_gains(self, weights: AdapterWeights) -> torch.Tensor:
        gains = torch.zeros(self._extras.gains.shape[1])
        for (site_index, part), factors in weights.factors.items():
            start = self._extras.site_starts[site_index] + sum(self._sites[site_index].widths[:part])
            gains.numpy()[start : start + len(factors)] = factors - 1
        return gains

    def _pack_site(self, weights: AdapterWeights, site_index: int, rank: int) -> torch.Tensor:
        """Zeros pad the matrices to `rank`, and stand for the projections that the adapter leaves alone."""
        site = self._sites[site_index]
        padded_a = torch.zeros(len(site.widths), rank, site.inputs)
        padded_b = [torch.zeros(width, rank) for width in site.widths]
        for part in range(len(site.widths)):
            if (site_index, part) in weights.pairs:
                lora_a, lora_b = weights.pairs[site_index, part]
                if (site_index, part) in weights.factors and not site.is_by_head:
                    lora_b = lora_b * weights.factors[site_index, part][:, None]
                padded_a.numpy()[part, : len(lora_a)] = lora_a
                padded_b[part].numpy()[:, : len(lora_a)] = lora_b
        if site.is_by_head:
            return torch.cat([padded_a[0], padded_b[0].T], dim=1).flatten()
        return self._kernels.pack_adapter(padded_a.flatten(0, 1), padded_b)

    def _num_values(self, ranks_by_site: Mapping[int, int]) -> int:
        return sum(self._site_size(self._sites[index], rank) for index, rank in ranks_by_site.items())

    def _site_size(self, site: LoraSite, rank: int) -> int:
        if site.is_by_head:
            return rank * (site.inputs + sum(site.widths))
        return self._kernels.adapter_size(site.inputs, site.widths, rank)

    def load(self, slot: int, adapter: Adapter) -> Future[None]:
        """Copies on a thread and a stream of its own, so that steps go on. No step in flight may use the slot."""
        return self._copier.submit(self._copy, slot - 1, adapter)

    def _copy(self, index: int, adapter: Adapter) -> None:
        self._copy_tensor(self.slots.values[index, : len(adapter.values)], adapter.values)
        self._copy_tensor(self.slots.directory[index], adapter.directory)
        extras = self._extras
        if any(tensor is not None for tensor in (adapter.gains, adapter.embedding, adapter.head)):
            self._copy_extras(index, adapter)
            extras.used_slots.add(index)
        elif index in extras.used_slots:
            self._copy_extras(index, adapter)
            extras.used_slots.remove(index)

    def _copy_extras(self, index: int, adapter: Adapter) -> None:
        """Also clears what the slot's last adapter had and this one lacks."""
        extras = self._extras
        self._copy_tensor(
            extras.gains[index], torch.zeros(extras.gains.shape[1]) if adapter.gains is None else adapter.gains
        )
        for tables, table in ((extras.embeddings, adapter.embedding), (extras.heads, adapter.head)):
            if tables is None:
                continue
            num_rows = 0 if table is None else len(table)
            self._copy_tensor(tables.num_rows[index : index + 1], torch.tensor([num_rows], dtype=torch.int32))
            if table is not None:
                self._copy_tensor(tables.values[index, :num_rows], table)

    def _copy_tensor(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._stream is None:
            # A copy through numpy wakes none of torch's threads.
            target.view(torch.uint8).numpy()[:] = source.view(torch.uint8).numpy()
        else:
            with on_side_stream(self._stream):
                target.copy_(source)

    def close(self) -> None:
        self._copier.shutdown()
        del self.slots, self._extras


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
