"""OpenAI's `/v1/completions`."""

import contextlib
import time
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Annotated, Any, ClassVar

import msgspec

from headrace_triton.gateway.apis import logprobs
from headrace_triton.gateway.apis.chat import DONE
from headrace_triton.gateway.apis.options import OPENAI_HINTS, CompletionFields, TokenIds, as_ids
from headrace_triton.gateway.apis.tokens import ids_of, text_of
from headrace_triton.gateway.bodies import convert
from headrace_triton.gateway.calls import Call, Events, event, offload
from headrace_triton.gateway.catalog import ServedModel
from headrace_triton.gateway.errors import ApiError
from headrace_triton.gateway.generation import MAX_PROMPTS, Delta, Generation, Output, Usage, generate, interleave
from headrace_triton.gateway.triton import Input

MAX_ANSWER_BYTES = 2**29
"""The most bytes of text and log-probs that the prompts of one request may give together, unless they stream."""

_DEFAULT_MAX_TOKENS = 16
_CLIENT_NAMES = {"text_input": "prompt", "input_ids": "prompt", "n": "n", "max_tokens": "max_tokens"}


class CompletionBody(CompletionFields, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None

    without_effect: ClassVar[tuple[str, ...]] = OPENAI_HINTS
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "suffix": ("",),
        "spaces_between_special_tokens": (True, False),
        "prompt_embeds": (),
        "vllm_xargs": ({},),
    }


def read_prompts(given: str | list[Any], name: str) -> list[str] | list[list[int]]:
    """OpenAI takes a text, a list of token ids, or a list of either. `name` is the field that holds them."""
    if isinstance(given, str):
        return [given]
    if not given:
        raise ApiError(f"{name} is an empty list", param=name)
    if isinstance(given[0], int):
        return [convert(given, TokenIds, name)]
    if len(given) > MAX_PROMPTS:
        raise ApiError(f"{name} has {len(given)} elements; the limit is {MAX_PROMPTS}", param=name)
    prompts: list[str] | list[list[int]]
    prompts = convert(given, list[TokenIds] if isinstance(given[0], list) else list[str], name)
    return prompts


async def create(call: Call, body: CompletionBody) -> dict[str, Any] | Events:
    """Continues each of a list of prompts."""
    prompts = read_prompts(body.prompt, "prompt")
    model = await call.resolve(body.model)
    options = body.options(call.options) | {"logprobs": body.logprobs, "echo": body.echo}
    if options["max_tokens"] is None:
        options["max_tokens"] = _DEFAULT_MAX_TOKENS
    if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
        options["prompt_logprobs"] = body.logprobs
    writers = [_PromptWriter(body, index) for index in range(len(prompts))]

    async def run(index: int) -> AsyncGenerator[Output, None]:
        generation = await _prepare(call, model, body, prompts[index], options, writers[index])
        number = index if len(prompts) > 1 else None
        async with contextlib.aclosing(generate(call, model, generation, number)) as outputs:
            async for output in outputs:
                yield output

    outputs = interleave(len(prompts), run, model)
    head = {"id": call.id, "object": "text_completion", "created": int(time.time()), "model": model.name}
    if body.stream:
        return _stream(body, head, outputs, writers)
    return head | await _collect(outputs, writers)


async def _prepare(
    call: Call,
    model: ServedModel,
    body: CompletionBody,
    given: str | list[int],
    options: dict[str, Any],
    writer: "_PromptWriter",
) -> Generation:
    prompt: dict[str, Input] = {"text_input": given} if isinstance(given, str) else {"input_ids": as_ids(given)}
    echoes_logprobs = body.echo and body.logprobs is not None
    if body.truncate_prompt_tokens or body.return_token_ids or echoes_logprobs:
        writer.prompt_token_ids = await ids_of(call, model, prompt, options)
    if body.truncate_prompt_tokens:
        room = max(model.description.max_model_len - options["max_tokens"], 1)
        length = room if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
        writer.prompt_token_ids = writer.prompt_token_ids[-length:]
        prompt = {"input_ids": as_ids(writer.prompt_token_ids)}
    if "input_ids" in prompt:
        options = options | {"add_special_tokens": None}
    if echoes_logprobs:
        writer.first_token = await text_of(call, model, writer.prompt_token_ids[:1])
    return Generation(
        prompt,
        options,
        _CLIENT_NAMES | ({"structured_outputs": "response_format"} if body.response_format else {}),
        streams=body.stream,
        has_continuous_usage=body.stream_options.continuous_usage_stats,
        returns_token_ids=body.return_token_ids,
    )


