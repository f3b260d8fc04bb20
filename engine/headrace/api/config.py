"""The options of an engine."""

from collections.abc import Mapping, Sequence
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
from headrace.api.media_options import MediaOptions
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
    ListOf,
    NamedPaths,
    Names,
    Number,
    OneOrList,
    Text,
    TokenCount,
)
from headrace.base.options import option
from headrace_kernels import BACKENDS, MAX_TREE_NODES

SECONDS = Number(0, 1e9, above_lowest=True)
MAX_REPLICAS = 1024
LORA_CACHE_BYTES = 2**30
_LayerConfig = TypeVar("_LayerConfig")


@dataclass(frozen=True, kw_only=True)
class ExecutorConfig(MediaOptions):
    """How an engine runs. Except for `LIBRARY_ONLY`, a field is also a flag and a model-config parameter."""

    device: str = option(
        "auto",
        Choice("auto", "cpu", "cuda", "cuda:N"),
        "The device that runs the model. auto takes a GPU if there is one.",
    )
    dtype: str = option(
        "auto",
        Choice("auto", "bfloat16", "float16", "float32", aliases={"half": "float16", "float": "float32"}),
        "The precision of the weights and the KV cache. auto keeps the checkpoint's. With float32, the activations "
        "are float32 too.",
    )
    quantization: str = option(
        "none",
        Choice("none", "int8", "int4", "fp8", *STORED_FORMATS, aliases={"modelopt_fp4": "modelopt"}),
        "int8 and fp8 round the weights to 8 bits as they load, and int4 to 4 bits. The other values convert "
        "nothing, and only require that the checkpoint is stored in that format.",
    )
    deterministic: bool = option(
        False,
        Flag(),
        "On a GPU, make a request's output independent of what it is batched with. On a CPU it always is.",
    )
    kernels: str = option("auto", Choice("auto", *BACKENDS), "The kernel backend. auto takes the one for the device.")
    revision: str | None = option(None, Text(), "The branch, tag or commit to load of a model on the Hugging Face Hub.")
    tokenizer: str | None = option(
        None, Text(), "The Hub name or folder to load the tokenizer from. By default, it is the model's."
    )
    chat_template: str | None = option(
        None, Text(), "A Jinja chat template, or a file that holds one. By default, the tokenizer's is used."
    )
    max_model_len: int | None = option(
        None,
        TokenCount(2),
        "The maximum number of tokens in a prompt and its output together. By default, it is the model's context "
        "length.",
    )
    gpu_memory_utilization: float = option(
        0.9, Number(0, 1, above_lowest=True), "The fraction of the GPU's memory that the engine may use."
    )
    free_gpu_memory_fraction: float | None = option(
        None,
        Number(0, 1, above_lowest=True),
        "The largest fraction that the KV cache may take of the GPU memory that is free after the weights have "
        "loaded. If it is set, kv_cache_tokens is only an upper limit.",
    )
    kv_cache_tokens: int | None = option(
        None,
        TokenCount(1),
        "The size of the KV cache in tokens, rounded up to blocks of 32. By default, it follows from the free memory.",
    )
    max_batch_size: int | None = option(
        None,
        Integer(1, 65536),
        "The maximum number of sequences that run at once. The default is 128 on a CPU and 256 on a GPU.",
    )
    max_num_tokens: int | None = option(
        None,
        TokenCount(1),
        "The maximum number of tokens that one step computes. The default is 512 on a CPU and 8192 on a GPU, or the "
        "context length without chunked_prefill.",
    )
    max_queue_size: int = option(
        4096,
        Integer(0),
        "The number of requests that may be open beyond max_batch_size. Each API key has an equal share.",
    )
    prefix_caching: bool = option(True, Flag(), "Reuse the KV cache of a prompt prefix that was computed before.")
    chunked_prefill: bool = option(
        True,
        Flag(),
        "Split the prefill of a long prompt over several steps. Without it, a prompt must fit in one step.",
    )
    overlap: bool | None = option(
        None,
        Flag(),
        "Schedule the next step while the current one runs. By default, it is on for a GPU and off for a CPU.",
    )
    threads: int | None = option(
        None,
        Integer(1, 1024),
        "The number of threads for the CPU kernels. By default, there is one for each core that the process may use.",
    )
    speculation: str = option(
        "auto",
        Choice("auto", "none", "ngram", "mtp", "eagle3", "lookahead", "medusa", "draft"),
        "The method that proposes draft tokens. With auto, it is draft_model or the checkpoint's MTP head, and ngram.",
    )
    draft_model: str | None = option(
        None, Text(), "The Hub name or folder of an EAGLE-3 head, of Medusa's heads, or of a draft model."
    )
    adaptive_drafts: bool = option(
        True,
        Flag(),
        "Verify only the draft tokens that pay, by measured acceptance and step times. Otherwise, verify all.",
    )
    eagle_choices: Sequence[Sequence[int]] = option(
        (),
        InJson(ListOf(ListOf(Integer(0), 16), 256)),
        "The tree that an EAGLE-3 or MTP head drafts, as paths through its guesses' ranks. By default, a CPU "
        "chooses the branches that pay, and a GPU drafts a chain.",
    )
    medusa_choices: Sequence[Sequence[int]] = option(
        (),
        InJson(ListOf(ListOf(Integer(0), 16), 256)),
        "The tree of Medusa's draft, as paths through the ranks of the heads' guesses.",
    )
    lookahead_window_size: int = option(
        2, Integer(1, 31), "The number of future positions that lookahead decoding guesses."
    )
    lookahead_ngram_size: int = option(3, Integer(2, 31), "The length of the n-grams that lookahead decoding collects.")
    lookahead_verification_set_size: int = option(
        3, Integer(1, 31), "The number of n-grams that lookahead decoding verifies in a step."
    )
    max_draft_tokens: int = option(
        11, Integer(1, MAX_TREE_NODES), "The maximum number of draft tokens for one sequence in one step."
    )
    logits_processors: str | None = option(
        None,
        Text(),
        "Custom logits processors that requests may name, as a comma-separated list of NAME=MODULE:OBJECT.",
    )
    max_logits_bytes: int = option(
        2**28,
        Bytes(0, 2**40),
        "The maximum size of the logits, hidden states and log-probs that one request may ask for.",
    )
    iter_stats_max_iterations: int = option(
        1000, Integer(0), "The number of steps that get_latest_iteration_stats keeps."
    )
    request_stats_max_iterations: int = option(
        100, Integer(0), "The number of steps that get_latest_request_stats keeps."
    )

    trust_remote_code: bool = option(False, Flag(), "Run the checkpoint's own Python files, which its auto_map names.")
    allow_pickle: bool = option(False, Flag(), "Load pickled weights and adapters if there are no safetensors files.")
    gpu_weights_percent: float = option(
        1.0,
        Number(0, 1),
        "The fraction of the layers' weight matrices that stays on the GPU. The rest is copied in from host memory "
        "at each step.",
    )
    cross_kv_cache_fraction: float = option(
        0.5,
        Number(0.01, 0.99),
        "The fraction of an encoder-decoder model's KV cache that is set aside for cross-attention.",
    )

    lora: Mapping[str, str] | None = option(
        None, NamedPaths(), "The LoRA adapters that requests may select with lora_name."
    )
    lora_folders: Sequence[str] = option(
        (), Names(), "Folders that hold further LoRA adapters. A request selects one of those by its absolute path."
    )
    max_loras: int | None = option(
        None,
        Integer(0, 1024),
        "The number of LoRA adapters that are on the device at once. The default is 8, but on a GPU it is 0 unless "
        "another LoRA option is set.",
    )
    max_lora_rank: int | None = option(
        None,
        Integer(1, 1024),
        "The highest rank that a LoRA adapter may have, which sets the size of each slot. The default is 64.",
    )
    max_lora_vocab_size: int | None = option(
        None,
        Integer(1, 2**24),
        "The most rows of an embedding or LM head that an adapter may replace. By default, it fits the adapters in "
        "lora. If none of those replaces one, it is the model's vocabulary on a CPU, and there is no room on a GPU.",
    )
    lora_cache_bytes: int | None = option(
        None, Bytes(1), "The host memory that caches LoRA adapters. The default is 1 GiB."
    )
    pinned_loras: Sequence[str] = option(
        (), Names(), "The adapters of `lora` that are never evicted from host memory or from the device."
    )

    capacity_policy: str = option(
        "max_utilization",
        Choice("max_utilization", "guaranteed_no_evict"),
        "max_utilization admits a request when its prompt fits in the KV cache, and preempts if the cache runs out. "
        "guaranteed_no_evict admits it only when its longest possible output fits too.",
    )
    chunking_policy: str = option(
        "first_come",
        Choice("first_come", "equal_progress"),
        "With first_come, prompts take a step's token budget in order of arrival. With equal_progress, they share it.",
    )
    batching_type: str = option(
        "inflight",
        Choice("inflight", "static"),
        "inflight is continuous batching. static starts a batch only when the previous one has finished.",
    )
    request_timeout: float | None = option(
        None, SECONDS, "The timeout in seconds for requests that set none. By default, there is no limit."
    )

    kv_cache_dtype: str = option(
        "auto",
        Choice("auto", "int8", "fp8"),
        "The precision of the KV cache. auto follows dtype. int8 and fp8 hold nearly twice as many tokens.",
    )
    host_cache_bytes: int = option(
        0, Bytes(), "The host memory for KV blocks that are evicted from the device. 0 turns the host cache off."
    )
    onboard_blocks: bool = option(
        True,
        Flag(),
        "Keep evicted KV blocks in the host cache for later prefix hits. Without it, the host cache only serves to "
        "swap preempted requests.",
    )
    preemption_mode: str = option(
        "auto",
        Choice("auto", "swap", "recompute"),
        "Whether a preempted request's KV cache is swapped to host memory or recomputed. auto swaps if that is "
        "cheaper.",
    )
    storage: str | None = option(
        None, Text(), "A folder, or the URL of a Valkey or Redis server, that keeps KV blocks across restarts."
    )
    storage_bytes: int = option(2**34, Bytes(2**20), "The maximum size of the KV blocks in `storage`.")
    storage_write_policy: str = option(
        "write_through",
        Choice("write_through", "selective", "write_back"),
        "write_through saves a KV block to `storage` when it is computed, selective when it is reused, and "
        "write_back when it leaves memory.",
    )
    storage_prefetch_policy: str = option(
        "timeout",
        Choice("best_effort", "wait", "timeout"),
        "How long a request waits for KV blocks from `storage`. best_effort starts at once, wait waits as long as "
        "blocks keep coming, and timeout waits for at most storage_timeout in all.",
    )
    storage_timeout: float = option(
        2.0, Number(0, 3600, above_lowest=True), "The number of seconds after which `storage` counts as too slow."
    )

    max_attention_window: int | Sequence[int] | None = option(
        None,
        OneOrList(Integer(2)),
        "The maximum number of tokens that a token attends to, attention sinks included. A list has a value for each "
        "layer, and repeats if it is too short. By default, the model decides.",
    )
    sink_token_length: int = option(
        0,
        Integer(0),
        "The number of tokens at the start of a sequence that stay in every attention window, as attention sinks.",
    )
    disable_sliding_window: bool = option(
        False,
        Flag(),
        "Limit the context length to the checkpoint's sliding window, so that the window never slides, as in vLLM.",
    )

    enable_control: bool = option(
        False, Flag(), "Serve the control model, which takes operations such as pause and load_adapter."
    )
    control_folders: Sequence[str] = option(
        (), Names(), "The folders in which control operations may name paths. Any other path is refused."
    )
    watchdog_timeout: float = option(
        120.0, Number(1, 1e9), "The number of seconds without progress after which the engine is killed."
    )
    drain_timeout: float = option(
        25.0,
        Number(0, 1e6),
        "The number of seconds that open requests get to finish when the server stops or the model unloads.",
    )
    max_request_bytes: int = option(
        2**26,
        Bytes(1024),
        "The size of the largest request that is accepted, with its parameters. Control requests are exempt.",
    )
    log_requests: bool = option(False, Flag(), "Log a line for each request when it finishes.")
    log_prompts: bool = option(False, Flag(), "Add the start of the prompt to the lines of log_requests.")
    request_dump_folder: str | None = option(
        None, Text(), "A folder to which each request is written when it finishes, with its input and output token ids."
    )
    crash_dump_folder: str | None = option(
        None, Text(), "A folder to which the open requests are written when a step fails."
    )
    otlp_endpoint: str | None = option(
        None,
        Text(),
        "The URL of the OpenTelemetry collector that takes spans over HTTP. By default, it comes from the OTEL_* "
        "environment variables.",
    )
    metric_labels: Mapping[str, Sequence[str]] | None = option(
        None,
        LabelValues(),
        "The custom metric labels that requests may set with `labels`, each with its allowed values.",
    )

    max_sessions: int = option(
        1024, Integer(0), "The number of sessions that may be open at once. Each API key has an equal share."
    )
    max_session_tokens: int | None = option(
        None,
        Integer(1),
        "The number of tokens that a session may hold in all its branches. The default is twice max_model_len.",
    )
    session_timeout: float = option(
        1800.0, SECONDS, "The number of seconds after its last request at which a session closes."
    )

    tensor_parallel: int = option(
        1, Integer(1, 1024), "The number of tensor-parallel ranks, which split each layer and its experts."
    )
    pipeline_parallel: int = option(
        1, Integer(1, 1024), "The number of pipeline stages, which each run some of the layers."
    )
    data_parallel: int = option(
        1,
        Integer(1, MAX_REPLICAS),
        "The number of replicas of the engine. Each has its own tensor-parallel and pipeline ranks.",
    )
    expert_parallel: bool = option(
        False, Flag(), "Split the experts of a MoE model over the data-parallel replicas, which then step together."
    )
    routing: str | None = option(
        None,
        Choice("prefix", "round_robin"),
        "How a request is assigned to a replica. The default is prefix, which prefers a replica that has the prompt "
        "cached. If it is set, even an engine with one replica can be scaled.",
    )
    workers: str = option(
        "local", Choice("local", "ray"), "Whether ranks and replicas start on this machine or on a running Ray cluster."
    )
    device_ids: Sequence[int] = option(
        (),
        Distinct(Integer(0)),
        "The GPU of each rank, listed replica by replica. By default, GPUs are counted up from `device`.",
    )
    participant_ids: Sequence[int] = option(
        (),
        Distinct(Integer(0)),
        "Under torchrun or mpirun, the ranks that form the engine. The first of them serves the requests.",
    )

    prefill_replicas: int = option(
        0,
        Integer(0, MAX_REPLICAS),
        "The number of additional replicas that only run prefill, and transfer the KV cache to the others.",
    )
    transfer_port: int | None = option(
        None,
        Integer(1, 64511),
        "The port from which peers fetch the KV blocks of prompts. Each further replica takes the next port.",
    )
    cluster_address: str = option(
        "127.0.0.1", Address(), "The address on which transfer_port listens, and by which peers reach this engine."
    )
    peers: Sequence[str] = option(
        (), Distinct(Address(has_port=True)), "The engines from which a request may have KV blocks fetched."
    )
    transfer_bytes: int = option(
        2**32, Bytes(1), "The host memory for outgoing KV transfers. Incoming ones may take as much again."
    )
    transfer_timeout: float = option(
        10.0, SECONDS, "The number of seconds after which a KV transfer from a silent peer is given up."
    )
    transfer_expiry: float = option(
        60.0, SECONDS, "The number of seconds for which exported KV blocks wait to be fetched."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_device_ids()
        if len(self.participant_ids) not in (0, self.num_ranks):
            raise StartupError(
                f"participant_ids has {len(self.participant_ids)} ranks, but the engine has {self.num_ranks}"
            )
        is_only_data_parallel = self.data_parallel > 1 and self.num_ranks == 1 and not self.prefill_replicas
        if self.expert_parallel and not is_only_data_parallel:
            raise StartupError(
                "expert_parallel needs data_parallel alone; tensor_parallel splits the experts by itself"
            )

    def _check_device_ids(self) -> None:
        if self.device_ids:
            num_gpus = len(self.device_ids)
            world_size = self.num_ranks * self.num_replicas
            # Behind a router, spare GPUs are for the replicas that `scale` may add.
            if num_gpus < world_size or (num_gpus > world_size and not self.is_routed):
                raise StartupError(
                    f"device_ids has {num_gpus} GPUs, but there are {world_size} ranks in all; see tensor_parallel"
                )
            if self.device not in ("auto", "cuda") or self.kernels == "cpu":
                raise StartupError("device_ids names GPUs, so device must be auto or cuda, and kernels not cpu")
        if self.workers == "ray" and (self.device_ids or ":" in self.device):
            raise StartupError("Ray chooses the GPUs, so device_ids and a numbered device cannot go with it")

    @property
    def num_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def num_replicas(self) -> int:
        return self.data_parallel + self.prefill_replicas

    @property
    def uses_kv_transfer(self) -> bool:
        return bool(self.prefill_replicas or self.transfer_port or self.peers)

    @property
    def is_routed(self) -> bool:
        return self.num_replicas > 1 or self.routing is not None or self.workers == "ray"

    @property
    def local_processes(self) -> int:
        """The number of ranks that share this machine's cores and memory."""
        return self.num_ranks * self.num_replicas if self.workers == "local" else 1

    @property
    def hashes_checkpoint(self) -> bool:
        """Whether the checkpoint's files are hashed, so that a later reload can tell if they have changed."""
        return self.num_ranks == 1 or self.enable_control

    @property
    def load_config(self) -> LoadConfig:
        return self._view(LoadConfig)

    @property
    def media_config(self) -> MediaOptions:
        return self._view(MediaOptions)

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
"""These options size histories that only `Executor` can read. A served engine keeps none."""
