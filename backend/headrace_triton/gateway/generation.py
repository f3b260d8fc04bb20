"""Runs a generation on a native model, and reads its responses into the one form that all APIs are written from."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from headrace_triton.gateway.calls import Call
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.triton import Input, Tensors

MAX_PROMPTS = 2048

_MAX_CONCURRENT_PROMPTS = 64
_OUTPUTS = (
    "text_output",
    "finish_reason",
    "stop_string",
    "sequence_index",
    "reasoning",
    "tool_calls",
    "tool_call_deltas",
    "logprobs",
    "prompt_logprobs",
    "kv_transfer_params",
    "num_input_tokens",
    "num_output_tokens",
    "num_cached_tokens",
)
_Item = TypeVar("_Item")


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )

    def for_openai(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


@dataclass(frozen=True, slots=True)
class CallPart:
    """A tool call, or in a stream a piece of one. Only a call's first piece has its name and its id."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


@dataclass(slots=True)
class Delta:
    """What is new in one sequence. Without streaming, it is the whole sequence."""

    index: int
    text: str
    reasoning: str = ""
    calls: Sequence[CallPart] = ()
    token_ids: Sequence[int] = ()
    logprobs: bytes | None = None
    """They are the native dialect's JSON."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None

    def segments(self) -> Iterator[tuple[str, str, CallPart | None]]:
        """Yields the kind, the text and any call of each part, in the order in which a model writes them."""
        if self.reasoning:
            yield "reasoning", self.reasoning, None
        if self.text:
            yield "text", self.text, None
        for call in self.calls:
            yield "call", call.arguments, call


@dataclass(slots=True)
class Output:
    """One response of the model."""

    deltas: list[Delta]
    usage: Usage | None
    prompt_logprobs: bytes | None = None
    kv_transfer_params: Any = None

    @property
    def num_bytes(self) -> int:
        """The size of its log-probs, which are the only part that takes long to translate."""
        return len(self.prompt_logprobs or b"") + sum(len(delta.logprobs or b"") for delta in self.deltas)


@dataclass(frozen=True)
class Generation:
    """A request for text, in the terms of the native dialect."""

    prompt: Mapping[str, Input]
    options: Mapping[str, Any]
    client_names: Mapping[str, str] = field(default_factory=dict)
    streams: bool = False
    has_continuous_usage: bool = False
    returns_token_ids: bool = False
    allows_parallel_calls: bool = True


async def generate(
    call: Call, model: ServedModel, generation: Generation, index: int | None = None
) -> AsyncGenerator[Output, None]:
    """Closing the generator cancels the request."""
    if model.description.kind != "generation":
        routes = "/v1/embeddings" if model.description.kind == "embedding" else "/v1/rerank or /v1/score, or /classify"
        raise ApiError(f"the model {model.name!r} does not generate text; use {routes}", param="model")
    inputs = {**generation.prompt, "stream": generation.streams}
    if generation.has_continuous_usage:
        inputs["continuous_usage"] = True
    options = dict(generation.options)
    # These APIs sample by default, whereas the native dialect does so only if the checkpoint says to.
    if options.get("temperature") is None and options.get("beam_width") in (None, 1):
        options["temperature"] = model.description.temperature
    outputs = (*_OUTPUTS, "output_ids") if generation.returns_token_ids else _OUTPUTS
    request = call.request(model, inputs, options, generation.client_names, outputs, index)
    reader = _OutputReader(generation)
    async with contextlib.aclosing(call.services.triton.stream(request)) as responses:
        async for response in responses:
            yield reader.read(response)


async def generate_whole(call: Call, model: ServedModel, generation: Generation) -> Output:
    """Returns the only output of a generation that does not stream."""
    async with contextlib.aclosing(generate(call, model, generation)) as outputs:
        (output,) = [output async for output in outputs]
    return output


async def interleave(
    count: int, start: Callable[[int], AsyncGenerator[_Item, None]], model: ServedModel
) -> AsyncGenerator[tuple[int, _Item], None]:
    """Runs the generators `start(0)` to `start(count - 1)`, some at a time, and yields their items with that number.

    The first error ends them all.
    """
    if count == 1:
        async with contextlib.aclosing(start(0)) as only:
            async for item in only:
                yield 0, item
        return
    indices = iter(range(count))
    arrivals = asyncio.Queue[tuple[int, _Item] | Exception | None]()

    async def work() -> None:
        try:
            for index in indices:
                async with contextlib.aclosing(start(index)) as items:
                    async for item in items:
                        arrivals.put_nowait((index, item))
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    num_workers = min(count, _MAX_CONCURRENT_PROMPTS, model.description.list_window)
    workers = [asyncio.create_task(work()) for _ in range(num_workers)]
    try:
        while num_workers:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            if arrival is None:
                num_workers -= 1
            else:
                yield arrival
    finally:
        for worker in workers:
            worker.cancel()


class _OutputReader:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._with_calls: set[int] = set()
        """The sequences that have completed a tool call."""

    def read(self, response: Tensors) -> Output:
        first_index = response.integer("sequence_index")
        texts = response.strings("text_output")
        deltas = [Delta(first_index + offset, text.decode()) for offset, text in enumerate(texts)]
        for delta, reasoning in zip(deltas, response.strings("reasoning"), strict=False):
            delta.reasoning = reasoning.decode()
        for delta, logprobs in zip(deltas, response.strings("logprobs"), strict=False):
            delta.logprobs = logprobs
        if "tool_calls" in response or "tool_call_deltas" in response:
            self._read_calls(response, deltas)
        if "output_ids" in response:
            for delta, row in zip(deltas, np.atleast_2d(response.array("output_ids", np.int32)), strict=True):
                delta.token_ids = row[row >= 0].tolist()
        if "finish_reason" in response:
            self._read_finishes(response, deltas)
        output = Output(deltas, None)
        if "num_input_tokens" in response:
            names = ("num_input_tokens", "num_output_tokens", "num_cached_tokens")
            output.usage = Usage(*map(response.integer, names))
        if "prompt_logprobs" in response:
            output.prompt_logprobs = response.strings("prompt_logprobs")[0]
        if "kv_transfer_params" in response:
            output.kv_transfer_params = json.loads(response.strings("kv_transfer_params")[0])
        return output

    def _read_calls(self, response: Tensors, deltas: list[Delta]) -> None:
        for delta, text in zip(deltas, response.strings("tool_calls"), strict=False):
            if calls := json.loads(text):
                self._with_calls.add(delta.index)
            if not self._generation.streams:
                parts = [call | {"index": index, "arguments": _as_text(call)} for index, call in enumerate(calls)]
                delta.calls = self._call_parts(parts)
        for delta, text in zip(deltas, response.strings("tool_call_deltas"), strict=False):
            delta.calls = self._call_parts(json.loads(text))

    def _call_parts(self, parts: list[dict[str, Any]]) -> list[CallPart]:
        kept = []
        for part in parts:
            if part["index"] and not self._generation.allows_parallel_calls:
                continue
            name = part.get("name")
            call_id = None if name is None else part.get("id") or f"call_{secrets.token_hex(12)}"
            kept.append(CallPart(part["index"], _printable(part["arguments"]), name and _printable(name), call_id))
        return kept

    def _read_finishes(self, response: Tensors, deltas: list[Delta]) -> None:
        """These APIs have no reason for a deadline or an abort. `length` says that the answer was cut short."""
        for delta, reason in zip(deltas, response.strings("finish_reason"), strict=True):
            if reason != b"stop":
                delta.finish_reason = "length"
            else:
                delta.finish_reason = "tool_calls" if delta.index in self._with_calls else "stop"
        for delta, stop_string in zip(deltas, response.strings("stop_string"), strict=False):
            delta.stop_string = stop_string.decode() or None


def _as_text(call: Mapping[str, Any]) -> str:
    return json.dumps(call["arguments"], ensure_ascii=False)


def _printable(text: str) -> str:
    """A model can write the escape of half a surrogate pair, which must stay an escape."""
    return text.encode(errors="backslashreplace").decode()
