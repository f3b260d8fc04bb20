"""Builds the drafting that a configuration asks for."""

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

# Up to about this many tokens, memory sets a step's pace, so drafts cost little. The GPU's figure is a guess.
_FREE_TOKENS = {"cpu": 12, "cuda": 64}
_DRAFT_MODELS_TOKENS = 16384
_TRUST = ("trust_remote_code", "allow_pickle")
_APPLIES_TO = {"draft_model": ("draft", "medusa"), "medusa_choices": ("medusa",)} | dict.fromkeys(
    ("lookahead_window_size", "lookahead_ngram_size", "lookahead_verification_set_size"), ("lookahead",)
)

StartEngine = Callable[[Model, ExecutorConfig], EngineCore]


def make_drafting(model: Model, config: ExecutorConfig, kernels: Kernels, start_engine: StartEngine) -> Drafting:
    for name in sorted(config.changed().keys() & _APPLIES_TO.keys()):
        if config.speculation not in _APPLIES_TO[name]:
            raise StartupError(f"{name} applies only if speculation is {' or '.join(_APPLIES_TO[name])}")
    if config.speculation == "none":
        return Drafting()
    proposer = _make_proposer(model, config, kernels, start_engine)
    free_tokens = max(_FREE_TOKENS[kernels.device.type] * proposer.is_cheap, config.max_draft_tokens + 1)
    return Drafting(proposer, config.max_draft_tokens, free_tokens)


def lookahead_sizes(config: SpeculativeConfig) -> LookaheadConfig:
    return LookaheadConfig(
        config.lookahead_window_size, config.lookahead_ngram_size, config.lookahead_verification_set_size
    )


def _make_proposer(model: Model, config: ExecutorConfig, kernels: Kernels, start_engine: StartEngine) -> Proposer:
    if config.speculation == "ngram":
        return NgramProposer()
    if config.speculation == "lookahead":
        if (sizes := lookahead_sizes(config.speculative_config)).num_tokens > config.max_draft_tokens:
            raise StartupError(f"the lookahead sizes make {sizes.num_tokens} tokens, above max_draft_tokens")
        return LookaheadProposer(sizes)
    if not config.draft_model:
        raise StartupError(f"speculation is {config.speculation}, which needs draft_model")
    if config.speculation == "medusa":
        return MedusaProposer(
            find_heads(config.draft_model), config.medusa_choices, model.spec, kernels.device, kernels.dtype
        )
    shared = {
        name: getattr(config, name)
        for name in ("device", "dtype", "quantization", "kernels", "threads", "max_batch_size", *_TRUST)
    }
    own = ExecutorConfig.from_mapping(
        shared | {"prefix_caching": False, "max_loras": 0} | dict.fromkeys(LIBRARY_ONLY, 0)
    )
    small = open_model(config.draft_model, own.load_config)
    if small.spec.encoder or not small.spec.generates:
        raise StartupError(f"draft_model must be a causal language model, which {config.draft_model} is not")
    length = min(small.spec.default_length or small.spec.max_positions, _DRAFT_MODELS_TOKENS)
    own = dataclasses.replace(own, max_model_len=length, kv_cache_tokens=_DRAFT_MODELS_TOKENS)
    engine = start_engine(small, own)
    scheduler = engine.scheduler
    return DraftModelProposer(
        engine.runner, scheduler.kv, engine.model, scheduler.max_num_tokens, model.spec.vocab_size
    )
