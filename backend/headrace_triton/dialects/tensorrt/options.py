"""The inputs of the `tensorrt_llm` model, as the engine's options."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import show
from headrace_triton.dialects.tensorrt.words import unpack_words

INDIRECT_NAMES = {
    "prompt": "input_ids",
    "stop_token_sequences": "stop_words_list",
    "bad_token_sequences": "bad_words_list",
    "decoder_prompt": "decoder_input_ids",
    "logit_bias": "embedding_bias",
    "structured_outputs": "guided_decoding_guide",
    "retention_ranges": "retention_token_range_starts",
    "kv_transfer_params": "context_phase_params",
}
"""The inputs behind options that are not a copy of one."""

_DEFAULTS = {
    "ignore_generation_config": True,
    "end_id": -1,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "min_length": 1,
    "penalize_prompt": True,
    "include_stop_str_in_output": True,
}
_LARGEST_TOP_K = 1024
_GUIDE_TYPES = {"json": "json_object", "json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_OF_BEAMS = ("length_penalty", "early_stopping", "beam_search_diversity_rate")
_OF_DECAY = ("top_p_decay", "top_p_min", "top_p_reset_ids")
_UNSET_BELOW = {
    "top_p": 1e-45,
    "draft_acceptance_threshold": 1e-45,
    "top_p_reset_ids": 0,
    "decode_retention_duration_ms": 0,
}


def sampling_config(direct: Mapping[str, Any], inputs: Mapping[str, Any], settings: Any) -> SamplingConfig:
    streaming = bool(inputs.get("streaming"))
    given: dict[str, Any] = {name: value for name, value in direct.items() if not _means_unset(name, value)}
    given |= {
        "stop_token_sequences": unpack_words("stop_words_list", inputs.get("stop_words_list")),
        "bad_token_sequences": unpack_words("bad_words_list", inputs.get("bad_words_list")),
        "logit_bias": _bias(inputs.get("embedding_bias", [])),
        "structured_outputs": _guide(inputs.get("guided_decoding_guide_type"), inputs.get("guided_decoding_guide")),
        "retention_ranges": _retention_ranges(inputs),
        "echo": not (streaming or inputs.get("exclude_input_in_output", settings.exclude_input_in_output)),
        "skip_special_tokens": settings.skip_special_tokens,
    }
    if "encoder_input_features" in given:
        # The engine takes a square spectrogram to have its mel bins first, and this tensor has its frames first.
        given["encoder_input_features"] = np.transpose(given["encoder_input_features"])
    options = _DEFAULTS | SamplingConfig.check_all(given)
    options = (
        _for_beams(options, settings, streaming)
        if options.get("beam_width", 1) > 1
        else _for_sampling(options, settings)
    )
    if inputs.get("return_log_probs"):
        normalizes = settings.normalize_log_probs and options.get("top_k", 0) > 1
        options |= {"logprobs": 0, "logprobs_mode": "normalized" if normalizes else "processed"}
    if options.get("draft_token_ids"):
        options["stop_after_draft"] = True
    if "draft_logits" not in options:
        options.pop("draft_acceptance_threshold", None)
    return SamplingConfig.from_mapping(options)


def _means_unset(name: str, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.size
    if name == "lora_name":
        return not value
    return name in _UNSET_BELOW and isinstance(value, float | int) and value < _UNSET_BELOW[name]


def _without(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _for_beams(options: dict[str, Any], settings: Any, streaming: bool) -> dict[str, Any]:
    """As in the original, the inputs of sampling do nothing here. Stock clients always send some."""
    if settings.decoding_mode.startswith("top_"):
        raise RequestError(f"beam_width is {options['beam_width']}, but decoding_mode is {settings.decoding_mode}")
    if options["beam_width"] > (settings.max_beam_width or options["beam_width"]):
        raise RequestError(
            f"beam_width is {options['beam_width']}; the limit is {settings.max_beam_width} (max_beam_width)"
        )
    dropped = "top_k", "top_p", "seed", *_OF_DECAY, *["return_generation_logits"] * streaming
    return {"length_penalty": 0.0, "early_stopping": True} | _without(options, *dropped)


def _for_sampling(options: dict[str, Any], settings: Any) -> dict[str, Any]:
    unused = {"top_k": ["top_p"], "top_p": ["top_k"], "beam_search": ["top_k", "top_p"]}.get(settings.decoding_mode, [])
    options = _without(options, *_OF_BEAMS, *unused)
    top_k = min(max(options.get("top_k", 0), 0), _LARGEST_TOP_K)
    if top_k or "top_p" not in options or options.get("top_p_decay", 1) == 1:
        options = _without(options, *_OF_DECAY)
    greedy = {} if top_k or "top_p" in options else {"temperature": 0}
    return {"top_p": 1.0, "min_p": 0.0, "seed": 0} | options | {"top_k": top_k} | greedy


def _bias(values: list[float]) -> dict[int, float] | None:
    return {token_id: value for token_id, value in enumerate(values) if value} or None


def _retention_ranges(inputs: Mapping[str, Any]) -> list[dict[str, int | None]]:
    """From parallel arrays, where -1 is an open end or no expiry."""
    names = {"start": "starts", "end": "ends", "priority": "priorities", "duration_ms": "durations_ms"}
    columns = {key: inputs[name] for key, of in names.items() if (name := f"retention_token_range_{of}") in inputs}
    count = len(columns.get("start", ()))
    for key, values in columns.items():
        if len(values) != count:
            raise RequestError(f"retention_token_range_{names[key]} has {len(values)} values, for {count} starts")
    return [
        {key: values[index] for key, values in columns.items() if values[index] != -1 or key in ("start", "priority")}
        for index in range(count)
    ]


def _guide(kind: Any, guide: Any) -> dict[str, Any] | None:
    if not kind and not guide:
        return None
    if kind not in _GUIDE_TYPES:
        raise RequestError(f"guided_decoding_guide_type must be one of {', '.join(_GUIDE_TYPES)}, not {show(kind)}")
    if kind != "json" and not guide:
        raise RequestError(f"guided_decoding_guide is missing, and the type {kind} needs one")
    return {_GUIDE_TYPES[kind]: True if kind == "json" else guide}
