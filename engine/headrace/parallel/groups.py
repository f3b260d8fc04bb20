"""Opens torch.distributed groups that are apart from any default group, and that listen only where they must."""

import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

_ENGINE_TIMEOUT = timedelta(hours=1)
"""The timeout of an engine's own groups. A rank may be loading for long, and a dead one is noticed by other means."""
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CLEAN_UP_ONLY = "2"
_environment_lock = threading.Lock()


def open_store(address: str, port: int, hosts: bool, timeout: timedelta = _ENGINE_TIMEOUT) -> Any:
    """Opens the TCPStore at which ranks meet. The one rank that `hosts` it may pass port 0 to get a free port."""
    listen_fd = None
    if hosts:
        # Left to itself, the store would listen on other addresses too.
        listener = socket.create_server((address, port))
        port = listener.getsockname()[1]
        listen_fd = listener.detach()
    return distributed.TCPStore(address, port, None, hosts, timeout, master_listen_fd=listen_fd)


def open_group(store: Any, name: str, rank: int, size: int, device: torch.device) -> Any:
    """Opens a process group, with NCCL for a GPU and with Gloo otherwise."""
    backends: Any = distributed
    group_store = distributed.PrefixStore(name, store)
    if device.type == "cuda":
        return _open_nccl_group(group_store, rank, size, store.timeout)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = store.timeout
    # Left to itself, Gloo would listen on other addresses too.
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=_local_address(store.host, store.port))]
    return backends.ProcessGroupGloo(group_store, rank, size, options)


def _open_nccl_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Opens a NCCL group that is aborted when a collective fails, where torch would end the whole process.

    The group reads that choice from the environment as it is made. A trainer's own groups must keep theirs.
    """
    backends: Any = distributed
    with _environment_lock:
        earlier = os.environ.get(_ERROR_HANDLING)
        os.environ[_ERROR_HANDLING] = _CLEAN_UP_ONLY
        try:
            return backends.ProcessGroupNCCL(store, rank, size, timeout)
        finally:
            if earlier is None:
                del os.environ[_ERROR_HANDLING]
            else:
                os.environ[_ERROR_HANDLING] = earlier


def abort_group(group: Any) -> None:
    """Ends the waiting collectives of an NCCL group. It does nothing for any other group, or for None."""
    if group is not None and group.name() == "nccl":
        # NCCL ends the collectives at once, but returns only when the graphs that hold them have been destroyed.
        threading.Thread(target=group.abort, name="headrace-abort", daemon=True).start()


def all_reduce(group: Any, values: torch.Tensor, in_rank_order: bool) -> None:
    """Sums the values over the group, in place.

    Among more than two ranks, a ring adds in an order that depends on a value's position, and so on the batch. With
    `in_rank_order`, each rank gathers all values and adds them itself, which is deterministic.
    """
    if group.size() == 2 or not in_rank_order:
        group.allreduce(values).wait()
        return
    gathered = [torch.empty_like(values) for _ in range(group.size())]
    group.allgather(gathered, values).wait()
    values.copy_(sum(gathered[1:], gathered[0]))


def flat_rows(buffer: torch.Tensor, num_rows: int) -> torch.Tensor:
    """Returns a view of a buffer's first rows as one run of memory, with the padding between them."""
    return buffer.as_strided([num_rows * buffer.stride(0)], [1])


def _local_address(address: str, port: int) -> str:
    """Returns the address from which this machine reaches the given one. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))
        return str(probe.getsockname()[0])
