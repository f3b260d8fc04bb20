"""Where a process stands among the ranks of its engine, and what torchrun and mpirun say of that."""

import dataclasses
import json
import os
import socket
from dataclasses import dataclass
from typing import Self

from headrace.api.config import ExecutorConfig
from headrace.api.layer_configs import (
    ParallelConfig,
)
from headrace.base.errors import StartupError
from headrace.ipc.auth import LOOPBACK

# Of torchrun, Open MPI and MPICH: the rank and the count of ranks, in all and on this machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_USUAL_PORT = 29500


@dataclass(frozen=True)
class Launch:
    rank: int | None = 0
    """None for a process of a launcher that takes no part."""
    position: int = 0
    """Which of the deployment's GPUs it takes."""
    address: str = LOOPBACK
    port: int | None = None
    """Where rank 0 listens for ranks that were started for it. Without one, it starts them itself."""

    def spelled(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def read(cls, spelled: str) -> Self:
        return cls(**json.loads(spelled))

    @classmethod
    def of(cls, config: ParallelConfig) -> Self:
        """By the environment."""
        rank, size, local_rank, local_size = _launcher_facts()
        participants = tuple(config.participant_ids or range(config.num_ranks))
        if size == 1 and participants != tuple(range(config.num_ranks)):
            raise StartupError("participant_ids names ranks of torchrun or mpirun, and neither started this process")
        if size == 1 or (config.num_ranks == 1 and not config.participant_ids):
            return cls()
        if config.is_routed:
            raise StartupError("replicas and Ray cannot go with torchrun or mpirun, since Headrace places those itself")
        if max(participants) >= size or not (config.participant_ids or size == config.num_ranks):
            raise StartupError(
                f"the launcher started {size} ranks, but the engine takes {', '.join(map(str, participants))}; "
                "see tensor_parallel, pipeline_parallel and participant_ids"
            )
        own = participants.index(rank) if rank in participants else None
        # The launcher has its own port. Engines that share a launch differ in their first rank.
        port = _number("MASTER_PORT", _USUAL_PORT) + 1 + participants[0]
        position = (own or 0) if config.device_ids else local_rank
        return cls(own, position, LOOPBACK if local_size == size else _meeting_address(), port)

    @classmethod
    def of_any_size(cls) -> Self:
        """For a model repository, whose configs only rank 0 reads."""
        return cls.of(ExecutorConfig(tensor_parallel=_launcher_facts()[1]).parallel_config)


def _launcher_facts() -> tuple[int, int, int, int]:
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return _number(rank), _number(size), _number(local_rank), _number(local_size)
    return 0, 1, 0, 1


def _number(variable: str, default: int = 0) -> int:
    if not (value := os.environ.get(variable, str(default))).isdecimal():
        raise StartupError(f"the variable {variable} must be a number, not {value!r}")
    return int(value)


def _meeting_address() -> str:
    try:
        return socket.gethostbyname(os.environ["MASTER_ADDR"])
    except (KeyError, OSError):
        raise StartupError("the ranks are on several machines, so MASTER_ADDR must name that of the first") from None


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])
