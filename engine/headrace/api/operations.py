"""Each operation as one typed message. The Python API, the control model and the command derive from these."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from headrace.api.config import MAX_REPLICAS, SECONDS
from headrace.base.errors import RequestError
from headrace.base.option_types import (
    Choice,
    Flag,
    InJson,
    Integer,
    JsonObject,
    Names,
    Number,
    Several,
    Tensors,
    Text,
    is_integer,
    unknown_name,
)
from headrace.base.options import Options, option

MEMORY_TAGS = ("weights", "kv_cache", "graphs")
LOAD_SECTIONS = ("memory", "speculation", "adapters", "queue", "transfers")

OPERATIONS: dict[str, type["Operation"]] = {}
INTERNAL_OPERATIONS: dict[str, type["Operation"]] = {}
_NAME, _PATH = Text(256), Text(4096)


@dataclass(frozen=True, kw_only=True)
class Operation(Options):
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
    OPERATIONS[op].check_all(dict.fromkeys(arguments))  # names an unknown argument
    return OPERATIONS[op](**arguments)


@dataclass(frozen=True, kw_only=True)
class Pause(Operation):
    """Stops stepping. New requests queue"""

    mode: str = option(
        "abort", Choice("abort", "retract", "in_place"), "End all open requests, queue them again, or leave them be"
    )


class Resume(Operation):
    """Ends a pause"""


@dataclass(frozen=True, kw_only=True)
class Abort(Operation):
    """Ends requests with what they have"""

    request_id: str | int | None = option(None, _NAME, "Triton's id of the request, or the one that `Executor` gave")
    all: bool = option(False, Flag(), "Every open request")

    def __post_init__(self) -> None:
        if is_integer(self.request_id):
            object.__setattr__(self, "request_id", str(self.request_id))
        super().__post_init__()
        if self.all == (self.request_id is not None):
            raise RequestError("abort needs either request_id or all")


class FlushCache(Operation):
    """Forgets the blocks on the device and in host memory. Running requests go on"""


@dataclass(frozen=True, kw_only=True)
class AttachStorage(Operation):
    """Adds the storage tier"""

    storage: str | None = option(None, _PATH, "A folder. Default: the engine's option of that name")


class DetachStorage(Operation):
    """Removes it, and leaves its entries"""


class ClearStorage(Operation):
    """Deletes its entries, whichever model wrote them"""


@dataclass(frozen=True, kw_only=True)
class LoadAdapter(Operation):
    """Adds an adapter, or replaces the one of that name"""

    required = ("name",)
    name: str | None = option(None, _NAME, "Its `lora_name`")
    path: str | None = option(None, _PATH, "Its folder")
    tensors: Any = option(None, Tensors(), "Instead, PEFT's tensors")
    config: Mapping[str, Any] | None = option(None, JsonObject(), "With those, its `adapter_config.json`")
    pinned: bool = option(False, Flag(), "Never evict it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not ((self.path is None) == (self.tensors is not None) == (self.config is not None)):
            raise RequestError("load_adapter needs either path, or tensors and config")


@dataclass(frozen=True, kw_only=True)
class UnloadAdapter(Operation):
    """Removes one. Its open requests go on"""

    required = ("name",)
    name: str | None = option(None, _NAME, "Its `lora_name`")


class ListAdapters(Operation):
    """Says which there are, and where"""


@dataclass(frozen=True, kw_only=True)
class _Update(Operation):
    weight_version: str | None = option(
        None, _NAME, "Default: the count of updates, passing over numbers that were versions before"
    )
    running: str = option(
        "wait",
        Choice("wait", "abort", "retract"),
        "Running requests end first, are ended, or go on with the new weights",
    )
    stay_paused: bool = option(False, Flag(), "Pause afterwards")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromDisk(_Update):
    """Replaces all weights by a checkpoint's"""

    required = ("path",)
    path: str | None = option(None, _PATH, "A folder with the same architecture, in safetensors")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromTensors(_Update):
    """Replaces some or all"""

    required = ("tensors",)
    tensors: Any = option(None, Tensors(), "By their names in the checkpoint")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromHandles(_Update):
    """The same, from shared memory or CUDA IPC"""

    required = ("handles",)
    handles: Sequence[Mapping[str, Any]] | None = option(
        None, InJson(Several(JsonObject(), 2**17)), "As `share_weights` gives them"
    )


@dataclass(frozen=True, kw_only=True)
class _OfGroup(Operation):
    group: str = option("weights", _NAME, "The group's name")


