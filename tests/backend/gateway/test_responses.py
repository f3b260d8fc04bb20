"""The Responses API, through the official SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from headrace.base.tenants import Tenant
from headrace_triton.gateway.store import Record, ResponseStore, _Command
from support.chats import ASK, TIDE
from support.gateway import CORK, CORK_CALL, OTHER_KEY, RECITING, openai_client
from support.serving import eventually

TOOL = {"type": "function", "strict": False, **TIDE["function"]}
GREEDY = {"model": "talker", "temperature": 0, "max_output_tokens": 12}
ENDLESS = {"model": "talker", "input": "a", "extra_body": {"ignore_eos": True}}


def streamed(client, **body):
    """Returns the last response. The SDK's helper also checks that the events build up to it."""
    with client.responses.stream(**body) as stream:
        events = list(stream)
        response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


def whole(client, **body):
    return client.responses.create(**body)


both_ways = pytest.mark.parametrize("create", [whole, streamed])


@both_ways
def test_a_response_is_the_chats_answer_and_is_stored(client, create):
    system = [{"role": "system", "content": "Be brief."}]
    chat = client.chat.completions.create(
        model="talker", temperature=0, max_tokens=12, messages=system + ASK, logprobs=True
    )
    body = {"instructions": "Be brief.", "input": ASK[0]["content"], "include": ["message.output_text.logprobs"]}
    response = create(client, **GREEDY, **body)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    logprobs = [token.logprob for token in response.output[0].content[0].logprobs]
    assert logprobs == [token.logprob for token in chat.choices[0].logprobs.content]
    assert client.responses.retrieve(response.id).output_text == response.output_text
    count = client.responses.input_tokens.count(model="talker", instructions="Be brief.", input=ASK)
    assert count.input_tokens == chat.usage.prompt_tokens


@both_ways
def test_a_whole_tool_loop_by_id_and_by_items(client, script, create):
    body = GREEDY | {"max_output_tokens": 99, "tools": [TOOL], "extra_body": RECITING}
    script(f"<think>\nA tool knows.\n</think>\n\nWait.\n{CORK_CALL}")
    first = create(client, input=ASK, **body)
    reasoning, message, call = first.output
    assert (reasoning.content[0].text, message.content[0].text.strip()) == ("A tool knows.", "Wait.")
    assert (call.name, json.loads(call.arguments), first.status) == ("tide", CORK, "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == 4

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "six"}
    turn = {"role": "assistant", "content": message.content[0].text, "reasoning": "A tool knows."}
    turn["tool_calls"] = [{"id": call.call_id, "function": {"name": "tide", "arguments": call.arguments}}]
    messages = [*ASK, turn, {"role": "tool", "tool_call_id": call.call_id, "content": "six"}]
    chat = client.chat.completions.create(model="talker", messages=messages, tools=[TIDE], temperature=0, max_tokens=12)
    by_id = create(client, **GREEDY, tools=[TOOL], previous_response_id=first.id, input=[result])
    by_items = create(client, **GREEDY, tools=[TOOL], input=[*ASK, *first.output, result], store=False)
    for response in (by_id, by_items):
        assert (response.output_text, response.usage.input_tokens) == (
            chat.choices[0].message.content,
            chat.usage.prompt_tokens,
        )
    items = client.responses.input_items.list(by_id.id, order="asc", limit=2)
    assert [item.type for item in items] == ["message", "reasoning", "message", "function_call", "function_call_output"]
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(by_items.id)


def test_the_sdk_parses_a_text_format(client):
    class Tide(pydantic.BaseModel):
        state: Literal["high", "low"]

    assert isinstance(client.responses.parse(model="talker", input="a", text_format=Tide).output_parsed, Tide)


def test_a_stored_response_belongs_to_its_tenant_until_it_is_deleted(gateway, client):
    response = whole(client, **GREEDY, input="a")

    def assert_is_unknown_to(caller):
        responses = caller.responses
        for attempt in (responses.retrieve, responses.delete, responses.cancel, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                attempt(response.id)
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            whole(caller, **GREEDY, input="b", previous_response_id=response.id)

    assert_is_unknown_to(openai_client(gateway.openai, OTHER_KEY))
    for _ in range(8):  # Each new connection may reach the other worker.
        assert openai_client(gateway.openai).responses.retrieve(response.id).id == response.id
    client.responses.delete(response.id)
    assert_is_unknown_to(client)


def test_a_background_response_completes_fails_or_is_canceled(gateway, client):
    def ending_of(response):
        assert response.status == "queued"
        eventually(lambda: client.responses.retrieve(response.id).status != "in_progress")
        return client.responses.retrieve(response.id)

    body = GREEDY | {"input": "a", "background": True}
    assert ending_of(whole(client, **body)).output_text == whole(client, **GREEDY, input="a").output_text
    failed = ending_of(whole(client, **body, top_p=7))
    assert (failed.status, failed.error.code, failed.error.message[:5]) == ("failed", "invalid_prompt", "top_p")

    with client.responses.create(**ENDLESS, background=True, stream=True) as stream:
        running = next(stream).response
    eventually(lambda: gateway.metric("requests_running") == 1)
    assert client.responses.cancel(running.id).status == "cancelled"
    eventually(
        lambda: gateway.metric("requests_total", outcome="cancelled") and not gateway.metric("requests_running"), 5
    )
    assert client.responses.retrieve(running.id).status == "cancelled"


def test_a_tenants_old_responses_make_room_for_its_own_alone():
    store = ResponseStore(max_bytes=20_000)
    tenants = Tenant("a", 2), Tenant("b", 2)
    store._perform(_Command("add", tenants[1], "0", Record(bytes(3000), b"", "done")))
    for number in range(10):
        store._perform(_Command("add", tenants[0], str(number), Record(bytes(3000), b"", "done")))
    kept = [
        [store._perform(_Command("get", tenant, str(number))) is not None for number in range(10)] for tenant in tenants
    ]
    assert kept == [[False] * 8 + [True] * 2, [True] + [False] * 9]
