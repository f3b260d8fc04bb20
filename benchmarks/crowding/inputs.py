"""The costly inputs, each with its usual size, its limit under the default options, and a way to make any size."""

import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from traces import raw_request

CONTEXT = 2**17
VOCABULARY = 4096
_ANSWER_BYTES = 2**28
_SCORED_TOKENS = _ANSWER_BYTES // (256 * 101)
_GRAMMAR_BYTES = 2**18
_ANSWER = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 0}
_HELLO = [{"role": "user", "content": "Hello"}]

_Tensor = tuple[str, list[int], bytes]


@dataclass(frozen=True)
class HttpRequest:
    body: bytes


@dataclass(frozen=True)
class CostlyInput:
    name: str
    usual: int
    limit: int
    build: Callable[[int], Any]
    refusal: str
    """The refusal past the limit holds these words."""
    patience: float = 10.0
    """After this many seconds, a request that is still running is cancelled."""
    is_served: bool = True
    """If not, another limit or a check may refuse it at any size."""


def _strings(*values: str) -> _Tensor:
    encoded = [value.encode() for value in values]
    return "BYTES", [len(values)], b"".join(len(one).to_bytes(4, "little") + one for one in encoded)


def _ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(10, VOCABULARY), k=count)


def _ints(values: Any) -> _Tensor:
    array = np.array(values, np.int32)
    return "INT32", list(array.shape), array.tobytes()


def _native(options: dict[str, Any], **inputs: _Tensor) -> Any:
    has_prompt = inputs.keys() & {"text_input", "input_ids", "messages"}
    prompt = {} if has_prompt else {"input_ids": _ints([5])}
    return raw_request("headrace", sampling_parameters=_strings(json.dumps(options)), **prompt, **inputs)


def _chat(messages: list[dict[str, str]], **options: Any) -> Any:
    return _native({"max_tokens": 1, **options}, messages=_strings(json.dumps(messages)))


def _words(count: int) -> list[str]:
    """Each has 1 KiB, which is the limit."""
    draw = random.Random(count)
    return ["".join(draw.choices(string.ascii_lowercase + " ", k=1024)) for _ in range(count)]


def _runs(kind: str, count: int) -> Any:
    runs = [_ids(1024 - index % 1024, index) for index in range(count)]
    return _native(_ANSWER | {f"{kind}_token_sequences": runs})


def _tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {f"key{index}": {"type": "string"} for index in range(8)}}
    return [{"name": f"tool{index}", "parameters": parameters} for index in range(count)]


def _guided(kind: str, text: str, size: int) -> Any:
    return _native({"max_tokens": 200, "temperature": 1, "seed": 0, "structured_outputs": {kind: text.ljust(size)}})


def _deep_schema(size: int) -> Any:
    count = size // 96
    links = {
        f"d{index}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}}
        for index in range(count)
    }
    return _guided("json", json.dumps({"$defs": links | {f"d{count}": {}}, "$ref": "#/$defs/d0"}), size)


