"""Offers each control operation as a method of the Python API."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from headrace.api import operations as ops

_Arguments = ParamSpec("_Arguments")
Report = dict[str, Any]


def _method(
    operation_type: Callable[_Arguments, ops.Operation],
) -> Callable[Concatenate["Controls", _Arguments], Report]:
    def method(self: "Controls", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Report:
        return self._perform(operation_type(*args, **kwargs))

    method.__doc__ = operation_type.__doc__
    return method


class Controls(ABC):
    @abstractmethod
    def _perform(self, operation: ops.Operation) -> Report: ...

    def control(self, op: str, **arguments: Any) -> Report:
        """Performs any operation by its name."""
        return self._perform(ops.parse_operation(op, arguments))

    pause = _method(ops.Pause)
    resume = _method(ops.Resume)
    abort = _method(ops.Abort)
    flush_cache = _method(ops.FlushCache)
    attach_storage = _method(ops.AttachStorage)
    detach_storage = _method(ops.DetachStorage)
    clear_storage = _method(ops.ClearStorage)
    load_adapter = _method(ops.LoadAdapter)
    unload_adapter = _method(ops.UnloadAdapter)
    list_adapters = _method(ops.ListAdapters)
    update_weights_from_disk = _method(ops.UpdateWeightsFromDisk)
    update_weights_from_tensors = _method(ops.UpdateWeightsFromTensors)
    update_weights_from_handles = _method(ops.UpdateWeightsFromHandles)
    init_weights_group = _method(ops.InitWeightsGroup)
    update_weights_from_group = _method(ops.UpdateWeightsFromGroup)
    send_weights = _method(ops.SendWeights)
    destroy_weights_group = _method(ops.DestroyWeightsGroup)
    get_weights = _method(ops.GetWeights)
    checksum_weights = _method(ops.ChecksumWeights)
    set_weight_version = _method(ops.SetWeightVersion)
    release_memory = _method(ops.ReleaseMemory)
    resume_memory = _method(ops.ResumeMemory)
    loads = _method(ops.Loads)
    get_state = _method(ops.GetState)
    set_state = _method(ops.SetState)
    health = _method(ops.Health)
    start_profile = _method(ops.StartProfile)
    stop_profile = _method(ops.StopProfile)
    start_expert_record = _method(ops.StartExpertRecord)
    stop_expert_record = _method(ops.StopExpertRecord)
    configure_logging = _method(ops.ConfigureLogging)
    slow_down = _method(ops.SlowDown)
    freeze_gc = _method(ops.FreezeGc)
    scale = _method(ops.Scale)
