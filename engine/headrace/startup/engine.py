"""Builds an engine from a model and a configuration."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from tokenizers import Tokenizer

from headrace.adapters.slots import SlotCache
from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError, UnavailableError, first_line
from headrace.engine.core import EngineCore
from headrace.engine.preparation import Preparer
from headrace.engine.stats_recorder import StatsRecorder
from headrace.ipc.launch import Launch
from headrace.kv.cross_attention import CrossAttentionPool
from headrace.kv.manager import KvCacheManager
from headrace.kv.storage.opening import open_store
from headrace.models.checkpoint.pooling_head import load_head
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.loading import Model
from headrace.protocol.model_info import AdapterInfo, EncoderInfo, ModelInfo, VisionInfo
from headrace.runner.custom_processors import load_processors
from headrace.runner.model_loader import load_network
from headrace.runner.sizing import Capacity, plan_capacity
from headrace.runner.topology import Topology
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.startup.adapters import open_adapters
from headrace.startup.device import open_device, resolve_config
from headrace.startup.speculation import lookahead_sizes, make_drafting
from headrace.startup.tiers import build_tiers
from headrace.text.vocabulary import Vocabulary
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)


def start_engine(
    model: Model, config: ExecutorConfig, launch: Launch | None = None, on_loss: Callable[[str], object] = bool
) -> EngineCore:
    """`on_loss` is told, from any thread, why the ranks can no longer work together."""
    launch = launch or Launch()
    own = resolve_config(config, model, launch.position)
    with contextlib.ExitStack() as undoing:
        try:
            undoing.callback((partners := _partners(config, launch, on_loss)).close)
            undoing.callback((kernels := open_device(model, own)).close)
            with torch.cuda.device(kernels.device.index if kernels.device.type == "cuda" else -1):
                engine = assemble(model, own, kernels, partners)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"too little memory: {first_line(error)}") from None
        except UnavailableError as error:
            raise StartupError(str(error)) from None
        undoing.pop_all()
    return engine


def _partners(config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> Topology:
    """Imports ZeroMQ and torch.distributed only if there are any."""
    if config.num_ranks > 1:
        from headrace.parallel.leader import Sharded

        return Sharded(config, launch, on_loss)
    if config.expert_parallel:
        from headrace.parallel.experts import SharedExperts

        return SharedExperts(config.parallel_config, launch, on_loss)
    return Topology()


def assemble(model: Model, config: ExecutorConfig, kernels: Kernels, partners: Topology) -> EngineCore:
    device, on_gpu, spec = kernels.device, kernels.device.type == "cuda", model.spec
    processors, store = load_processors(config.logits_processors), open_store(config.storage_config)
    embedding_head = load_head(model.folder, model.pooling.head) if model.folder and model.pooling else ()
    shard = partners.join(model, kernels)
    attention = KvCacheSpec.of(spec, config.cache_config, kernels, config.speculative_config.drafts_trees, shard)
    loaded = load_network(model, config.load_config, kernels, shard, hashes=store is not None or config.transfers)
    adapters = open_adapters(config, kernels, loaded.sites, spec.names.prefixes, partners.bank(loaded))
    bank = adapters.bank if adapters else None
    drafting = make_drafting(model, config, kernels, start_engine)  # before the pool takes what memory is left
    capacity = plan_capacity(
        config.cache_config,
        config.scheduler_config,
        kernels,
        loaded.network,
        attention,
        config.speculative_config.drafts_trees,
        partners.memory_elsewhere(),
    )

    logger.info("warming up (the first start compiles the kernels)")
    parts = partners.device(capacity, config.load_config, kernels, loaded, adapters, attention, processors)
    assert parts.runner is not None
    logger.info(
        "%s, KV pool of %d tokens, length limit %d",
        str(kernels.dtype).removeprefix("torch."),
        capacity.num_blocks // len(attention.groups) * BLOCK_TOKENS,
        capacity.max_model_len,
    )

    storage = parts.open_storage(store, config.storage_config, loaded.source.digest()) if store is not None else None
    tiers = build_tiers(config.cache_config, spec, attention, capacity, device.type, storage)
    kv = KvCacheManager(tiers, capacity.layout, config.prefix_caching)
    slots = SlotCache(len(bank.slots.values), bank.load) if bank else None
    sources = CrossAttentionPool(capacity.num_source_blocks) if spec.encoder else None
    scheduler = Scheduler(
        kv,
        capacity.max_batch_size,
        capacity.max_num_tokens,
        Policy.of(config.scheduler_config),
        capacity.limits.extra_outputs,
        drafting,
        Attachments(slots, sources, capacity.limits.encoder_tokens),
        pp_size=shard.pp_size,
    )
    kv_connector = None
    if config.transfers:
        from headrace.transfer.connector import KvConnector  # imports ZeroMQ

        kv_connector = KvConnector(config.kv_transfer_config, kv, parts.entry_format(loaded.source.digest()))
        scheduler.residency.export_kv = kv_connector.export_kv
    gpu_memory = functools.partial(torch.cuda.memory_reserved, device) if on_gpu else int
    histories = config.iter_stats_max_iterations, config.request_stats_max_iterations
    recorder = StatsRecorder(
        scheduler, *histories, gpu_memory, parts.expert_load, kv_connector.figures if kv_connector else dict
    )
    vocabulary = Vocabulary(Tokenizer.from_str(model.tokenizer.serialized)) if model.tokenizer else None
    overlap = on_gpu if config.overlap is None else config.overlap
    info = _describe(model, config, capacity, loaded.vision, bank.info if bank else None, list(processors))
    preparer = Preparer(info, adapters, parts.tower, kv_connector, embedding_head)
    return EngineCore(info, scheduler, parts.runner, recorder, vocabulary, overlap, preparer, parts)


def _describe(
    model: Model,
    config: ExecutorConfig,
    capacity: Capacity,
    vision: VisionInfo | None,
    adapters: AdapterInfo | None,
    processors: list[str],
) -> ModelInfo:
    spec, mixture, encoder = model.spec, model.spec.moe, None
    longest = capacity.max_model_len - spec.causal
    longest = longest if config.chunked_prefill else min(longest, capacity.max_num_tokens)
    if spec.encoder and model.generation.script:
        encoder = EncoderInfo(model.generation.script, capacity.max_encoder_len, longest, spec.encoder.mel_bins)
    pooling = model.pooling
    if pooling is not None and not spec.generates and config.max_model_len is not None:
        pooling = replace(pooling, text=replace(pooling.text, max_length=None))  # The operator's limit comes first.
    return ModelInfo(
        vocab_size=model.spec.vocab_size,
        max_model_len=capacity.max_model_len,
        max_prompt_len=encoder.max_length if encoder and not encoder.mel_bins else longest,
        eos_token_ids=model.generation.eos_token_ids,
        samples_by_default=model.generation.samples_by_default,
        sampling_defaults=model.generation.sampling_defaults,
        generation_rules=model.generation.rules,
        tokenizer=model.tokenizer,
        hidden_size=model.spec.hidden_size,
        max_batch_size=capacity.max_batch_size,
        num_blocks=capacity.num_blocks,
        max_logits_bytes=config.max_logits_bytes,
        logits_processors=processors,
        max_draft_tokens=0 if config.speculation == "none" else config.max_draft_tokens,
        lookahead=lookahead_sizes(config.speculative_config) if config.speculation == "lookahead" else None,
        layout=capacity.layout,
        prefix_caching=config.prefix_caching,
        request_timeout=config.request_timeout,
        batching_type=config.batching_type,
        generates=spec.generates,
        pooling=pooling,
        encoder=encoder,
        vision=vision,
        adapters=adapters,
        routes_per_token=len(mixture.layers) * mixture.top_k if mixture else 0,
        metric_labels={name: list(values) for name, values in (config.metric_labels or {}).items()},
        exports_kv=config.transfer_port is not None,
        peers=list(config.peers),
    )
