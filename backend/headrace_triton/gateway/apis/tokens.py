"""vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np

from headrace_triton.gateway.apis.options import TokenIds, as_ids, tool_options
from headrace_triton.gateway.bodies import Body
from headrace_triton.gateway.calls import Call
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.triton import Input, Tensors

_PROMPT_OPTIONS = ("add_special_tokens", "chat_template_kwargs", "tools", "tool_choice", "tool_format")
_CLIENT_NAMES = {"text_input": "prompt", "input_ids": "tokens", "messages": "messages"}


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    return_token_strs: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    engine_options: ClassVar[tuple[str, ...]] = ("add_special_tokens", "tool_format", "tool_choice")


class DetokenizeBody(Body, kw_only=True):
    tokens: TokenIds


def template_arguments(body: Any, **defaults: Any) -> dict[str, Any] | None:
    """Returns a body's `chat_template_kwargs`, with the arguments that vLLM has as fields of their own."""
    names = ("chat_template", "add_generation_prompt", "continue_final_message")
    arguments = defaults | {name: getattr(body, name) for name in names}
    return {name: value for name, value in arguments.items() if value is not None} | body.chat_template_kwargs or None


async def tokenize(call: Call, body: TokenizeBody) -> dict[str, Any]:
    """Returns the token ids of a text or of a chat."""
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("a request needs exactly one of prompt and messages", param="prompt")
    model = await call.resolve(body.model)
    options = call.options | {"chat_template_kwargs": template_arguments(body)}
    options |= tool_options(body.tools, call.options.get("tool_choice"))
    prompt: dict[str, Input] = {"messages": msgspec.json.encode(body.messages)}
    if body.prompt is not None:
        prompt = {"text_input": body.prompt}
    outputs = ("output_ids", "tokens") if body.return_token_strs else ("output_ids",)
    response = await _tokenize(call, model, prompt, options, outputs)
    token_ids = response.array("output_ids", np.int32).tolist()
    return {
        "count": len(token_ids),
        "max_model_len": model.description.max_model_len,
        "tokens": token_ids,
        "token_strs": msgspec.Raw(response.strings("tokens")[0]) if body.return_token_strs else None,
    }


async def detokenize(call: Call, body: DetokenizeBody) -> dict[str, Any]:
    """Returns the text of token ids, with its special tokens."""
    return {"prompt": await text_of(call, await call.resolve(body.model), body.tokens)}


async def ids_of(call: Call, model: ServedModel, prompt: Mapping[str, Input], options: Mapping[str, Any]) -> list[int]:
    """Returns the ids that a generation with this prompt and these options starts from."""
    given = prompt.get("input_ids")
    if not isinstance(given, np.ndarray):
        given = (await _tokenize(call, model, prompt, options, ["output_ids"])).array("output_ids", np.int32)
    return list(given.tolist())


async def text_of(call: Call, model: ServedModel, token_ids: Sequence[int]) -> str:
    if not token_ids:
        return ""
    inputs: dict[str, Input] = {"task": "detokenize", "input_ids": as_ids(token_ids)}
    request = call.request(model, inputs, {"skip_special_tokens": False}, _CLIENT_NAMES)
    return (await call.services.triton.ask(request)).strings("text_output")[0].decode()


async def _tokenize(
    call: Call, model: ServedModel, prompt: Mapping[str, Input], options: Mapping[str, Any], outputs: Sequence[str]
) -> Tensors:
    relevant = {name: options.get(name) for name in _PROMPT_OPTIONS}
    request = call.request(model, {"task": "tokenize", **prompt}, relevant, _CLIENT_NAMES, outputs)
    return await call.services.triton.ask(request)