@dataclass(frozen=True, kw_only=True)
class InitWeightsGroup(_OfGroup):
    """Joins a torch.distributed group. Returns when all its ranks have"""

    required = ("port", "rank")
    address: str = option("127.0.0.1", _NAME, "Where rank 0 listens")
    port: int | None = option(None, Integer(1, 65535), "Its port")
    rank: int | None = option(None, Integer(0, 4095), "The engine's")
    world_size: int = option(2, Integer(2, 4096), "The number of ranks")
    backend: str = option("gloo", Choice("gloo", "nccl"), "nccl needs a GPU for each rank")
    timeout: float = option(120.0, SECONDS, "Seconds for joining, and for each broadcast")


@dataclass(frozen=True, kw_only=True)
class UpdateWeightsFromGroup(_Update, _OfGroup):
    """Replaces weights by what a rank broadcasts"""

    source_rank: int = option(0, Integer(0, 4095), "Which")
    manifest: Sequence[Mapping[str, Any]] | None = option(
        None, InJson(Several(JsonObject(), 2**17)), "Each broadcast's name, dtype and shape, unless the sender says"
    )


WEIGHT_UPDATES = (UpdateWeightsFromDisk, UpdateWeightsFromTensors, UpdateWeightsFromHandles, UpdateWeightsFromGroup)


class SendWeights(_OfGroup):
    """Broadcasts all weights, for other instances that update from the group"""


class DestroyWeightsGroup(_OfGroup):
    """Leaves the group"""


@dataclass(frozen=True, kw_only=True)
class GetWeights(Operation):
    """Reads one weight, as it was before the kernels packed it"""

    required = ("name",)
    name: str | None = option(None, _NAME, "In the checkpoint")
    count: int = option(100, Integer(0, 2**22), "How many of its first values")


class ChecksumWeights(Operation):
    """Hashes the weights as they were given, and as the device holds them"""


@dataclass(frozen=True, kw_only=True)
class SetWeightVersion(Operation):
    """Names the present weights anew"""

    required = ("weight_version",)
    weight_version: str | None = option(None, _NAME, "Responses show it, and blocks' names cover it")


@dataclass(frozen=True, kw_only=True)
class _OfMemory(Operation):
    tags: Sequence[str] = option(MEMORY_TAGS, Names(MEMORY_TAGS), "Which parts")


class ReleaseMemory(_OfMemory):
    """Frees the device's memory. Requests queue until all is back"""


class ResumeMemory(_OfMemory):
    """Takes it again"""


@dataclass(frozen=True, kw_only=True)
class Loads(Operation):
    """Reports the load, also during a long step"""

    sections: Sequence[str] = option(LOAD_SECTIONS, Names(LOAD_SECTIONS), "Which details")


class GetState(Operation):
    """Reports the options, and what operations have changed"""


@dataclass(frozen=True, kw_only=True)
class SetState(Operation):
    """Changes limits, each up to what the engine started with"""

    max_queue_size: int | None = option(None, Integer(0), "As the engine's option")
    max_running_requests: int | None = option(None, Integer(1), "Requests that may run at once")
    max_num_tokens: int | None = option(None, Integer(1), "As the engine's option. It needs chunked_prefill")


@dataclass(frozen=True, kw_only=True)
class Health(Operation):
    """Runs a step of its own, whatever is queued"""

    timeout: float = option(30.0, SECONDS, "Seconds after which it fails")


@dataclass(frozen=True, kw_only=True)
class StartProfile(Operation):
    """Starts torch's profiler"""

    required = ("path",)
    path: str | None = option(None, _PATH, "The folder for its trace")
    steps: int = option(1000, Integer(1, 10**5), "It stops by itself after so many")


class StopProfile(Operation):
    """Stops it, and names the trace"""


class StartExpertRecord(Operation):
    """Starts to count tokens by layer and expert"""


class StopExpertRecord(Operation):
    """Returns the counts"""


@dataclass(frozen=True, kw_only=True)
class ConfigureLogging(Operation):
    """Changes the engine's options of the same names. `none` switches a folder off"""

    log_requests: bool | None = option(None, Flag(), "Log each request as it ends")
    log_prompts: bool | None = option(None, Flag(), "With its prompt")
    request_dump_folder: str | None = option(None, _PATH, "Gets each request as it ends")
    crash_dump_folder: str | None = option(None, _PATH, "Gets the open requests when a step fails")


@dataclass(frozen=True, kw_only=True)
class SlowDown(Operation):
    """Waits before each step"""

    seconds: float = option(0.0, Number(0, 60), "0 ends it")


class FreezeGc(Operation):
    """Exempts all present objects from the garbage collector's walks"""


@dataclass(frozen=True, kw_only=True)
class Scale(Operation):
    """Adds or removes replicas, and returns when that is done"""

    data_parallel: int | None = option(None, Integer(1, MAX_REPLICAS), "How many there shall be")
    prefill_replicas: int | None = option(None, Integer(0, MAX_REPLICAS), "The same for those that compute prompts")
