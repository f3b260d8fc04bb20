"""The `tensorrt_llm` model, which takes token ids and gives token ids."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from headrace.api.request import Request, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import is_integer
from headrace.integration import InputProcessor
from headrace_triton.dialects.dialect import Dialect, Incoming, ParsedRow, using_client_names
from headrace_triton.dialects.tensorrt.options import INDIRECT_INPUT_NAMES, CoreSettings, sampling_config
from headrace_triton.dialects.tensorrt.phases import refuse_phases, unpack_transfer_params
from headrace_triton.dialects.tensorrt.processing import pad_id_of
from headrace_triton.dialects.tensorrt.responses import CoreRenderer
from headrace_triton.dialects.tensorrt.tensors import INPUTS, OUTPUTS
from headrace_triton.dialects.tensors import direct_options

_KNOWN_NAMES = {option.name for option in SamplingConfig.declared()} | {tensor.name for tensor in INPUTS}
# `Streaming` is a switch of NVIDIA's own client.
_ALLOWED_PARAMETERS = {"id", "session_id", "Streaming", "request_type"}


def parse_core(incoming: Incoming, renamed_inputs: Mapping[str, str] | None = None) -> ParsedRow:
    """A text model passes `renamed_inputs`, which has its client's names for the inputs of this model."""
    inputs = incoming.inputs
    renamed = renamed_inputs or {}
    check_parameters(incoming.parameters, renamed.values())
    if not incoming.input_processor.model.is_generative:
        raise RequestError("this model only encodes, and TensorRT-LLM's tensors have no place for its answer")
    options, input_names = direct_options(INPUTS, inputs)
    options["decoder_prompt"] = _decoder_prompt(inputs, incoming.input_processor)
    options |= {name: inputs.get(name) for name in ("images", "videos", "mm_processor_kwargs")}
    options["mrope_cos_sin"] = _mrope_cos_sin(inputs, incoming.input_processor.model.mrope_dim)
    input_names["mrope_cos_sin"] = "mrope_rotary_cos_sin"
    if renamed_inputs is not None:
        refuse_phases(incoming.parameters)
    options["kv_transfer_params"] = unpack_transfer_params(incoming.parameters, inputs.get("context_phase_params"))
    client_names = {option: renamed.get(name, name) for option, name in (INDIRECT_INPUT_NAMES | input_names).items()}
    with using_client_names(client_names):
        config = sampling_config(options, inputs, incoming.settings)
    request = Request(_prompt(inputs, config), config, bool(inputs.get("streaming")))
    render = CoreRenderer(request, inputs, incoming.batch_index)
    return ParsedRow(request, render, client_names, cancel_handle=render.cancel_handle)


def check_parameters(parameters: Mapping[str, Any], other_names: Collection[str] = ()) -> None:
    """Over HTTP, a misspelled input arrives as a parameter. One that resembles no input or option is ignored."""
    for name in sorted(parameters.keys() - _ALLOWED_PARAMETERS):
        meant = f"request_{name}" if f"request_{name}" in _KNOWN_NAMES else name[:100]
        if matches := difflib.get_close_matches(meant, {*_KNOWN_NAMES, *other_names}, n=1, cutoff=0.8):
            hint = "" if matches[0] == name else f"; did you mean {matches[0]!r}?"
            raise RequestError(f"{show(name)} is no input of this model, and would have no effect{hint}")


def _prompt(inputs: Mapping[str, Any], config: SamplingConfig) -> list[int]:
    has_audio = config.encoder_input_features is not None
    if has_audio and (config.decoder_prompt or not inputs.get("input_ids")):
        return []
    return _unpadded_ids(inputs, "input_ids", "input_lengths")


def _mrope_cos_sin(inputs: Mapping[str, Any], rotary_dim: int) -> np.ndarray | None:
    """TensorRT-LLM has a row for every position of the context, in which each cosine is followed by its sine."""
    values = inputs.get("mrope_rotary_cos_sin", np.empty(0))
    if not values.size:
        return None
    if not rotary_dim:
        raise RequestError("mrope_rotary_cos_sin needs a model with multimodal RoPE on Headrace's own layers")
    if values.size % rotary_dim:
        raise RequestError(f"mrope_rotary_cos_sin has {values.size} values, which are no rows of {rotary_dim}")
    pairs = values.reshape(-1, rotary_dim // 2, 2)[: len(inputs.get("input_ids", ()))]
    return np.concatenate([pairs[..., 0], pairs[..., 1]], axis=1)


def _decoder_prompt(inputs: Mapping[str, Any], input_processor: InputProcessor) -> list[int] | None:
    """NVIDIA's ensemble always sends one pad id, which stands for no decoder prompt."""
    given = inputs.get("decoder_input_ids", ())
    if not given or (input_processor.model.encoder is None and len(given) == 1):
        return None
    token_ids = _unpadded_ids(inputs, "decoder_input_ids", "decoder_input_lengths")
    return None if token_ids == [inputs.get("pad_id", pad_id_of(input_processor))] else token_ids


def _unpadded_ids(inputs: Mapping[str, Any], ids_name: str, length_name: str) -> list[int]:
    token_ids = inputs.get(ids_name)
    length = inputs.get(length_name)
    if not token_ids:
        raise RequestError(f"{ids_name} is missing or empty; it needs at least 1 token")
    if length is not None and not (is_integer(length) and 0 < length <= len(token_ids)):
        raise RequestError(f"{length_name} is {show(length)}; it must be from 1 to {len(token_ids)}, as {ids_name} is")
    return list(token_ids[:length])


TENSORRT_LLM = Dialect(
    "tensorrt_llm", INPUTS, OUTPUTS, parse_core, settings=CoreSettings, batched=True, stop_input="stop"
)
