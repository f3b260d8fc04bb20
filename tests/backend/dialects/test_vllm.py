"""The dialect of vllm_backend."""

import json

import pytest

from support.checkpoints import COUNTING
from support.serving import joined

MODEL = "vllm_model"


def keys(**options):
    return json.dumps({"temperature": 0} | options)


def test_defaults_are_vllms(gpt2):
    answers = [gpt2.generate(MODEL, text_input="Once upon", return_num_output_tokens=True) for _ in range(4)]
    assert len({answer["text_output"] for answer in answers}) > 1
    assert all(answer["text_output"].startswith("Once upon") for answer in answers)
    assert max(answer["num_output_tokens"] for answer in answers) == 16


def test_the_quick_starts_request(gpt2):
    answer = gpt2.generate(MODEL, text_input=COUNTING, parameters={"stream": False, "temperature": 0, "max_tokens": 2})
    assert answer == {"model_name": MODEL, "model_version": "1", "text_output": COUNTING + " 5,"}


def test_a_stream_leaves_out_the_prompt_and_any_part_of_a_stop_string(gpt2):
    def pieces(**options):
        return gpt2.call(MODEL, text_input=COUNTING, stream=True, sampling_parameters=keys(**options)).rest()

    assert joined(pieces(stop=["6, 7"], max_tokens=30)) == " 5, "
    assert joined(pieces(stop="6, 7", max_tokens=4)) == " 5, 6,"
    assert pieces(stop="z" * 40)[0]["text_output"][0].startswith(" 5")


def test_bad_words_and_penalties_are_vllms(gpt2):
    def text(**options):
        return gpt2.generate(
            MODEL, text_input=COUNTING, exclude_input_in_output=True, sampling_parameters=keys(**options)
        )["text_output"]

    assert "6" not in text(bad_words=["6"])
    assert text(presence_penalty=50, max_tokens=2) == " 5,"  # the prompt's commas do not count


def test_the_openai_frontends_requests(gpt2):
    options = {"max_tokens": 6, "top_p": 1, "n": 1, "presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": False}
    options |= {"best_of": 1, "logprobs": False, "seed": 1, "stop": ["7"], "min_tokens": 0, "lora_name": None}
    switches = dict.fromkeys(("return_num_input_tokens", "return_num_output_tokens", "return_finish_reason"), True)
    inputs = {"text_input": COUNTING, "exclude_input_in_output": True, "return_logprobs": False, **switches}
    for stream in (False, True):
        responses = gpt2.call(MODEL, **inputs, stream=stream, sampling_parameters=keys(**options)).rest()
        assert (joined(responses), sum(joined(responses, "num_output_tokens"))) == (" 5, 6, ", 5)
        assert joined(responses, "finish_reason") == ["None"] * (len(responses) - 1) + ["stop"]
        assert set(joined(responses, "num_input_tokens")) == {8}
    assert json.loads(gpt2.fetch(f"/v2/models/{MODEL}/config")[1])["backend"] == "vllm"


def test_genai_perfs_numbers_are_strings(gpt2):
    options = json.dumps({"max_tokens": "7", "min_tokens": "7", "temperature": "0.1", "ignore_eos": "True"})
    inputs = {"text_input": COUNTING, "exclude_input_in_output": True, "stream": True, "return_num_output_tokens": True}
    assert sum(joined(gpt2.call(MODEL, **inputs, sampling_parameters=options).rest(), "num_output_tokens")) == 7


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"stream": True, "exclude_input_in_output": False}, "cannot be false when streaming"),
        ({"sampling_parameters": keys(max_token=1)}, "did you mean 'max_tokens'?"),
        ({"sampling_parameters": keys(max_tokens="1.5")}, "max_tokens must be an integer"),
        ({"sampling_parameters": keys(n=999)}, "n is 999; the limit is 128"),
        ({"sampling_parameters": keys(logprobs=999)}, "logprobs must be an integer from 0 to 100"),
        ({"sampling_parameters": keys(), "max_tokens": 3}, "max_tokens is a request parameter"),
        ({"lora_name": "mine"}, "lora_name is an unknown adapter 'mine'"),
        ({"image": "abcd"}, "image needs a model with a vision tower"),
    ],
)
def test_bad_input_is_named(gpt2, body, message):
    assert message in gpt2.post(MODEL, text_input="a", **body)[1]["error"]
