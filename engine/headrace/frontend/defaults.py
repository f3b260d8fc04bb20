"""Resolves a request's sampling and stopping options, with defaults from the checkpoint's generation config."""

import secrets
from dataclasses import replace

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.protocol.model_info import CHECKPOINT_OPTIONS, GenerationConstraints, GenerationRules, ModelInfo
from headrace.protocol.request import SamplingParams, StopParams

_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_LOWEST_TEMPERATURE = 1e-5  # Below this, sampling differs from greedy decoding only by rounding.
_NO_RULES = GenerationRules()


def resolve_sampling(config: SamplingConfig, model: ModelInfo) -> SamplingParams:
    options = {name: getattr(config, name) for name in (*CHECKPOINT_OPTIONS, "seed")}
    given = {name: value for name, value in options.items() if value is not None}
    # Beams take nothing from the checkpoint's settings for sampling.
    defaults = {} if config.beam_width > 1 else model.sampling_defaults
    values = {"temperature": 1.0, "seed": secrets.randbits(63)} | defaults | given
    samples = model.samples_by_default or config.top_p_decay < 1 or any(name in given for name in _ASK_FOR_SAMPLING)
    temperature = values["temperature"] if samples and values["temperature"] >= _LOWEST_TEMPERATURE else 0.0
    _refuse_unsupported_keys(config, model, temperature)
    return SamplingParams(
        temperature=temperature,
        top_k=max(int(values.get("top_k", 0)), 0),
        top_p=max(values.get("top_p", 1.0), 1e-30),  # It must not round to 0 in float32.
        min_p=values.get("min_p", 0.0),
        seed=int(values["seed"]),
        repetition_penalty=values.get("repetition_penalty", 1.0),
        presence_penalty=config.presence_penalty,
        frequency_penalty=config.frequency_penalty,
        penalize_prompt=config.penalize_prompt,
        top_p_decay=config.top_p_decay,
        top_p_min=config.top_p_min,
        top_p_reset_ids=frozenset(config.top_p_reset_ids),
    )


def _rules_for(config: SamplingConfig, model: ModelInfo) -> GenerationRules:
    return _NO_RULES if config.ignore_generation_config else model.generation_rules


def _refuse_unsupported_keys(config: SamplingConfig, model: ModelInfo, temperature: float) -> None:
    mode = "sampling" if temperature else "greedy"
    if config.beam_width > 1:
        mode = "beams"
    keys = _rules_for(config, model).unsupported.get(mode)
    if keys:
        raise RequestError(
            f"the checkpoint's generation config has {', '.join(keys)}, which Headrace cannot apply; "
            "remove that from the checkpoint, or set ignore_generation_config"
        )


def resolve_constraints(
    config: SamplingConfig,
    model: ModelInfo,
    prompt: list[int],
    decoder_start: GenerationConstraints = _NO_RULES.constraints,
) -> GenerationConstraints | None:
    """Returns the checkpoint's constraints on this request's logits, if there are any.

    An encoder-decoder passes the constraints on the start of its output as `decoder_start`.
    """
    rules = _rules_for(config, model)
    constraints = rules.constraints
    if config.ignore_generation_config:
        constraints = replace(
            constraints, suppressed=decoder_start.suppressed, suppressed_first=decoder_start.suppressed_first
        )
    if decoder_start.opening:
        constraints = replace(constraints, opening=decoder_start.opening, length_offset=decoder_start.length_offset)
    elif decoder_start.length_offset and not config.ignore_generation_config:
        constraints = replace(constraints, length_offset=decoder_start.length_offset)
    elif rules.forced_bos_id is not None and len(prompt) == 1 and not config.session_id:
        constraints = replace(constraints, opening=((rules.forced_bos_id,),))

    # As in transformers, what the caller passes replaces the checkpoint's value.
    if config.no_repeat_ngram_size is not None:
        constraints = replace(constraints, no_repeat_ngram_size=0)
    if config.min_tokens is not None or config.min_length is not None:
        constraints = replace(constraints, min_new_tokens=0, min_length=0)
    if config.ignore_eos or config.end_id is not None:
        constraints = replace(constraints, forced_eos_id=None)
    return None if constraints == _NO_RULES.constraints else constraints


def _default_max_tokens(
    rules: GenerationRules, constraints: GenerationConstraints | None, prompt_length: int, room: int
) -> int:
    if rules.max_new_tokens is not None:
        return max(rules.max_new_tokens - (constraints.length_offset if constraints else 0), 1)
    if rules.max_length is not None and rules.max_length > prompt_length:
        return rules.max_length - prompt_length
    return room


def _eos_token_ids(config: SamplingConfig, model: ModelInfo) -> list[int]:
    if config.ignore_eos or config.end_id == -1:
        return []
    return model.eos_token_ids if config.end_id is None else [config.end_id]


def resolve_stopping(
    config: SamplingConfig,
    model: ModelInfo,
    prompt_length: int,
    kv_cache_room: int,
    constraints: GenerationConstraints | None = None,
) -> StopParams:
    room = model.max_model_len - prompt_length
    min_tokens = config.min_tokens or 0
    if config.max_tokens is not None and min_tokens > config.max_tokens:
        raise RequestError(f"min_tokens is {min_tokens}, above max_tokens, which is {config.max_tokens}")
    if min_tokens > room:
        raise RequestError(
            f"min_tokens is {min_tokens}, but a prompt of {prompt_length} tokens leaves room for {room} "
            f"(max_model_len is {model.max_model_len})"
        )
    token_ids = frozenset(config.stop_token_ids).union(_eos_token_ids(config, model))
    if min_tokens and len(token_ids) == model.vocab_size:
        raise RequestError("stop_token_ids covers the whole vocabulary, so min_tokens cannot be reached")
    rules = _rules_for(config, model)
    if rules.stop_strings and model.tokenizer is None:
        raise RequestError(
            "the generation config's stop_strings need a tokenizer, and this model has none; "
            "set ignore_generation_config"
        )
    min_length = max(min_tokens, config.min_length or 0)
    max_tokens = config.max_tokens
    if max_tokens is None:
        max_tokens = max(_default_max_tokens(rules, constraints, prompt_length, room), min_length)
    return StopParams(
        max_tokens=min(max_tokens, room, kv_cache_room),
        min_tokens=min_length,
        token_ids=token_ids,
        strings=tuple(dict.fromkeys((*config.stop, *rules.stop_strings))),
        keep_stop_text=config.include_stop_str_in_output,
        sequences=tuple(map(tuple, config.stop_token_sequences)),
        words_after=min_tokens,
        end_id=config.end_id,
    )
