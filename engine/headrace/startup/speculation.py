"""Builds the proposer for speculative decoding that a configuration asks for."""

import dataclasses
from collections.abc import Callable

from headrace.api.config import LIBRARY_ONLY, ExecutorConfig
from headrace.api.layer_configs import SpeculativeConfig
from headrace.base.errors import StartupError
from headrace.engine.core import EngineCore
from headrace.models.checkpoint.files import find_heads
from headrace.models.loading import Model, open_model
from headrace.protocol.model_info import LookaheadConfig
from headrace.speculation.draft_model import DraftModelProposer
from headrace.speculation.drafting import Drafting
from headrace.speculation.lookahead import LookaheadProposer
from headrace.speculation.medusa import MedusaProposer
from headrace.speculation.ngram import NgramProposer
from headrace.speculation.proposer import Proposer
from headrace_kernels.interface import Kernels

_FREE_TOKENS = {"cpu": 12, "cuda": 64}
"""Up to about this many tokens, memory sets a step's pace, so drafts cost little. The GPU's figure is a guess."""
_DRAFT_POOL_TOKENS = 16384
"""The size of a draft model's KV pool, which also limits its context."""

_METHODS_BY_OPTION = {
    "draft_model": ("draft", "medusa"),
    "medusa_choices": ("medusa",),
    "lookahead_window_size": ("lookahead",),
    "lookahead_ngram_size": ("lookahead",),
    "lookahead_verification_set_size": ("lookahead",),
}
"""For an option, this has the values of `speculation` to which it applies."""

StartEngine = Callable[[Model, ExecutorConfig], EngineCore]


def make_drafting(model: Model, config: ExecutorConfig, kernels: Kernels, start_engine: StartEngine) -> Drafting:
    """A draft model runs in a small engine of its own, which `start_engine` builds."""
    for name in sorted(config.changed().keys() & _METHODS_BY_OPTION.keys()):
        methods = _METHODS_BY_OPTION[name]
        if config.speculation not in methods:
            raise StartupError(f"{name} applies only if speculation is {' or '.join(methods)}")
    if config.speculation == "none":
        return Drafting()
    proposer = _make_proposer(model, config, kernels, start_engine)
    free_tokens = config.max_draft_tokens + 1
    if proposer.is_cheap:
        free_tokens = max(free_tokens, _FREE_TOKENS[kernels.device.type])
    return Drafting(proposer, config.max_draft_tokens, free_tokens)


def lookahead_sizes(config: SpeculativeConfig) -> LookaheadConfig:
    return LookaheadConfig(
        config.lookahead_window_size, config.lookahead_ngram_size, config.lookahead_verification_set_size
    )


def _make_proposer(model: Model, config: ExecutorConfig, kernels: Kernels, start_engine: StartEngine) -> Proposer:
    if config.speculation == "ngram":
        return NgramProposer()
    if config.speculation == "lookahead":
        sizes = lookahead_sizes(config.speculative_config)
        if sizes.num_tokens > config.max_draft_tokens:
            raise StartupError(f"the lookahead sizes make {sizes.num_tokens} tokens, above max_draft_tokens")
        return LookaheadProposer(sizes)
    if not config.draft_model:
        raise StartupError(f"speculation is {config.speculation}, which needs draft_model")
    if config.speculation == "medusa":
        heads = find_heads(config.draft_model)
        return MedusaProposer(heads, config.medusa_choices, model.spec, kernels.device, kernels.dtype)
    engine = _start_draft_engine(config.draft_model, config, start_engine)
    scheduler = engine.scheduler
    return DraftModelProposer(
        engine.runner, scheduler.kv, engine.model, scheduler.max_num_tokens, model.spec.vocab_size
    )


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
