"""Builds an engine from a model and a configuration."""

import functools
import logging
import os
from collections.abc import Collection

import torch
from tokenizers import Tokenizer

from headrace.config import ExecutorConfig
from headrace.core.engine import Engine
from headrace.core.processors import load_processors
from headrace.core.protocol import ModelInfo
from headrace.core.recorder import Recorder
from headrace.core.runner import Runner
from headrace.core.sizing import Capacity, drafts_trees, plan_capacity, require_memory, usable_memory
from headrace.core.tiering import build_tiers, kv_identity, open_storage
from headrace.errors import StartupError, first_line
from headrace.host import usable_cores
from headrace.kv.manager import KvManager
from headrace.models.attention import AttentionPlan
from headrace.models.decoder import Decoder
from headrace.models.families import DecoderSpec
from headrace.models.loading import Model
from headrace.models.weights import DigestedWeights
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.speculation.setup import lookahead_sizes, make_drafting
from headrace.storage.opening import open_store
from headrace.text.pieces import Pieces
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.forms import open_kernels
from headrace_kernels.interface import Kernels
from headrace_kernels.verify import Sizes, mismatches

logger = logging.getLogger(__name__)

_NEEDS = {"storage": "prefix_caching", "chunking_policy": "chunked_prefill"} | dict.fromkeys(
    ("storage_bytes", "storage_write_policy", "storage_prefetch_policy", "storage_timeout"), "storage"
)


def start_engine(model: Model, config: ExecutorConfig) -> Engine:
    _check_options(config)
    device = _choose_device(config)
    dtype = model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    form = _choose_form(config, device, dtype)
    if device.type == "cpu":
        for name in config.changed().keys() & {"gpu_memory_utilization", "free_gpu_memory_fraction"}:
            logger.warning("%s has no effect on a CPU; kv_cache_tokens sizes the pool there", name)
    kernels = open_kernels(form, device, dtype, config.threads or usable_cores(), config.deterministic)
    try:
        _check_precision(config, kernels)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if device.type == "cuda" and form == "cuda":
                check_kernels(kernels, model.spec, drafts_trees(config), {config.quantization, config.kv_cache_dtype})
            return assemble(model, config, kernels)
    except BaseException as error:
        kernels.close()
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise StartupError(f"too little memory: {first_line(error)}") from None
        raise


def sizes_of(spec: DecoderSpec) -> Sizes:
    return Sizes(spec.hidden, spec.query_heads, spec.kv_heads, spec.head_dim, spec.vocab_size)


def check_kernels(kernels: Kernels, spec: DecoderSpec, trees: bool = False, schemes: Collection[str] = ()) -> None:
    logger.info("checking the kernels against the reference")
    if found := mismatches(kernels, sizes_of(spec), trees, schemes):
        raise StartupError(f"refusing to serve, since kernels disagree with the reference: {'; '.join(found)}")


def assemble(model: Model, config: ExecutorConfig, kernels: Kernels) -> Engine:
    device, on_gpu, spec = kernels.device, kernels.device.type == "cuda", model.spec
    processors, store = load_processors(config.logits_processors), open_store(config)
    attention = AttentionPlan.of(spec, config, kernels, drafts_trees(config))
    itemsize = kernels.weight_dtype(model.dtype).itemsize if config.quantization == "none" else 1
    weight_bytes = spec.num_parameters * itemsize
    require_memory("the weights", weight_bytes, usable_memory(device, config), "choose a smaller model or dtype")
    logger.info("loading %s parameters onto %s", f"{spec.num_parameters / 1e6:,.0f}M", device)
    digested = DigestedWeights(model.weights)
    decoder = Decoder(spec, digested if store else model.weights, kernels, config.quantization)
    drafting = make_drafting(model, config, kernels, start_engine)  # before the pool takes what memory is left
    capacity = plan_capacity(config, kernels, decoder, attention)

    logger.info("warming up (the first start compiles the kernels)")
    has_tiers = bool(store or capacity.num_host_blocks)
    runner = Runner(kernels, decoder, capacity.limits, capacity.num_blocks, processors, attention, has_tiers)
    runner.warm_up()
    logger.info(
        "%s, KV pool of %d tokens, length limit %d",
        str(kernels.dtype).removeprefix("torch."),
        capacity.num_blocks // len(attention.groups) * BLOCK_TOKENS,
        capacity.max_model_len,
    )

    storage = None
    if store is not None:
        identity = kv_identity(digested.digest(), spec, attention, kernels, config.quantization)
        storage = open_storage(store, identity, attention, config, on_gpu)
    tiers = build_tiers(config, spec, attention, capacity, device.type, storage)
    kv = KvManager(tiers, capacity.layout, config.prefix_caching)
    scheduler = Scheduler(
        kv,
        capacity.max_batch_size,
        capacity.max_num_tokens,
        Policy.of(config),
        capacity.limits.extra_outputs,
        drafting,
    )
    gpu_memory = functools.partial(torch.cuda.memory_reserved, device) if on_gpu else int
    recorder = Recorder(scheduler, config.iter_stats_max_iterations, config.request_stats_max_iterations, gpu_memory)
    pieces = Pieces(Tokenizer.from_str(model.tokenizer.serialised)) if model.tokenizer else None
    overlap = on_gpu if config.overlap is None else config.overlap
    return Engine(_describe(model, config, capacity, list(processors)), scheduler, runner, recorder, pieces, overlap)


