"""A torch.distributed group for weights, apart from any default group that a trainer has."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from headrace.base.errors import RequestError
from headrace.base.option_types import parse_json
from headrace.control.transport import Described, describe, described
from headrace.parallel.groups import open_group, open_store

_MOST_MANIFEST_BYTES = 2**25


class WeightsGroup:
    """Every rank makes one with the same arguments but its own rank, and that returns when all have."""

    def __init__(
        self,
        *,
        port: int,
        rank: int,
        address: str = "127.0.0.1",
        world_size: int = 2,
        group: str = "weights",
        backend: str = "gloo",
        timeout: float = 120.0,
        device: torch.device | None = None,
    ) -> None:
        self.rank, self.world_size, self._device = rank, world_size, torch.device("cpu")
        if backend == "nccl":
            self._device = device or torch.device("cuda", torch.cuda.current_device())
        store = open_store(address, port, rank == 0, timedelta(seconds=timeout))
        self._group = open_group(store, group, rank, world_size, self._device)

    def broadcast(self, tensor: torch.Tensor, source_rank: int) -> torch.Tensor:
        """One tensor, for a receiver that was given a manifest."""
        placed = tensor.detach().to(self._device).contiguous()
        self._group.broadcast(placed.view(-1).view(torch.uint8), source_rank).wait()
        return placed

    def send(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Their manifest, and then each."""
        manifest = bytearray(json.dumps([describe(*entry) for entry in tensors.items()]).encode())
        for tensor in (torch.tensor([len(manifest)]), torch.frombuffer(manifest, dtype=torch.uint8), *tensors.values()):
            self.broadcast(tensor, self.rank)

    def receive(
        self, source_rank: int, check: Callable[[Described], object], manifest: Sequence[Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Takes memory only once `check` has passed every entry."""

        def take(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return self.broadcast(torch.empty(shape, dtype=dtype, device=self._device), source_rank).cpu()

        if manifest is None:
            if not 0 < (size := int(take([1], torch.int64))) <= _MOST_MANIFEST_BYTES:
                raise RequestError("the sender did not begin with a manifest")
            manifest = parse_json("the manifest", take([size], torch.uint8).numpy().tobytes().decode(errors="replace"))
        entries = list(map(described, manifest))
        for entry in entries:
            check(entry)
        return {name: take(shape, dtype) for name, dtype, shape in entries}