async def _collect(outputs: AsyncGenerator[tuple[int, Output], None], writers: list["_PromptWriter"]) -> dict[str, Any]:
    choices = []
    extras = {}
    num_bytes = 0
    async with contextlib.aclosing(outputs):
        async for index, output in outputs:
            num_bytes += output.num_bytes + sum(len(delta.text) for delta in output.deltas)
            if num_bytes > MAX_ANSWER_BYTES:
                message = f"the answers have more than {MAX_ANSWER_BYTES} bytes, the limit; send fewer prompts"
                raise ApiError(message, HTTPStatus.BAD_REQUEST, param="prompt")
            choices += await offload(output.num_bytes, writers[index].choices, output)
            if output.kv_transfer_params is not None:
                extras["kv_transfer_params"] = output.kv_transfer_params
    choices.sort(key=lambda choice: choice["index"])
    return {"choices": choices, "usage": _total_usage(writers)} | extras


async def _stream(
    body: CompletionBody,
    head: dict[str, Any],
    outputs: AsyncGenerator[tuple[int, Output], None],
    writers: list["_PromptWriter"],
) -> Events:
    async with contextlib.aclosing(outputs):
        async for index, output in outputs:
            writer = writers[index]
            choices = await offload(output.num_bytes, writer.choices, output)
            usage = {"usage": writer.usage.for_openai()} if body.stream_options.continuous_usage_stats else {}
            yield event(head | {"choices": choices} | usage)
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": _total_usage(writers)})
    yield DONE


def _total_usage(writers: list["_PromptWriter"]) -> dict[str, Any]:
    return sum((writer.usage for writer in writers), Usage()).for_openai()


class _PromptWriter:
    """Writes the choices of one prompt."""

    def __init__(self, body: CompletionBody, index: int) -> None:
        self.usage = Usage()
        self.prompt_token_ids: list[int] = []
        self.first_token = ""
        self._body = body
        self._first_index = index * (body.n or 1)
        self._prompt_logprobs: bytes | None = None
        self._offsets: dict[int, int] = {}
        """For each sequence that has begun, the length of its tokens' texts so far."""

    def choices(self, output: Output) -> list[dict[str, Any]]:
        self.usage = output.usage or self.usage
        self._prompt_logprobs = output.prompt_logprobs or self._prompt_logprobs
        return list(map(self._choice, output.deltas))

    def _choice(self, delta: Delta) -> dict[str, Any]:
        body = self._body
        is_first = delta.index not in self._offsets
        self._offsets.setdefault(delta.index, 0)
        choice: dict[str, Any] = {
            "index": self._first_index + delta.index,
            "text": delta.text,
            "logprobs": None if body.logprobs is None else self._logprobs(delta, is_first),
            "finish_reason": delta.finish_reason,
        }
        if delta.stop_string is not None:
            choice["stop_reason"] = delta.stop_string
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids[len(self.prompt_token_ids) if body.echo and is_first else 0 :]
            choice["prompt_token_ids"] = self.prompt_token_ids if is_first else None
        if body.prompt_logprobs is not None and is_first:
            choice["prompt_logprobs"] = logprobs.for_prompt(self._prompt_logprobs or b"[]")
        return choice

    def _logprobs(self, delta: Delta, is_first: bool) -> logprobs.CompletionLogprobs:
        as_token_ids = self._body.return_tokens_as_token_ids
        written = logprobs.CompletionLogprobs()
        offset = self._offsets[delta.index]
        if self._body.echo and is_first:
            written.add_first_token(f"token_id:{self.prompt_token_ids[0]}" if as_token_ids else self.first_token)
            # A BOS token is among the tokens, but not in the text.
            offset = len(self.first_token) if delta.text.startswith(self.first_token) else 0
            offset = written.add(self._prompt_logprobs, offset, as_token_ids)
        self._offsets[delta.index] = written.add(delta.logprobs, offset, as_token_ids)
        return written
