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
from headrace.base.option_types import Flag, Integer, show, unknown_name
from headrace.base.options import option
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Row, Settings, Times, client_parameters
from headrace_triton.dialects.logprobs import logprobs_json
from headrace_triton.dialects.native import json_options
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, unsupported

_INPUTS = (
    Tensor("text_input", "STRING", ONE),
    Tensor("stream", "BOOL", ONE),
    Tensor("sampling_parameters", "STRING", ONE),
    Tensor("exclude_input_in_output", "BOOL", ONE),
    *(Tensor(f"return_{name}", "BOOL", ONE) for name in ("finish_reason", "num_input_tokens", "num_output_tokens")),
    *(Tensor(f"return_{name}", "BOOL", ONE) for name in ("logprobs", "cumulative_logprob", "weight_version")),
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
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_DEFAULT_MAX_TOKENS = 16
_OTHER_KEYS = ("use_beam_search", "guided_decoding", "extra_args")

REFUSED_KEYS: dict[str, tuple[str, tuple[str, ...]]] = {
    "truncate_prompt_tokens": ("truncating prompts", ()),
    "detokenize": ("answers without text", ("true",)),
    "spaces_between_special_tokens": ("other spacing of special tokens", ("true",)),
}
"""The feature that each needs, and the spellings that ask for nothing."""

# This dialect has no outputs for these.
_NATIVE_ONLY = {"echo", "return_metrics", "open_session", "session_id", "close_session"} | {
    *("embed", "dimensions", "normalize", "text_pair", "prompt_name", "token_type_ids", "truncate"),
    *("return_encoder_output", "return_routed_experts"),
}
_POOLING_KEYS = {"dimensions": "dimensions", "normalize": "normalize", "use_activation": "normalize"}
_KNOWN_KEYS = {option.name for option in SamplingConfig.declared()} - _NATIVE_ONLY | {*REFUSED_KEYS, *_OTHER_KEYS}


@dataclass(frozen=True, kw_only=True)
class VllmSettings(Settings):
    REPORT_CUSTOM_METRICS: bool = option(False, Flag(), "Report the `vllm:` metrics")
    disable_log_stats: bool = option(False, Flag(), "Switches them off again")
    enable_lora: bool = option(False, Flag(), "Serve the adapters that `multi_lora.json` names")
    seed: int | None = option(None, Integer(-(2**63), 2**64 - 1), "Seeds the requests that bring no seed")

    @functools.cached_property
    def request_seeds(self) -> random.Random:
        """Like vLLM's one generator, it gives different answers within a run, and the same ones in the next run."""
        return random.Random(self.seed)


def _parse(incoming: Incoming) -> Row:
    inputs = incoming.inputs
    if inputs.get("embedding_request"):
        return _parse_embedding(incoming)
    if not incoming.input_processor.model.generates:
        raise RequestError("embedding_request is required, since this model only encodes")
    if "text_input" not in inputs:
        raise RequestError("text_input is required, unless there is an embedding_request")
    stream = bool(inputs.get("stream"))
    echo = not inputs.get("exclude_input_in_output", stream)
    if echo and stream:
        raise RequestError("exclude_input_in_output cannot be false when streaming")
    options = _options(_sampling_keys(incoming)) | {"echo": echo} | _images(inputs)
    shows_logprobs = "logprobs" in options
    if inputs.get("return_cumulative_logprob"):
        options.setdefault("logprobs", 0)
    config = SamplingConfig.from_mapping(options)
    if incoming.settings.seed is not None and config.seed is None and config.beam_width == 1:
        config = dataclasses.replace(config, seed=incoming.settings.request_seeds.getrandbits(63))
    request = Request(inputs["text_input"], config, stream)
    wanted = {tensor.name for tensor in _OUTPUTS if inputs.get(f"return_{tensor.name}")} | {"text_output"}
    render = _Renderer(request.sampling_config, wanted, shows_logprobs)
    return Row(request, render, {"prompt": "text_input", "images": "image"}, cancel_is_error=stream)


def _images(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {"images": inputs["image"]} if inputs.get("image") else {}


def _parse_embedding(incoming: Incoming) -> Row:
    """As in the original, `text_input` is not read."""
    inputs = incoming.inputs
    asked = json_options(inputs["embedding_request"], "embedding_request")
    pooling = asked.get("pooling_params") or {}
    if "input" not in asked or asked.keys() - {"input", "pooling_params"} or not isinstance(pooling, dict):
        raise RequestError(f"embedding_request must have input, and may have pooling_params, not {show(asked)}")
    given = {name: value for name, value in pooling.items() if value is not None}
    for name in sorted(given.keys() - _POOLING_KEYS.keys()):
        raise RequestError(unknown_name("pooling parameter", name, _POOLING_KEYS))
    if isinstance(dimensions := given.get("dimensions"), list) and len(dimensions) == 1:
        given["dimensions"] = dimensions[0]  # NVIDIA's OpenAI frontend wraps it in a list.
    options = {_POOLING_KEYS[name]: value for name, value in given.items()} | {"embed": True} | _images(inputs)
    request = Request(asked["input"], SamplingConfig.from_mapping({**_sampling_keys(incoming), **options}))

    def render(result: Result, times: Times) -> list[Outputs]:
        assert result.embedding is not None
        counts = {
            "num_input_tokens": [result.num_input_tokens],
            "num_output_tokens": [0],
            "weight_version": [result.weight_version],
        }
        wanted = {name: count for name, count in counts.items() if inputs.get(f"return_{name}")}
        return [{"text_output": [json.dumps(result.embedding.tolist())], **wanted}]

    names = {"prompt": "input", "images": "image", "embed": "embedding_request"}
    return Row(request, render, names, cancel_is_error=True)


def _sampling_keys(incoming: Incoming) -> Mapping[str, Any]:
    parameters = client_parameters(incoming.parameters)
    if "sampling_parameters" not in incoming.inputs:
        return parameters
    keys = json_options(incoming.inputs["sampling_parameters"])
    for name in sorted(parameters.keys() & _KNOWN_KEYS - keys.keys()):
        raise RequestError(f"{name} is a request parameter, which would not count beside sampling_parameters; move it")
    return keys


def _options(keys: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(keys.keys() - _KNOWN_KEYS):
        raise RequestError(unknown_name("sampling parameter", name, _KNOWN_KEYS))
    given = {name: value for name, value in keys.items() if value is not None}
    for name in sorted(given.keys() & REFUSED_KEYS.keys()):
        feature, harmless = REFUSED_KEYS[name]
        if str(value := given.pop(name)).lower() not in harmless:
            raise RequestError(unsupported(name, value, feature))
    for name, unset in (("seed", "-1"), ("logprobs", "false"), ("prompt_logprobs", "false"), ("lora_name", "")):
        if str(given.get(name)).lower() == unset:
            del given[name]
    if "guided_decoding" in given:
        given.setdefault("structured_outputs", given.pop("guided_decoding"))
    if extra := given.pop("extra_args", None):  # where vLLM's SamplingParams keeps it
        if not isinstance(extra, dict) or extra.keys() - {"kv_transfer_params"} or "kv_transfer_params" in given:
            raise RequestError(f"extra_args can only bring kv_transfer_params, not {show(extra)}")
        given |= extra
    given.setdefault("ignore_generation_config", True)
    given["max_tokens"] = keys.get("max_tokens", _DEFAULT_MAX_TOKENS)
    if str(given.pop("use_beam_search", False)).lower() in ("true", "1"):
        given |= {"beam_width": given.pop("best_of", given.get("n")), "n": given.get("n", 1)}
    return given if SamplingConfig.check_all(given).get("beam_width", 1) > 1 else _DEFAULTS | given


class _Renderer:
    """Every response has an element for each sequence, also for those with nothing new."""

    def __init__(self, config: SamplingConfig, wanted: set[str], shows_logprobs: bool) -> None:
        self._config = config
        self._wanted = wanted
        self._shows_logprobs = shows_logprobs
        self._latest: dict[int, Completion] = {}

    def __call__(self, result: Result, times: Times) -> list[Outputs]:
        self._latest = {
            index: dataclasses.replace(one, token_ids=[], text="", scores=[]) for index, one in self._latest.items()
        } | {one.index: one for one in result.completions}
        sequences = [self._latest.get(index, Completion(index, [], "")) for index in range(self._config.num_returned)]
        outputs = {
            "text_output": [one.text for one in sequences],
            "finish_reason": [str(one.finish_reason) for one in sequences],
            "cumulative_logprob": [one.cumulative_logprob or 0.0 for one in sequences],
            "logprobs": [logprobs_json(one.scores) if self._shows_logprobs else "null" for one in sequences],
            "num_input_tokens": [result.num_input_tokens],
            "weight_version": [result.weight_version or ""],
            "num_output_tokens": [max(len(one.token_ids) - result.num_echoed_tokens, 0) for one in sequences],
        }
        response: Outputs = {name: outputs[name] for name in self._wanted}
        if result.prompt_scores:
            response["prompt_logprobs"] = [logprobs_json(result.prompt_scores)]
        if result.kv_transfer_params:
            response["kv_transfer_params"] = [json.dumps(result.kv_transfer_params)]
        return [response]


VLLM = Dialect("vllm", _INPUTS, _OUTPUTS, _parse, settings=VllmSettings)
