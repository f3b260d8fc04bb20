"""The model over TensorRT-LLM's LLM API, which takes text. NVIDIA names it `tensorrt_llm` too."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.api.request import Request, SamplingConfig
from headrace.api.result import Result
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import Flag
from headrace.base.options import option
from headrace_triton.dialects.dialect import (
    Dialect,
    Incoming,
    Outputs,
    ParsedRow,
    RowTimes,
    Settings,
    using_client_names,
)
from headrace_triton.dialects.tensorrt import performance
from headrace_triton.dialects.tensorrt.core import check_parameters
from headrace_triton.dialects.tensorrt.phases import refuse_phases
from headrace_triton.dialects.tensorrt.tensors import ADDED_INPUTS, PERFORMANCE_OUTPUTS
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, direct_options

_ADDED_OPTIONS = ("cache_salt", "priority", "timeout", "lora_name", "data_parallel_rank", "routing_key")
_INPUTS = (
    Tensor("text_input", "STRING", ANY, required=True),
    Tensor("streaming", "BOOL", ONE),
    Tensor("stop", "BOOL", ONE),
    Tensor("return_finish_reason", "BOOL", ONE),
    Tensor("return_stop_reason", "BOOL", ONE),
    Tensor("sampling_param_exclude_input_from_output", "BOOL", ONE),
    Tensor("sampling_param_return_perf_metrics", "BOOL", ONE),
    Tensor("sampling_param_seed", "UINT64", ONE, option="seed"),
    Tensor("sampling_param_max_tokens", "INT32", ONE, option="max_tokens"),
    Tensor("sampling_param_top_k", "INT32", ONE, option="top_k"),
    Tensor("sampling_param_best_of", "INT32", ONE, option="best_of"),
    Tensor("sampling_param_beam_width", "INT32", ONE, option="beam_width"),
    Tensor("sampling_param_temperature", "FP32", ONE, option="temperature"),
    Tensor("sampling_param_top_p", "FP32", ONE, option="top_p"),
    Tensor("sampling_param_frequency_penalty", "FP32", ONE, option="frequency_penalty"),
    Tensor("sampling_param_presence_penalty", "FP32", ONE, option="presence_penalty"),
    Tensor("sampling_param_stop", "STRING", ANY, option="stop"),
    Tensor("lora_id", "UINT64", ONE),
    Tensor("lora_path", "STRING", ONE),
    Tensor("lora_ckpt_source", "STRING", ONE),
    Tensor("return_cumulative_logprob", "BOOL", ONE),
    Tensor("return_weight_version", "BOOL", ONE),
    *(tensor for tensor in ADDED_INPUTS if tensor.option in _ADDED_OPTIONS),
)
_OUTPUTS = (
    Tensor("text_output", "STRING", ANY),
    Tensor("finish_reason", "STRING", ANY),
    Tensor("stop_reason", "STRING", ANY),
    Tensor("weight_version", "STRING", ANY),
    Tensor("cumulative_logprob", "FP32", ANY),
    Tensor("kv_cache_hit_rate", "FP32", ANY),
    Tensor("kv_cache_reused_block", "INT32", ANY),
    Tensor("kv_cache_missed_block", "INT32", ANY),
    *(tensor for tensor in PERFORMANCE_OUTPUTS if tensor.name != "kv_cache_reused_blocks"),
)
_DEFAULTS = {
    "ignore_generation_config": True,
    "max_tokens": 32,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "penalize_prompt": True,
}
# None resets an option that beam search has no use for.
_BEAM_SEARCH_OVERRIDES = {
    "top_k": None,
    "top_p": None,
    "min_p": None,
    "seed": None,
    "best_of": None,
    "n": 1,
    "length_penalty": 0,
}


@dataclass(frozen=True, kw_only=True)
class LlmApiSettings(Settings):
    enable_lora: bool = option(
        False, Flag(), "Whether a request's `lora_path` may name a LoRA adapter in any folder of the server"
    )


def _parse(incoming: Incoming) -> ParsedRow:
    inputs = incoming.inputs
    check_parameters(incoming.parameters, [tensor.name for tensor in _INPUTS])
    refuse_phases(incoming.parameters)
    if len(inputs["text_input"]) != 1:
        raise RequestError(f"text_input must have 1 element, not {len(inputs['text_input'])}")
    options, client_names = direct_options(_INPUTS, inputs)
    if path := _adapter_path(inputs):
        options["lora_name"] = path
        client_names["lora_name"] = "lora_path"
    options["echo"] = not inputs.get("sampling_param_exclude_input_from_output")
    options["return_all_generated_tokens"] = True
    options["logprobs"] = 0 if inputs.get("return_cumulative_logprob") else None
    is_greedy = options.get("top_p") == 0 or not options.keys() & {"temperature", "top_k", "top_p"}
    if is_greedy:
        options |= {"temperature": 0, "top_p": 1}
    options = _DEFAULTS | options
    if options.get("beam_width", 1) > 1:
        options |= _BEAM_SEARCH_OVERRIDES
    with using_client_names(client_names):
        config = SamplingConfig.from_mapping(options)
    request = Request(inputs["text_input"][0], config, bool(inputs.get("streaming")))
    return ParsedRow(request, _LlmApiRenderer(inputs), client_names | {"prompt": "text_input"}, cancel_is_error=True)


def _adapter_path(inputs: Mapping[str, Any]) -> str | None:
    """The id and the name must come with a path, but the folder's content is what identifies an adapter."""
    checkpoint_format = inputs.get("lora_ckpt_source", "hf")
    if checkpoint_format != "hf":
        raise RequestError(f"lora_ckpt_source is {show(checkpoint_format)}, but only hf is supported")
    if not inputs.keys() & {"lora_id", "lora_path"}:
        return None
    if not inputs.keys() >= {"lora_id", "lora_name", "lora_path"} or not inputs["lora_path"]:
        raise RequestError("lora_id, lora_name and lora_path must be given together")
    return os.path.abspath(inputs["lora_path"])


@dataclass(frozen=True)
class _LlmApiRenderer:
    inputs: Mapping[str, Any]

    def __call__(self, result: Result, times: RowTimes) -> list[Outputs]:
        (best,) = result.completions
        # In the LLM API, EOS is no stop reason.
        stop_string = best.stop_reason if isinstance(best.stop_reason, str) else None
        optional = {
            "finish_reason": str(best.finish_reason),
            "stop_reason": str(stop_string),
            "cumulative_logprob": best.cumulative_logprob or 0.0,
            "weight_version": result.weight_version or "",
        }
        values = {name: value for name, value in optional.items() if self.inputs.get(f"return_{name}")}
        values["text_output"] = best.text
        if self.inputs.get("sampling_param_return_perf_metrics"):
            values |= _kv_cache_stats(result) | performance.timing_and_draft_stats(result, times)
        return [{name: [value] for name, value in values.items()}]


def _kv_cache_stats(result: Result) -> dict[str, float]:
    stats = performance.kv_cache_stats(result)
    num_reused = stats.pop("kv_cache_reused_blocks")
    num_missed = stats["kv_cache_alloc_new_blocks"]
    return {
        **stats,
        "kv_cache_reused_block": num_reused,
        "kv_cache_missed_block": num_missed,
        "kv_cache_hit_rate": num_reused / max(num_reused + num_missed, 1),
    }


LLM_API = Dialect("llm_api", _INPUTS, _OUTPUTS, _parse, settings=LlmApiSettings, stop_input="stop", stop_is_error=True)
