"""Headrace's own dialect, which reaches every feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import Prompt, Request, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show, unknown_name
from headrace.base.option_types import Flag, Names
from headrace.base.options import option
from headrace_triton.dialects.dialect import (
    Dialect,
    Incoming,
    Outputs,
    ParsedRow,
    Settings,
    client_parameters,
    parse_json_object,
)
from headrace_triton.dialects.native_lists import LIST_INPUTS, parse_element
from headrace_triton.dialects.native_outputs import OUTPUTS, NativeRenderer
from headrace_triton.dialects.native_tokens import TOKEN_TASKS, run_token_task
from headrace_triton.dialects.tensors import ANY, MATRIX, ONE, Tensor, direct_options

TASKS = (*TOKEN_TASKS, "describe", "cancel")


@dataclass(frozen=True, kw_only=True)
class NativeSettings(Settings):
    served_model_name: Sequence[str] = option(
        (), Names(), "The names by which the OpenAI gateway serves the model. The default is the model's own."
    )


def _option_input(name: str, data_type: str, dims: tuple[int, ...], help: str, binary: bool = False) -> Tensor:
    """Declares an input that sets the request option of the same name."""
    return Tensor(name, data_type, dims, f"{help}. It sets the request option `{name}`", option=name, binary=binary)


_INPUTS = (
    Tensor("text_input", "STRING", ONE, "The prompt as text. No chat template is applied to it"),
    Tensor("input_ids", "INT32", ANY, "The prompt as token ids"),
    Tensor("messages", "STRING", ONE, "The prompt as a JSON list of chat messages, which the chat template formats"),
    Tensor("texts", "STRING", ANY, "Many texts to embed or to classify, in place of a prompt"),
    Tensor("documents", "STRING", ANY, "Many texts that a cross-encoder scores against the query in `text_input`"),
    Tensor("task", "STRING", ONE, f"One of {', '.join(f'`{task}`' for task in TASKS)}, in place of running the model"),
    Tensor("continuous_usage", "BOOL", ONE, "Whether every response of a stream has the numbers of tokens so far"),
    Tensor("stream", "BOOL", ONE, "Whether tokens are sent as they are generated, rather than in one last response"),
    Tensor("sampling_parameters", "STRING", ONE, "Any request options as a JSON object, such as `max_tokens`"),
    _option_input("stop", "STRING", ANY, "The strings that end generation when they appear in the output"),
    _option_input("images", "STRING", ANY, "The images for a vision-language model", binary=True),
    _option_input("videos", "STRING", ANY, "The video files for a vision-language model", binary=True),
    _option_input("audio", "STRING", ANY, "The audio file for Whisper, or those for a decoder that hears", binary=True),
    _option_input("token_type_ids", "INT32", ANY, "The segment id of each prompt token, for an encoder such as BERT"),
    Tensor(
        "decoder_input_ids",
        "INT32",
        ANY,
        "The token ids that an encoder-decoder's decoder starts from. It sets the request option `decoder_prompt`",
        option="decoder_prompt",
    ),
    _option_input("prompt_embeds", "FP32", MATRIX, "The prompt as input embeddings, with a row for each position"),
    _option_input(
        "prompt_embedding_table",
        "FP32",
        MATRIX,
        "The embeddings of the prompt's token ids that lie past the vocabulary",
    ),
    _option_input("encoder_input_features", "FP32", MATRIX, "The log-mel spectrogram for Whisper's encoder"),
    _option_input("lora_weights", "FP32", MATRIX, "A LoRA adapter's weights, in TensorRT-LLM's packed format"),
    _option_input("lora_config", "INT32", (-1, 3), "The module id, layer and rank of each row of `lora_weights`"),
)
_INPUT_NAMES = {tensor.name for tensor in _INPUTS}
_PROMPT_INPUTS = ("text_input", "input_ids", "messages")
_OPTIONS_THAT_NEED_NO_PROMPT = {"open_session", "session_id", "prompt_embeds", "encoder_input_features", "audio"}
_OPTION_NAMES = {option.name for option in SamplingConfig.declared()} | {"stream"}


def _parse(incoming: Incoming) -> ParsedRow:
    inputs = incoming.inputs
    options = _read_options(incoming)
    if inputs.keys() & LIST_INPUTS:
        return parse_element(incoming, options)
    prompt_name, prompt = _find_prompt(inputs, options)
    streaming = options.pop("stream", False)
    request = Request(prompt, SamplingConfig(**options), streaming)
    renderer = NativeRenderer(
        request, inputs.get("continuous_usage", False), incoming.input_processor.model.speculates_by_default
    )
    return ParsedRow(request, renderer, {"prompt": prompt_name}, reports_timeout=True)


def _run_task(incoming: Incoming) -> Outputs:
    """The tasks that concern the server and not a prompt never get here."""
    inputs = incoming.inputs
    if inputs["task"] not in TOKEN_TASKS:
        raise RequestError(unknown_name("task", inputs["task"], TASKS))
    if lists := inputs.keys() & LIST_INPUTS:
        raise RequestError(f"{min(lists)} cannot be combined with task")
    options = _read_options(incoming)
    options.pop("stream", None)
    return run_token_task(inputs["task"], *_find_prompt(inputs, {}), options, incoming.input_processor)


def _read_options(incoming: Incoming) -> dict[str, Any]:
    inputs = incoming.inputs
    # Over HTTP, a misspelled input arrives as a parameter. So options go first, and their error suggests the input.
    json_options = parse_json_object("sampling_parameters", inputs.get("sampling_parameters", ""))
    input_options, _ = direct_options(_INPUTS, inputs)
    return _merge_options(
        {
            "the request parameters": client_parameters(incoming.parameters),
            "sampling_parameters": json_options,
            "the inputs": input_options | {"stream": inputs.get("stream")},
        }
    )


def _find_prompt(inputs: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[str, Prompt]:
    """Returns the name of the input that holds the prompt, and the prompt."""
    given = [name for name in _PROMPT_INPUTS if name in inputs]
    if not given and any(options.get(name, False) is not False for name in _OPTIONS_THAT_NEED_NO_PROMPT):
        return "input_ids", []
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise RequestError(f"a request needs exactly one of text_input, input_ids and messages; this has {found}")
    (name,) = given
    if name == "messages":
        return name, _parse_messages(inputs[name])
    return name, inputs[name]


def _merge_options(values_by_origin: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """An option may be given in several places, but only with the same value."""
    options: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, values in values_by_origin.items():
        for name, value in _check_options(origin, values).items():
            earlier = options.setdefault(name, value)
            if earlier is not value and not _are_equal(earlier, value):
                raise RequestError(f"{name} is {show(earlier)} in {origins[name]}, but {show(value)} in {origin}")
            origins[name] = origin
    return options


def _are_equal(first: Any, second: Any) -> bool:
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else bool(first == second)


def _check_options(origin: str, values: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := values.keys() - _OPTION_NAMES:
        name = min(unknown)
        if name in _INPUT_NAMES:
            raise RequestError(f"{name} is an input tensor, and cannot be given in {origin}")
        raise RequestError(unknown_name("option", name, _OPTION_NAMES | _INPUT_NAMES))
    options = SamplingConfig.check_all({name: value for name, value in values.items() if name != "stream"})
    if values.get("stream") is not None:
        try:
            options["stream"] = Flag().convert(values["stream"])
        except ValueError:
            raise RequestError(f"stream must be {Flag()}, not {show(values['stream'])}") from None
    return options


def _parse_messages(text: str) -> Prompt:
    messages = parse_json("messages", text)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RequestError(f"messages must be a JSON list of objects with a role and content, not {show(messages)}")
    return messages


NATIVE = Dialect(
    "native", _INPUTS, OUTPUTS, _parse, _run_task, task_input="task", list_inputs=LIST_INPUTS, settings=NativeSettings
)
