"""The gateway as a service: its models, keys, errors, limits and processes."""

import contextlib
import json
import re
import signal
import socket
import subprocess

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace_triton.gateway.app import ROUTES
from support.chats import ASK
from support.checkpoints import CROSS_ENCODER, MINILM
from support.gateway import ENDLESS, KEY, OTHER_KEY, fetch, openai_client, send
from support.launcher import HEADRACE, free_ports
from support.serving import TIMEOUT, Server, eventually

WORKER = "headrace_triton.gateway.worker"
CHAT = {"model": "talker", "messages": ASK, "max_tokens": 4, "temperature": 0}


def text_of(client, model):
    return client.chat.completions.create(**CHAT | {"model": model}).choices[0].message.content


def test_models_go_by_the_names_that_the_user_gave_and_adapters_come_and_go(gateway, gateway_folder, client):
    names = {"talker", "org/alias", "poet", "seer", MINILM, CROSS_ENCODER}
    assert {model.id for model in client.models.list()} == names
    assert (client.models.retrieve("poet").parent, client.models.retrieve(MINILM).max_model_len) == ("talker", 256)
    adapted = gateway.generate(messages=json.dumps(ASK), max_tokens=4, lora_name="poet")["text_output"]
    assert text_of(client, "org/alias") == text_of(client, "talker") != text_of(client, "poet") == adapted
    assert "error" not in gateway.operate("load_adapter", name="later", path=str(gateway_folder / "poet"))
    assert text_of(client, "later") == adapted
    assert "error" not in gateway.operate("unload_adapter", name="later")
    with pytest.raises(openai.NotFoundError):
        text_of(client, "later")
    assert {model.id for model in client.models.list()} == names


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_every_route_needs_a_key_and_is_documented(gateway, route):
    path = re.sub("{.*}", "x", route.path)
    for key in (None, "wrong"):
        with contextlib.closing(send(gateway.openai, "/health")) as connection:
            connection.getresponse().read()
            connection.request(route.method, path, None, {"authorization": f"Bearer {key}"} if key else {})
            assert connection.getresponse().status == (200 if route.path == "/health" else 401)
    operation = fetch(gateway.openai, "/openapi.json", key=None)[1]["paths"][route.path.replace(":path", "")]
    assert operation[route.method.lower()]["summary"]


