"""Builds an engine from a model and a configuration."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection

import torch
from tokenizers import Tokenizer

from headrace.adapters.setup import count_slots, open_adapters
from headrace.adapters.slots import SlotCache
from headrace.config import STORED_FORMATS, ExecutorConfig
from headrace.core.checks import check_options, check_precision
from headrace.core.device import Device
from headrace.core.engine import Engine
from headrace.core.networks import keeps_fp8, load_network
from headrace.core.preparing import Preparer
from headrace.core.processors import load_processors
from headrace.core.protocol import AdapterInfo, EncoderInfo, ModelInfo, VisionInfo
from headrace.core.recorder import Recorder
from headrace.core.sizing import Capacity, drafts_trees, plan_capacity
from headrace.core.tiering import build_tiers
from headrace.errors import StartupError, first_line
from headrace.host import usable_cores
from headrace.kv.manager import KvManager
from headrace.kv.sources import SourcePool
from headrace.models.attention import AttentionPlan
from headrace.models.loading import Model
from headrace.models.spec import DecoderSpec
from headrace.scheduling.attachments import Attachments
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


def start_engine(model: Model, config: ExecutorConfig) -> Engine:
    if config.quantization in STORED_FORMATS:
        config = dataclasses.replace(config, quantization="none")
    check_options(config, model)
    if not model.spec.causal:  # each token attends to all of its input
        config = dataclasses.replace(config, chunked_prefill=False, prefix_caching=False, host_cache_bytes=0)
    device = _choose_device(config)
    dtype = model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    form = _choose_form(config, device, dtype)
    if device.type == "cpu":
        for name in config.changed().keys() & {"gpu_memory_utilization", "free_gpu_memory_fraction"}:
            logger.warning("%s has no effect on a CPU; kv_cache_tokens sizes the pool there", name)
    if form == "cpu" and config.gpu_weights_percent < 1:
        logger.warning("gpu_weights_percent has no effect on a CPU, where all weights are in host memory")
    kernels = open_kernels(form, device, dtype, config.threads or usable_cores(), config.deterministic)
    try:
        check_precision(config, kernels)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if device.type == "cuda" and form == "cuda":
                schemes = {config.quantization, config.kv_cache_dtype, "fp8" * keeps_fp8(model, config, kernels)}
                check_kernels(kernels, model.spec, drafts_trees(config), schemes, count_slots(config, kernels) > 0)
            return assemble(model, config, kernels)
    except BaseException as error:
        kernels.close()
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise StartupError(f"too little memory: {first_line(error)}") from None
        raise


def sizes_of(spec: DecoderSpec) -> Sizes:
    return Sizes(spec.hidden, spec.query_heads, spec.kv_heads, spec.head_dim, spec.vocab_size)


def check_kernels(
    kernels: Kernels, spec: DecoderSpec, trees: bool = False, schemes: Collection[str] = (), adapters: bool = False
) -> None:
    logger.info("checking the kernels against the reference")
    uses = {
        "adapters": adapters,
        "experts": spec.mixture,
        "cap": spec.attention_cap or spec.logit_cap or spec.num_labels,
        "biases": spec.relative_buckets,
        "all": spec.encoder or not spec.causal,
        **dict.fromkeys(("pooling", "types"), not spec.causal),
    }
    if found := mismatches(kernels, sizes_of(spec), trees, schemes, [word for word, used in uses.items() if not used]):
        raise StartupError(f"refusing to serve, since kernels disagree with the reference: {'; '.join(found)}")


def assemble(model: Model, config: ExecutorConfig, kernels: Kernels) -> Engine:
    device, on_gpu, spec = kernels.device, kernels.device.type == "cuda", model.spec
    processors, store = load_processors(config.logits_processors), open_store(config)
    attention = AttentionPlan.of(spec, config, kernels, drafts_trees(config))
    loaded = load_network(model, config, kernels)
    adapters = open_adapters(config, kernels, loaded.sites, spec.names.prefixes)
    bank = adapters.bank if adapters else None
    drafting = make_drafting(model, config, kernels, start_engine)  # before the pool takes what memory is left
    capacity = plan_capacity(config, kernels, loaded.network, attention)

    logger.info("warming up (the first start compiles the kernels)")
    parts = Device(config, kernels, loaded, adapters, attention, capacity, processors)
    assert parts.runner is not None
    logger.info(
        "%s, KV pool of %d tokens, length limit %d",
        str(kernels.dtype).removeprefix("torch."),
        capacity.num_blocks // len(attention.groups) * BLOCK_TOKENS,
        capacity.max_model_len,
    )

    storage = parts.open_storage(store, loaded.source.digest()) if store is not None else None
    tiers = build_tiers(config, spec, attention, capacity, device.type, storage)
    kv = KvManager(tiers, capacity.layout, config.prefix_caching)
    slots = SlotCache(len(bank.slots.values), bank.load) if bank else None
    sources = SourcePool(capacity.num_source_blocks) if spec.encoder else None
    scheduler = Scheduler(
        kv,
        capacity.max_batch_size,
        capacity.max_num_tokens,
        Policy.of(config),
        capacity.limits.extra_outputs,
        drafting,
        Attachments(slots, sources, capacity.limits.source_tokens),
    )
    gpu_memory = functools.partial(torch.cuda.memory_reserved, device) if on_gpu else int
    histories = config.iter_stats_max_iterations, config.request_stats_max_iterations
    recorder = Recorder(scheduler, *histories, gpu_memory, parts.expert_load)
    pieces = Pieces(Tokenizer.from_str(model.tokenizer.serialised)) if model.tokenizer else None
    overlap = on_gpu if config.overlap is None else config.overlap
    info = _describe(model, config, capacity, loaded.vision, bank.info if bank else None, list(processors))
    return Engine(
        info, scheduler, parts.runner, recorder, pieces, overlap, Preparer(info, adapters, parts.tower), parts
    )


def _describe(
    model: Model,
    config: ExecutorConfig,
    capacity: Capacity,
    vision: VisionInfo | None,
    adapters: AdapterInfo | None,
    processors: list[str],
) -> ModelInfo:
    spec, mixture, encoder = model.spec, model.spec.mixture, None
    longest = capacity.max_model_len - spec.causal
    longest = longest if config.chunked_prefill else min(longest, capacity.max_num_tokens)
    if spec.encoder and model.script:
        encoder = EncoderInfo(model.script, capacity.source_length, longest, spec.encoder.mel_bins)
    return ModelInfo(
        vocab_size=model.spec.vocab_size,
        max_model_len=capacity.max_model_len,
        max_prompt_len=encoder.max_length if encoder and not encoder.mel_bins else longest,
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
        generates=spec.generates,
        pooling=model.pooling,
        encoder=encoder,
        vision=vision,
        adapters=adapters,
        routes_per_token=len(mixture.layers) * mixture.choices if mixture else 0,
        metric_labels={name: list(values) for name, values in (config.metric_labels or {}).items()},
    )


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
