"""A costly request is refused or waits by itself. The server, and the requests beside it, go on."""

import json

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from support.checkpoints import random_ids
from support.serving import eventually, joined, rows

TOO_COSTLY = {
    "strings": ({"stop": np.full(2**15 + 1, b"", object)}, "stop has 32769 strings; the limit is 32768"),
    "brackets": ({"sampling_parameters": "[" + "[]," * 2**18}, "opening brackets; the limit is 262144"),
    "commas": ({"sampling_parameters": "[" + "1," * 2**22}, "commas; the limit is 2097152"),
    "parameters": ({"parameters": {f"p{index}": 1 for index in range(257)}}, "more than 256 parameters"),
    "parameter bytes": ({"parameters": {"seed": "1" * 2**24}}, "the limit is 16777216"),
    "id": ({"request_id": "a" * 1025}, "the request's id has 1025 bytes; the limit is 1024"),
    "rows": ({"lora_config": np.zeros((2**16 + 1, 3), np.int32)}, "lora_config has 65537 rows"),
}


@pytest.mark.parametrize(("inputs", "message"), TOO_COSTLY.values(), ids=TOO_COSTLY)
def test_input_past_a_limit_is_refused_by_name(crowded, inputs, message):
    (response,) = crowded.call(text_input="a", **inputs).rest()
    assert message in response["error"]


def test_an_id_that_is_not_utf8_is_refused(crowded):
    status, answer = crowded.post(text_input="a", max_tokens=1, id="\udc00")
    assert status == 400
    assert "UTF-8" in answer["error"]
    assert "Traceback" not in answer["error"] + crowded.log


def one_token_request(prompt):
    return service_pb2.ModelInferRequest(
        model_name="headrace",
        inputs=[{"name": "input_ids", "datatype": "INT32", "shape": [len(prompt)]}],
        raw_input_contents=[np.array(prompt, np.int32).tobytes()],
        parameters={"max_tokens": {"int64_param": 1}, "ignore_eos": {"bool_param": True}},
    )


def on_one_stream(server, requests):
    """The responses in the order of their arrival."""
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        return list(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests)))


def slow_to_read(request):
    """Gives a request half a million options to check, none of which changes its answer."""
    options = json.dumps({"bad_token_sequences": [[200.0] * 500] * 1000}).encode()
    request.inputs.add(name="sampling_parameters", datatype="BYTES", shape=[1])
    request.raw_input_contents.append(np.uint32(len(options)).tobytes() + options)
    return request


def test_a_small_request_passes_one_that_is_slow_to_read(crowded):
    slow, quick = slow_to_read(one_token_request([5])), one_token_request([5])
    slow.id, quick.id = "slow", "quick"
    assert [one.infer_response.id for one in on_one_stream(crowded, [slow, quick])] == ["quick", "slow"]


def test_the_turns_of_a_session_keep_their_order_however_large_they_are(crowded):
    session_id = crowded.generate(open_session=True)["session_id"]
    turns = [slow_to_read(one_token_request([5])), one_token_request([6])]
    for number, turn in enumerate(turns):
        turn.id = str(number)
        turn.parameters["session_id"].string_param = session_id
    turns[-1].parameters["close_session"].bool_param = True
    responses = on_one_stream(crowded, turns)
    assert [(one.error_message, one.infer_response.id) for one in responses] == [("", "0"), ("", "1")]


def test_other_requests_are_answered_while_a_large_answer_is_being_written(crowded):
    large = one_token_request(random_ids(5000, seed=3))
    large.parameters["prompt_logprobs"].int64_param = 100
    large.id = "large"
    crowded.await_idle()
    before = crowded.metric("requests_total", model="headrace")

    def requests():
        yield large
        # A request is counted when the engine has ended it, which is before its answer is written.
        eventually(lambda: crowded.metric("requests_total", model="headrace") > before, seconds=120)
        yield one_token_request([5])

    first, response = on_one_stream(crowded, requests())
    assert (first.infer_response.id, response.infer_response.id) == ("", "large")
    names = [output.name for output in response.infer_response.outputs]
    scores = json.loads(response.infer_response.raw_output_contents[names.index("prompt_logprobs")][4:])
    assert len(scores) == 4999
    assert {len(place) for place in scores} <= {100, 101}


def test_a_stream_of_large_responses_is_whole_and_in_order(crowded):
    options = {"max_tokens": 300, "ignore_eos": True, "logprobs": 100, "n": 3, "seed": 1}
    (whole,) = crowded.call(input_ids=[5], parameters=options).rest()
    responses = crowded.call(input_ids=[5], stream=True, parameters=options | {"return_all_generated_tokens": True})
    last = {response["sequence_index"][0]: response for response in responses.rest()}
    assert [last[index]["output_ids"] for index in range(3)] == whole["output_ids"]
    assert [last[index]["logprobs"][0] for index in range(3)] == whole["logprobs"]


def test_rows_that_workers_prepare_get_the_answers_that_they_get_alone(crowded):
    one = rows(input_ids=[5, 6], input_lengths=2, request_output_len=5)
    (alone,) = crowded.call("tensorrt_llm", **one).rest()
    responses = crowded.call("tensorrt_llm", **{name: row * 64 for name, row in one.items()}).rest()
    assert sorted(joined(responses, "batch_index")) == list(range(64))
    assert all(response["output_ids"] == alone["output_ids"] for response in responses)
