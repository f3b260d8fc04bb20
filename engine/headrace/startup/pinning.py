"""Gives each of a machine's ranks and replicas its own CPU cores, and with them the memory of its own NUMA node."""

import contextlib
import logging
import os
from collections.abc import Iterator

from headrace.api.config import ExecutorConfig
from headrace.base.host import Core, allowed_cores

logger = logging.getLogger(__name__)


def cores_to_pin(config: ExecutorConfig, position: int) -> list[Core]:
    """Returns a core for each kernel thread of the process at this position, or none if its threads should float.

    Threads are pinned only if the processes fill all allowed cores. Under a smaller quota, other containers would
    choose the same cores, and leave the rest idle.
    """
    cores = allowed_cores()
    threads = config.threads or 1
    if config.device != "cpu" or len(cores) // config.local_processes != threads:
        return []
    first = len(cores) * (position % config.local_processes) // config.local_processes
    own = cores[first : first + threads]
    if len({core.node for core in own}) > 1:
        num_nodes = len({core.node for core in cores})
        logger.warning(
            "the threads span several NUMA nodes; set data_parallel or tensor_parallel to %s to keep memory local",
            num_nodes,
        )
    return own


@contextlib.contextmanager
def on_nodes_of(cores: list[Core]) -> Iterator[None]:
    """Keeps the calling thread on these cores' nodes meanwhile. Linux puts a page on the node that first touches it."""
    before = os.sched_getaffinity(0)
    nodes = {core.node for core in cores}
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {cpu for core in allowed_cores() if core.node in nodes for cpu in core.cpus} or before)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)
