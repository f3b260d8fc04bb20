"""A torch.distributed group for weights, apart from any default group that a trainer has."""

import json
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from headrace.control.transport import Described, describe, described
from headrace.errors import RequestError
from headrace.options import parse_json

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
        self.rank, self.world_size, patience = rank, world_size, timedelta(seconds=timeout)
        # Left to themselves, the store and Gloo listen on other addresses too.
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        store = distributed.TCPStore(address, port, world_size, rank == 0, patience, master_listen_fd=listener)
        ranks = distributed.PrefixStore(group, store), rank, world_size
        backends: Any = distributed
        if backend == "nccl":
            self._device = device or torch.device("cuda", torch.cuda.current_device())
            self._group = backends.ProcessGroupNCCL(*ranks, patience)
        else:
            self._device, options = torch.device("cpu"), backends.ProcessGroupGloo._Options()
            options._timeout = patience
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=_own_address(address, port))]
            self._group = backends.ProcessGroupGloo(*ranks, options)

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


def _own_address(address: str, port: int) -> str:
    """From which this machine reaches that one. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        return str(probe.getsockname()[0])
