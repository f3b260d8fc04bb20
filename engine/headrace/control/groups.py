"""A torch.distributed group for sending weights. It is separate from any default group that a trainer has."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from headrace.base.errors import RequestError
from headrace.base.json_parsing import parse_json
from headrace.control.transport import TensorSpec, describe, parse_tensor_spec
from headrace.parallel.groups import abort_group, open_group, open_store
from headrace_kernels.streams import on_side_stream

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
        self._timeout = timedelta(seconds=timeout)
        self._store = open_store(address, port, rank == 0, self._timeout)
        self._group = open_group(self._store, group, rank, world_size, self._device)
        self._stream = torch.cuda.Stream(self._device) if backend == "nccl" else None
        self._meetings = (f"{group} meeting {number}" for number in itertools.count())
        self._previous_meeting: str | None = None
        self.run_alone: Callable[[Callable[[], None]], object] = lambda broadcast: broadcast()
        """Runs each NCCL broadcast. Two NCCL groups that use one GPU at the same time can block each other for good."""
        if backend == "nccl":
            self._meet()  # Unlike Gloo, NCCL connects only at the first broadcast.

    def broadcast(self, tensor: torch.Tensor, source_rank: int) -> torch.Tensor:
        """Broadcasts one tensor. A sender uses it if the receiver has been given the manifest in the operation."""
        if self._stream is not None and tensor.is_cuda:
            self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with on_side_stream(self._stream):
            on_device = tensor.detach().to(self._device).contiguous()
        self._broadcast_in_place(on_device, source_rank)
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
            with on_side_stream(self._stream):
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
                self._broadcast_in_place(tensor, source_rank)
                return tensor.cpu()

        if manifest is None:
            size = int(take([1], torch.int64))
            if not 0 < size <= _MAX_MANIFEST_BYTES:
                raise RequestError("the sender did not begin with a manifest")
            manifest = parse_json("the manifest", take([size], torch.uint8).numpy().tobytes().decode(errors="replace"))
        specs = [parse_tensor_spec(entry) for entry in manifest]
        for spec in specs:
            check(spec)
        return {name: take(shape, dtype) for name, dtype, shape in specs}

    def _broadcast_in_place(self, tensor: torch.Tensor, source_rank: int) -> None:
        content = tensor.view(-1).view(torch.uint8)
        if self._stream is None:
            self._group.broadcast(content, source_rank).wait()
            return

        def broadcast() -> None:
            # Without a timeout, `wait` would only hold up the stream, and a lost peer would hold it up forever.
            with on_side_stream(self._stream):
                self._group.broadcast(content, source_rank).wait(self._timeout)

        try:
            self._meet()
            self.run_alone(broadcast)
        except RuntimeError:
            abort_group(self._group)
            raise

    def _meet(self) -> None:
        """Waits on the host until all ranks have come, so that no GPU waits for a rank that is late or lost."""
        meeting = next(self._meetings)
        if self._store.add(meeting, 1) == self.world_size:
            if self._previous_meeting is not None:
                self._store.delete_key(self._previous_meeting)
                self._store.delete_key(f"{self._previous_meeting} is full")
            self._store.set(f"{meeting} is full", "")
        self._store.wait([f"{meeting} is full"], self._timeout)
        self._previous_meeting = meeting
