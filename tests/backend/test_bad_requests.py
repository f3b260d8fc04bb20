"""A bad request gets an error that names its cause, and harms no other."""

import json

import pytest

from support.checkpoints import COUNTING
from support.serving import eventually, joined

BAD_REQUESTS = [
    ({}, "exactly one of text_input, input_ids and messages; this has none"),
    ({"text_input": "a", "input_ids": [1]}, "this has text_input and input_ids"),
    ({"text_input": ""}, "text_input is empty"),
    ({"input_ids": []}, "input_ids is empty"),
    ({"text_input": " a" * 1024}, "text_input has 1024 tokens; the limit is 1023"),
    ({"text_input": "a" * 2_000_000}, "text_input has 2000000 characters; the limit is 1023 tokens"),
    ({"input_ids": [5, 50257]}, "input_ids has 50257 at index 1; token ids are from 0 to 50256"),
    ({"input_ids": [-1]}, "input_ids has -1 at index 0"),
    ({"messages": "[{"}, "messages is not valid JSON"),
    ({"messages": '["Hi"]'}, "messages must be a JSON list of objects"),
    ({"messages": '[{"role": "user", "content": "Hi"}]'}, "needs a chat template"),
    ({"text_inptu": "a"}, "did you mean 'text_input'?"),
]
BAD_OPTIONS = [
    ({"temperature": float("nan")}, "temperature must be a number of at least 0, not nan"),
    ({"temperature": -1}, "not -1"),
    ({"top_p": 1.5}, "top_p must be a number above 0 and at most 1, not 1.5"),
    ({"top_k": 2.5}, "top_k must be an integer"),
    ({"max_tokens": -1}, "max_tokens must be an integer of at least 0"),
    ({"max_tokens": True}, "not True"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens is 3, above max_tokens, which is 2"),
    ({"min_tokens": 1024}, "leaves room for 1023"),
    ({"stop_token_ids": 60000}, "stop_token_ids has 60000"),
    ({"ignore_eos": "maybe"}, "ignore_eos must be true or false, not 'maybe'"),
    ({"temprature": 1}, "unknown option 'temprature'; did you mean 'temperature'?"),
    ({"sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
    ({"sampling_parameters": "[" * 100000}, "sampling_parameters is not valid JSON"),
    ({"sampling_parameters": "[1]"}, "must be a JSON object"),
    ({"sampling_parameters": '{"seed": 1e999}'}, "seed must be an integer"),
    ({"sampling_parameters": '{"stop": "\\ud800"}'}, "stop must be"),
    ({"top_k": 1, "sampling_parameters": '{"top_k": 2}'}, "top_k is 1 in the request parameters, but 2 in sampling_"),
]
CASES = BAD_REQUESTS + [({"text_input": "a"} | options, message) for options, message in BAD_OPTIONS]


@pytest.mark.parametrize(("body", "message"), CASES, ids=[message for _, message in CASES])
def test_the_error_names_the_field_the_value_and_the_limit(gpt2, body, message):
    status, answer = gpt2.post(**body)
    assert status == 400
    assert message in answer["error"]


@pytest.mark.parametrize("name", ["text_input", "messages", "stop", "sampling_parameters"])
def test_invalid_utf8_is_named(gpt2, name):
    prompt = {} if name == "messages" else {"text_input": "a"}
    (response,) = gpt2.call(**prompt | {name: b"ab\xff"}).rest()
    assert response["error"] == f"{name} is not valid UTF-8: it has b'\\xff' at byte 2"


def test_a_stream_beside_bad_requests_is_unharmed(gpt2):
    alone = gpt2.generate(text_input=COUNTING, max_tokens=60)
    stream = gpt2.call(text_input=COUNTING, stream=True, parameters={"max_tokens": 60})
    assert {gpt2.post(**body)[0] for body, _ in CASES} == {400}
    assert joined(stream.rest()) == alone["text_output"]
    gpt2.await_idle()


def test_a_full_queue_is_unavailable_while_the_others_still_run(cramped):
    cramped.await_idle()
    options = json.dumps({"max_tokens": 400, "ignore_eos": True})
    calls = [cramped.call(text_input=COUNTING, sampling_parameters=options) for _ in range(10)]
    eventually(lambda: cramped.metric("requests_running") + cramped.metric("requests_waiting") == 10)
    (refusal,) = cramped.call(text_input=COUNTING, headers={"triton_grpc_error": "true"}).rest()
    assert refusal["code"] == "StatusCode.UNAVAILABLE"
    assert "max_batch_size 8 and max_queue_size 2" in refusal["error"]
    assert cramped.post(text_input=COUNTING)[1]["error"].startswith("UNAVAILABLE: the queue is full")
    for call in calls:
        call.cancel()
    cramped.await_idle()
    assert cramped.generate(text_input=COUNTING, max_tokens=2)["text_output"] == " 5,"