def _wide_schema(size: int) -> Any:
    properties = {f"key{index}": {"type": "integer"} for index in range(size // 36)}
    return _guided("json", json.dumps({"type": "object", "properties": properties}), size)


def _with_parameters(parameters: dict[str, str]) -> Any:
    request = _rows(1)
    for name, value in parameters.items():
        request.parameters[name].string_param = value
    return request


def _rows(count: int) -> Any:
    inputs = {"input_ids": [[5]], "input_lengths": [[1]], "request_output_len": [[200]]}
    return raw_request("tensorrt_llm", **{name: _ints(row * count) for name, row in inputs.items()})


def _json_filler(member: str, count: int) -> Any:
    """The option takes no such list, but it is parsed before that is known."""
    return raw_request("headrace", sampling_parameters=_strings(f'{{"stop":[{",".join([member] * count)}]}}'))


def _form_body(size: int) -> HttpRequest:
    return HttpRequest(b'{"max_tokens":1,"text_input":"'.ljust(size - 2, b"a") + b'"}')


def _large_tensor(size: int) -> Any:
    """The tensor has the most whole values that are less than `size` bytes, which leaves room for the parameters."""
    count = (size - 1) // 4
    return raw_request("headrace", prompt_embeds=("FP32", [1, count], bytes(4 * count)))


def _scored_prompt(count: int, **options: Any) -> Any:
    return _native({"max_tokens": 1, **options}, input_ids=_ints(_ids(count)))


INPUTS = (
    CostlyInput("Prompt, ids", 500, CONTEXT - 1, _scored_prompt, "the limit is 131071"),
    CostlyInput(
        "Prompt, tokens of text",
        500,
        CONTEXT - 1,
        lambda count: _native({"max_tokens": 1}, text_input=_strings(" the" * count)),
        "the limit is 131071",
    ),
    CostlyInput(
        "Prompt, bytes of one word",
        2000,
        2**25,
        lambda size: _native({"max_tokens": 1}, text_input=_strings("q" * size)),
        "the limit is 33554432",
        is_served=False,
    ),
    CostlyInput("A body by `curl -d`, bytes", 2000, 2**26, _form_body, "the limit is 67108864", is_served=False),
    CostlyInput("Bytes of tensors", 2**20, 2**26, _large_tensor, "(max_request_bytes)", 60, is_served=False),
    CostlyInput("Messages", 10, 2**14, lambda count: _chat(_HELLO * count), "messages; the limit", is_served=False),
    CostlyInput(
        "Tools, one forced",
        10,
        256,
        lambda count: _chat(_HELLO, tools=_tools(count), tool_choice="required", max_tokens=200),
        "up to 256 values",
    ),
    CostlyInput("JSON brackets", 100, 2**18, lambda count: _json_filler("[]", count - 2), "brackets;", is_served=False),
    CostlyInput("JSON commas", 1000, 2**21, lambda count: _json_filler("1", count + 1), "commas;", is_served=False),
    CostlyInput(
        "Strings in a tensor",
        4,
        2**15,
        lambda count: _native(_ANSWER, stop=_strings(*["a"] * count)),
        "strings; the limit",
        is_served=False,
    ),
    CostlyInput(
        "Parameters",
        5,
        256,
        lambda count: _with_parameters({f"note{index}": "" for index in range(count)}),
        "256 parameters",
    ),
    CostlyInput(
        "Bytes of parameters",
        1000,
        2**24,
        lambda size: _with_parameters({"note": "a" * (size - len('{"note":""}'))}),
        "the limit is 16777216",
    ),
    CostlyInput("Rows", 4, 256, _rows, "batch-size must be <= 256"),
    CostlyInput("`stop`, 1 KiB each", 4, 256, lambda count: _native(_ANSWER | {"stop": _words(count)}), "up to 256"),
    CostlyInput(
        "`bad_words`, 1 KiB each", 10, 1024, lambda count: _native(_ANSWER | {"bad_words": _words(count)}), "up to 1024"
    ),
    CostlyInput("`bad_token_sequences`", 10, 1024, lambda count: _runs("bad", count), "up to 1024"),
    CostlyInput("`stop_token_sequences`", 10, 1024, lambda count: _runs("stop", count), "up to 1024"),
    CostlyInput(
        "`allowed_token_ids`",
        100,
        2**20,
        lambda count: _native(_ANSWER | {"allowed_token_ids": _ids(count)}),
        "up to 1048576",
    ),
    CostlyInput(
        "`logit_bias`",
        30,
        300_000,
        lambda count: _native(_ANSWER | {"logit_bias": dict.fromkeys(range(count), 0.5)}),
        "up to 300000",
        is_served=False,
    ),
    CostlyInput(
        "`draft_token_ids`", 10, 1024, lambda count: _native(_ANSWER | {"draft_token_ids": _ids(count)}), "up to 1024"
    ),
    CostlyInput("Deep schema, bytes", 1000, _GRAMMAR_BYTES, _deep_schema, "the limit is 262144", is_served=False),
    CostlyInput("Wide schema, bytes", 1000, _GRAMMAR_BYTES, _wide_schema, "the limit is 262144", is_served=False),
    CostlyInput(
        "Ambiguous grammar, bytes",
        100,
        _GRAMMAR_BYTES,
        lambda size: _guided("grammar", "start: s\ns: s s | s s s | /[a-z ]/\n", size),
        "the limit is 262144",
        is_served=False,
    ),
    CostlyInput("`n`", 2, 128, lambda count: _native(_ANSWER | {"n": count}), "the limit is 128"),
    CostlyInput(
        "`beam_width`",
        4,
        128,
        lambda count: _native({"max_tokens": 200, "ignore_eos": True, "beam_width": count}),
        "the limit is 128",
    ),
    CostlyInput(
        "`logprobs` of 100, tokens",
        200,
        _SCORED_TOKENS,
        lambda count: _native(_ANSWER | {"logprobs": 100, "max_tokens": count}),
        "max_logits_bytes",
        patience=240,
    ),
    CostlyInput(
        "`prompt_logprobs` of 100, tokens",
        500,
        _SCORED_TOKENS + 1,
        lambda count: _scored_prompt(count, prompt_logprobs=100),
        "max_logits_bytes",
        patience=240,
    ),
    CostlyInput(
        "`return_context_logits`, tokens",
        500,
        _ANSWER_BYTES // (4 * VOCABULARY),
        lambda count: _scored_prompt(count, return_context_logits=True),
        "max_logits_bytes",
        patience=240,
    ),
)
