"""The body of Anthropic's `/v1/messages`, and the generation that it asks for."""

from typing import Any, ClassVar, Literal

import msgspec

from headrace_triton.gateway.apis.options import CHAT_OPTIONS, SAMPLING_OPTIONS, Effort, tool_options
from headrace_triton.gateway.bodies import Body, Strict, unsupported
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import Generation


class _Block(msgspec.Struct, tag_field="type"):
    """Other keys of a block, such as `cache_control`, change no answer."""


class _Text(_Block, tag="text"):
    text: str


class _ImageSource(msgspec.Struct):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class _Image(_Block, tag="image"):
    source: _ImageSource


class _Thinking(_Block, tag="thinking"):
    thinking: str


class _ToolUse(_Block, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(_Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Image | _Thinking | _ToolUse | _ToolResult]


class _Tool(msgspec.Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Strict):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class CountBody(Body, kw_only=True):
    messages: list[_Message]
    system: str | list[_Text] | None = None
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    engine_options: ClassVar[tuple[str, ...]] = CHAT_OPTIONS
    without_effect: ClassVar[tuple[str, ...]] = ("metadata", "cache_control", "service_tier", "speed", "inference_geo")
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "container": (),
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }


class MessageBody(CountBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    stream: bool = False

    engine_options: ClassVar[tuple[str, ...]] = tuple(
        name for name in (*SAMPLING_OPTIONS, *CHAT_OPTIONS) if name not in ("stop", "structured_outputs")
    )


def generation_of(body: CountBody, given: dict[str, Any], model: ServedModel) -> Generation:
    """`given` has the request options that the body sets directly."""
    messages = _chat_messages(body)
    options = given | tool_options(list(map(_function, body.tools)), _tool_choice(body.tool_choice))
    variables: dict[str, Any] = {}
    if body.thinking is not None:
        variables["enable_thinking"] = body.thinking.type != "disabled"
        # A model that does not reason keeps to any budget.
        if body.thinking.budget_tokens is not None and (model.description.has_reasoning or "reasoning_format" in given):
            options["thinking_token_budget"] = body.thinking.budget_tokens
    if body.output_config.effort is not None:
        variables["reasoning_effort"] = body.output_config.effort
    if messages and messages[-1]["role"] == "assistant":
        variables["continue_final_message"] = True
    options["chat_template_kwargs"] = variables | body.chat_template_kwargs or None
    if body.output_config.format is not None:
        options["structured_outputs"] = {"json": body.output_config.format.schema}
    if isinstance(body, MessageBody):
        options |= {"max_tokens": body.max_tokens, "stop": body.stop_sequences}
    streams = isinstance(body, MessageBody) and body.stream
    return Generation(
        {"messages": msgspec.json.encode(messages)},
        options,
        {"stop": "stop_sequences", "structured_outputs": "output_config.format"},
        streams=streams,
        has_continuous_usage=streams,
        allows_parallel_calls=not body.tool_choice.disable_parallel_tool_use,
    )


def _function(tool: _Tool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise unsupported("tools.type", tool.type)
    if tool.input_examples:
        raise unsupported("tools.input_examples", tool.input_examples)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _tool_choice(choice: _ToolChoice) -> Any:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _chat_messages(body: CountBody) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": _content(body.system)}] if body.system else []
    tool_names: dict[str, str] = {}
    for message in body.messages:
        blocks = [_Text(message.content)] if isinstance(message.content, str) else message.content
        misplaced = _ToolResult if message.role == "assistant" else _Thinking | _ToolUse
        if kinds := [block.__struct_config__.tag for block in blocks if isinstance(block, misplaced)]:
            raise ApiError(f"messages has a {kinds[0]} block under the role {message.role}", param="messages")
        results = [_tool_message(block, tool_names) for block in blocks if isinstance(block, _ToolResult)]
        parts = [block for block in blocks if isinstance(block, _Text | _Image)]
        messages += results
        if parts or not results:
            messages.append({"role": message.role, "content": _content(parts)} | _assistant_fields(blocks))
        tool_names |= {block.id: block.name for block in blocks if isinstance(block, _ToolUse)}
    return messages


def _assistant_fields(blocks: list[Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if reasoning := "".join(block.thinking for block in blocks if isinstance(block, _Thinking)):
        fields["reasoning"] = reasoning
    if calls := [block for block in blocks if isinstance(block, _ToolUse)]:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.input}}
            for call in calls
        ]
    return fields


def _tool_message(result: _ToolResult, tool_names: dict[str, str]) -> dict[str, Any]:
    """Chat templates have no mark for a result that is an error, so the text says it."""
    parts = [_Text(result.content)] if isinstance(result.content, str) else result.content or []
    content = _content([_Text("Error:"), *parts] if result.is_error else parts)
    name = tool_names.get(result.tool_use_id)
    return {"role": "tool", "tool_call_id": result.tool_use_id, "name": name, "content": content}


def _content(blocks: str | list[Any]) -> Any:
    if isinstance(blocks, str):
        return blocks
    if len(blocks) <= 1 and all(isinstance(block, _Text) for block in blocks):
        return "".join(block.text for block in blocks)
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, _Text)
        else {"type": "image_url", "image_url": {"url": block.source.data or block.source.url}}
        for block in blocks
    ]