def _describe(model: Model, config: ExecutorConfig, capacity: Capacity, processors: list[str]) -> ModelInfo:
    longest_prompt = capacity.max_model_len - 1
    return ModelInfo(
        vocab_size=model.spec.vocab_size,
        max_model_len=capacity.max_model_len,
        max_prompt_len=longest_prompt if config.chunked_prefill else min(longest_prompt, capacity.max_num_tokens),
        eos_token_ids=model.eos_token_ids,
        samples_by_default=model.samples_by_default,
        sampling_defaults=model.sampling_defaults,
        tokenizer=model.tokenizer,
        hidden_size=model.spec.hidden,
        max_batch_size=capacity.max_batch_size,
        num_blocks=capacity.num_blocks,
        max_logits_bytes=config.max_logits_bytes,
        logits_processors=processors,
        max_draft_tokens=0 if config.speculation == "none" else config.max_draft_tokens,
        lookahead=lookahead_sizes(config) if config.speculation == "lookahead" else None,
        layout=capacity.layout,
        prefix_caching=config.prefix_caching,
        request_timeout=config.request_timeout,
        batching_type=config.batching_type,
    )


def _check_options(config: ExecutorConfig) -> None:
    for name in sorted(config.changed().keys() & _NEEDS.keys()):
        if not getattr(config, _NEEDS[name]):
            raise StartupError(f"{name} would have no effect without {_NEEDS[name]}")
    if config.preemption_mode == "swap" and not config.host_cache_bytes:
        raise StartupError("preemption_mode is swap, which needs host_cache_bytes")


def _check_precision(config: ExecutorConfig, kernels: Kernels) -> None:
    for name in ("quantization", "kv_cache_dtype"):
        if getattr(config, name) == "fp8" and not kernels.has_fp8:
            raise StartupError(f"{name} is fp8, which needs a GPU of compute capability 8.9 or above; use int8")


def _choose_device(config: ExecutorConfig) -> torch.device:
    wants_gpu = (
        torch.cuda.is_available() and config.kernels != "cpu" if config.device == "auto" else config.device != "cpu"
    )
    if not wants_gpu:
        return torch.device("cpu")
    index = int(config.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(
            f"device is {config.device}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(f"{torch.cuda.get_device_name(index)} is below compute capability 8.0; set device to cpu")
    return torch.device("cuda", index)


def _choose_form(config: ExecutorConfig, device: torch.device, dtype: torch.dtype) -> str:
    form = device.type if config.kernels == "auto" else config.kernels
    if form == "cpu" and device.type != "cpu":
        raise StartupError(f"kernels is cpu, but device is {config.device}")
    if config.deterministic and form == "reference":
        raise StartupError("the reference kernels cannot be deterministic; set kernels to auto")
    if config.deterministic and form == "cuda" and drafts_trees(config):
        raise StartupError(f"deterministic cannot go with {config.speculation} on a GPU; ngram and draft can")
    if form == "cuda" and device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise StartupError("kernels is cuda, which needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU")
        if dtype == torch.bfloat16:
            raise StartupError("the interpreter's bfloat16 products are wrong; set dtype to float32 or float16")
    return form
