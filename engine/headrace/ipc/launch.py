"""Finds out which rank of its engine a process is, from the variables that torchrun and mpirun set."""

import dataclasses
import json
import os
import socket
from dataclasses import dataclass
from typing import NamedTuple, Self

from headrace.api.config import ExecutorConfig
from headrace.api.layer_configs import ParallelConfig
from headrace.base.errors import StartupError
from headrace.ipc.auth import LOOPBACK

# The variables in which torchrun, Open MPI and MPICH give the fields of `_World`.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_DEFAULT_MASTER_PORT = 29500


class _World(NamedTuple):
    """This process's rank and the number of ranks, in the whole launch and on this machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int


@dataclass(frozen=True)
class Launch:
    """A process's rank in its engine, its GPU, and where it finds rank 0."""

    rank: int | None = 0
    """It is None for a process that the launcher has started, but that is not among `participant_ids`."""
    gpu_index: int = 0
    """The index of its GPU among those of the deployment."""
    address: str = LOOPBACK
    port: int | None = None
    """The port on which rank 0 listens for ranks that others have started. Without one, it starts them itself."""

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    @classmethod
    def of(cls, config: ParallelConfig) -> Self:
        """Reads the launcher's environment variables, and checks them against the config."""
        rank, size, local_rank, local_size = _read_world()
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
        engine_rank = participants.index(rank) if rank in participants else None
        # The launcher has its own port. Engines that share a launch differ in their first rank.
        port = _read_int("MASTER_PORT", _DEFAULT_MASTER_PORT) + 1 + participants[0]
        gpu_index = (engine_rank or 0) if config.device_ids else local_rank
        address = LOOPBACK if local_size == size else _master_address()
        return cls(engine_rank, gpu_index, address, port)

    @classmethod
    def of_any_size(cls) -> Self:
        """Accepts any number of ranks. It is for a model repository, whose configs only rank 0 reads."""
        return cls.of(ExecutorConfig(tensor_parallel=_read_world().size).parallel_config)


def _read_world() -> _World:
    for rank, size, local_rank, local_size in _LAUNCHER_VARIABLES:
        if rank in os.environ and size in os.environ:
            return _World(_read_int(rank), _read_int(size), _read_int(local_rank), _read_int(local_size))
    return _World(rank=0, size=1, local_rank=0, local_size=1)


def _read_int(variable: str, default: int = 0) -> int:
    value = os.environ.get(variable, str(default))
    if not value.isdecimal():
        raise StartupError(f"the variable {variable} must be a number, not {value!r}")
    return int(value)


def _master_address() -> str:
    try:
        return socket.gethostbyname(os.environ["MASTER_ADDR"])
    except (KeyError, OSError):
        raise StartupError("the ranks are on several machines, so MASTER_ADDR must name that of the first") from None


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])
