"""Builds an engine from a model and a configuration."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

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
from headrace.kv.storage.tier import Store
from headrace.models.checkpoint.pooling_head import load_head
from headrace.models.layers.kv_cache_spec import KvCacheSpec
from headrace.models.loading import Model
from headrace.runner.custom_processors import CustomProcessor, load_processors
from headrace.runner.model_loader import load_network
from headrace.runner.sizing import Capacity, plan_capacity
from headrace.runner.topology import Topology
from headrace.runner.worker import Worker, WorkerSetup, cuda_index
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.speculation.drafting import Drafting
from headrace.startup.adapters import open_adapters, with_lora_vocab_size
from headrace.startup.device import open_device, resolve_config
from headrace.startup.heads import load_layer_head, load_medusa, with_default_tree, with_method
from headrace.startup.model_info import describe_model
from headrace.startup.pinning import cores_to_pin, on_nodes_of
from headrace.startup.speculation import make_drafting, start_draft_model
from headrace.startup.tiers import build_tiers
from headrace.text.vocabulary import Vocabulary
from headrace_kernels import BLOCK_TOKENS
from headrace_kernels.interface import Kernels

if TYPE_CHECKING:
    from headrace.transfer.connector import KvConnector

logger = logging.getLogger(__name__)


def start_engine(
    model: Model,
    config: ExecutorConfig,
    launch: Launch | None = None,
    on_loss: Callable[[str], object] = lambda reason: None,
) -> EngineCore:
    """Returns an engine that is warmed up. If its ranks fall out of step, any thread may tell `on_loss` why."""
    launch = launch or Launch()
    config = with_lora_vocab_size(config, model.spec)
    is_auto = config.speculation == "auto"
    settled = with_method(config, model)
    try:
        return _start(model, settled, launch, on_loss, is_auto=is_auto)
    except StartupError as error:
        # Ranks that were started from outside cannot be started again.
        may_retry = is_auto and not config.eagle_choices and not launch.port
        if not (may_retry and settled.speculation == "mtp" and model.reopen):
            raise
        logger.warning("starting again without the checkpoint's MTP head, since with it: %s", error)
    gc.collect()
    model = dataclasses.replace(model, weights=model.reopen())
    return _start(model, with_method(config, model, may_use_mtp=False), launch, on_loss, is_auto=True)


def _start(
    model: Model, config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object], is_auto: bool
) -> EngineCore:
    resolved = with_default_tree(resolve_config(config, model, launch.gpu_index), model.spec)
    with contextlib.ExitStack() as on_failure:
        try:
            topology = _open_topology(config, launch, on_loss)
            on_failure.callback(topology.close)
            cores = cores_to_pin(resolved, launch.gpu_index)
            kernels = open_device(model, resolved, cores)
            on_failure.callback(kernels.close)
            with torch.cuda.device(cuda_index(kernels.device)), on_nodes_of(cores):
                engine = build_engine(model, resolved, kernels, topology, is_auto)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise StartupError(f"too little memory: {first_line(error)}") from None
        except UnavailableError as error:
            raise StartupError(str(error)) from None
        on_failure.pop_all()
    return engine


def build_engine(
    model: Model, config: ExecutorConfig, kernels: Kernels, topology: Topology, is_auto: bool = False
) -> EngineCore:
    """Builds an engine on a device that is open. `config` is a result of `with_method` and `resolve_config`.

    `is_auto` says that the operator has left the method of speculation open.
    """
    # These come first, so that a mistake in them shows before the weights are loaded.
    processors = load_processors(config.logits_processors)
    store = open_store(config.storage_config)
    embedding_head = load_head(model.folder, model.pooling.head) if model.folder and model.pooling else ()

    setup = _load_model(
        model, config, kernels, topology, processors, with_digest=store is not None or config.uses_kv_transfer
    )
    # A draft model must be loaded before the KV pool takes the memory that is left.
    draft_model = start_draft_model(config, start_engine)
    worker, capacity = _build_worker(config, setup, topology)
    assert worker.runner is not None
    overlap = kernels.device.type == "cuda" if config.overlap is None else config.overlap
    drafting = make_drafting(config, setup, worker, capacity, draft_model, is_auto, overlap)

    kv = _build_kv_cache(config, setup, worker, capacity, store)
    scheduler = _build_scheduler(config, setup, capacity, kv, drafting)
    kv_connector = _open_kv_connector(config, worker, scheduler) if config.uses_kv_transfer else None
    recorder = _build_stats_recorder(config, worker, scheduler, kv_connector)
    vocabulary = Vocabulary(Tokenizer.from_str(model.tokenizer.serialized)) if model.tokenizer else None
    info = dataclasses.replace(describe_model(model, config, setup, capacity), speculates_by_default=is_auto)
    preparer = Preparer(info, setup.adapters, worker.tower, kv_connector, embedding_head)
    return EngineCore(info, scheduler, worker.runner, recorder, vocabulary, overlap, preparer, worker)


def _open_topology(config: ExecutorConfig, launch: Launch, on_loss: Callable[[str], object]) -> Topology:
    """ZeroMQ and torch.distributed are imported only if there are other ranks."""
    if config.num_ranks > 1:
        from headrace.parallel.leader import ShardedTopology

        return ShardedTopology(config, launch, on_loss)
    if config.expert_parallel:
        from headrace.parallel.experts import ExpertParallelTopology

        return ExpertParallelTopology(config.parallel_config, launch, on_loss)
    return Topology()


def _load_model(
    model: Model,
    config: ExecutorConfig,
    kernels: Kernels,
    topology: Topology,
    processors: dict[str, CustomProcessor],
    with_digest: bool,
) -> WorkerSetup:
    """Joins the other ranks, and loads this rank's weights and LoRA adapters."""
    shard = topology.join(model, kernels)
    kv_spec = KvCacheSpec.of(model.spec, config.cache_config, kernels, config.speculative_config.drafts_trees, shard)
    layer_head = load_layer_head(model, config, kernels, shard, with_digest)
    if layer_head is not None:
        kv_spec = kv_spec.with_head(layer_head.layer_spec, kernels)
    head = layer_head or load_medusa(model, config, kernels)
    loaded = load_network(model, config.load_config, kernels, shard, with_digest)
    make_bank = topology.bank_factory(loaded)
    adapters = open_adapters(config, kernels, loaded, make_bank)
    return WorkerSetup(config.load_config, kernels, loaded, adapters, kv_spec, processors, head)


