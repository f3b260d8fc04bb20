"""The dialect of NVIDIA's vllm_backend."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import RequestError
from headrace.options import Flag, option, unknown_name
from headrace.request import Request, Result, SamplingConfig
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Row, Settings, Times, client_parameters
from headrace_triton.dialects.native import json_options
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, unsupported

_INPUTS = (
    Tensor("text_input", "STRING", ONE, required=True),
    Tensor("stream", "BOOL", ONE),
    Tensor("sampling_parameters", "STRING", ONE),
    Tensor("exclude_input_in_output", "BOOL", ONE),
    *(Tensor(f"return_{name}", "BOOL", ONE) for name in ("finish_reason", "num_input_tokens", "num_output_tokens")),
    Tensor("return_logprobs", "BOOL", ONE),  # without the `logprobs` key, it asks only for a null
    Tensor("return_cumulative_logprob", "BOOL", ONE, needs="log-probs", harmless=[False]),
    Tensor("image", "STRING", ANY, needs="image input"),
    Tensor("embedding_request", "STRING", ONE, needs="embeddings"),
)
_OUTPUTS = (
    Tensor("text_output", "STRING", ANY),
    Tensor("finish_reason", "STRING", ANY),
    Tensor("cumulative_logprob", "FP32", ANY),
    Tensor("logprobs", "STRING", ANY),
    Tensor("num_input_tokens", "UINT32", ONE),
    Tensor("num_output_tokens", "UINT32", ANY),
)

# vllm_backend takes nothing from the checkpoint's generation config.
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_DEFAULT_MAX_TOKENS = 16

REFUSED_KEYS: dict[str, tuple[str, tuple[str, ...]]] = {
    "n": ("several sequences", ("1",)),
    "best_of": ("several sequences", ("1",)),
    "use_beam_search": ("beam search", ("false",)),
    "length_penalty": ("beam search", ("1", "1.0")),
    "early_stopping": ("beam search", ("false",)),
    "logprobs": ("log-probs", ("false",)),
    "prompt_logprobs": ("log-probs", ("false",)),
    "logit_bias": ("logit biases", ("{}",)),
    "allowed_token_ids": ("logit biases", ("[]",)),
    "structured_outputs": ("structured output", ("{}",)),
    "guided_decoding": ("structured output", ("{}",)),
    "lora_name": ("adapters", ("",)),
    "truncate_prompt_tokens": ("truncating prompts", ()),
    "detokenize": ("answers without text", ("true",)),
    "spaces_between_special_tokens": ("other spacing of special tokens", ("true",)),
}
"""The feature that each needs, and the spellings that ask for nothing."""

_KNOWN_KEYS = {option.name for option in SamplingConfig.declared()} - {"echo"} | REFUSED_KEYS.keys()


@dataclass(frozen=True, kw_only=True)
class VllmSettings(Settings):
    REPORT_CUSTOM_METRICS: bool = option(False, Flag(), "Report the `vllm:` metrics")
    disable_log_stats: bool = option(False, Flag(), "Switches them off again")


def _parse(incoming: Incoming) -> Row:
    inputs = incoming.inputs
    stream = bool(inputs.get("stream"))
    echo = not inputs.get("exclude_input_in_output", stream)
    if echo and stream:
        raise RequestError("exclude_input_in_output cannot be false when streaming")
    config = SamplingConfig.from_mapping(_options(_sampling_keys(incoming)) | {"echo": echo})
    wanted = {tensor.name for tensor in _OUTPUTS if inputs.get(f"return_{tensor.name}")} | {"text_output"}
    render = functools.partial(_render, wanted, echo)
    return Row(Request(inputs["text_input"], config, stream), render, {"prompt": "text_input"}, cancel_is_error=stream)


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
    if str(given.get("seed")) == "-1":
        del given["seed"]
    return _DEFAULTS | {"max_tokens": keys.get("max_tokens", _DEFAULT_MAX_TOKENS)} | given


def _render(wanted: set[str], echo: bool, result: Result, times: Times) -> Outputs:
    outputs = {
        "text_output": [result.text],
        "finish_reason": [str(result.finish_reason)],
        "logprobs": [json.dumps(None)],
        "num_input_tokens": [result.num_input_tokens],
        "num_output_tokens": [len(result.token_ids) - echo * result.num_input_tokens],
    }
    return {name: outputs[name] for name in wanted}


VLLM = Dialect("vllm", _INPUTS, _OUTPUTS, _parse, settings=VllmSettings)
