"""The control operations, each as one typed message.

The Python API, the control model, the command and the manual all derive from these classes and their docstrings.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from headrace.api.config import MAX_REPLICAS, SECONDS
from headrace.base.errors import RequestError
from headrace.base.messages import unknown_name
from headrace.base.option_types import (
    Choice,
    Flag,
    InJson,
    Integer,
    JsonObject,
    ListOf,
    Names,
    Number,
    Tensors,
    Text,
    is_integer,
)
from headrace.base.options import Options, option

MEMORY_TAGS = ("weights", "kv_cache", "graphs")
LOAD_SECTIONS = ("memory", "speculation", "adapters", "queue", "transfers")

OPERATIONS: dict[str, type["Operation"]] = {}
INTERNAL_OPERATIONS: dict[str, type["Operation"]] = {}
_NAME = Text(256)
_PATH = Text(4096)


@dataclass(frozen=True, kw_only=True)
class Operation(Options):
    """A subclass registers itself under its name in snake case, unless that begins with an underscore."""

    error = RequestError
    op: ClassVar[str]
    required: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, is_internal: bool = False) -> None:
        if not cls.__name__.startswith("_"):
            cls.op = re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
            registry = INTERNAL_OPERATIONS if is_internal else OPERATIONS
            registry[cls.op] = cls

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.required:
            if getattr(self, name) is None:
                raise RequestError(f"{self.op} needs {name}")


def parse_operation(op: object, arguments: Mapping[str, Any]) -> Operation:
    if not isinstance(op, str) or op not in OPERATIONS:
        raise RequestError(unknown_name("op", str(op), OPERATIONS))
    OPERATIONS[op].check_all(dict.fromkeys(arguments))  # This refuses an unknown argument by name.
    return OPERATIONS[op](**arguments)


@dataclass(frozen=True, kw_only=True)
class Pause(Operation):
    """Stops running steps. New requests wait in the queue."""

    mode: str = option(
        "abort",
        Choice("abort", "retract", "in_place"),
        "What happens to open requests. abort ends them, retract queues them again, and in_place leaves them as they "
        "are.",
    )


class Resume(Operation):
    """Ends a pause."""


@dataclass(frozen=True, kw_only=True)
class Abort(Operation):
    """Ends requests, which return what they have generated so far."""

    request_id: str | int | None = option(
        None, _NAME, "The request to abort, by Triton's request id or by the id that `Executor` gave it."
    )
    all: bool = option(False, Flag(), "Abort every open request.")

    def __post_init__(self) -> None:
        if is_integer(self.request_id):
            object.__setattr__(self, "request_id", str(self.request_id))
        super().__post_init__()
        if self.all == (self.request_id is not None):
            raise RequestError("abort needs either request_id or all")


class FlushCache(Operation):
    """Empties the prefix cache on the device and in host memory. Running requests go on."""


@dataclass(frozen=True, kw_only=True)
class AttachStorage(Operation):
    """Adds the storage tier to the KV cache."""

    storage: str | None = option(
        None, _PATH, "The folder that keeps the KV blocks. The default is the engine's `storage` option."
    )


class DetachStorage(Operation):
    """Removes the storage tier from the KV cache, and leaves its entries where they are."""


class ClearStorage(Operation):
    """Deletes the entries of the storage tier, whichever model wrote them."""


@dataclass(frozen=True, kw_only=True)
class LoadAdapter(Operation):
    """Adds a LoRA adapter, or replaces the one of the same name."""

    required = ("name",)
    name: str | None = option(None, _NAME, "The name that requests give as `lora_name`.")
    path: str | None = option(None, _PATH, "The folder that holds the adapter.")
    tensors: Any = option(None, Tensors(), "The adapter's tensors in PEFT's format, in place of `path`.")
    config: Mapping[str, Any] | None = option(
        None, JsonObject(), "The content of the adapter's `adapter_config.json`, which must come with `tensors`."
    )
    pinned: bool = option(False, Flag(), "Never evict the adapter.")

    def __post_init__(self) -> None:
        super().__post_init__()
        has_path = self.path is not None
        has_tensors = self.tensors is not None
        has_config = self.config is not None
        if has_path == has_tensors or has_tensors != has_config:
            raise RequestError("load_adapter needs either path, or tensors and config")


@dataclass(frozen=True, kw_only=True)
class UnloadAdapter(Operation):
    """Removes a LoRA adapter. Open requests that use it go on."""

    required = ("name",)
    name: str | None = option(None, _NAME, "The `lora_name` of the adapter to remove.")


class ListAdapters(Operation):
    """Lists the LoRA adapters, and says where each is held."""


@dataclass(frozen=True, kw_only=True)
class _Update(Operation):
    weight_version: str | None = option(
        None,
        _NAME,
        "The name of the new weights. The default is the number of updates so far, skipping numbers that were "
        "versions before.",
    )
    running: str = option(
        "wait",
        Choice("wait", "abort", "retract"),
        "What happens to running requests. wait lets them finish first, abort ends them, and retract continues them "
        "with the new weights.",
    )
    stay_paused: bool = option(False, Flag(), "Leave the engine paused after the update.")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromDisk(_Update):
    """Replaces all weights with those of a checkpoint."""

    required = ("path",)
    path: str | None = option(None, _PATH, "The folder of a safetensors checkpoint with the same architecture.")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromTensors(_Update):
    """Replaces some or all weights with the given tensors."""

    required = ("tensors",)
    tensors: Any = option(None, Tensors(), "The new weights, under their names in the checkpoint.")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromHandles(_Update):
    """Replaces some or all weights with tensors in shared memory or behind CUDA IPC handles."""

    required = ("handles",)
    handles: Sequence[Mapping[str, Any]] | None = option(
        None, InJson(ListOf(JsonObject(), 2**17)), "The handles of the new weights, as `share_weights` gives them."
    )


@dataclass(frozen=True, kw_only=True)
class _GroupOperation(Operation):
    group: str = option("weights", _NAME, "The name of the torch.distributed group for weight updates.")


@dataclass(frozen=True, kw_only=True)
class InitWeightsGroup(_GroupOperation):
    """Joins a torch.distributed group for weight updates, and returns when all its ranks have joined."""

    required = ("port", "rank")
    address: str = option("127.0.0.1", _NAME, "The address on which the group's rank 0 listens.")
    port: int | None = option(None, Integer(1, 65535), "The port on which the group's rank 0 listens.")
    rank: int | None = option(None, Integer(0, 4095), "The engine's rank in the group.")
    world_size: int = option(2, Integer(2, 4096), "The number of ranks in the group.")
    backend: str = option(
        "gloo", Choice("gloo", "nccl"), "The torch.distributed backend. nccl needs a GPU for each rank."
    )
    timeout: float = option(
        120.0, SECONDS, "The number of seconds allowed for joining the group, and for each broadcast."
    )


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromGroup(_Update, _GroupOperation):
    """Replaces weights with those that a rank of the group broadcasts."""

    source_rank: int = option(0, Integer(0, 4095), "The rank that broadcasts the weights.")
    manifest: Sequence[Mapping[str, Any]] | None = option(
        None,
        InJson(ListOf(JsonObject(), 2**17)),
        "The name, dtype and shape of each tensor that is broadcast. By default, the sender announces them.",
    )


WEIGHT_UPDATES = (UpdateWeightsFromDisk, UpdateWeightsFromTensors, UpdateWeightsFromHandles, UpdateWeightsFromGroup)


class SendWeights(_GroupOperation):
    """Broadcasts all weights to other instances that run `update_weights_from_group`."""


class DestroyWeightsGroup(_GroupOperation):
    """Leaves a group that `init_weights_group` has joined."""


@dataclass(frozen=True, kw_only=True)
class GetWeights(Operation):
    """Reads one weight, as it was before the kernels packed it."""

    required = ("name",)
    name: str | None = option(None, _NAME, "The weight's name in the checkpoint.")
    count: int = option(100, Integer(0, 2**22), "The number of values to return, from the start of the weight.")


class ChecksumWeights(Operation):
    """Hashes the weights, both as they were given and as the device holds them."""


@dataclass(frozen=True, kw_only=True)
class SetWeightVersion(Operation):
    """Gives the current weights a new version name."""

    required = ("weight_version",)
    weight_version: str | None = option(
        None, _NAME, "The new version. Responses show it, and it is part of the KV block hashes."
    )


@dataclass(frozen=True, kw_only=True)
class _MemoryOperation(Operation):
    tags: Sequence[str] = option(
        MEMORY_TAGS, Names(MEMORY_TAGS), "The parts of the device's memory to release or resume."
    )


class ReleaseMemory(_MemoryOperation):
    """Frees the device's memory. Requests wait in the queue until all of it is resumed."""


