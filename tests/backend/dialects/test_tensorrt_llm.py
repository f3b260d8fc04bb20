"""The `tensorrt_llm` model: token ids in and out."""

import json
import time

import numpy as np
import pytest

from support.checkpoints import COUNTING_IDS, GPT2, SMOLLM, assert_greedy, random_ids, tokenizer_of
from support.serving import joined, rows

NEXT = [642, 11, 718, 11, 767, 11]  # " 5, 6, 7,"
STOP_MESSAGE = rows(input_ids=-7, input_lengths=0, request_output_len=0, stop=True)


def tensors(input_ids=COUNTING_IDS, **inputs):
    return rows(**{"input_ids": input_ids, "input_lengths": len(input_ids), "request_output_len": 6} | inputs)


def start(server, request_id="", **inputs):
    return server.call("tensorrt_llm", request_id=request_id, **tensors(**inputs))


def new_ids(server, **inputs):
    (response,) = start(server, exclude_input_in_output=True, **inputs).rest()
    return response["output_ids"][0][0]


def test_the_prompt_is_echoed_unless_excluded_or_streaming(gpt2):
    assert start(gpt2).rest() == [{"output_ids": [[COUNTING_IDS + NEXT]], "sequence_length": [[14]]}]
    assert new_ids(gpt2) == NEXT
    assert joined(start(gpt2, streaming=True, exclude_input_in_output=False).rest(), "output_ids") == NEXT


def test_end_id_is_left_out_and_lengths_are_per_response(gpt2):
    (whole,) = start(gpt2, end_id=767, request_output_len=20).rest()
    streamed = start(gpt2, end_id=767, request_output_len=20, streaming=True, return_num_output_tokens=True).rest()
    assert whole == {"output_ids": [[COUNTING_IDS + NEXT[:4]]], "sequence_length": [[12]]}
    assert joined(streamed, "output_ids") == NEXT[:4]
    assert sum(joined(streamed, "sequence_length")) == sum(joined(streamed, "num_output_tokens")) == 4


def test_eos_does_not_stop_without_end_id_and_min_length_holds_end_id_back(gpt2, smollm):
    chat = tokenizer_of(SMOLLM).apply_chat_template(
        [{"role": "user", "content": "Say hi."}], add_generation_prompt=True
    )
    assert 2 in new_ids(smollm, input_ids=chat["input_ids"], request_output_len=60)[:-1]
    assert new_ids(gpt2, end_id=642)[0] != 642  # by default, an answer has at least one token
    assert new_ids(gpt2, end_id=642, min_length=0) == new_ids(gpt2, end_id=642, min_tokens=0) == []


def test_sampling_needs_top_k_or_top_p_and_repeats_without_a_seed(gpt2):
    assert new_ids(gpt2, temperature=100.0, runtime_top_k=0, runtime_top_p=0.0) == NEXT
    assert new_ids(gpt2, temperature=0.0, runtime_top_k=50) == NEXT
    for chooser in ({"runtime_top_k": 999999}, {"runtime_top_p": 1.0}):
        hot = {"temperature": 100.0, **chooser}
        assert NEXT != new_ids(gpt2, **hot) == new_ids(gpt2, **hot, random_seed=0) != new_ids(gpt2, **hot, seed=1)
    assert new_ids(gpt2, temperature=100.0, runtime_top_k=999999) == new_ids(
        gpt2, temperature=100.0, runtime_top_k=1024
    )


def test_penalties_count_the_prompt(gpt2):
    assert 11 not in new_ids(gpt2, presence_penalty=50.0)


def test_word_lists_match_on_ids(gpt2):
    assert new_ids(gpt2, stop_words_list=[[642, 718, 11, 718, 0], [2, 4, -1, -1, -1]]) == NEXT[:3]
    assert new_ids(gpt2, stop_words_list=[[642], [1]]) == NEXT[:1]
    answer = new_ids(gpt2, bad_words_list=[[642, 11, 718], [3, -1, -1]])
    assert (answer[:2], answer[2] == 718) == (NEXT[:2], False)


def test_what_stock_clients_send_every_day_is_accepted(gpt2):
    empty = {"stop_words_list": np.zeros((1, 2, 0), np.int32), "embedding_bias": np.zeros((1, 0), np.float32)}
    usual = {
        "end_id": -1,
        "pad_id": 50256,
        "beam_width": 1,
        "runtime_top_k": 1,
        "runtime_top_p": 0.0,
        "len_penalty": 1.0,
    }
    others = {
        "decoder_input_ids": 50256,
        "decoder_input_lengths": 1,
        "bad_words_list": [[0], [-1]],
        "return_log_probs": False,
    }
    call = gpt2.call("tensorrt_llm", parameters={"Streaming": False}, **tensors(**usual, **others), **empty)
    assert joined(call.rest(), "output_ids") == COUNTING_IDS + NEXT


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_lengths": 9}, "input_lengths is 9; it must be from 1 to 8"),
        ({"input_lengths": -1}, "input_lengths is -1"),
        ({"input_ids": [50257]}, "input_ids has 50257 at index 0"),
        ({"input_ids": [5] * 1024}, "input_ids has 1024 tokens; the limit is 1023"),
        ({"request_output_len": -1}, "request_output_len must be an integer of at least 0"),
        ({"runtime_top_p": 1.5}, "runtime_top_p must be a number above 0 and at most 1, not 1.5"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"end_id": 50257}, "end_id is 50257; it must be from -1 to 50256"),
        ({"seed": 1, "random_seed": 2}, "seed is 1, but random_seed, the same option, is 2"),
        ({"stop_words_list": [[1, 2], [2, 1]]}, "stop_words_list has the offset 1 after 2"),
        ({"stop_words_list": [[1, 2], [3, -1]]}, "offsets must rise, up to 2"),
        ({"bad_words_list": [[1, 2], [-1, 2]]}, "bad_words_list has an offset after a -1"),
        ({"bad_words_list": [[60000], [1]]}, "bad_words_list has 60000"),
        ({"beam_width": 999}, "beam_width is 999; the limit is 128"),
        ({"lora_task_id": 7}, "lora_task_id 7 is unknown"),
        ({"mrope_rotary_cos_sin": [0.5]}, "mrope_rotary_cos_sin needs a model with multimodal RoPE"),
        ({"guided_decoding_guide_type": "xml"}, "guided_decoding_guide_type must be one of json"),
        ({"decoder_input_ids": [1, 2]}, "needs an encoder"),
        ({"stop": True}, "this request has no id"),
    ],
)
def test_bad_input_is_refused_by_its_own_name(gpt2, inputs, message):
    (response,) = start(gpt2, **inputs).rest()
    assert message in response["error"]


