"""Headrace's own dialect, which reaches every feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.api.request import Prompt, Request, SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import Flag, parse_json, show, unknown_name
from headrace_triton.dialects.dialect import Dialect, Incoming, Row, client_parameters
from headrace_triton.dialects.native_outputs import OUTPUTS, Renderer
from headrace_triton.dialects.tensors import Tensor, direct_options

_SAME = "The option of that name"
_INPUTS = (
    Tensor("text_input", "STRING", (1,), "The prompt as text"),
    Tensor("input_ids", "INT32", (-1,), "The prompt as token ids"),
    Tensor("messages", "STRING", (1,), "The prompt as a JSON list of chat messages"),
    Tensor("stream", "BOOL", (1,), "Send the answer piece by piece"),
    Tensor("sampling_parameters", "STRING", (1,), "Options, as a JSON object"),
    Tensor("stop", "STRING", (-1,), _SAME, option="stop"),
    Tensor("images", "STRING", (-1,), _SAME, option="images", binary=True),
    Tensor("token_type_ids", "INT32", (-1,), _SAME, option="token_type_ids"),
    Tensor("decoder_input_ids", "INT32", (-1,), "The option `decoder_prompt`, as ids", option="decoder_prompt"),
    *(
        Tensor(name, "FP32", (-1, -1), _SAME, option=name)
        for name in ("prompt_embeds", "prompt_embedding_table", "encoder_input_features", "lora_weights")
    ),
    Tensor("lora_config", "INT32", (-1, 3), _SAME, option="lora_config"),
)
_PROMPTS = ("text_input", "input_ids", "messages")
_WITHOUT_PROMPT = {"open_session", "session_id", "prompt_embeds", "encoder_input_features"}
_OPTION_NAMES = {option.name for option in SamplingConfig.declared()} | {"stream"}


def _parse(incoming: Incoming) -> Row:
    inputs = incoming.inputs
    # Over HTTP, a misspelt input arrives as a parameter. So options go first, and the error suggests the input.
    options = _merge(
        {
            "the request parameters": client_parameters(incoming.parameters),
            "sampling_parameters": json_options(inputs.get("sampling_parameters", "")),
            "the inputs": direct_options(_INPUTS, inputs)[0] | {"stream": inputs.get("stream")},
        }
    )
    given = [name for name in _PROMPTS if name in inputs]
    if not given and any(options.get(name, False) is not False for name in _WITHOUT_PROMPT):
        inputs, given = {"input_ids": []}, ["input_ids"]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise RequestError(f"a request needs exactly one of text_input, input_ids and messages; this has {found}")
    prompt = _messages(inputs["messages"]) if given == ["messages"] else inputs[given[0]]
    streaming = options.pop("stream", False)
    request = Request(prompt, SamplingConfig(**options), streaming)
    return Row(request, Renderer(request), {"prompt": given[0]}, reports_timeout=True)


def json_options(text: str, name: str = "sampling_parameters") -> Mapping[str, Any]:
    options = parse_json(name, text) if text.strip() else {}
    if not isinstance(options, dict):
        raise RequestError(f"{name} must be a JSON object, not {show(options)}")
    return options


def _merge(sources: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source, values in sources.items():
        for name, value in _checked(source, values).items():
            if options.setdefault(name, value) is not value and not _are_equal(options[name], value):
                raise RequestError(f"{name} is {show(options[name])} in {origins[name]}, but {show(value)} in {source}")
            origins[name] = source
    return options


def _are_equal(one: Any, other: Any) -> bool:
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def _checked(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    input_names = {tensor.name for tensor in _INPUTS}
    for name in sorted(values.keys() - _OPTION_NAMES):
        if name in input_names:
            raise RequestError(f"{name} is an input tensor, and cannot be given in {source}")
        raise RequestError(unknown_name("option", name, _OPTION_NAMES | input_names))
    options = SamplingConfig.check_all({name: value for name, value in values.items() if name != "stream"})
    if values.get("stream") is not None:
        try:
            options["stream"] = Flag().convert(values["stream"])
        except ValueError:
            raise RequestError(f"stream must be {Flag()}, not {show(values['stream'])}") from None
    return options


def _messages(text: str) -> Prompt:
    messages = parse_json("messages", text)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RequestError(f"messages must be a JSON list of objects with a role and content, not {show(messages)}")
    return messages


NATIVE = Dialect("native", _INPUTS, OUTPUTS, _parse)
