"""Chat completions, through the official SDK."""

import base64
import json
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from support.chats import ASK, CLOCK, TIDE
from support.encoders import as_file, picture
from support.gateway import CLOCK_CALL, CORK, CORK_CALL, RECITING, fetch

GREEDY = {"model": "talker", "messages": ASK, "temperature": 0, "max_tokens": 12}


def streamed(client, **body):
    """Returns the completion that the SDK assembles from the chunks."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **body):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def whole(client, **body):
    return client.chat.completions.create(**body)


both_ways = pytest.mark.parametrize("create", [whole, streamed])


@both_ways
def test_the_answer_and_its_counts_are_the_native_models(gateway, client, create):
    native = gateway.generate(messages=json.dumps(ASK), max_tokens=12)
    completion = create(client, **GREEDY)
    (choice,) = completion.choices
    assert (choice.message.role, choice.message.content) == ("assistant", native["text_output"])
    assert (choice.finish_reason, completion.model) == ("length", "talker")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (native["num_input_tokens"], 12)


def test_a_repeated_prompt_reports_its_cached_tokens(client):
    body = GREEDY | {"messages": [{"role": "user", "content": "water " * 100}]}
    counts = [whole(client, **body).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert counts == [0, 96]


def test_several_choices_with_log_probs_are_the_same_whole_and_streamed(client):
    body = {"model": "talker", "messages": ASK, "n": 3, "seed": 1, "max_completion_tokens": 9}
    body |= {"logprobs": True, "top_logprobs": 2}
    first, second = (create(client, **body) for create in (whole, streamed))
    assert len({choice.message.content for choice in first.choices}) == 3
    assert first.usage.completion_tokens == second.usage.completion_tokens == 27
    for one, other in zip(first.choices, second.choices, strict=True):
        assert one.message.content == other.message.content
        tokens = one.logprobs.content
        assert [token.model_dump() for token in tokens] == [token.model_dump() for token in other.logprobs.content]
        assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == one.message.content
        for token in tokens:
            assert token.top_logprobs[0].logprob >= max(token.top_logprobs[1].logprob, token.logprob)
            assert len(token.top_logprobs) == 2


def test_a_request_without_a_temperature_samples(client):
    answers = {whole(client, model="talker", messages=ASK, max_tokens=8).choices[0].message.content for _ in range(3)}
    assert len(answers) == 3


@both_ways
def test_a_whole_tool_loop(gateway_folder, client, script, create):
    body = {"model": "talker", "tools": [TIDE, CLOCK], "temperature": 0, "extra_body": RECITING}
    script(f"<think>\nA tool knows.\n</think>\n\n{CORK_CALL}\n{CLOCK_CALL}")
    (choice,) = create(client, messages=ASK, **body).choices
    message = choice.message
    assert (choice.finish_reason, message.content or None, message.reasoning) == ("tool_calls", None, "A tool knows.")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert calls == [("tide", CORK), ("clock", {})]
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "six"} for call in message.tool_calls]
    script("At six.")
    body["extra_body"] = RECITING | {"return_token_ids": True}
    completion = whole(client, messages=[*ASK, message.model_dump(), *results], **body)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("At six.", "stop")
    turn = {"role": "assistant", "content": "", "reasoning_content": "A tool knows."}
    turn["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    tokenizer = AutoTokenizer.from_pretrained(gateway_folder / "talker")
    wanted = tokenizer.apply_chat_template([*ASK, turn, *results], tools=[TIDE, CLOCK], add_generation_prompt=True)
    assert completion.prompt_token_ids == wanted["input_ids"]


@both_ways
@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"parallel_tool_calls": False}, ["tide"]),
        ({"tool_choice": "required"}, ["tide"]),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, ["clock"]),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}},
            ["clock"],
        ),
        ({"tool_choice": "none"}, []),
    ],
)
def test_the_choice_of_tools(client, script, create, fields, names):
    script(f"{CORK_CALL}\n{CLOCK_CALL}")
    body = GREEDY | {"max_tokens": 200, "tools": [TIDE, CLOCK], "extra_body": RECITING}
    (choice,) = create(client, **body, **fields).choices
    assert [call.function.name for call in choice.message.tool_calls or []] == names
    assert choice.finish_reason == ("tool_calls" if names else "stop")


def test_the_sdk_parses_a_response_format(client):
    class Tide(pydantic.BaseModel):
        state: Literal["high", "low"]
        is_spring: bool

    completion = client.chat.completions.parse(**GREEDY | {"max_tokens": 99}, response_format=Tide)
    assert isinstance(completion.choices[0].message.parsed, Tide)


def test_a_stop_string_is_cut_and_named(client, script):
    script("One, two, three")
    (choice,) = whole(client, **GREEDY, stop=[" two"], extra_body=RECITING).choices
    assert (choice.message.content, choice.finish_reason, choice.stop_reason) == ("One,", "stop", " two")
    script("One, two, three")
    *_, last = client.chat.completions.create(**GREEDY, stop=" two", extra_body=RECITING, stream=True)
    assert (last.choices[0].finish_reason, last.choices[0].stop_reason) == ("stop", " two")


def test_the_effort_and_vllms_fields_reach_the_template_and_the_engine(gateway, client):
    def prompt_of(**fields):
        extra = {"return_token_ids": True} | fields
        token_ids = whole(client, **GREEDY, extra_body=extra).prompt_token_ids
        return fetch(gateway.openai, "/detokenize", {"model": "talker", "tokens": token_ids})[1]["prompt"]

    assert prompt_of().endswith("assistant\n")
    assert prompt_of(reasoning_effort="none").endswith("</think>\n\n")
    assert prompt_of(add_generation_prompt=False).endswith("<|im_end|>\n")
    chosen = whole(client, **GREEDY, extra_body={"guided_choice": ["ebb", "flood"], "top_k": 5, "priority": 1})
    assert chosen.choices[0].message.content in ("ebb", "flood")
    beams = whole(client, **GREEDY, n=2, extra_body={"use_beam_search": True, "prompt_logprobs": 1})
    assert len(beams.choices) == 2
    assert len(beams.prompt_logprobs) == beams.usage.prompt_tokens


def test_every_chunk_can_have_the_usage_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [chunk.usage for chunk in client.chat.completions.create(**GREEDY, stream=True, stream_options=options)]
    assert len({usage.prompt_tokens for usage in usages}) == 1
    assert 1 <= usages[0].completion_tokens <= usages[-1].completion_tokens == 12


def test_an_image_reaches_the_model_and_a_url_is_not_fetched(gateway, client):
    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "w5"}]
        return [{"role": "user", "content": content}]

    answers = []
    for seed in range(2):
        messages = ask(f"data:image/png;base64,{base64.b64encode(as_file(picture(seed))).decode()}")
        answers.append(whole(client, **GREEDY | {"model": "seer", "messages": messages}).choices[0].message.content)
        assert answers[-1] == gateway.generate("seer", messages=json.dumps(messages), max_tokens=12)["text_output"]
    assert answers[0] != answers[1]
    with pytest.raises(openai.BadRequestError, match="fetches none"):
        whole(client, model="seer", messages=ask(f"http://{gateway.openai}/cat.png"))


def test_a_null_means_the_default(gateway):
    names = "n", "stream", "stream_options", "stop", "tools", "tool_choice", "response_format", "logprobs", "seed"
    nulls = dict.fromkeys([*names, "top_logprobs", "logit_bias", "audio", "parallel_tool_calls", "top_p", "unheard_of"])
    (_, plain), (status, answer) = (fetch(gateway.openai, "/v1/chat/completions", GREEDY | one) for one in ({}, nulls))
    assert (status, answer["choices"]) == (200, plain["choices"])