def test_tenants_do_not_share_the_prefix_cache(gateway):
    body = CHAT | {"messages": [{"role": "user", "content": "secret " * 100}]}
    answers = [fetch(gateway.openai, "/v1/chat/completions", body, key)[1] for key in (KEY, OTHER_KEY, KEY)]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 0, 96]


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "cause"),
    [
        ("/v1/chat/completions", "{", 400, None, "not valid JSON"),
        ("/v1/chat/completions", b'{"model": "\xff"}', 400, None, "not valid JSON"),
        ("/v1/chat/completions", "[" * 100_000, 400, None, "nested too deeply"),
        ("/v1/chat/completions", {"model": "talker"}, 400, "messages", "messages is required"),
        ("/v1/chat/completions", {"messages": ASK}, 400, "model", "has several"),
        ("/v1/chat/completions", CHAT | {"model": "gpt-4"}, 404, "model", "this server has"),
        ("/v1/chat/completions", CHAT | {"model": MINILM}, 400, "model", "use /v1/embeddings"),
        ("/v1/chat/completions", CHAT | {"top_p": 7}, 400, "top_p", "top_p must be"),
        ("/v1/chat/completions", CHAT | {"top_p": 7, "stream": True}, 400, "top_p", "top_p must be"),
        ("/v1/chat/completions", CHAT | {"max_completion_tokens": -1}, 400, "max_completion_tokens", "at least 0"),
        ("/v1/chat/completions", CHAT | {"n": "two"}, 400, "n", "Expected `int`"),
        ("/v1/chat/completions", CHAT | {"temprature": 1}, 400, "temprature", "did you mean 'temperature'"),
        ("/v1/chat/completions", CHAT | {"modalities": ["audio"]}, 400, "modalities", "not supported"),
        ("/v1/chat/completions", CHAT | {"tools": [{"type": "custom"}]}, 400, "tools", "function"),
        ("/v1/chat/completions", CHAT | {"top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
        ("/v1/completions", {"model": "talker", "prompt": "a", "suffix": "b"}, 400, "suffix", "not supported"),
        ("/v1/completions", {"model": "talker", "prompt": [5] * 40_000}, 400, "prompt", "the limit is 32767"),
        ("/v1/completions", {"model": "talker", "prompt": [2**32 + 5]}, 400, "prompt[0]", "Expected"),
        ("/v1/completions", {"model": "talker", "prompt": ["a"] * 2049}, 400, "prompt", "the limit is 2048"),
        ("/v1/embeddings", {"model": CROSS_ENCODER, "input": "a"}, 400, "model", "use /v1/rerank"),
        ("/v1/responses", {"model": "talker", "tools": [{"type": "web_search"}]}, 400, "tools[0].type", "web_search"),
        ("/v1/responses", {"model": "talker", "input": "a", "truncation": "auto"}, 400, "truncation", "not supported"),
        ("/v1/nothing", {}, 404, None, "there is no route"),
        ("/v1/chat/completions", None, 405, None, "there is no route GET"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_an_error_has_openais_shape_and_names_its_cause(gateway, path, body, status, param, cause):
    found, answer = fetch(gateway.openai, path, body)
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert (found, answer["error"]["param"]) == (status, param)
    assert cause in answer["error"]["message"]


def test_no_value_of_any_field_makes_the_gateway_fail(gateway):
    sound = {"model": "talker", "messages": ASK, "prompt": "a", "input": "a", "query": "a", "documents": ["a"]}
    sound |= {"max_tokens": 2, "max_output_tokens": 2, "tokens": [5], "text_1": "a", "text_2": "b"}
    words = st.sampled_from(["", "a", "user", "text", "function", "json_schema", "tool", "message", "\0"])
    keys = st.sampled_from(["type", "role", "content", "name", "function", "text", "schema", "format", "id"])
    values = st.recursive(
        st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 0.5, 2**70]) | words,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )

    @settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(data=st.data())
    def check(route, data):
        names = sorted(
            {*route.body.__struct_fields__, *route.body.engine_options} - {"background", "max_output_tokens"}
        )
        body = {name: value for name, value in sound.items() if name in route.body.__struct_fields__}
        if "prompt" in body or route.path == "/v1/embeddings":
            body.pop("messages", None)
        body |= data.draw(
            st.dictionaries(st.sampled_from(names), values.filter(lambda value: value is not None), max_size=2)
        )
        with contextlib.closing(send(gateway.openai, route.path, body)) as connection:
            response = connection.getresponse()
            assert response.status in (200, 400, 404), response.read()
            assert b"the gateway failed" not in response.read()

    for route in {route.handler: route for route in ROUTES if route.body}.values():
        check(route)


def test_what_is_too_large_is_refused_before_it_is_read(gateway):
    status, answer = fetch(gateway.openai, "/v1/completions", b"", headers={"content-length": str(2**26 + 1)})
    assert (status, answer["error"]["type"]) == (413, "invalid_request_error")
    host, port = gateway.openai.split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + bytes([97]) * 2**26)


def test_a_full_queue_is_429_and_clients_that_leave_cancel_their_requests(gateway, client):
    def count(outcome):
        return gateway.metric("requests_total", outcome=outcome, model="headrace")

    gateway.await_idle()
    before = count("cancelled")
    with contextlib.ExitStack() as stack:
        for index in range(12):
            body = ENDLESS | {"stream": bool(index % 2)}
            stack.enter_context(contextlib.closing(send(gateway.openai, "/v1/completions", body)))
        eventually(lambda: gateway.metric("requests_running") + gateway.metric("requests_waiting") == 12)
        with pytest.raises(openai.RateLimitError) as raised:
            client.chat.completions.create(**CHAT, stream=True)
        assert raised.value.response.headers["retry-after"] == "1"
        status = subprocess.check_output([*HEADRACE, "status", f"--url={gateway.http}", f"--api-key={KEY}"], text=True)
        assert re.search(r"talker, org/alias +\S+talker +generation +ready +8 +4 +\d+% +poet", status)
    eventually(lambda: count("cancelled") == before + 12, 5)


def test_the_log_has_each_requests_id_and_any_errors_reason(gateway):
    for name, body in ("good", CHAT), ("engine", CHAT | {"top_p": 7}), ("gateway", CHAT | {"audio": {}}):
        fetch(gateway.openai, "/v1/chat/completions", body, headers={"x-request-id": name})
    start = r"^\d{4}-\S+Z info (\[\S+talker\] )?request \{\"id\": \"chatcmpl-"
    for rest in ('good.*"length"', "engine.*top_p must be", "gateway.*not supported"):
        eventually(lambda rest=rest: re.search(start + rest, gateway.log, re.MULTILINE))
    assert KEY not in gateway.log


def test_workers_that_die_are_restarted_and_stored_responses_outlive_them(gateway):
    client = openai_client(gateway.openai)
    done = client.responses.create(model="talker", input="a", max_output_tokens=2)
    running = client.responses.create(model="talker", input="a", background=True, extra_body={"ignore_eos": True})
    workers = gateway.children(WORKER)
    assert len(workers) == 2
    assert not any("torch" in region.path for worker in workers for region in worker.memory_maps())
    for worker in workers:
        worker.kill()
    client = openai_client(gateway.openai)
    eventually(lambda: not any(worker.is_running() for worker in workers))
    assert client.responses.retrieve(done.id).output_text == done.output_text
    assert client.responses.retrieve(running.id).status == "failed"
    gateway.await_idle()


def test_it_stands_before_a_triton_of_its_own(gateway):
    """Triton's own socket has no guard. The gateway has no keys, so the models must check them."""
    port, closed_port = free_ports(2)
    address = f"127.0.0.1:{port}"

    @contextlib.contextmanager
    def running(target):
        command = [*HEADRACE, "openai", f"--triton={target}", f"--port={port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert "Headrace is ready" in process.stdout.readline()
                yield
            finally:
                process.terminate()
        assert process.returncode == 0

    with running(gateway.tritons_own_grpc()):
        assert text_of(openai_client(address), "poet") == text_of(openai_client(gateway.openai), "poet")
        assert [fetch(address, path, key="wrong")[0] for path in ("/v1/models", "/v1/responses/x")] == [401, 401]
        with contextlib.closing(send(address, "/v1/completions", ENDLESS)):
            eventually(lambda: gateway.metric("requests_running") == 1)
        eventually(lambda: not gateway.metric("requests_running"), 5)
    with running(f"127.0.0.1:{closed_port}"):
        assert [fetch(address, path)[0] for path in ("/health", "/v1/models")] == [503, 503]


@pytest.mark.slow
def test_two_servers_share_the_default_port_and_a_stop_drains_with_a_json_log(chatting):
    arguments = chatting, "--dialects=native", "--threads=1", "--drain-timeout=2", "--log-format=json"
    starting = [Server(*arguments, openai=None) for _ in range(2)]
    with starting[0] as first, starting[1] as second:
        addresses = [re.search(r"ready: \S+ at http://(\S+)/v1", server.log)[1] for server in (first, second)]
        assert addresses[0] != addresses[1]
        client = openai_client(addresses[0])
        body = {"model": str(chatting), "messages": ASK, "stream": True, "extra_body": {"ignore_eos": True}}
        short, endless = (client.chat.completions.create(**body, max_tokens=count) for count in (300, None))
        first.process.send_signal(signal.SIGTERM)
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="drain_timeout"):
            list(endless)
        assert first.process.wait(TIMEOUT) == 0
        assert fetch(addresses[1], "/health")[0] == 200
    assert all(json.loads(line).keys() >= {"time", "level", "model", "message"} for line in first.log.splitlines())
