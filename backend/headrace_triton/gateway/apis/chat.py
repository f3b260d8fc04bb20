"""OpenAI's `/v1/chat/completions`."""

import contextlib
import time
from typing import Any, ClassVar, Literal

import msgspec

from headrace_triton.gateway.apis import logprobs
from headrace_triton.gateway.apis.options import (
    CHAT_OPTIONS,
    OPENAI_HINTS,
    CompletionFields,
    Effort,
    effort_variables,
    tool_options,
)
from headrace_triton.gateway.apis.tokens import ids_of, template_arguments
from headrace_triton.gateway.bodies import Strict, convert
from headrace_triton.gateway.calls import Call, Events, event, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import CallPart, Delta, Generation, Output, Usage, generate, generate_whole

DONE = b"data: [DONE]\n\n"


class _AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


class ChatBody(CompletionFields, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None

    engine_options: ClassVar[tuple[str, ...]] = (*CompletionFields.engine_options, *CHAT_OPTIONS, "mm_processor_kwargs")
    without_effect: ClassVar[tuple[str, ...]] = (*OPENAI_HINTS, "metadata", "store", "prediction")
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "echo": (False,),
        "spaces_between_special_tokens": (True, False),
        "functions": ([],),
        "function_call": ("none",),
        "audio": (),
        "moderation": (),
        "web_search_options": (),
        "truncate_prompt_tokens": (),
        "vllm_xargs": ({},),
    }


async def create(call: Call, body: ChatBody) -> dict[str, Any] | Events:
    """Answers a chat."""
    model = await call.resolve(body.model)
    generation = await offload(call.body_size, _generation, call, body)
    writer = _ChatWriter(call, body, model)
    if body.return_token_ids:
        writer.prompt_token_ids = await ids_of(call, model, generation.prompt, generation.options)
    if body.stream:
        return _stream(call, model, generation, writer)
    output = await generate_whole(call, model, generation)
    return await offload(output.num_bytes, writer.completion, output)


def _generation(call: Call, body: ChatBody) -> Generation:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
    options = body.options(call.options)
    names = {"messages": "messages", "logprobs": "top_logprobs", "tools": "tools", "tool_choice": "tool_choice"}
    names |= {"n": "n", "max_tokens": "max_tokens"}
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"
    if body.response_format is not None:
        names["structured_outputs"] = "response_format"
    if body.logprobs:
        options["logprobs"] = body.top_logprobs or 0
    variables = effort_variables(body.reasoning_effort)
    options["chat_template_kwargs"] = template_arguments(body, documents=body.documents, **variables)
    options |= tool_options(*_allowed_tools(body))
    return Generation(
        {"messages": msgspec.json.encode(body.messages)},
        options,
        names,
        streams=body.stream,
        has_continuous_usage=body.stream_options.continuous_usage_stats,
        returns_token_ids=body.return_token_ids,
        allows_parallel_calls=body.parallel_tool_calls,
    )


def _allowed_tools(body: ChatBody) -> tuple[list[dict[str, Any]], Any]:
    """Returns the tools and the choice. A choice of allowed tools hides the others from the model."""
    choice = body.tool_choice
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return body.tools, choice
    allowed = convert(choice.get("allowed_tools"), _AllowedTools, "tool_choice.allowed_tools")
    names = set(map(_tool_name, allowed.tools))
    return [tool for tool in body.tools if _tool_name(tool) in names], allowed.mode


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    return str(function.get("name")) if isinstance(function, dict) else ""


async def _stream(call: Call, model: ServedModel, generation: Generation, writer: "_ChatWriter") -> Events:
    async with contextlib.aclosing(generate(call, model, generation)) as outputs:
        async for output in outputs:
            if events := await offload(output.num_bytes, writer.chunks, output):
                yield events
    yield writer.last_chunks()


class _ChatWriter:
    def __init__(self, call: Call, body: ChatBody, model: ServedModel) -> None:
        self.prompt_token_ids: list[int] | None = None
        self._body = body
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": call.id, "object": kind, "created": int(time.time()), "model": model.name}
        self._begun: set[int] = set()
        self._usage = Usage()

    def completion(self, output: Output) -> dict[str, Any]:
        choices = []
        for delta in output.deltas:
            message = {"role": "assistant", "content": None if delta.calls else "", "refusal": None}
            choices.append(self._choice(delta) | {"message": message | self._content(delta)})
        usage = (output.usage or Usage()).for_openai()
        return self._head | {"choices": choices, "usage": usage} | self._extras(output)

    def chunks(self, output: Output) -> bytes:
        self._usage = output.usage or self._usage
        events = []
        for delta in output.deltas:
            if delta.index not in self._begun:
                # OpenAI's SDK would count the log-probs of a choice's first chunk twice, so that chunk has none.
                self._begun.add(delta.index)
                opening = {"index": delta.index, "logprobs": None, "finish_reason": None}
                events.append(self._chunk(opening | {"delta": {"role": "assistant", "content": ""}}, {}))
            content = self._content(delta)
            extras = self._extras(output)
            if content or extras or delta.finish_reason or delta.logprobs or delta.token_ids:
                events.append(self._chunk(self._choice(delta) | {"delta": content}, extras))
        return b"".join(events)

    def last_chunks(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._usage.for_openai()}) + DONE

    def _chunk(self, choice: dict[str, Any], extras: dict[str, Any]) -> bytes:
        chunk = self._head | {"choices": [choice]} | extras
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage.for_openai()
        return event(chunk)

    def _content(self, delta: Delta) -> dict[str, Any]:
        content: dict[str, Any] = {}
        if delta.reasoning and self._body.include_reasoning:
            # vLLM's clients read the first name, and those of DeepSeek and SGLang the second.
            content["reasoning"] = delta.reasoning
            content["reasoning_content"] = delta.reasoning
        if delta.text:
            content["content"] = delta.text
        if delta.calls:
            content["tool_calls"] = list(map(self._tool_call, delta.calls))
        return content

    def _tool_call(self, part: CallPart) -> dict[str, Any]:
        place = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return place | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return place | {"id": part.id, "type": "function", "function": function}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        body = self._body
        choice: dict[str, Any] = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if body.logprobs:
            content = logprobs.for_chat(delta.logprobs, body.top_logprobs or 0, body.return_tokens_as_token_ids)
            choice["logprobs"] = {"content": content}
        if delta.stop_string is not None:
            choice["stop_reason"] = delta.stop_string
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _extras(self, output: Output) -> dict[str, Any]:
        """Returns vLLM's fields about the whole request. A stream has each of them once."""
        extras: dict[str, Any] = {}
        if self.prompt_token_ids is not None:
            extras["prompt_token_ids"] = self.prompt_token_ids
            self.prompt_token_ids = None
        if output.prompt_logprobs is not None:
            extras["prompt_logprobs"] = logprobs.for_prompt(output.prompt_logprobs)
        if output.kv_transfer_params is not None:
            extras["kv_transfer_params"] = output.kv_transfer_params
        return extras
