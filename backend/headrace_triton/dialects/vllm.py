"""The dialect of NVIDIA's vllm_backend."""

import dataclasses
import functools
import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.api.request import Request, SamplingConfig
from headrace.api.result import Completion, Result
from headrace.base.errors import RequestError
from headrace.base.messages import show, unknown_name
from headrace.base.option_types import Flag, Integer
from headrace.base.options import option
from headrace_triton.dialects.dialect import (
    Dialect,
    Incoming,
    Outputs,
    ParsedRow,
    RowTimes,
    Settings,
    client_parameters,
    parse_json_object,
)
from headrace_triton.dialects.logprobs import logprobs_json
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, unsupported

_INPUTS = (
    Tensor("text_input", "STRING", ONE),
    Tensor("stream", "BOOL", ONE),
    Tensor("sampling_parameters", "STRING", ONE),
    Tensor("exclude_input_in_output", "BOOL", ONE),
    Tensor("return_finish_reason", "BOOL", ONE),
    Tensor("return_num_input_tokens", "BOOL", ONE),
    Tensor("return_num_output_tokens", "BOOL", ONE),
    Tensor("return_logprobs", "BOOL", ONE),
    Tensor("return_cumulative_logprob", "BOOL", ONE),
    Tensor("return_weight_version", "BOOL", ONE),
    Tensor("image", "STRING", ANY, binary=True),
    Tensor("embedding_request", "STRING", ONE),
)
_OUTPUTS = (
    Tensor("text_output", "STRING", ANY),
    Tensor("finish_reason", "STRING", ANY),
    Tensor("cumulative_logprob", "FP32", ANY),
    Tensor("logprobs", "STRING", ANY),
    Tensor("prompt_logprobs", "STRING", ONE),
    Tensor("weight_version", "STRING", ONE),
    Tensor("kv_transfer_params", "STRING", ONE),
    Tensor("num_input_tokens", "UINT32", ONE),
    Tensor("num_output_tokens", "UINT32", ANY),
)

# vllm_backend takes nothing from the checkpoint's generation config.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_DEFAULT_MAX_TOKENS = 16
_TRANSLATED_KEYS = ("use_beam_search", "guided_decoding", "extra_args")
_UNSET_SPELLINGS = {"seed": "-1", "logprobs": "false", "prompt_logprobs": "false", "lora_name": ""}

REFUSED_KEYS: dict[str, tuple[str, tuple[str, ...]]] = {
    "truncate_prompt_tokens": ("truncating prompts", ()),
    "detokenize": ("answers without text", ("true",)),
    "spaces_between_special_tokens": ("other spacing of special tokens", ("true",)),
}
"""For each unsupported sampling parameter, the feature that it needs, and the spellings of its default value."""

# This dialect has no outputs for these options.
_NATIVE_ONLY = {
    "echo",
    "return_metrics",
    "open_session",
    "session_id",
    "close_session",
    "embed",
    "dimensions",
    "normalize",
    "text_pair",
    "prompt_name",
    "token_type_ids",
    "truncate",
    "return_encoder_output",
    "return_routed_experts",
}
_POOLING_KEYS = {"dimensions": "dimensions", "normalize": "normalize", "use_activation": "normalize"}
_OPTION_NAMES = {declared.name for declared in SamplingConfig.declared()} - _NATIVE_ONLY
_KNOWN_KEYS = {*_OPTION_NAMES, *REFUSED_KEYS, *_TRANSLATED_KEYS}


@dataclass(frozen=True, kw_only=True)
class VllmSettings(Settings):
    REPORT_CUSTOM_METRICS: bool = option(False, Flag(), "Whether the metrics that start with `vllm:` are reported")
    disable_log_stats: bool = option(
        False, Flag(), "Whether the `vllm:` metrics are switched off, even with `REPORT_CUSTOM_METRICS`"
    )
    enable_lora: bool = option(False, Flag(), "Whether the LoRA adapters that `multi_lora.json` names are served")
    seed: int | None = option(
        None, Integer(-(2**63), 2**64 - 1), "The seed of the generator that gives a seed to each request without one"
    )

    @functools.cached_property
    def request_seeds(self) -> random.Random:
        """Like vLLM's one generator, it gives different answers within a run, and the same ones in the next run."""
        return random.Random(self.seed)


