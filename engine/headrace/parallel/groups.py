"""Opens torch.distributed groups that are apart from any default group, and listen only where they must."""

import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

PATIENCE = timedelta(hours=1)
"""Of an engine's own groups. A rank may be loading for long, and a dead one is noticed by other means."""


def open_store(address: str, port: int, hosts: bool, patience: timedelta = PATIENCE) -> Any:
    # Left to themselves, the store and Gloo listen on other addresses too.
    listener = socket.create_server((address, port)) if hosts else None
    port = listener.getsockname()[1] if listener else port
    descriptor = listener.detach() if listener else None
    return distributed.TCPStore(address, port, None, hosts, patience, master_listen_fd=descriptor)


def open_group(store: Any, name: str, rank: int, size: int, device: torch.device) -> Any:
    """NCCL for a GPU, and otherwise Gloo."""
    backends: Any = distributed
    members = distributed.PrefixStore(name, store), rank, size
    if device.type == "cuda":
        return backends.ProcessGroupNCCL(*members, store.timeout)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = store.timeout
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=_own_address(store.host, store.port))]
    return backends.ProcessGroupGloo(*members, options)


def add_up(group: Any, values: torch.Tensor, in_order: bool) -> None:
    """In place. A ring adds in an order that depends on a value's place, and so on the batch, unless there are two."""
    if group.size() == 2 or not in_order:
        group.allreduce(values).wait()
        return
    first, *others = parts = [torch.empty_like(values) for _ in range(group.size())]
    group.allgather(parts, values).wait()
    values.copy_(sum(others, first))


def flat(buffer: torch.Tensor, rows: int) -> torch.Tensor:
    """Its first rows as one run of memory, with the padding between them."""
    return buffer.as_strided([rows * buffer.stride(0)], [1])


def _own_address(address: str, port: int) -> str:
    """From which this machine reaches that one. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        return str(probe.getsockname()[0])
