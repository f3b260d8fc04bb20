"""Fills a request's unset options from the checkpoint."""

import secrets

from headrace.core.model_info import ModelInfo, Script
from headrace.core.protocol import Sampling, Stopping
from headrace.errors import RequestError
from headrace.request import SamplingConfig

CHECKPOINT_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_LOWEST_TEMPERATURE = 1e-5  # below this, sampling is greedy in all but rounding


def resolve_sampling(config: SamplingConfig, model: ModelInfo) -> Sampling:
    given = {name: value for name in (*CHECKPOINT_OPTIONS, "seed") if (value := getattr(config, name)) is not None}
    # Beams take nothing from the checkpoint's settings for sampling.
    defaults = {} if config.beam_width > 1 else model.sampling_defaults
    values = {"temperature": 1.0, "seed": secrets.randbits(63)} | defaults | given
    samples = model.samples_by_default or config.top_p_decay < 1 or any(name in given for name in _ASK_FOR_SAMPLING)
    return Sampling(
        temperature=values["temperature"] if samples and values["temperature"] >= _LOWEST_TEMPERATURE else 0.0,
        top_k=max(int(values.get("top_k", 0)), 0),
        top_p=max(values.get("top_p", 1.0), 1e-30),  # must not round to 0 in float32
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


def resolve_stopping(
    config: SamplingConfig, model: ModelInfo, prompt_length: int, pool_room: int, script: Script | None = None
) -> Stopping:
    room = model.max_model_len - prompt_length
    min_tokens = config.min_tokens or 0
    if config.max_tokens is not None and min_tokens > config.max_tokens:
        raise RequestError(f"min_tokens is {min_tokens}, above max_tokens, which is {config.max_tokens}")
    if min_tokens > room:
        raise RequestError(
            f"min_tokens is {min_tokens}, but a prompt of {prompt_length} tokens leaves room for {room} "
            f"(max_model_len is {model.max_model_len})"
        )
    eos_ids = model.eos_token_ids if config.end_id is None else [config.end_id] * (config.end_id >= 0)
    token_ids = frozenset(config.stop_token_ids).union(() if config.ignore_eos else eos_ids)
    if min_tokens and len(token_ids) == model.vocab_size:
        raise RequestError("stop_token_ids covers the whole vocabulary, so min_tokens cannot be reached")
    return Stopping(
        max_tokens=min(room if config.max_tokens is None else config.max_tokens, room, pool_room),
        min_tokens=max(min_tokens, config.min_length or 0),
        token_ids=token_ids,
        strings=tuple(config.stop),
        keep_stop_text=config.include_stop_str_in_output,
        sequences=tuple(map(tuple, config.stop_token_sequences)),
        words_after=min_tokens,
        end_id=config.end_id,
    )
