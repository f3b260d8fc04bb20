"""Collects what the frontends must know of an engine."""

from dataclasses import replace

from headrace.api.config import ExecutorConfig
from headrace.models.families.spec import DecoderSpec, Towers
from headrace.models.layers import positions
from headrace.models.loading import Model
from headrace.protocol.model_info import EncoderInfo, MediaInfo, ModelInfo
from headrace.runner.sizing import Capacity
from headrace.runner.worker import WorkerSetup
from headrace.startup.speculation import lookahead_sizes


def _served_media(setup: WorkerSetup) -> MediaInfo:
    media = setup.loaded.media
    if not setup.kv_spec.sinks:
        return media
    is_supported = setup.loaded.network.spec.towers in (None, Towers()) and not any(
        attention.sees_whole_images for attention in setup.loaded.network.spec.attentions
    )
    refusals = dict.fromkeys(media.limits, "this model's media cannot go with sink_token_length")
    return media if is_supported else replace(media, limits={}, refusals=media.refusals | refusals)


def _max_bidirectional_tokens(spec: DecoderSpec, capacity: Capacity) -> int:
    """Running requests take their tokens of a step first, so a longer image might never find room."""
    room = min(capacity.layout.max_chunk_tokens, max(capacity.max_num_tokens - capacity.max_batch_size + 1, 1))
    return min(room, (spec.towers and spec.towers.max_image_tokens) or room)


def _mrope_dim(model: Model, capacity: Capacity) -> int:
    spec = model.spec
    rope = spec.attentions[0].rope
    if rope is None or not (spec.towers and spec.towers.mrope_axes):
        return 0
    inv_freq, _ = positions.frequencies(spec, capacity.max_model_len, rope)
    return 2 * len(inv_freq)


def describe_model(model: Model, config: ExecutorConfig, setup: WorkerSetup, capacity: Capacity) -> ModelInfo:
    spec = model.spec
    # A causal model needs room for at least one output token.
    max_prompt_len = capacity.max_model_len - 1 if spec.causal else capacity.max_model_len
    if not config.chunked_prefill:
        max_prompt_len = min(max_prompt_len, capacity.max_num_tokens)
    encoder = None
    if spec.encoder and model.generation.constraints:
        encoder = EncoderInfo(
            model.generation.constraints,
            capacity.max_encoder_len,
            max_prompt_len,
            spec.encoder.mel_bins,
            model.generation.transcription,
        )
        if not encoder.mel_bins:
            max_prompt_len = encoder.max_length  # A text prompt is the encoder's input.
    pooling = model.pooling
    if pooling is not None and not spec.generates and config.max_model_len is not None:
        pooling = replace(pooling, text=replace(pooling.text, max_length=None))  # The operator's limit comes first.
    return ModelInfo(
        vocab_size=spec.vocab_size,
        max_model_len=capacity.max_model_len,
        max_prompt_len=max_prompt_len,
        eos_token_ids=model.generation.eos_token_ids,
        samples_by_default=model.generation.samples_by_default,
        sampling_defaults=model.generation.sampling_defaults,
        generation_rules=model.generation.rules,
        tokenizer=model.tokenizer,
        hidden_size=spec.hidden_size,
        max_batch_size=capacity.max_batch_size,
        num_blocks=capacity.num_blocks,
        max_logits_bytes=config.max_logits_bytes,
        logits_processors=list(setup.processors),
        max_draft_tokens=0 if config.speculation == "none" else config.max_draft_tokens,
        lookahead=lookahead_sizes(config.speculative_config) if config.speculation == "lookahead" else None,
        kv_layout=capacity.layout,
        prefix_caching=config.prefix_caching,
        request_timeout=config.request_timeout,
        batching_type=config.batching_type,
        is_generative=spec.generates,
        pooling=pooling,
        encoder=encoder,
        media=_served_media(setup),
        mrope_dim=_mrope_dim(model, capacity),
        max_bidirectional_tokens=_max_bidirectional_tokens(spec, capacity),
        adapters=setup.adapters.bank.info if setup.adapters else None,
        num_routed_experts_per_token=len(spec.moe_layers) * spec.moe.top_k if spec.moe else 0,
        has_hidden_states=spec.own_cache is None,
        needs_token_ids=spec.needs_token_ids,
        metric_labels={name: list(values) for name, values in (config.metric_labels or {}).items()},
        exports_kv=config.transfer_port is not None,
        peers=list(config.peers),
    )
