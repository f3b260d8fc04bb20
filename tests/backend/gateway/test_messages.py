"""Anthropic's Messages API, through the official SDK."""

import base64
import json

import anthropic
import pytest

from support.chats import ASK, TIDE
from support.encoders import as_file, picture
from support.gateway import CORK, CORK_CALL, RECITING, anthropic_client

FUNCTION = TIDE["function"]
TOOL = {"name": "tide", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
GREEDY = {"model": "talker", "max_tokens": 12, "extra_body": {"temperature": 0}}
SCRIPTED = {"model": "talker", "max_tokens": 99, "extra_body": {"temperature": 0, **RECITING}}


def streamed(client, **body):
    with client.messages.stream(**body) as stream:
        return stream.get_final_message()


def whole(client, **body):
    return client.messages.create(**body)


both_ways = pytest.mark.parametrize("create", [whole, streamed])


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@both_ways
def test_a_message_is_the_chats_answer(client, messages_client, create):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    chat = client.chat.completions.create(model="talker", temperature=0, max_tokens=12, messages=messages)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = create(messages_client, **GREEDY, system=system, messages=ASK)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert (prompt_tokens(message), message.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    count = messages_client.messages.count_tokens(model="talker", system=system, messages=ASK)
    assert count.input_tokens == chat.usage.prompt_tokens


@both_ways
def test_a_whole_tool_loop(client, messages_client, script, create):
    script(f"<think>\nA tool knows.\n</think>\n\n{CORK_CALL}")
    thinking = {"type": "enabled", "budget_tokens": 50}
    first = create(messages_client, **SCRIPTED, messages=ASK, tools=[TOOL], thinking=thinking)
    thought, use = first.content
    assert (thought.thinking, use.name, use.input, first.stop_reason) == ("A tool knows.", "tide", CORK, "tool_use")

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "six"}]}
    messages = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(messages_client, **GREEDY, messages=messages, tools=[TOOL])
    turn = {"role": "assistant", "content": "", "reasoning": "A tool knows."}
    turn["tool_calls"] = [{"id": use.id, "function": {"name": "tide", "arguments": json.dumps(CORK)}}]
    messages = [*ASK, turn, {"role": "tool", "tool_call_id": use.id, "content": "six"}]
    chat = client.chat.completions.create(model="talker", messages=messages, tools=[TIDE], temperature=0, max_tokens=12)
    assert (second.content[0].text, prompt_tokens(second)) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


@both_ways
def test_a_stop_sequence_and_the_end_of_a_turn(messages_client, script, create):
    for stops, text, ending in ([" two"], "One,", ("stop_sequence", " two")), ([], "One, two", ("end_turn", None)):
        script("One, two")
        message = create(messages_client, **SCRIPTED, messages=ASK, stop_sequences=stops)
        assert (message.content[0].text, (message.stop_reason, message.stop_sequence)) == (text, ending)


def test_a_last_message_of_the_assistant_is_continued(client, messages_client):
    messages = [*ASK, {"role": "assistant", "content": "It is at"}]
    extra = {"continue_final_message": True}
    chat = client.chat.completions.create(
        model="talker", temperature=0, max_tokens=12, messages=messages, extra_body=extra
    )
    assert whole(messages_client, **GREEDY, messages=messages).content[0].text == chat.choices[0].message.content


def test_an_image_a_forced_tool_and_a_format(gateway, messages_client):
    data = base64.b64encode(as_file(picture(0))).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    seen = whole(messages_client, **GREEDY | {"model": "seer"}, messages=[{"role": "user", "content": [image]}])
    native = [{"role": "user", "content": [{"type": "image", "image": data}]}]
    assert seen.content[0].text == gateway.generate("seer", messages=json.dumps(native), max_tokens=12)["text_output"]
    body = GREEDY | {"max_tokens": 99, "messages": ASK}
    clock = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
    forced = whole(messages_client, **body, tools=[TOOL, clock], tool_choice={"type": "tool", "name": "clock"})
    assert (forced.content[0].name, forced.content[0].input) == ("clock", {})
    config = {"format": {"type": "json_schema", "schema": {"enum": ["ebb"]}}}
    assert whole(messages_client, **body, output_config=config).content[0].text == '"ebb"'


def test_errors_have_anthropics_shape(gateway, messages_client):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        whole(anthropic_client(gateway.openai, "wrong"), **GREEDY, messages=ASK)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        whole(messages_client, **GREEDY | {"model": "nobody"}, messages=ASK)
    with pytest.raises(anthropic.BadRequestError, match="web_search"):
        streamed(messages_client, **GREEDY, messages=ASK, tools=[{"type": "web_search_20250305", "name": "web_search"}])
