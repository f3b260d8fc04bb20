"""How busy an engine is, as it reports that to the metrics and to a router."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest

TIERS = ("device", "host", "storage", "peer")


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """The engine's state after a step. The fields of `LOAD_TOTALS` are totals since the engine started.

    The field names appear in metrics and in reports.
    """

    requests_running: int = 0
    requests_waiting: int = 0
    kv_blocks_used: int = 0
    kv_blocks_cached: int = 0
    kv_blocks_capacity: int = 0
    state_bytes_used: int = 0
    state_bytes_capacity: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    max_batch_size: int = 0
    kv_blocks_reused: int = 0
    steps: int = 0
    requests_scheduled: int = 0
    """This and the next three fields describe the latest step. They are 0 while the engine is idle."""
    requests_paused: int = 0
    context_requests: int = 0
    context_tokens: int = 0
    cpu_memory: int = 0
    gpu_memory: int = 0
    empty_slots: int = 0
    """The number of sequences in a static batch that have finished."""
    host_blocks_used: int = 0
    host_blocks_capacity: int = 0
    cached_from_device: int = 0
    cached_from_host: int = 0
    cached_from_storage: int = 0
    cached_from_peer: int = 0
    blocks_offloaded: int = 0
    blocks_onboarded: int = 0
    blocks_saved: int = 0
    storage_faults: int = 0
    adapters_on_device: int = 0
    adapter_loads: int = 0
    expert_tokens: tuple[int, ...] = ()
    """The total number of tokens that each expert has computed, summed over all layers."""
    transfers_waiting: int = 0
    transfer_blocks_held: int = 0
    transfers: int = 0
    transfer_failures: int = 0
    transfer_bytes: int = 0
    transfer_seconds: float = 0.0
    replicas_ready: int = 0
    replicas: dict[str, "EngineLoad"] = field(default_factory=dict)
    """Behind a router, the load of each replica by its name."""

    def since(self, earlier: "EngineLoad") -> "EngineLoad":
        """Returns this state with each total replaced by its growth since `earlier`."""
        experts = tuple(now - then for now, then in zip_longest(self.expert_tokens, earlier.expert_tokens, fillvalue=0))
        totals = {name: getattr(self, name) - getattr(earlier, name) for name in LOAD_TOTALS}
        return replace(self, expert_tokens=experts, replicas={}, **totals)


LOAD_TOTALS = (
    "prompt_tokens",
    "cached_tokens",
    "generation_tokens",
    "preemptions",
    "cached_from_device",
    "cached_from_host",
    "cached_from_storage",
    "cached_from_peer",
    "blocks_offloaded",
    "blocks_onboarded",
    "blocks_saved",
    "storage_faults",
    "adapter_loads",
    "transfers",
    "transfer_failures",
    "transfer_bytes",
    "transfer_seconds",
)
