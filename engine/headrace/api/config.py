from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from headrace.api.layer_configs import (
    STORED_FORMATS,
    CacheConfig,
    KvTransferConfig,
    LoadConfig,
    ObservabilityConfig,
    ParallelConfig,
    SchedulerConfig,
    SessionConfig,
    SpeculativeConfig,
    StorageConfig,
)
from headrace.base.errors import StartupError
from headrace.base.option_types import (
    Address,
    Bytes,
    Choice,
    Distinct,
    Flag,
    InJson,
    Integer,
    LabelValues,
    NamedPaths,
    Names,
    Number,
    OneOrList,
    Several,
    Text,
)
from headrace.base.options import Options, option
from headrace_kernels import BACKENDS, MAX_TREE_NODES

SECONDS = Number(0, 1e9, above_lowest=True)
MAX_REPLICAS = 1024
LORA_CACHE_BYTES = 2**30
_LayerConfig = TypeVar("_LayerConfig")


@dataclass(frozen=True, kw_only=True)
class ExecutorConfig(Options):
    """How an engine runs. Except for `LIBRARY_ONLY`, a field is also a flag and a model-config parameter."""

    error = StartupError

    device: str = option(
        "auto", Choice("auto", "cpu", "cuda", "cuda:N"), "Where to run. auto takes a GPU if there is one"
    )
    dtype: str = option(
        "auto",
        Choice("auto", "bfloat16", "float16", "float32"),
        "Precision of weights and KV. auto keeps the checkpoint's; float32 also means float32 activations",
    )
    quantization: str = option(
        "none",
        Choice("none", "int8", "fp8", *STORED_FORMATS),
        "Round the weights to 8 bits as they load. The last three only require a checkpoint in that format",
    )
    deterministic: bool = option(
        False, Flag(), "On a GPU, make an answer independent of its batch, as it always is on a CPU"
    )
    kernels: str = option("auto", Choice("auto", *BACKENDS), "Which kernels run. auto follows the device")
    revision: str | None = option(None, Text(), "A branch, tag or commit of a hub model")
    tokenizer: str | None = option(None, Text(), "A hub name or folder to take the tokenizer from")
    chat_template: str | None = option(None, Text(), "A Jinja chat template, or a file that holds one")
    max_model_len: int | None = option(
        None, Integer(2), "Most tokens of prompt and answer together. Default: the model's context"
    )
    gpu_memory_utilization: float = option(
        0.9, Number(0, 1, above_lowest=True), "On a GPU, the share of its memory that the engine may take"
    )
    free_gpu_memory_fraction: float | None = option(
        None,
        Number(0, 1, above_lowest=True),
        "On a GPU, the pool's largest share of what is left after the weights. It makes kv_cache_tokens an upper limit",
    )
    kv_cache_tokens: int | None = option(
        None, Integer(1), "Size of the KV pool, rounded up to blocks of 32. Default: from free memory"
    )
    max_batch_size: int | None = option(
        None, Integer(1, 65536), "Most sequences that run at once. Default: 128 on a CPU, 256 on a GPU"
    )
    max_num_tokens: int | None = option(
        None, Integer(1), "Token budget of a step. Default: 512 on a CPU, 8192 on a GPU; without chunking, the context"
    )
    max_queue_size: int = option(
        4096, Integer(0), "Requests that may be open beyond max_batch_size. Each API key has an equal share"
    )
    prefix_caching: bool = option(True, Flag(), "Reuse the KV blocks of a prefix that was seen before")
    chunked_prefill: bool = option(True, Flag(), "Spread a prompt over steps. Without it, a prompt must fit in one")
    overlap: bool | None = option(None, Flag(), "Plan a step while the last one runs. Default: on a GPU")
    threads: int | None = option(
        None, Integer(1, 1024), "Threads of the CPU kernels. Default: the cores that the process may use"
    )
    speculation: str = option("none", Choice("none", "ngram", "lookahead", "medusa", "draft"), "Who drafts tokens")
    draft_model: str | None = option(None, Text(), "The hub name or folder of the smaller model, or of Medusa's heads")
    medusa_choices: Sequence[Sequence[int]] = option(
        (), InJson(Several(Several(Integer(0), 16), 256)), "Paths through the heads' guesses, likeliest first"
    )
    lookahead_window_size: int = option(2, Integer(1, 31), "Places that lookahead guesses at")
    lookahead_ngram_size: int = option(3, Integer(2, 31), "Length of the n-grams that it collects")
    lookahead_verification_set_size: int = option(3, Integer(1, 31), "N-grams that it checks in a step")
    max_draft_tokens: int = option(11, Integer(1, MAX_TREE_NODES), "The most tokens of one draft")
    logits_processors: str | None = option(
        None, Text(), "Processors that requests may name, as NAME=MODULE:OBJECT with commas between"
    )
    max_logits_bytes: int = option(
        2**28, Integer(0, 2**40), "The most bytes of logits, hidden states and log-probs in one answer"
    )
    iter_stats_max_iterations: int = option(1000, Integer(0), "Steps of history for get_latest_iteration_stats")
    request_stats_max_iterations: int = option(100, Integer(0), "Steps of history for get_latest_request_stats")

    trust_remote_code: bool = option(False, Flag(), "Run the checkpoint's own Python files, which its auto_map names")
    allow_pickle: bool = option(False, Flag(), "Read pickled weights and adapters, where there are no safetensors")
    gpu_weights_percent: float = option(
        1.0, Number(0, 1), "On a GPU, the share of the layers' matrices that stays there. Each step copies in the rest"
    )
    cross_kv_cache_fraction: float = option(
        0.5, Number(0.01, 0.99), "Of an encoder-decoder's KV memory, the share for cross-attention"
    )
    max_images: int = option(8, Integer(0, 256), "Most images in a request")
    max_image_pixels: int = option(2**25, Integer(1), "Most pixels of one image")
    encoder_cache_bytes: int = option(2**28, Bytes(), "Host memory for the embeddings of images seen before")

    lora: Mapping[str, str] | None = option(None, NamedPaths(), "Adapters that requests may name")
    lora_folders: Sequence[str] = option(
        (), Names(), "Folders that hold further adapters. A request names one of those by its absolute path"
    )
    max_loras: int | None = option(
        None,
        Integer(0, 1024),
        "Adapters on the device at once. Default: 8, but 0 on a GPU unless another of these options is set",
    )
    max_lora_rank: int | None = option(None, Integer(1, 1024), "The highest rank, which sizes a slot. Default: 64")
    lora_cache_bytes: int | None = option(None, Bytes(1), "Host memory for adapters. Default: 1GiB")
    pinned_loras: Sequence[str] = option(
        (), Names(), "Names in `lora` that are never evicted, from the host or the device"
    )

    capacity_policy: str = option(
        "max_utilization",
        Choice("max_utilization", "guaranteed_no_evict"),
        "Start a request when its prompt fits, and preempt if need be; or only when its longest answer fits",
    )
    chunking_policy: str = option(
        "first_come", Choice("first_come", "equal_progress"), "Prompts take a step's budget in turn, or share it"
    )
    batching_type: str = option(
        "inflight", Choice("inflight", "static"), "static starts a batch only when the last one has ended"
    )
    request_timeout: float | None = option(None, SECONDS, "The timeout of requests that set none")

    kv_cache_dtype: str = option(
        "auto", Choice("auto", "int8", "fp8"), "auto follows dtype. 8 bits hold nearly twice as much"
    )
    host_cache_bytes: int = option(0, Bytes(), "Host memory for blocks that the pool evicts")
    onboard_blocks: bool = option(True, Flag(), "Keep blocks there for later hits. Without it, only swapping uses it")
    preemption_mode: str = option(
        "auto", Choice("auto", "swap", "recompute"), "Whether a preempted request's blocks go there. auto: if cheaper"
    )
    storage: str | None = option(None, Text(), "A folder, or the URL of a Valkey or Redis server, that keeps blocks")
    storage_bytes: int = option(2**34, Bytes(2**20), "Its size limit")
    storage_write_policy: str = option(
        "write_through",
        Choice("write_through", "selective", "write_back"),
        "Save a block when it is computed, when it is reused, or when it leaves memory",
    )
    storage_prefetch_policy: str = option(
        "timeout",
        Choice("best_effort", "wait", "timeout"),
        "A request starts at once, waits as long as blocks keep coming, or waits for storage_timeout in all",
    )
    storage_timeout: float = option(2.0, Number(0, 3600, above_lowest=True), "Seconds after which a store is too slow")

    max_attention_window: int | Sequence[int] | None = option(
        None,
        OneOrList(Integer(2)),
        "Most tokens that a token attends to, sinks included. A list is by layer, and repeats",
    )
    sink_token_length: int = option(0, Integer(0), "First tokens of a sequence that stay in every window")
    disable_sliding_window: bool = option(
        False, Flag(), "As in vLLM, limit the context to the checkpoint's sliding window, so that it never slides"
    )

    enable_control: bool = option(False, Flag(), "Offer the control model")
    control_folders: Sequence[str] = option((), Names(), "The only folders that its operations may name paths in")
    watchdog_timeout: float = option(120.0, Number(1, 1e9), "Seconds without progress after which the engine is killed")
    drain_timeout: float = option(25.0, Number(0, 1e6), "Seconds that open requests get at a stop or an unload")
    max_request_bytes: int = option(
        2**30, Bytes(1024), "The largest request that is accepted, with its parameters. Control requests are exempt"
    )
    log_requests: bool = option(False, Flag(), "Log a line for each request as it ends")
    log_prompts: bool = option(False, Flag(), "Put the start of its prompt in that line")
    request_dump_folder: str | None = option(None, Text(), "Gets each request as it ends, with its ids in and out")
    crash_dump_folder: str | None = option(None, Text(), "Gets the open requests when a step fails")
    otlp_endpoint: str | None = option(
        None, Text(), "The OpenTelemetry collector that takes spans over HTTP. Default: from OTEL_* variables"
    )
    metric_labels: Mapping[str, Sequence[str]] | None = option(None, LabelValues(), "What requests may set as `labels`")

    max_sessions: int = option(1024, Integer(0), "Sessions that may be open at once. Each API key has an equal share")
    max_session_tokens: int | None = option(
        None, Integer(1), "Tokens that a session may hold in all its branches. Default: twice max_model_len"
    )
    session_timeout: float = option(1800.0, SECONDS, "Seconds after its last request at which a session closes")

    tensor_parallel: int = option(1, Integer(1, 1024), "Ranks that split each layer, and its experts")
    pipeline_parallel: int = option(1, Integer(1, 1024), "Stages that split the layers")
    data_parallel: int = option(1, Integer(1, MAX_REPLICAS), "Replicas of the engine, each with all its ranks")
    expert_parallel: bool = option(False, Flag(), "The replicas split the experts, and so step together")
    routing: str | None = option(
        None,
        Choice("prefix", "round_robin"),
        "How a request finds its replica. Default: prefix. If set, even a single replica can be scaled",
    )
    workers: str = option("local", Choice("local", "ray"), "Start ranks and replicas here, or on a running Ray cluster")
    device_ids: Sequence[int] = option(
        (), Distinct(Integer(0)), "The GPU of each rank, replica after replica. Default: counting from `device`"
    )
    participant_ids: Sequence[int] = option(
        (), Distinct(Integer(0)), "Under torchrun or mpirun, the ranks that form the engine. The first serves"
    )

    prefill_replicas: int = option(0, Integer(0, MAX_REPLICAS), "Further replicas, which compute the others' prompts")
    transfer_port: int | None = option(
        None, Integer(1, 64511), "Where peers fetch the blocks of prompts. Each further replica takes the next port"
    )
    cluster_address: str = option("127.0.0.1", Address(), "The address of that port, by which peers reach it")
    peers: Sequence[str] = option((), Distinct(Address(has_port=True)), "Where requests may have blocks fetched")
    transfer_bytes: int = option(2**32, Bytes(1), "Host memory for blocks on their way out, and for those coming in")
    transfer_timeout: float = option(10.0, SECONDS, "Seconds after which a silent peer is given up")
    transfer_expiry: float = option(60.0, SECONDS, "Seconds for which blocks wait to be fetched")

    def __post_init__(self) -> None:
        super().__post_init__()
        for problem in self._layout_problems():
            raise StartupError(problem)

    def _layout_problems(self) -> Iterator[str]:
        ranks, processes = self.num_ranks, self.num_ranks * self.num_replicas
        if (count := len(self.device_ids)) and not (count == processes or (count > processes and self.is_routed)):
            yield f"device_ids has {count} GPUs, but there are {processes} ranks in all; see tensor_parallel"
        if self.device_ids and (self.device not in ("auto", "cuda") or self.kernels == "cpu"):
            yield "device_ids names GPUs, so device must be auto or cuda, and kernels not cpu"
        if self.workers == "ray" and (self.device_ids or ":" in self.device):
            yield "Ray chooses the GPUs, so device_ids and a numbered device cannot go with it"
        if len(self.participant_ids) not in (0, ranks):
            yield f"participant_ids has {len(self.participant_ids)} ranks, but the engine has {ranks}"
        if self.expert_parallel and (ranks > 1 or not 1 < self.data_parallel == self.num_replicas):
            yield "expert_parallel needs data_parallel alone; tensor_parallel splits the experts by itself"

    @property
    def num_ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def num_replicas(self) -> int:
        return self.data_parallel + self.prefill_replicas

    @property
    def transfers(self) -> bool:
        return bool(self.prefill_replicas or self.transfer_port or self.peers)

    @property
    def is_routed(self) -> bool:
        return self.num_replicas > 1 or self.routing is not None or self.workers == "ray"

    @property
    def local_processes(self) -> int:
        """That share this machine's cores and memory."""
        return self.num_ranks * self.num_replicas if self.workers == "local" else 1

    @property
    def hashes_checkpoint(self) -> bool:
        """Whether the checkpoint's files are hashed, so that a later reload can tell if they have changed."""
        return self.num_ranks == 1 or self.enable_control

    @property
    def load_config(self) -> LoadConfig:
        return self._view(LoadConfig)

    @property
    def cache_config(self) -> CacheConfig:
        return self._view(CacheConfig)

    @property
    def storage_config(self) -> StorageConfig:
        return self._view(StorageConfig)

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return self._view(SchedulerConfig)

    @property
    def session_config(self) -> SessionConfig:
        return self._view(SessionConfig)

    @property
    def parallel_config(self) -> ParallelConfig:
        return self._view(ParallelConfig)

    @property
    def speculative_config(self) -> SpeculativeConfig:
        return self._view(SpeculativeConfig)

    @property
    def kv_transfer_config(self) -> KvTransferConfig:
        return self._view(KvTransferConfig)

    @property
    def observability_config(self) -> ObservabilityConfig:
        return self._view(ObservabilityConfig)

    def _view(self, layer_config: type[_LayerConfig]) -> _LayerConfig:
        return layer_config(**{name: getattr(self, name) for name in layer_config.__annotations__})


LIBRARY_ONLY = ("iter_stats_max_iterations", "request_stats_max_iterations")
"""Histories that only `Executor` can read. A served engine keeps none."""