def _parse(incoming: Incoming) -> ParsedRow:
    inputs = incoming.inputs
    if inputs.get("embedding_request"):
        return _parse_embedding(incoming)
    if not incoming.input_processor.model.is_generative:
        raise RequestError("embedding_request is required, since this model only encodes")
    if "text_input" not in inputs:
        raise RequestError("text_input is required, unless there is an embedding_request")
    stream = bool(inputs.get("stream"))
    echo = not inputs.get("exclude_input_in_output", stream)
    if echo and stream:
        raise RequestError("exclude_input_in_output cannot be false when streaming")
    options = _translate_keys(_sampling_keys(incoming)) | {"echo": echo} | _image_options(inputs)
    shows_logprobs = "logprobs" in options
    if inputs.get("return_cumulative_logprob"):
        options.setdefault("logprobs", 0)
    config = SamplingConfig.from_mapping(options)
    if incoming.settings.seed is not None and config.seed is None and config.beam_width == 1:
        config = dataclasses.replace(config, seed=incoming.settings.request_seeds.getrandbits(63))
    request = Request(inputs["text_input"], config, stream)
    wanted = {tensor.name for tensor in _OUTPUTS if inputs.get(f"return_{tensor.name}")} | {"text_output"}
    render = _VllmRenderer(request.sampling_config, wanted, shows_logprobs)
    return ParsedRow(request, render, {"prompt": "text_input", "images": "image"}, cancel_is_error=stream)


