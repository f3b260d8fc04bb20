"""The `tensorrt_llm` model: token ids in, token ids out."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.api.request import Request, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import Choice, Flag, Integer, is_integer, show
from headrace.base.options import option
from headrace.integration import InputProcessor
from headrace_triton.dialects.dialect import Dialect, Incoming, Row, Settings, client_names
from headrace_triton.dialects.tensorrt.options import INDIRECT_NAMES, sampling_config
from headrace_triton.dialects.tensorrt.phases import refuse_phases, transfer_params
from headrace_triton.dialects.tensorrt.processing import pad_id_of
from headrace_triton.dialects.tensorrt.responses import CoreRenderer
from headrace_triton.dialects.tensorrt.tensors import INPUTS, OUTPUTS
from headrace_triton.dialects.tensors import direct_options

_OPTION_NAMES = {option.name for option in SamplingConfig.declared()} | {tensor.name for tensor in INPUTS}
_CLIENTS_OWN = ("id", "session_id", "Streaming")  # the last is a switch of NVIDIA's client


@dataclass(frozen=True, kw_only=True)
class CoreSettings(Settings):
    exclude_input_in_output: bool = option(False, Flag(), "The default of the input of that name")
    skip_special_tokens: bool = option(True, Flag(), "Leave special tokens out of `text_output`")
    normalize_log_probs: bool = option(True, Flag(), "Over the top k, for a request that samples from several")
    max_beam_width: int | None = option(None, Integer(1), "Default: the engine's max_batch_size")
    decoding_mode: str = option(
        "auto",
        Choice("auto", "top_k", "top_p", "top_k_top_p", "beam_search", "medusa", "lookahead"),
        "Which inputs choose the tokens, or who drafts",
    )


def parse_core(incoming: Incoming, renamed: Mapping[str, str] | None = None) -> Row:
    """`renamed` has the client's own names for inputs, where they differ."""
    inputs, settings = incoming.inputs, incoming.settings
    check_parameters(incoming.parameters, (renamed or {}).values())
    if not incoming.input_processor.model.generates:
        raise RequestError("this model only encodes, and TensorRT-LLM's tensors have no place for its answer")
    options, sources = direct_options(INPUTS, inputs)
    options |= {"decoder_prompt": _decoder_prompt(inputs, incoming.input_processor), "images": inputs.get("images")}
    if renamed is not None:
        refuse_phases(incoming.parameters)
    options["kv_transfer_params"] = transfer_params(incoming.parameters, inputs.get("context_phase_params"))
    names = {name: (renamed or {}).get(source, source) for name, source in (INDIRECT_NAMES | sources).items()}
    with client_names(names):
        config = sampling_config(options, inputs, settings)
    has_audio = config.encoder_input_features is not None
    prompt = [] if has_audio and (config.decoder_prompt or not inputs.get("input_ids")) else _trimmed(inputs, "input")
    request = Request(prompt, config, bool(inputs.get("streaming")))
    render = CoreRenderer(request, inputs, incoming.batch_index)
    return Row(request, render, names, cancel_handle=render.cancel_handle)


def check_parameters(parameters: Mapping[str, Any], other_names: Collection[str] = ()) -> None:
    """Over HTTP, a misspelt input arrives as a parameter. One that is like no option is the client's own business."""
    for name in sorted(parameters.keys() - {*_CLIENTS_OWN, "request_type"}):
        meant = f"request_{name}" if f"request_{name}" in _OPTION_NAMES else name[:100]
        if near := difflib.get_close_matches(meant, {*_OPTION_NAMES, *other_names}, n=1, cutoff=0.8):
            hint = "" if near[0] == name else f"; did you mean {near[0]!r}?"
            raise RequestError(f"{show(name)} is no input of this model, and would have no effect{hint}")


def _trimmed(inputs: Mapping[str, Any], name: str) -> list[int]:
    token_ids, length = inputs.get(f"{name}_ids"), inputs.get(f"{name}_lengths")
    if not token_ids:
        raise RequestError(f"{name}_ids is missing or empty; it needs at least 1 token")
    if length is not None and not (is_integer(length) and 0 < length <= len(token_ids)):
        raise RequestError(f"{name}_lengths is {show(length)}; it must be from 1 to {len(token_ids)}, as {name}_ids is")
    return list(token_ids[:length])


def _decoder_prompt(inputs: Mapping[str, Any], input_processor: InputProcessor) -> list[int] | None:
    """The stock ensemble always sends one pad id, which asks for nothing."""
    given = inputs.get("decoder_input_ids", ())
    if not given or (input_processor.model.encoder is None and len(given) == 1):
        return None
    token_ids = _trimmed(inputs, "decoder_input")
    return None if token_ids == [inputs.get("pad_id", pad_id_of(input_processor))] else token_ids


TENSORRT_LLM = Dialect(
    "tensorrt_llm", INPUTS, OUTPUTS, parse_core, settings=CoreSettings, batched=True, stop_input="stop"
)
