"""Builds the proposers for speculative decoding that a configuration asks for."""

import dataclasses
from collections.abc import Callable, Sequence

from headrace.api.config import LIBRARY_ONLY, ExecutorConfig
from headrace.api.layer_configs import SpeculativeConfig
from headrace.base.errors import StartupError
from headrace.engine.core import EngineCore
from headrace.models.heads.medusa import MedusaHeads
from headrace.models.loading import Model, open_model
from headrace.protocol.model_info import LookaheadConfig
from headrace.runner.sizing import Capacity
from headrace.runner.worker import Worker, WorkerSetup
from headrace.scheduling.step import StepRunner
from headrace.speculation.chains import ChainDrafter
from headrace.speculation.costs import StepCosts
from headrace.speculation.draft_model import DraftModelProposer
from headrace.speculation.drafting import Drafting
from headrace.speculation.grammar import GrammarProposer
from headrace.speculation.heads import LayerHeadProposer, MedusaProposer
from headrace.speculation.lookahead import LookaheadProposer
from headrace.speculation.model_proposer import chain
from headrace.speculation.ngram import NgramProposer
from headrace.speculation.proposer import Proposer
from headrace.startup.heads import required_draft_model

_FREE_TOKENS = {"cpu": 8, "cuda": 200}
"""A step's fixed time is about that of so many tokens. It is only the first estimate, and the GPU's is a guess."""
_DRAFT_POOL_TOKENS = 16384
"""The size of a draft model's KV pool, which also limits its context."""
_MEDUSA_CHOICES = [[0], [0, 0], [1], [0, 1], [0, 0, 0], [2], [1, 0], [0, 2], [0, 0, 1], [3], [0, 1, 0]]

StartEngine = Callable[[Model, ExecutorConfig], EngineCore]


def start_draft_model(config: ExecutorConfig, start_engine: StartEngine) -> DraftModelProposer | None:
    """A draft model runs in a small engine of its own, which `start_engine` builds."""
    if config.speculation != "draft":
        return None
    engine = _start_draft_engine(required_draft_model(config), config, start_engine)
    scheduler = engine.scheduler
    return DraftModelProposer(
        engine.runner,
        scheduler.kv,
        engine.model,
        scheduler.max_num_tokens,
        config.max_draft_tokens,
        config.device == "cpu",
    )


def make_drafting(
    config: ExecutorConfig,
    setup: WorkerSetup,
    worker: Worker,
    capacity: Capacity,
    draft_model: DraftModelProposer | None,
    adds_lookup: bool,
    overlap: bool,
) -> Drafting:
    """With `adds_lookup`, prompt lookup drafts beside the method's own proposer."""
    if config.speculation == "none":
        return Drafting()
    proposers: list[Proposer] = [GrammarProposer()]
    if adds_lookup or config.speculation == "ngram":
        proposers.append(NgramProposer())
    if config.speculation == "lookahead":
        proposers.append(LookaheadProposer(lookahead_sizes(config.speculative_config)))
    if draft_model is not None:
        proposers.append(draft_model)
    head = None if setup.head is None else _head_proposer(config, setup, worker, capacity, overlap)
    if isinstance(head, Proposer):
        proposers.append(head)
    spec = setup.loaded.network.spec
    costs = StepCosts(_FREE_TOKENS[setup.kernels.device.type], spec.has_state) if config.adaptive_drafts else None
    chains = head if isinstance(head, ChainDrafter) else None
    return Drafting(proposers, config.max_draft_tokens, spec.vocab_size, costs, chains=chains)


def lookahead_sizes(config: SpeculativeConfig) -> LookaheadConfig:
    sizes = LookaheadConfig(
        config.lookahead_window_size, config.lookahead_ngram_size, config.lookahead_verification_set_size
    )
    if sizes.num_tokens > config.max_draft_tokens:
        raise StartupError(f"the lookahead sizes make {sizes.num_tokens} tokens, above max_draft_tokens")
    return sizes


def _head_proposer(
    config: ExecutorConfig, setup: WorkerSetup, worker: Worker, capacity: Capacity, overlap: bool
) -> Proposer | ChainDrafter:
    def get_runner() -> StepRunner:
        assert worker.runner is not None
        return worker.runner

    max_outputs = min(capacity.limits.outputs, capacity.limits.tokens)
    waits_are_free = setup.kernels.device.type == "cpu" and not overlap
    if isinstance(setup.head, MedusaHeads):
        return MedusaProposer(get_runner, _medusa_choices(config, len(setup.head)), max_outputs, waits_are_free)
    choices = [choice for choice in config.eagle_choices if choice] or chain(config.max_draft_tokens)
    if not waits_are_free and not any(map(any, choices)):
        return ChainDrafter(get_runner, max(map(len, choices)))
    return LayerHeadProposer(get_runner, choices, max_outputs, waits_are_free)


def _medusa_choices(config: ExecutorConfig, num_heads: int) -> Sequence[Sequence[int]]:
    choices = [choice for choice in config.medusa_choices if choice]
    if (depth := max(map(len, choices), default=0)) > num_heads:
        raise StartupError(f"medusa_choices is {depth} deep, but {config.draft_model} has {num_heads} heads")
    return choices or [choice for choice in _MEDUSA_CHOICES if len(choice) <= num_heads]


def _start_draft_engine(checkpoint: str, target_config: ExecutorConfig, start_engine: StartEngine) -> EngineCore:
    config = ExecutorConfig.from_mapping(
        {
            "device": target_config.device,
            "dtype": target_config.dtype,
            "quantization": target_config.quantization,
            "kernels": target_config.kernels,
            "threads": target_config.threads,
            "max_batch_size": target_config.max_batch_size,
            "max_num_tokens": target_config.max_num_tokens,
            "trust_remote_code": target_config.trust_remote_code,
            "allow_pickle": target_config.allow_pickle,
            "prefix_caching": False,
            "max_loras": 0,
            "speculation": "none",
            **dict.fromkeys(LIBRARY_ONLY, 0),
        }
    )
    model = open_model(checkpoint, config.load_config)
    if model.spec.encoder or not model.spec.generates:
        raise StartupError(f"draft_model must be a causal language model, which {checkpoint} is not")
    if model.spec.has_state:
        raise StartupError(f"draft_model cannot have recurrent layers, which {checkpoint} has")
    max_model_len = min(model.spec.default_length or model.spec.max_positions, _DRAFT_POOL_TOKENS)
    config = dataclasses.replace(config, max_model_len=max_model_len, kv_cache_tokens=_DRAFT_POOL_TOKENS)
    return start_engine(model, config)