class ResumeMemory(_MemoryOperation):
    """Allocates the memory that `release_memory` has freed."""


@dataclass(frozen=True, kw_only=True)
class Loads(Operation):
    """Reports the engine's load. It answers even during a long step."""

    sections: Sequence[str] = option(
        LOAD_SECTIONS, Names(LOAD_SECTIONS), "The optional sections to include in the report."
    )


class GetState(Operation):
    """Reports the engine's options, and what operations have changed."""


@dataclass(frozen=True, kw_only=True)
class SetState(Operation):
    """Changes the scheduler's limits. None may exceed the value that the engine started with."""

    max_queue_size: int | None = option(
        None, Integer(0), "The number of requests that may be open beyond max_batch_size."
    )
    max_running_requests: int | None = option(None, Integer(1), "The number of requests that may run at once.")
    max_num_tokens: int | None = option(
        None, Integer(1), "The maximum number of tokens that one step computes. Changing it needs chunked_prefill."
    )


@dataclass(frozen=True, kw_only=True)
class Health(Operation):
    """Checks that the device works by running a step of its own, whatever is queued."""

    timeout: float = option(30.0, SECONDS, "The number of seconds after which the check fails.")


@dataclass(frozen=True, kw_only=True)
class StartProfile(Operation):
    """Starts torch's profiler."""

    required = ("path",)
    path: str | None = option(None, _PATH, "The folder to which the trace is written.")
    steps: int = option(1000, Integer(1, 10**5), "The number of steps after which the profiler stops by itself.")