def _build_worker(config: ExecutorConfig, setup: WorkerSetup, topology: Topology) -> tuple[Worker, Capacity]:
    """Sizes and allocates the KV pool, and warms the model runner up."""
    capacity = plan_capacity(
        config.cache_config,
        config.scheduler_config,
        setup.kernels,
        setup.loaded.network,
        setup.kv_spec,
        config.speculative_config.drafts_trees,
        topology.min_follower_memory(),
        has_peers=config.num_ranks > 1 or config.expert_parallel,
        head=setup.head,
    )
    logger.info("warming up (the first start compiles the kernels)")
    worker = topology.make_worker(setup, capacity)
    logger.info(
        "%s, KV pool of %d tokens, length limit %d",
        str(setup.kernels.dtype).removeprefix("torch."),
        capacity.num_blocks // len(setup.kv_spec.groups) * BLOCK_TOKENS,
        capacity.max_model_len,
    )
    return worker, capacity


def _build_kv_cache(
    config: ExecutorConfig, setup: WorkerSetup, worker: Worker, capacity: Capacity, store: Store | None
) -> KvCacheManager:
    storage = None
    if store is not None:
        storage = worker.open_storage(store, config.storage_config, worker.source.digest())
    spec = worker.source.model.spec
    tiers = build_tiers(config.cache_config, spec, setup.kv_spec, capacity, setup.kernels.device.type, storage)
    return KvCacheManager(tiers, capacity.layout, config.prefix_caching)


def _build_scheduler(
    config: ExecutorConfig, setup: WorkerSetup, capacity: Capacity, kv: KvCacheManager, drafting: Drafting
) -> Scheduler:
    adapter_slots = None
    if setup.adapters:
        bank = setup.adapters.bank
        adapter_slots = SlotCache(len(bank.slots.values), bank.load)
    cross_pool = CrossAttentionPool(capacity.num_cross_blocks) if setup.loaded.network.spec.encoder else None
    return Scheduler(
        kv,
        capacity.max_batch_size,
        capacity.max_num_tokens,
        Policy.of(config.scheduler_config),
        capacity.limits.extra_outputs,
        drafting,
        Attachments(adapter_slots, cross_pool, capacity.limits.encoder_tokens),
        pp_size=setup.loaded.shard.pp_size,
    )


def _open_kv_connector(config: ExecutorConfig, worker: Worker, scheduler: Scheduler) -> "KvConnector":
    """Also has the scheduler export finished prompts through the connector."""
    from headrace.transfer.connector import KvConnector  # This imports ZeroMQ.

    kv_connector = KvConnector(config.kv_transfer_config, scheduler.kv, worker.entry_format(worker.source.digest()))
    scheduler.residency.export_kv = kv_connector.export_kv
    return kv_connector


def _build_stats_recorder(
    config: ExecutorConfig, worker: Worker, scheduler: Scheduler, kv_connector: "KvConnector | None"
) -> StatsRecorder:
    device = worker.kernels.device

    def gpu_memory() -> int:
        return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0

    def transfer_stats() -> dict[str, float]:
        return kv_connector.stats() if kv_connector else {}

    return StatsRecorder(
        scheduler,
        config.iter_stats_max_iterations,
        config.request_stats_max_iterations,
        gpu_memory,
        worker.expert_load,
        transfer_stats,
    )
