"""A torch.distributed group for sending weights. It is separate from any default group that a trainer has."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from headrace.base.errors import RequestError
from headrace.base.json_parsing import parse_json
from headrace.control.transport import TensorSpec, describe, parse_tensor_spec
from headrace.parallel.groups import open_group, open_store

_MAX_MANIFEST_BYTES = 2**25


class WeightsGroup:
    """Every rank creates one with the same arguments except `rank`. The constructor returns when all have done so."""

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
        self.rank = rank
        self.world_size = world_size
        self._device = torch.device("cpu")
        if backend == "nccl":
            self._device = device or torch.device("cuda", torch.cuda.current_device())
        store = open_store(address, port, rank == 0, timedelta(seconds=timeout))
        self._group = open_group(store, group, rank, world_size, self._device)

    def broadcast(self, tensor: torch.Tensor, source_rank: int) -> torch.Tensor:
        """Broadcasts one tensor. A sender uses it if the receiver has been given the manifest in the operation."""
        on_device = tensor.detach().to(self._device).contiguous()
        self._group.broadcast(on_device.view(-1).view(torch.uint8), source_rank).wait()
        return on_device

    def send(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Broadcasts the manifest of the tensors, and then each tensor."""
        manifest = bytearray(json.dumps([describe(name, tensor) for name, tensor in tensors.items()]).encode())
        self.broadcast(torch.tensor([len(manifest)]), self.rank)
        self.broadcast(torch.frombuffer(manifest, dtype=torch.uint8), self.rank)
        for tensor in tensors.values():
            self.broadcast(tensor, self.rank)

    def receive(
        self, source_rank: int, check: Callable[[TensorSpec], object], manifest: Sequence[Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Receives the manifest, unless it is given, and the tensors. None is allocated until all pass `check`."""

        def take(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return self.broadcast(torch.empty(shape, dtype=dtype, device=self._device), source_rank).cpu()

        if manifest is None:
            size = int(take([1], torch.int64))
            if not 0 < size <= _MAX_MANIFEST_BYTES:
                raise RequestError("the sender did not begin with a manifest")
            manifest = parse_json("the manifest", take([size], torch.uint8).numpy().tobytes().decode(errors="replace"))
        specs = [parse_tensor_spec(entry) for entry in manifest]
        for spec in specs:
            check(spec)
        return {name: take(shape, dtype) for name, dtype, shape in specs}