def padded(prompts, budgets):
    width = max(map(len, prompts))
    return {
        "input_ids": [prompt + [-1] * (width - len(prompt)) for prompt in prompts],
        "input_lengths": [[len(prompt)] for prompt in prompts],
        "request_output_len": [[budget] for budget in budgets],
        "exclude_input_in_output": [[True]] * len(prompts),
    }


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_keep_their_own_prompts_and_budgets(gpt2, streaming):
    prompts, budgets = [random_ids(length, length) for length in (3, 40, 9)], [3, 8, 5]
    responses = gpt2.call("tensorrt_llm", **padded(prompts, budgets), streaming=[[streaming]] * 3).rest()
    for index, (prompt, budget) in enumerate(zip(prompts, budgets, strict=True)):
        answer = joined([one for one in responses if one["batch_index"] == [[index]]], "output_ids")
        assert len(answer) == budget
        assert_greedy(GPT2, prompt, answer)


def test_a_bad_row_fails_alone(gpt2):
    call = gpt2.call("tensorrt_llm", **padded([COUNTING_IDS, [60000]], [6, 6]))
    error, answer = call.next(), call.next()
    assert call.rest() == []
    assert error["error"].startswith("row 1: input_ids has 60000")
    assert (answer["batch_index"], answer["output_ids"]) == ([[0]], [[NEXT]])


def test_a_model_that_is_not_decoupled_answers_once_for_all_rows(smollm):
    prompts = [random_ids(length, length) for length in (9, 3)]
    answer = smollm.infer("tensorrt_llm", **padded(prompts, [5, 2]))
    assert (answer["sequence_length"], answer["output_ids"][1][0][2:]) == ([[5], [2]], [-1] * 3)
    assert_greedy(SMOLLM, prompts[0], answer["output_ids"][0][0])
    assert_greedy(SMOLLM, prompts[1], answer["output_ids"][1][0][:2])
    assert "streaming needs a decoupled model" in start(smollm, streaming=True).rest()[0]["error"]
    (failed,) = smollm.call("tensorrt_llm", **padded([[5], [60000]], [900, 6])).rest()
    assert failed["error"].startswith("row 1: ")
    smollm.await_idle()


def test_the_unary_model_answers_http_infer(gpt2):
    body = {
        "inputs": [{"name": "input_ids", "shape": [8], "datatype": "INT32", "data": COUNTING_IDS}],
        "parameters": {"max_tokens": 6},
    }
    status, text = gpt2.fetch("/v2/models/headrace_unary/infer", body)
    assert (status, {one["name"]: one["data"] for one in json.loads(text)["outputs"]}["output_ids"]) == (200, NEXT)
    assert (
        gpt2.infer("headrace_unary", input_ids=COUNTING_IDS, sampling_parameters='{"max_tokens": 6}')["output_ids"]
        == NEXT
    )
    assert gpt2.fetch("/v2/models/headrace_unary/infer", body | {"parameters": {"stream": True}})[0] == 400


def test_stop_ends_only_the_request_with_its_id(gpt2):
    ids = ["8a", "8b", "1", "1", "", "0b6f5c9e-1d5e-4e0c-9d53-0c3a0d5a7e11"]
    calls = [start(gpt2, name, streaming=True, request_output_len=1000 if name == "8a" else 40) for name in ids]
    firsts = [call.next() for call in calls]
    assert gpt2.call("tensorrt_llm", request_id="8a", **STOP_MESSAGE).rest() == [{}]
    stopped, *others = (joined([first, *call.rest()], "output_ids") for first, call in zip(firsts, calls, strict=True))
    assert 0 < len(stopped) < 1000
    assert [len(answer) for answer in others] == [40] * 5
    assert gpt2.call("tensorrt_llm", request_id="8a", **STOP_MESSAGE).rest() == [{}]
    gpt2.await_idle()


@pytest.mark.parametrize(("length", "reused"), [(63, 1), (64, 1), (65, 2)])
def test_performance_outputs_show_reuse_and_times(gpt2, length, reused):
    began = time.time_ns()
    inputs = {"input_ids": random_ids(length, f"perf {length}"), "return_perf_metrics": True, "streaming": True}
    cold, warm = (start(gpt2, **inputs).rest() for _ in range(2))
    assert joined(cold, "output_ids") == joined(warm, "output_ids")
    assert [set(joined(run, "kv_cache_reused_blocks")) for run in (cold, warm)] == [{0}, {reused}]
    assert (warm[-1]["kv_cache_alloc_total_blocks"], warm[-1]["kv_cache_alloc_new_blocks"]) == ([[3]], [[3 - reused]])
    times = [warm[-1][f"{name}_time_ns"][0][0] for name in ("arrival", "first_scheduled", "first_token", "last_token")]
    assert [began, *times] == sorted([began, *times])
    assert times[-1] < time.time_ns()
