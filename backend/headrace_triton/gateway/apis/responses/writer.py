"""Builds a response object from a model's outputs, and writes the events that tell a stream of each change."""

import itertools
import secrets
import time
from http import HTTPStatus
from typing import Any

import msgspec

from headrace_triton.gateway.apis import logprobs
from headrace_triton.gateway.apis.responses.request import ResponseBody
from headrace_triton.gateway.calls import named_event
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import CallPart, Delta, Output, Usage

_EVENT_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ERROR_CODES = {HTTPStatus.BAD_REQUEST: "invalid_prompt", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded"}


class ResponseWriter:
    """One output item is open at a time. Events are encoded as they happen, since the objects in them change later."""

    def __init__(self, response_id: str, model: str, body: ResponseBody, options: dict[str, Any]) -> None:
        self.response = _new_response(response_id, model, body, options)
        self.reasoning: list[str] = []
        self._body = body
        self._sequence_numbers = itertools.count()
        self._events: list[bytes] = []
        self._kind: str | None = None
        self._pieces: list[str] = []
        self._logprobs: list[msgspec.Raw] = []
        self._num_sent_logprobs = 0
        self._usage = Usage()
        self._is_cut_short = False

    def take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events

    def begin(self) -> None:
        self._emit("response.created", response=self.response)
        self.response["status"] = "in_progress"
        self._emit("response.in_progress", response=self.response)

    def add(self, output: Output) -> None:
        self._usage = output.usage or self._usage
        for delta in output.deltas:
            self._add_delta(delta)

    def finish(self, reasoning_tokens: int) -> None:
        status = "incomplete" if self._is_cut_short else "completed"
        if not self.response["output"]:
            self._open("text", None)
        self._close(status)
        usage = self._usage
        self.response["usage"] = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage.output_tokens)},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        if self._is_cut_short:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        self._end(status)

    def fail(self, error: ApiError) -> None:
        self._close("incomplete")
        self.response["error"] = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": str(error)}
        self._end("failed")

    def _end(self, status: str) -> None:
        self.response["status"] = status
        self._emit(f"response.{status}", response=self.response)

    def _add_delta(self, delta: Delta) -> None:
        self._is_cut_short = delta.finish_reason == "length"
        self._logprobs += logprobs.for_chat(delta.logprobs, self._body.top_logprobs)
        for kind, text, part in delta.segments():
            if kind != self._kind or (part is not None and part.name is not None):
                self._close("completed")
                self._open(kind, part)
            self._pieces.append(text)
            if kind == "reasoning":
                self.reasoning.append(text)
            fields = {"logprobs": self._logprobs[self._num_sent_logprobs :]} if kind == "text" else {}
            self._emit(f"{_EVENT_PREFIXES[kind]}.delta", **self._place(), delta=text, **fields)
            if kind == "text":
                self._num_sent_logprobs = len(self._logprobs)

    def _open(self, kind: str, part: CallPart | None) -> None:
        token = secrets.token_hex(12)
        item: dict[str, Any] = {"id": f"msg_{token}", "type": "message", "role": "assistant", "content": []}
        if kind == "reasoning":
            item = {"id": f"rs_{token}", "type": "reasoning", "summary": [], "content": []}
        elif part is not None:
            item = {"id": f"fc_{token}", "type": "function_call", "call_id": part.id, "name": part.name}
            item["arguments"] = ""
        item["status"] = "in_progress"
        self._kind = kind
        self.response["output"].append(item)
        self._emit("response.output_item.added", output_index=len(self.response["output"]) - 1, item=item)
        if part is None:
            self._emit("response.content_part.added", **self._place(), part=self._part("", []))

    def _close(self, status: str) -> None:
        if self._kind is None:
            return
        item = self.response["output"][-1]
        text = "".join(self._pieces)
        name = f"{_EVENT_PREFIXES[self._kind]}.done"
        if self._kind == "call":
            item["arguments"] = text
            self._emit(name, **self._place(), name=item["name"], arguments=text)
        else:
            part = self._part(text, self._logprobs)
            item["content"] = [part]
            fields = {"logprobs": self._logprobs} if self._kind == "text" else {}
            self._emit(name, **self._place(), text=text, **fields)
            self._emit("response.content_part.done", **self._place(), part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self.response["output"]) - 1, item=item)
        if self._kind == "text":
            self._logprobs = []
            self._num_sent_logprobs = 0
        self._kind = None
        self._pieces = []

    def _part(self, text: str, text_logprobs: list[msgspec.Raw]) -> dict[str, Any]:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": text_logprobs}

    def _place(self) -> dict[str, Any]:
        """Returns the fields by which an event names the open item."""
        output = self.response["output"]
        place = {"item_id": output[-1]["id"], "output_index": len(output) - 1}
        return place if self._kind == "call" else place | {"content_index": 0}

    def _emit(self, kind: str, /, **fields: Any) -> None:
        if self._body.stream:
            self._events.append(named_event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields}))


def _new_response(response_id: str, model: str, body: ResponseBody, options: dict[str, Any]) -> dict[str, Any]:
    echoed = (
        "instructions",
        "previous_response_id",
        "max_output_tokens",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "text",
        "reasoning",
        "top_logprobs",
        "metadata",
        "store",
        "background",
    )
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "queued" if body.background else "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "truncation": "disabled",
        "temperature": options.get("temperature"),
        "top_p": options.get("top_p"),
        **{name: getattr(body, name) for name in echoed},
    }
