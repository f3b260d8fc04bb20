"""Brings chat messages, as OpenAI's SDK dumps them or as Headrace returned them, into the form that templates read."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headrace.base.errors import RequestError
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MISTRAL_ID_LENGTH = 9
_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(as_plain(prompt[0]), Mapping)


def as_mappings(prompt: Any) -> Any:
    """Turns messages that are dataclasses or pydantic models into mappings. Other prompts stay as they are."""
    return [as_plain(message) for message in prompt] if is_chat(prompt) else prompt


def as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else value


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def media_kind(part: Any) -> str | None:
    """Returns `image`, `video` or `audio`, or None if the part is none of these."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    return _MEDIA_KINDS.get(kind) if isinstance(kind, str) else None


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def normalize_message(name: str, raw: Any, takes_media: bool) -> Message:
    """`name` is what an error calls the message."""
    raw = as_plain(raw)
    if not isinstance(raw, Mapping) or not isinstance(raw.get("role"), str):
        raise RequestError(f"{name} must be an object with a role and content, not {show(raw)}")
    message = _without_nulls(raw)
    calls = _normalize_calls(f"{name}.tool_calls", message.get("tool_calls") or message.pop("function_call", []))
    if calls:
        message["tool_calls"] = calls
    else:
        message.pop("tool_calls", None)
    if "content" in message:
        message["content"] = _normalize_content(f"{name}.content", message, takes_media)
    elif message["role"] == "user":
        raise RequestError(f"{name}.content must be text or a list of text parts, not None")
    elif "content" in raw or "refusal" in message:
        message["content"] = message.get("refusal", "")
    return message


def _normalize_content(name: str, message: Message, takes_media: bool) -> Any:
    content = message["content"]
    if isinstance(content, str):
        return content
    parts = [as_plain(part) for part in content] if isinstance(content, list | tuple) else None
    if message["role"] in ("tool", "ipython") and not any(map(_is_media_or_text, parts or ())):
        return content  # A tool's result may be any JSON value.
    if parts is None:
        raise RequestError(f"{name} must be text or a list of text parts, not {show(content)}")
    return [_normalize_part(name, part, takes_media) for part in parts]


def _is_media_or_text(part: Any) -> bool:
    return is_text_part(part) or media_kind(part) is not None


def _normalize_part(name: str, part: Any, takes_media: bool) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if is_text_part(part) or kind == "thinking":
        return _without_nulls(part)
    if kind == "refusal" and isinstance(part.get("refusal"), str):
        return {"type": "text", "text": part["refusal"]}
    if takes_media and media_kind(part):
        return {"type": media_kind(part)}
    raise RequestError(f"{name} must be text or a list of text parts, and it has {show(part)}")


def _normalize_calls(name: str, calls: Any) -> list[dict[str, Any]]:
    """The native dialect returns calls as JSON text, and OpenAI's older `function_call` is a single object."""
    calls = parse_json(name, calls) if isinstance(calls, str) else as_plain(calls)
    if isinstance(calls, Mapping):
        calls = [calls]
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{name} must be a list of calls, not {show(calls)}")
    return [_normalize_call(f"{name}[{index}]", as_plain(call)) for index, call in enumerate(calls)]


def _normalize_call(name: str, raw: Any) -> dict[str, Any]:
    function = as_plain(raw.get("function", raw)) if isinstance(raw, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{name} must be a call of a function with a name, not {show(raw)}")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = parse_json(f"{name}.arguments", arguments) if arguments.strip() else None
    if not isinstance(arguments, Mapping | None):
        raise RequestError(f"{name}.arguments must be a JSON object, not {show(arguments)}")
    function = {key: value for key, value in function.items() if key in ("name", "arguments")}
    call = {key: value for key, value in _without_nulls(raw).items() if key not in ("name", "arguments")}
    call.setdefault("type", "function")
    return call | {"function": function | {"arguments": arguments or {}}}


def alternative_spellings(messages: list[Message], raw: Sequence[Any]) -> Iterator[list[Message]]:
    """Yields other spellings of the same conversation, for templates that refuse the usual one.

    `raw` is the conversation as the client sent it.
    """
    filled = [{"content": "", **message} for message in messages]
    yield filled
    if any("tool_calls" in message for message in messages):
        yield [_with_text_arguments(message, as_plain(sent)) for message, sent in zip(filled, raw, strict=True)]
        yield _with_short_ids(filled)
        yield [_without_reasoning(message) if _has_text_and_calls(message) else message for message in filled]


def _with_text_arguments(message: Message, raw: Mapping[str, Any]) -> Message:
    """DeepSeek's templates take arguments only as JSON text. Text that the client sent keeps its spelling."""
    if "tool_calls" not in message:
        return message
    sent = raw.get("tool_calls")
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        raw_call = as_plain(sent[index]) if isinstance(sent, list | tuple) and sent else {}
        text = as_plain(raw_call.get("function", raw_call)).get("arguments")
        if not isinstance(text, str):
            text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine characters. A result without an id answers the earliest open call."""
    repaired = []
    unanswered: list[str] = []
    for message_index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = [_short_id(call.get("id", f"{message_index}/{index}")) for index, call in enumerate(calls)]
            calls = [call | {"id": call_id} for call, call_id in zip(calls, unanswered, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and "tool_call_id" in message:
            message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        elif message["role"] == "tool" and unanswered:
            message = message | {"tool_call_id": unanswered.pop(0)}
        repaired.append(message)
    return repaired


def _short_id(call_id: Any) -> str:
    if isinstance(call_id, str) and len(call_id) == _MISTRAL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_MISTRAL_ID_LENGTH]


def _has_text_and_calls(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" in message


def _without_reasoning(message: Message) -> Message:
    """gpt-oss's template takes either text or reasoning beside a call, though the model may write both."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}
