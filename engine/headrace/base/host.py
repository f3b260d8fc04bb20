"""Finds the memory and cores that this process may use, within the limits of its container."""

import contextlib
import ctypes
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, in cgroups v1 or v2. Any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            leaf = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (leaf, *leaf.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def available_memory(root: Path = Path("/")) -> int:
    available = int(psutil.virtual_memory().available)
    for group in _control_groups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            # Usage includes the page cache, such as the checkpoint just read, which the system gives back.
            cache = sum(
                int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file")
            )
            available = min(available, int(limit) - used + cache)
    return max(available, 0)


def release_freed_memory() -> None:
    """Returns freed memory to the system. glibc would otherwise keep what loading and compiling have freed."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = Path("/")) -> int:
    # A second thread on a core adds nothing to matmuls that already fill its vector units.
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    for group in _control_groups("cpu", root):
        limits = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(limit.isdigit() for limit in limits):
            cores = min(cores, int(limits[0]) // int(limits[1]))
    return max(cores, 1)


class Core(NamedTuple):
    node: int
    """The number of the NUMA node that the core belongs to."""
    cpus: frozenset[int]
    """The numbers of the logical CPUs that share this physical core."""


def allowed_cores(root: Path = Path("/")) -> list[Core]:
    """Returns the physical cores on which this thread may run, node by node."""
    cpus_by_core = defaultdict[tuple[int, str], set[int]](set)
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        cpus_by_core[node, _read(folder / "topology/thread_siblings_list") or str(cpu)].add(cpu)
    cores = (Core(node, frozenset(cpus)) for (node, _), cpus in cpus_by_core.items())
    return sorted(cores, key=lambda core: core.node)
