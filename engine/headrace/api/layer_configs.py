"""The small configs that the engine's layers get. Each is a view of some of `ExecutorConfig`'s options.

A field has the name of its option, and `ExecutorConfig` has its default and its meaning.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.api.media_options import MediaOptions

STORED_FORMATS = ("awq", "gptq", "compressed-tensors", "mxfp4", "modelopt", "gguf")
"""These values of `quantization` only require that the checkpoint is stored in that format."""


@dataclass(frozen=True)
class LoadConfig:
    """Says which files make up the model, how far they are trusted, and in what form the weights reach the device."""

    revision: str | None
    tokenizer: str | None
    chat_template: str | None
    trust_remote_code: bool
    allow_pickle: bool
    dtype: str
    quantization: str
    max_model_len: int | None
    gpu_weights_percent: float
    gpu_memory_utilization: float
    media_config: MediaOptions
    deterministic: bool
    hashes_checkpoint: bool


@dataclass(frozen=True)
class CacheConfig:
    """Sizes and lays out the KV cache, on the device and in host memory."""

    max_model_len: int | None
    kv_cache_tokens: int | None
    kv_cache_dtype: str
    gpu_memory_utilization: float
    free_gpu_memory_fraction: float | None
    cross_kv_cache_fraction: float
    host_cache_bytes: int
    onboard_blocks: bool
    preemption_mode: str
    max_attention_window: int | Sequence[int] | None
    sink_token_length: int
    disable_sliding_window: bool
    local_processes: int


@dataclass(frozen=True)
class StorageConfig:
    """Describes the tier of the KV cache that outlives the engine."""

    storage: str | None
    storage_bytes: int
    storage_write_policy: str
    storage_prefetch_policy: str
    storage_timeout: float


@dataclass(frozen=True)
class SchedulerConfig:
    """Limits a step and the queue, and chooses the policies that fill a step."""

    max_batch_size: int | None
    max_num_tokens: int | None
    max_queue_size: int
    chunked_prefill: bool
    chunking_policy: str
    capacity_policy: str
    batching_type: str


@dataclass(frozen=True)
class SessionConfig:
    """Limits the conversations that the engine remembers."""

    max_sessions: int
    max_session_tokens: int | None
    session_timeout: float


@dataclass(frozen=True)
class ParallelConfig:
    """Says how the model is split over ranks and replicas, and where those run."""

    tensor_parallel: int
    pipeline_parallel: int
    data_parallel: int
    num_ranks: int
    is_routed: bool
    device_ids: Sequence[int]
    participant_ids: Sequence[int]
    deterministic: bool


@dataclass(frozen=True)
class SpeculativeConfig:
    """Chooses the proposer of draft tokens, and sizes its drafts."""

    speculation: str
    draft_model: str | None
    max_draft_tokens: int
    adaptive_drafts: bool
    eagle_choices: Sequence[Sequence[int]]
    medusa_choices: Sequence[Sequence[int]]
    lookahead_window_size: int
    lookahead_ngram_size: int
    lookahead_verification_set_size: int

    @property
    def drafts_trees(self) -> bool:
        """Whether a draft may have several branches, which needs a tree mask in attention."""
        return self.cause_of_trees is not None

    @property
    def cause_of_trees(self) -> str | None:
        """The method or the option that makes drafts branch, if one does."""
        if self.speculation in ("lookahead", "medusa"):
            return self.speculation
        return "eagle_choices" if any(map(any, self.eagle_choices)) else None


@dataclass(frozen=True)
class KvTransferConfig:
    """Describes the transfer of KV blocks from the engine that computed a prompt to the one that decodes."""

    cluster_address: str
    transfer_port: int | None
    peers: Sequence[str]
    transfer_bytes: int
    transfer_timeout: float
    transfer_expiry: float


@dataclass(frozen=True)
class ObservabilityConfig:
    """Says what is logged, dumped and traced of each request."""

    log_requests: bool
    log_prompts: bool
    request_dump_folder: str | None
    crash_dump_folder: str | None
    otlp_endpoint: str | None