class StopProfile(Operation):
    """Stops torch's profiler, and returns the path of its trace."""


class StartExpertRecord(Operation):
    """Starts counting the tokens that each expert of each MoE layer gets."""


class StopExpertRecord(Operation):
    """Stops counting the tokens of each expert, and returns the counts."""


@dataclass(frozen=True, kw_only=True)
class ConfigureLogging(Operation):
    """Changes the engine's logging options. An argument that is left out keeps its value."""

    log_requests: bool | None = option(None, Flag(), "Log a line for each request when it finishes.")
    log_prompts: bool | None = option(None, Flag(), "Add the start of the prompt to the lines of log_requests.")
    request_dump_folder: str | None = option(
        None, _PATH, "A folder to which each request is written when it finishes. `none` turns that off."
    )
    crash_dump_folder: str | None = option(
        None, _PATH, "A folder to which the open requests are written when a step fails. `none` turns that off."
    )


@dataclass(frozen=True, kw_only=True)
class SlowDown(Operation):
    """Makes the engine wait before each step."""

    seconds: float = option(
        0.0, Number(0, 60), "The number of seconds to wait before each step. 0 restores full speed."
    )


class FreezeGc(Operation):
    """Exempts all existing objects from Python's garbage collection, which shortens its pauses."""


@dataclass(frozen=True, kw_only=True)
class Scale(Operation):
    """Adds or removes replicas, and returns when that is done."""

    data_parallel: int | None = option(
        None, Integer(1, MAX_REPLICAS), "The new number of data-parallel replicas. By default, it stays as it is."
    )
    prefill_replicas: int | None = option(
        None,
        Integer(0, MAX_REPLICAS),
        "The new number of replicas that only run prefill. By default, it stays as it is.",
    )
