"""The soak's requests, and what became of each."""

import asyncio
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc as triton

from traces import raw_request

VOCABULARY = 320
ADAPTER = "tuned"
_PATIENCE = 60
_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 1, "top_p": 0.9, "seed": 1},
    {"temperature": 1, "n": 2, "seed": 2},
    {"logprobs": 2, "repetition_penalty": 1.3, "priority": -1},
    {"structured_outputs": {"regex": "[a-z ]+"}},
    {"stop": ["e"], "cache_salt": "apart"},
    {"lora_name": ADAPTER},
)
_BAD = ("{", '{"max_tokens": -1}', '{"temperture": 1}', '{"stop_token_ids": [9999]}', "[" * 500)

Answer = dict[int, list[Any]]
"""By sequence: ids, or where a dialect gives none, bytes."""


@dataclass(frozen=True)
class Case:
    request: Any
    output: str


def _text(value: str, *batch: int) -> tuple[str, list[int], bytes]:
    return "BYTES", [*batch, 1], np.uint32(len(value.encode())).tobytes() + value.encode()


def _ints(values: list[int], *batch: int) -> tuple[str, list[int], bytes]:
    return "INT32", [*batch, len(values)], np.array(values, np.int32).tobytes()


def _native(prompt: list[int], options: str, stream: bool) -> Case:
    inputs = {"input_ids": _ints(prompt), "sampling_parameters": _text(options)}
    return Case(raw_request("headrace", **inputs, stream=("BOOL", [1], bytes([stream]))), "output_ids")


def good_case(draw: random.Random) -> Case:
    """Prompts share some prefixes."""
    prompt = [draw.randrange(8)] * draw.choice((1, 40, 100)) + draw.choices(range(VOCABULARY), k=draw.randrange(60))
    count = draw.randint(1, 24)
    stream = draw.random() < 0.5
    text = "".join(chr(97 + one % 26) for one in prompt)
    streams = "BOOL", [1, 1], bytes([stream])
    match draw.randrange(7):
        case 0:
            options = _text(json.dumps({"max_tokens": count, "seed": 3}))
            return Case(raw_request("vllm_model", text_input=_text(text), sampling_parameters=options), "text_output")
        case 1:
            inputs = {"input_ids": _ints(prompt, 1), "input_lengths": _ints([len(prompt)], 1), "streaming": streams}
            return Case(raw_request("tensorrt_llm", **inputs, request_output_len=_ints([count], 1)), "output_ids")
        case 2:
            inputs = {"text_input": _text(text, 1), "max_tokens": _ints([count], 1)}
            return Case(raw_request(draw.choice(("ensemble", "tensorrt_llm_bls")), **inputs), "text_output")
        case 3:
            return _native(prompt, json.dumps({"max_tokens": count, "beam_width": 2}), stream=False)
    return _native(prompt, json.dumps({"max_tokens": count} | draw.choice(_OPTIONS)), stream)


def bad_case(draw: random.Random) -> Case:
    return _native([5], draw.choice(_BAD), stream=False)


def costly_cases() -> list[Case]:
    """Each may be answered or refused, but must end."""
    draw = random.Random(0)
    chain: dict[str, Any] = {f"d{index}": {"items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(1500)}
    chain["d1500"] = {}
    words = ["".join(draw.choices("abcdefgh", k=1024 if index == 0 else 8)) for index in range(1024)]
    options: list[dict[str, Any]] = [
        {"structured_outputs": {"json": {"$defs": chain, "$ref": "#/$defs/d0"}}},
        {"structured_outputs": {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}},
        {"bad_words": words},
        {"prompt_logprobs": 100},
        {"n": 8, "logprobs": 100, "temperature": 1},
    ]
    prompt = draw.choices(range(VOCABULARY), k=300)
    cases = [_native(prompt, json.dumps({"max_tokens": 16} | one), stream=False) for one in options]
    return [*cases, Case(raw_request("headrace", text_input=_text("word " * 200_000)), "output_ids")]


def cache_probe(draw: random.Random) -> Case:
    """Its prompt is new, and its answer is the number of tokens that came from the cache."""
    request = _native(draw.choices(range(VOCABULARY), k=70), '{"max_tokens": 1}', stream=False).request
    return Case(request, "num_cached_tokens")


ENDLESS = _native([5], '{"ignore_eos": true}', stream=True)


async def ask(stub: Any, case: Case, api_key: str, cancels: bool = False) -> Answer | str:
    """Its answer, or else its error. Raises if the stream ends in neither, or not at all."""
    request = type(case.request)()
    request.CopyFrom(case.request)
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    call = stub.ModelStreamInfer(iter([request]), metadata=[("authorization", f"Bearer {api_key}")])
    answer = defaultdict[int, list[Any]](list)
    async with asyncio.timeout(_PATIENCE):
        responses = []
        async for response in call:
            if cancels and not response.error_message:
                call.cancel()
                return "cancelled"
            responses.append(response)
    if errors := [response.error_message for response in responses if response.error_message]:
        return str(errors[0])
    if sum(one.infer_response.parameters["triton_final_response"].bool_param for one in responses) != 1:
        raise ConnectionError("there was not exactly one final response")
    for result in (triton.InferResult(response.infer_response) for response in responses):
        index = result.as_numpy("sequence_index")
        values = result.as_numpy(case.output)
        flat = [] if values is None else values.ravel().tolist()
        answer[0 if index is None else int(index[0])] += b"".join(flat) if case.output == "text_output" else flat
    return answer


def ending_of(stub: Any, cases: list[Case], api_key: str, timeout: float = _PATIENCE) -> tuple[grpc.StatusCode, str]:
    """Returns the status and the message with which the deadline or the first error ends a stream.

    `stub` is a blocking one, because the asyncio library loses the status of a stream that ends while it is writing.
    """
    metadata = [("authorization", f"Bearer {api_key}"), ("triton_grpc_error", "true")]
    try:
        for _ in stub.ModelStreamInfer((case.request for case in cases), metadata=metadata, timeout=timeout):
            pass
    except grpc.RpcError as error:
        return error.code(), error.details()
    return grpc.StatusCode.OK, "the stream ended without an error"


async def hang_up(address: str, api_key: str) -> str:
    """Drops an HTTP connection in the middle of its answer."""
    host, port = address.split(":")
    body = json.dumps({"input_ids": [5], "ignore_eos": True, "stream": True})
    async with asyncio.timeout(_PATIENCE):
        reader, writer = await asyncio.open_connection(host, port)
        head = f"POST /v2/models/headrace/generate_stream HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body)}"
        writer.write(f"{head}\r\nAuthorization: Bearer {api_key}\r\n\r\n{body}".encode())
        event = (await reader.readuntil(b"}")).decode(errors="replace")
    writer.transport.abort()
    return event if "UNAVAILABLE" in event else "disconnected"
