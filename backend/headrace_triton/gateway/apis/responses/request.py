"""The body of `/v1/responses`, and the generation that it asks for."""

import secrets
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from headrace_triton.gateway.apis.options import (
    CHAT_OPTIONS,
    OPENAI_HINTS,
    SAMPLING_OPTIONS,
    Effort,
    effort_variables,
    format_constraint,
    tool_options,
)
from headrace_triton.gateway.bodies import Body, Strict, convert, unsupported
from headrace_triton.gateway.generation import Generation

LOGPROBS = "message.output_text.logprobs"


class _Tagged(msgspec.Struct, tag_field="type"):
    """Other keys of an item or a part, such as `status` and `annotations`, change no answer."""


class _InputText(_Tagged, tag="input_text"):
    text: str


class _OutputText(_Tagged, tag="output_text"):
    text: str


class _Refusal(_Tagged, tag="refusal"):
    refusal: str


class _InputImage(_Tagged, tag="input_image"):
    image_url: str


_Content = str | list[_InputText | _OutputText | _Refusal | _InputImage]


class _MessageItem(_Tagged, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _ReasoningText(msgspec.Struct):
    text: str


class _ReasoningItem(_Tagged, tag="reasoning"):
    content: list[_ReasoningText] | None = None
    summary: list[_ReasoningText] | None = None


class _CallItem(_Tagged, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _CallOutputItem(_Tagged, tag="function_call_output"):
    call_id: str
    output: _Content


_Item = _MessageItem | _ReasoningItem | _CallItem | _CallOutputItem


class _FunctionTool(msgspec.Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ForcedFunction(Strict, tag_field="type", tag="function"):
    name: str


class _AllowedTools(Strict, tag_field="type", tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_ForcedFunction]


class _TextFormat(Strict, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _TextConfig(Strict):
    format: _TextFormat = msgspec.field(default_factory=lambda: _TextFormat(type="text"))
    verbosity: Literal["medium"] = "medium"


class _ReasoningConfig(Strict):
    """The reasoning is returned whole, in place of any summary."""

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponseBody(Body, kw_only=True):
    input: str | list[dict[str, Any]] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: list[_FunctionTool] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ForcedFunction | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = msgspec.field(default_factory=_TextConfig)
    reasoning: _ReasoningConfig = msgspec.field(default_factory=_ReasoningConfig)
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = msgspec.field(
        default_factory=list
    )
    top_logprobs: int = 0
    metadata: Annotated[dict[str, str], msgspec.Meta(max_length=16)] = msgspec.field(default_factory=dict)
    stream: bool = False
    store: bool = True
    background: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    engine_options: ClassVar[tuple[str, ...]] = (*SAMPLING_OPTIONS, *CHAT_OPTIONS)
    without_effect: ClassVar[tuple[str, ...]] = (*OPENAI_HINTS, "max_tool_calls", "stream_options", "client_metadata")
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "truncation": ("disabled",),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "moderation": (),
    }

    @property
    def returns_logprobs(self) -> bool:
        return LOGPROBS in self.include or self.top_logprobs > 0


def input_items(body: ResponseBody) -> list[dict[str, Any]]:
    """Returns the body's own items in the form in which they are stored and listed."""
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = []
    for raw in given:
        item = {"type": "message", "id": f"item_{secrets.token_hex(12)}", "status": "completed"}
        item |= {key: value for key, value in raw.items() if value is not None}
        items.append(item)
    convert(items, list[_Item], "input")
    return list(map(_with_parts, items))


def _with_parts(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] != "message" or not isinstance(item["content"], str):
        return item
    if item["role"] == "assistant":
        return item | {"content": [{"type": "output_text", "text": item["content"], "annotations": []}]}
    return item | {"content": [{"type": "input_text", "text": item["content"]}]}


def generation_of(body: ResponseBody, items: list[dict[str, Any]], given: dict[str, Any]) -> Generation:
    """`items` is the whole conversation, and `given` has the request options that the body sets directly."""
    messages = _chat_messages(convert(items, list[_Item], "input"))
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    options = given | _tool_options(body) | {"max_tokens": body.max_output_tokens}
    options["chat_template_kwargs"] = effort_variables(body.reasoning.effort) | body.chat_template_kwargs or None
    if constraint := format_constraint(body.text.format.type, body.text.format.schema, "text.format"):
        if "structured_outputs" in given:
            raise unsupported("structured_outputs", given["structured_outputs"])
        options["structured_outputs"] = constraint
    if body.returns_logprobs:
        options["logprobs"] = body.top_logprobs
    return Generation(
        {"messages": msgspec.json.encode(messages)},
        options,
        {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"},
        streams=body.stream,
        allows_parallel_calls=body.parallel_tool_calls,
    )


def _tool_options(body: ResponseBody) -> dict[str, Any]:
    tools = body.tools
    choice: Any = body.tool_choice
    if isinstance(choice, _AllowedTools):
        names = {tool.name for tool in choice.tools}
        tools = [tool for tool in tools if tool.name in names]
        choice = choice.mode
    elif isinstance(choice, _ForcedFunction):
        choice = {"type": "function", "function": {"name": choice.name}}
    functions = []
    for tool in tools:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        function = {key: value for key, value in function.items() if value is not None}
        functions.append({"type": "function", "function": function})
    return tool_options(functions, choice)


def _chat_messages(items: list[_Item]) -> list[dict[str, Any]]:
    """The reasoning, the text and the calls of one turn are items of their own, but make one message."""
    messages: list[dict[str, Any]] = []
    tool_names: dict[str, str] = {}

    def assistant_turn(key: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(key):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item:
            case _MessageItem(role="assistant"):
                assistant_turn("content")["content"] = _content(item.content)
            case _MessageItem():
                messages.append({"role": item.role, "content": _content(item.content)})
            case _ReasoningItem():
                if reasoning := "".join(part.text for part in item.content or item.summary or []):
                    assistant_turn("reasoning")["reasoning"] = reasoning
            case _CallItem():
                tool_names[item.call_id] = item.name
                function = {"name": item.name, "arguments": item.arguments}
                assistant_turn("")["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
            case _CallOutputItem():
                result = {"tool_call_id": item.call_id, "name": tool_names.get(item.call_id)}
                messages.append({"role": "tool", "content": _content(item.output)} | result)
    return messages


def _content(content: _Content) -> Any:
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for part in content:
        if isinstance(part, _InputImage):
            parts.append({"type": "image_url", "image_url": {"url": part.image_url}})
        else:
            parts.append({"type": "text", "text": part.refusal if isinstance(part, _Refusal) else part.text})
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
