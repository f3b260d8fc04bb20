"""Decides where a replica's processes run. The classes here run them on this machine."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from headrace.ipc.auth import LOOPBACK, new_child_secret
from headrace.ipc.launch import free_port
from headrace.ipc.processes import ChildProcess


class RankHost:
    """Starts and stops one process on the machine that this object lives on."""

    def __init__(
        self, address: str, environment: Mapping[str, str] | None = None, descriptors: Sequence[int] = ()
    ) -> None:
        self._address = address
        self._environment = environment
        self._descriptors = descriptors
        self._child: ChildProcess | None = None

    def address(self) -> str:
        return self._address

    def free_ports(self, count: int) -> list[int]:
        ports: set[int] = set()
        while len(ports) < count:
            ports.add(free_port(self._address))
        return list(ports)

    def start(self, module: str, arguments: Sequence[str]) -> None:
        self._child = ChildProcess(module, arguments, self._environment, self._descriptors)

    def exit_reason(self, name: str) -> str | None:
        return self._child.exit_reason(name) if self._child else None

    def stop(self, seconds: float) -> None:
        if self._child:
            self._child.stop(seconds)


class Placement:
    spool: int | None = None
    """The descriptor of the file for updated tensors, if the processes inherit it."""

    def __init__(self, spool: int) -> None:
        self.spool = spool
        self._secret, self._environment = new_child_secret()

    def secret(self, address: str) -> str:
        return self._secret

    @contextlib.contextmanager
    def reserve_hosts(self, is_wanted: Callable[[], bool]) -> Iterator[Sequence[RankHost]]:
        """Reserves the hosts of one replica's ranks. With a single host, rank 0 starts any other ranks itself."""
        yield [RankHost(LOOPBACK, self._environment, () if self.spool is None else [self.spool])]
