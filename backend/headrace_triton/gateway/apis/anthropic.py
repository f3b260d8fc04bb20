"""Anthropic's `/v1/messages`."""

import contextlib
from typing import Any

import msgspec

from headrace_triton.gateway.apis.anthropic_request import CountBody, MessageBody, generation_of
from headrace_triton.gateway.apis.tokens import ids_of
from headrace_triton.gateway.calls import Call, Events, named_event, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.generation import CallPart, Delta, Generation, Usage, generate, generate_whole

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of segment, the type of its deltas and the key of their text."""


async def create(call: Call, body: MessageBody) -> dict[str, Any] | Events:
    """Answers a chat in Anthropic's format."""
    model = await call.resolve(body.model)
    generation = await offload(call.body_size, generation_of, body, call.options, model)
    shows_thinking = body.thinking is None or body.thinking.display != "omitted"
    if body.stream:
        return _stream(call, model, generation, shows_thinking)
    output = await generate_whole(call, model, generation)
    (delta,) = output.deltas
    content = []
    for kind, text, part in delta.segments():
        content.append(_block(kind, text if kind != "reasoning" or shows_thinking else "", part))
    return _message(call, model, output.usage) | {"content": content} | _ending(delta)


async def count_tokens(call: Call, body: CountBody) -> dict[str, int]:
    """Counts the tokens of a chat in Anthropic's format."""
    model = await call.resolve(body.model)
    generation = await offload(call.body_size, generation_of, body, call.options, model)
    return {"input_tokens": len(await ids_of(call, model, generation.prompt, generation.options))}


async def _stream(call: Call, model: ServedModel, generation: Generation, shows_thinking: bool) -> Events:
    blocks = _BlockWriter(shows_thinking)
    has_begun = False
    async with contextlib.aclosing(generate(call, model, generation)) as outputs:
        async for output in outputs:
            (delta,) = output.deltas
            events: list[dict[str, Any]] = []
            if not has_begun:
                has_begun = True
                events.append({"type": "message_start", "message": _message(call, model, output.usage)})
            events += blocks.add(delta)
            if delta.finish_reason is not None:
                events += blocks.close()
                events.append({"type": "message_delta", "delta": _ending(delta), "usage": _usage(output.usage)})
                events.append({"type": "message_stop"})
            if events:
                yield b"".join(map(named_event, events))


class _BlockWriter:
    """Writes the events of a stream's content blocks, of which one is open at a time."""

    def __init__(self, shows_thinking: bool) -> None:
        self._shows_thinking = shows_thinking
        self._index = -1
        self._open_kind: str | None = None

    def add(self, delta: Delta) -> list[dict[str, Any]]:
        events = []
        for kind, text, part in delta.segments():
            if kind != self._open_kind or (part is not None and part.name is not None):
                events += self.close()
                self._index += 1
                self._open_kind = kind
                block = _block(kind, "", part)
                events.append({"type": "content_block_start", "index": self._index, "content_block": block})
            if text and (kind != "reasoning" or self._shows_thinking):
                delta_type, key = _DELTAS[kind]
                change = {"type": delta_type, key: text}
                events.append({"type": "content_block_delta", "index": self._index, "delta": change})
        return events

    def close(self) -> list[dict[str, Any]]:
        if self._open_kind is None:
            return []
        self._open_kind = None
        return [{"type": "content_block_stop", "index": self._index}]


def _block(kind: str, text: str, part: CallPart | None) -> dict[str, Any]:
    if part is not None:
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": msgspec.Raw(text or "{}")}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _message(call: Call, model: ServedModel, usage: Usage | None) -> dict[str, Any]:
    return {
        "id": call.id,
        "type": "message",
        "role": "assistant",
        "model": model.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _ending(delta: Delta) -> dict[str, Any]:
    if delta.finish_reason == "stop" and delta.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
    return {"stop_reason": _STOP_REASONS[delta.finish_reason or "stop"], "stop_sequence": None}


def _usage(usage: Usage | None) -> dict[str, int]:
    """Anthropic's `input_tokens` leaves out the tokens that came from the cache."""
    usage = usage or Usage()
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