def _image_options(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {"images": inputs["image"]} if inputs.get("image") else {}


def _parse_embedding(incoming: Incoming) -> ParsedRow:
    """As in vllm_backend, `text_input` is not read."""
    inputs = incoming.inputs
    body = parse_json_object("embedding_request", inputs["embedding_request"])
    pooling_params = body.get("pooling_params") or {}
    if "input" not in body or body.keys() - {"input", "pooling_params"} or not isinstance(pooling_params, dict):
        raise RequestError(f"embedding_request must have input, and may have pooling_params, not {show(body)}")
    options = _pooling_options(pooling_params) | {"embed": True} | _image_options(inputs)
    request = Request(body["input"], SamplingConfig.from_mapping({**_sampling_keys(incoming), **options}))

    def render(result: Result, times: RowTimes) -> list[Outputs]:
        if result.embedding is None:
            raise RequestError("embedding_request needs a model that embeds, and this one gives scores")
        optional = {
            "num_input_tokens": [result.num_input_tokens],
            "num_output_tokens": [0],
            "weight_version": [result.weight_version],
        }
        wanted = {name: value for name, value in optional.items() if inputs.get(f"return_{name}")}
        return [{"text_output": [json.dumps(result.embedding.tolist())], **wanted}]

    client_names = {"prompt": "input", "images": "image", "embed": "embedding_request"}
    return ParsedRow(request, render, client_names, cancel_is_error=True)


def _pooling_options(pooling_params: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in pooling_params.items() if value is not None}
    if unknown := given.keys() - _POOLING_KEYS.keys():
        raise RequestError(unknown_name("pooling parameter", min(unknown), _POOLING_KEYS))
    dimensions = given.get("dimensions")
    if isinstance(dimensions, list) and len(dimensions) == 1:
        given["dimensions"] = dimensions[0]  # NVIDIA's OpenAI frontend wraps it in a list.
    return {_POOLING_KEYS[name]: value for name, value in given.items()}


def _sampling_keys(incoming: Incoming) -> Mapping[str, Any]:
    """They come from the input `sampling_parameters`, and only without it from the request parameters."""
    parameters = client_parameters(incoming.parameters)
    if "sampling_parameters" not in incoming.inputs:
        return parameters
    keys = parse_json_object("sampling_parameters", incoming.inputs["sampling_parameters"])
    if ignored := (parameters.keys() & _KNOWN_KEYS) - keys.keys():
        raise RequestError(
            f"{min(ignored)} is a request parameter, which would not count beside sampling_parameters; move it"
        )
    return keys


def _translate_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Turns vLLM's sampling parameters into request options."""
    options = _supported_keys(keys)
    if "guided_decoding" in options:
        options.setdefault("structured_outputs", options.pop("guided_decoding"))
    # vLLM's SamplingParams keeps kv_transfer_params in extra_args.
    if extra_args := options.pop("extra_args", None):
        has_other_keys = not isinstance(extra_args, dict) or extra_args.keys() - {"kv_transfer_params"}
        if has_other_keys or "kv_transfer_params" in options:
            raise RequestError(f"extra_args can only bring kv_transfer_params, not {show(extra_args)}")
        options |= extra_args
    options.setdefault("ignore_generation_config", True)
    options["max_tokens"] = keys.get("max_tokens", _DEFAULT_MAX_TOKENS)
    if str(options.pop("use_beam_search", False)).lower() in ("true", "1"):
        options["beam_width"] = options.pop("best_of", options.get("n"))
        options.setdefault("n", 1)
    if SamplingConfig.check_all(options).get("beam_width", 1) > 1:
        return options
    return _SAMPLING_DEFAULTS | options


def _supported_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses what is unknown or unsupported, and leaves out the keys whose values mean that they are not set."""
    if unknown := keys.keys() - _KNOWN_KEYS:
        raise RequestError(unknown_name("sampling parameter", min(unknown), _KNOWN_KEYS))
    given = {name: value for name, value in keys.items() if value is not None}
    for name in sorted(given.keys() & REFUSED_KEYS.keys()):
        feature, default_spellings = REFUSED_KEYS[name]
        value = given.pop(name)
        if str(value).lower() not in default_spellings:
            raise RequestError(unsupported(name, value, feature))
    for name, unset in _UNSET_SPELLINGS.items():
        if str(given.get(name)).lower() == unset:
            del given[name]
    return given


class _VllmRenderer:
    """Every response has an element for each sequence, also for those with nothing new."""

    def __init__(self, config: SamplingConfig, wanted: set[str], shows_logprobs: bool) -> None:
        self._config = config
        self._wanted = wanted
        self._shows_logprobs = shows_logprobs
        self._latest: dict[int, Completion] = {}

    def __call__(self, result: Result, times: RowTimes) -> list[Outputs]:
        self._latest = {
            index: dataclasses.replace(completion, token_ids=[], text="", scores=[])
            for index, completion in self._latest.items()
        }
        for completion in result.completions:
            self._latest[completion.index] = completion
        sequences = [self._latest.get(index, Completion(index, [], "")) for index in range(self._config.num_returned)]
        outputs = {
            "text_output": [sequence.text for sequence in sequences],
            "finish_reason": [str(sequence.finish_reason) for sequence in sequences],
            "cumulative_logprob": [sequence.cumulative_logprob or 0.0 for sequence in sequences],
            "logprobs": [logprobs_json(sequence.scores) if self._shows_logprobs else "null" for sequence in sequences],
            "num_input_tokens": [result.num_input_tokens],
            "weight_version": [result.weight_version or ""],
            "num_output_tokens": [max(len(sequence.token_ids) - result.num_echoed_tokens, 0) for sequence in sequences],
        }
        response: Outputs = {name: outputs[name] for name in self._wanted}
        if result.prompt_scores:
            response["prompt_logprobs"] = [logprobs_json(result.prompt_scores)]
        if result.kv_transfer_params:
            response["kv_transfer_params"] = [json.dumps(result.kv_transfer_params)]
        return [response]


VLLM = Dialect("vllm", _INPUTS, _OUTPUTS, _parse, settings=VllmSettings)
