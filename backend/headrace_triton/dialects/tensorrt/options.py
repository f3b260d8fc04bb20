"""Turns the inputs and the settings of the `tensorrt_llm` model into request options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import Choice, Flag, Integer
from headrace.base.options import option
from headrace_triton.dialects.dialect import Settings
from headrace_triton.dialects.tensorrt.words import unpack_words

INDIRECT_INPUT_NAMES = {
    "prompt": "input_ids",
    "stop_token_sequences": "stop_words_list",
    "bad_token_sequences": "bad_words_list",
    "decoder_prompt": "decoder_input_ids",
    "logit_bias": "embedding_bias",
    "structured_outputs": "guided_decoding_guide",
    "retention_ranges": "retention_token_range_starts",
    "kv_transfer_params": "context_phase_params",
}
"""For each option that is not a plain copy of an input, the input that it is made from."""

_DEFAULTS = {
    "ignore_generation_config": True,
    "end_id": -1,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "min_length": 1,
    "penalize_prompt": True,
    "include_stop_str_in_output": True,
}
_MAX_TOP_K = 1024
_GUIDE_TYPES = {"json": "json_object", "json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_BEAM_SEARCH_OPTIONS = ("length_penalty", "early_stopping", "beam_search_diversity_rate")
_TOP_P_DECAY_OPTIONS = ("top_p_decay", "top_p_min", "top_p_reset_ids")
_UNUSED_BY_DECODING_MODE = {"top_k": ("top_p",), "top_p": ("top_k",), "beam_search": ("top_k", "top_p")}
_UNSET_BELOW = {
    "top_p": 1e-45,
    "draft_acceptance_threshold": 1e-45,
    "top_p_reset_ids": 0,
    "decode_retention_duration_ms": 0,
}
_RETENTION_INPUTS = {
    "start": "retention_token_range_starts",
    "end": "retention_token_range_ends",
    "priority": "retention_token_range_priorities",
    "duration_ms": "retention_token_range_durations_ms",
}


@dataclass(frozen=True, kw_only=True)
class CoreSettings(Settings):
    exclude_input_in_output: bool = option(
        False, Flag(), "Whether the prompt is left out of the output, for a request that does not say so itself"
    )
    skip_special_tokens: bool = option(True, Flag(), "Whether special tokens are left out of `text_output`")
    normalize_log_probs: bool = option(
        True, Flag(), "Whether log-probs are normalized over the kept tokens, for a request whose top-k is above 1"
    )
    max_beam_width: int | None = option(
        None, Integer(1), "The largest beam width that is accepted. By default, `max_batch_size` is the only limit"
    )
    decoding_mode: str = option(
        "auto",
        Choice("auto", "top_k", "top_p", "top_k_top_p", "beam_search", "medusa", "lookahead", "eagle"),
        "Which sampling inputs apply. The modes `medusa`, `lookahead` and `eagle` switch on that kind of speculation",
    )


def sampling_config(direct: Mapping[str, Any], inputs: Mapping[str, Any], settings: CoreSettings) -> SamplingConfig:
    """`direct` has the options that the caller has taken from the inputs already."""
    streaming = bool(inputs.get("streaming"))
    given: dict[str, Any] = {name: value for name, value in direct.items() if not _means_unset(name, value)}
    given |= {
        "stop_token_sequences": unpack_words("stop_words_list", inputs.get("stop_words_list")),
        "bad_token_sequences": unpack_words("bad_words_list", inputs.get("bad_words_list")),
        "logit_bias": _logit_bias(inputs.get("embedding_bias", [])),
        "structured_outputs": _structured_outputs(inputs),
        "retention_ranges": _retention_ranges(inputs),
        "echo": not (streaming or inputs.get("exclude_input_in_output", settings.exclude_input_in_output)),
        "skip_special_tokens": settings.skip_special_tokens,
    }
    if "encoder_input_features" in given:
        # The engine takes a square spectrogram to have its mel bins first, and this tensor has its frames first.
        given["encoder_input_features"] = np.transpose(given["encoder_input_features"])
    options = _DEFAULTS | SamplingConfig.check_all(given)
    if options.get("beam_width", 1) > 1:
        options = _for_beam_search(options, settings, streaming)
    else:
        options = _for_sampling(options, settings)
    if inputs.get("return_log_probs"):
        normalizes = settings.normalize_log_probs and options.get("top_k", 0) > 1
        options["logprobs"] = 0
        options["logprobs_mode"] = "normalized" if normalizes else "processed"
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


def _without(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    dropped = set(names)
    return {name: value for name, value in options.items() if name not in dropped}


def _for_beam_search(options: dict[str, Any], settings: CoreSettings, streaming: bool) -> dict[str, Any]:
    """As in TensorRT-LLM, the sampling inputs have no effect on beam search. NVIDIA's clients always send some."""
    beam_width = options["beam_width"]
    if settings.decoding_mode.startswith("top_"):
        raise RequestError(f"beam_width is {beam_width}, but decoding_mode is {settings.decoding_mode}")
    if settings.max_beam_width is not None and beam_width > settings.max_beam_width:
        raise RequestError(f"beam_width is {beam_width}; the limit is {settings.max_beam_width} (max_beam_width)")
    unused = ["top_k", "top_p", "seed", *_TOP_P_DECAY_OPTIONS]
    if streaming:
        unused.append("return_generation_logits")
    return {"length_penalty": 0.0, "early_stopping": True} | _without(options, unused)


def _for_sampling(options: dict[str, Any], settings: CoreSettings) -> dict[str, Any]:
    """As in TensorRT-LLM, a request with neither top-k nor top-p is greedy."""
    options = _without(options, [*_BEAM_SEARCH_OPTIONS, *_UNUSED_BY_DECODING_MODE.get(settings.decoding_mode, ())])
    top_k = min(max(options.get("top_k", 0), 0), _MAX_TOP_K)
    options["top_k"] = top_k
    if top_k or "top_p" not in options or options.get("top_p_decay", 1) == 1:
        options = _without(options, _TOP_P_DECAY_OPTIONS)
    if not top_k and "top_p" not in options:
        options["temperature"] = 0
    return {"top_p": 1.0, "min_p": 0.0, "seed": 0} | options


def _logit_bias(values: list[float]) -> dict[int, float] | None:
    return {token_id: value for token_id, value in enumerate(values) if value} or None


def _retention_ranges(inputs: Mapping[str, Any]) -> list[dict[str, int | None]]:
    """The ranges come as parallel arrays, in which -1 is an open end or no expiry."""
    columns = {key: inputs[name] for key, name in _RETENTION_INPUTS.items() if name in inputs}
    num_ranges = len(columns.get("start", ()))
    for key, values in columns.items():
        if len(values) != num_ranges:
            raise RequestError(f"{_RETENTION_INPUTS[key]} has {len(values)} values, for {num_ranges} starts")
    return [
        {key: values[index] for key, values in columns.items() if values[index] != -1 or key in ("start", "priority")}
        for index in range(num_ranges)
    ]


def _structured_outputs(inputs: Mapping[str, Any]) -> dict[str, Any] | None:
    kind = inputs.get("guided_decoding_guide_type")
    guide = inputs.get("guided_decoding_guide")
    if not kind and not guide:
        return None
    if kind not in _GUIDE_TYPES:
        raise RequestError(f"guided_decoding_guide_type must be one of {', '.join(_GUIDE_TYPES)}, not {show(kind)}")
    if kind != "json" and not guide:
        raise RequestError(f"guided_decoding_guide is missing, and the type {kind} needs one")
    return {_GUIDE_TYPES[kind]: True if kind == "json" else guide}
