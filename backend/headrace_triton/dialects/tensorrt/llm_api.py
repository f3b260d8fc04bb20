"""The other model that NVIDIA names `tensorrt_llm`: the one over its LLM API, which takes text."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.api.request import Request, SamplingConfig
from headrace.api.result import Result
from headrace.base.errors import RequestError
from headrace.base.option_types import Flag, show
from headrace.base.options import option
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Row, Settings, Times, client_names
from headrace_triton.dialects.tensorrt import performance
from headrace_triton.dialects.tensorrt.core import check_parameters
from headrace_triton.dialects.tensorrt.phases import refuse_phases
from headrace_triton.dialects.tensorrt.tensors import OURS, PERFORMANCE_OUTPUTS
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, direct_options

_PREFIX = "sampling_param_"
_OPTION_TYPES = (
    {"seed": "UINT64"}
    | dict.fromkeys(("max_tokens", "top_k", "best_of", "beam_width"), "INT32")
    | dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), "FP32")
)
_INPUTS = (
    Tensor("text_input", "STRING", ANY, required=True),
    *(Tensor(name, "BOOL", ONE) for name in ("streaming", "stop", "return_finish_reason", "return_stop_reason")),
    *(Tensor(_PREFIX + name, "BOOL", ONE) for name in ("exclude_input_from_output", "return_perf_metrics")),
    *(Tensor(_PREFIX + name, data_type, ONE, option=name) for name, data_type in _OPTION_TYPES.items()),
    Tensor(f"{_PREFIX}stop", "STRING", ANY, option="stop"),
    Tensor("lora_id", "UINT64", ONE),
    Tensor("lora_path", "STRING", ONE),
    Tensor("lora_ckpt_source", "STRING", ONE),
    *(Tensor(f"return_{name}", "BOOL", ONE) for name in ("cumulative_logprob", "weight_version")),
    *(
        tensor
        for tensor in OURS
        if tensor.option in ("cache_salt", "priority", "timeout", "lora_name", "data_parallel_rank", "routing_key")
    ),
)
_OUTPUTS = (
    *(Tensor(name, "STRING", ANY) for name in ("text_output", "finish_reason", "stop_reason", "weight_version")),
    *(Tensor(name, "FP32", ANY) for name in ("cumulative_logprob", "kv_cache_hit_rate")),
    *(Tensor(f"kv_cache_{of}_block", "INT32", ANY) for of in ("reused", "missed")),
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


@dataclass(frozen=True, kw_only=True)
class LlmApiSettings(Settings):
    enable_lora: bool = option(False, Flag(), "Let a request's `lora_path` name any adapter on the server")


def _adapter_path(inputs: Mapping[str, Any]) -> str | None:
    """The id and the name must come with a path, but the folder's content is what identifies an adapter."""
    if (source := inputs.get("lora_ckpt_source", "hf")) != "hf":
        raise RequestError(f"lora_ckpt_source is {show(source)}, but only hf is supported")
    if not inputs.keys() & {"lora_id", "lora_path"}:
        return None
    if not inputs.keys() >= {"lora_id", "lora_name", "lora_path"} or not inputs["lora_path"]:
        raise RequestError("lora_id, lora_name and lora_path must be given together")
    return os.path.abspath(inputs["lora_path"])


def _parse(incoming: Incoming) -> Row:
    inputs = incoming.inputs
    check_parameters(incoming.parameters, [tensor.name for tensor in _INPUTS])
    refuse_phases(incoming.parameters)
    if len(inputs["text_input"]) != 1:
        raise RequestError(f"text_input must have 1 element, not {len(inputs['text_input'])}")
    options, names = direct_options(_INPUTS, inputs)
    if path := _adapter_path(inputs):
        options["lora_name"] = path
        names["lora_name"] = "lora_path"
    options["echo"] = not inputs.get(f"{_PREFIX}exclude_input_from_output")
    options |= {"return_all_generated_tokens": True, "logprobs": 0 if inputs.get("return_cumulative_logprob") else None}
    if options.get("top_p") == 0 or not options.keys() & {"temperature", "top_k", "top_p"}:
        options |= {"temperature": 0, "top_p": 1}
    options = _DEFAULTS | options
    if options.get("beam_width", 1) > 1:
        options |= dict.fromkeys(("top_k", "top_p", "min_p", "seed", "best_of")) | {"n": 1, "length_penalty": 0}
    with client_names(names):
        config = SamplingConfig.from_mapping(options)

    def render(result: Result, times: Times) -> list[Outputs]:
        (best,) = result.completions
        reasons = {
            "finish_reason": str(best.finish_reason),
            "stop_reason": str(best.stop_reason if isinstance(best.stop_reason, str) else None),  # EOS counts as none
            "cumulative_logprob": best.cumulative_logprob or 0.0,
            "weight_version": result.weight_version or "",
        }
        values = {"text_output": best.text} | {
            name: one for name, one in reasons.items() if inputs.get(f"return_{name}")
        }
        if inputs.get(f"{_PREFIX}return_perf_metrics"):
            values |= _block_figures(result) | performance.other_figures(result, times)
        return [{name: [value] for name, value in values.items()}]

    request = Request(inputs["text_input"][0], config, bool(inputs.get("streaming")))
    return Row(request, render, names | {"prompt": "text_input"}, cancel_is_error=True)


def _block_figures(result: Result) -> dict[str, float]:
    figures = performance.block_figures(result)
    reused, missed = figures.pop("kv_cache_reused_blocks"), figures["kv_cache_alloc_new_blocks"]
    rate = reused / max(reused + missed, 1)
    return {**figures, "kv_cache_reused_block": reused, "kv_cache_missed_block": missed, "kv_cache_hit_rate": rate}


LLM_API = Dialect("llm_api", _INPUTS, _OUTPUTS, _parse, settings=LlmApiSettings, stop_input="stop", stop_is_error=True)
