"""The `tensorrt_llm` model: token ids in, token ids out."""

import difflib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.errors import RequestError
from headrace.options import Flag, is_integer, option, show
from headrace.request import Request, Result, SamplingConfig
from headrace_triton.dialects.dialect import Dialect, Incoming, Outputs, Row, Settings, Times, client_names
from headrace_triton.dialects.tensorrt import performance
from headrace_triton.dialects.tensorrt.tensors import INPUTS, OUTPUTS
from headrace_triton.dialects.tensorrt.words import unpack_words
from headrace_triton.dialects.tensors import direct_options, unsupported

_DEFAULTS = {
    "end_id": -1,
    "temperature": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "min_length": 1,
    "seed": 0,
    "penalize_prompt": True,
    "include_stop_str_in_output": True,
}
_LARGEST_TOP_K = 1024
_NAMES = {"prompt": "input_ids", "stop_token_sequences": "stop_words_list", "bad_token_sequences": "bad_words_list"}
_OPTION_NAMES = {option.name for option in SamplingConfig.declared()} | {tensor.name for tensor in INPUTS}
_SWITCH_OF_NVIDIAS_CLIENT = "Streaming"


@dataclass(frozen=True, kw_only=True)
class CoreSettings(Settings):
    exclude_input_in_output: bool = option(False, Flag(), "The default of the input of that name")
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of `text_output`")


def parse_core(incoming: Incoming, renamed: Mapping[str, str] | None = None) -> Row:
    """`renamed` has the client's own names for inputs, where they differ."""
    inputs, settings = incoming.inputs, incoming.settings
    check_parameters(incoming.parameters, (renamed or {}).values())
    if len(inputs.get("decoder_input_ids", ())) > 1:  # the stock ensemble always sends one pad id
        raise RequestError(unsupported("decoder_input_ids", inputs["decoder_input_ids"], "an encoder"))
    options, sources = direct_options(INPUTS, inputs)
    names = {name: (renamed or {}).get(source, source) for name, source in (_NAMES | sources).items()}
    streaming = bool(inputs.get("streaming"))
    options |= {name: unpack_words(source, inputs.get(source)) for name, source in _NAMES.items() if name != "prompt"}
    options |= {
        "echo": not (streaming or inputs.get("exclude_input_in_output", settings.exclude_input_in_output)),
        "skip_special_tokens": settings.skip_special_tokens,
    }
    with client_names(names):
        config = _sampling_config(options)
    render = functools.partial(_render, _switched_on(inputs), config.end_id, incoming.batch_index)
    return Row(Request(_prompt(inputs), config, streaming), render, names)


def check_parameters(parameters: Mapping[str, Any], other_names: Collection[str] = ()) -> None:
    """Over HTTP, a misspelt input arrives as a parameter. One that is like no option is the client's own business."""
    if (kind := parameters.get("request_type", "context_and_generation")) != "context_and_generation":
        raise RequestError(unsupported("request_type", kind, "prefill and decode apart"))
    for name in sorted(parameters.keys() - {"id", _SWITCH_OF_NVIDIAS_CLIENT}):
        if near := difflib.get_close_matches(name[:100], {*_OPTION_NAMES, *other_names}, n=1, cutoff=0.8):
            hint = "" if near[0] == name else f"; did you mean {near[0]!r}?"
            raise RequestError(f"{show(name)} is no input of this model, and would have no effect{hint}")


def _prompt(inputs: Mapping[str, Any]) -> list[int]:
    token_ids, length = inputs.get("input_ids"), inputs.get("input_lengths")
    if not token_ids:
        raise RequestError("input_ids is missing or empty; it needs at least 1 token")
    if length is not None and not (is_integer(length) and 0 < length <= len(token_ids)):
        raise RequestError(f"input_lengths is {show(length)}; it must be from 1 to {len(token_ids)}, as input_ids is")
    return list(token_ids[:length])


def _sampling_config(options: dict[str, Any]) -> SamplingConfig:
    if isinstance(options.get("top_p"), float | int) and options["top_p"] <= 0:
        del options["top_p"]
    checked = _DEFAULTS | SamplingConfig.normalise(options)
    top_k = min(max(int(checked.get("top_k", 0)), 0), _LARGEST_TOP_K)
    greedy = {} if top_k or "top_p" in checked else {"temperature": 0}
    return SamplingConfig.from_mapping({"top_p": 1.0} | checked | {"top_k": top_k} | greedy)


def _switched_on(inputs: Mapping[str, Any]) -> set[str]:
    return {name.removeprefix("return_") for name, value in inputs.items() if name.startswith("return_") and value}


def _render(wanted: set[str], end_id: int | None, batch_index: int | None, result: Result, times: Times) -> Outputs:
    token_ids = result.token_ids
    if result.completions[0].stop_reason == end_id:
        token_ids = token_ids[:-1]
    counts = {"num_input_tokens": result.num_input_tokens, "num_output_tokens": len(token_ids)}
    scalars: dict[str, Any] = {"sequence_length": len(token_ids)} | {
        name: counts[name] for name in wanted & counts.keys()
    }
    if batch_index is not None:
        scalars["batch_index"] = batch_index
    if "text" in wanted:
        scalars["text_output"] = result.text
    if wanted & {"perf_metrics", "kv_cache_reuse_stats"}:
        scalars |= performance.block_figures(result)
    if "perf_metrics" in wanted:
        scalars |= performance.other_figures(times)
    return {"output_ids": [[token_ids]]} | {name: [[value]] for name, value in scalars.items()}


TENSORRT_LLM = Dialect(
    "tensorrt_llm", INPUTS, OUTPUTS, parse_core, settings=CoreSettings, batched=True, stop_input="stop"
)
