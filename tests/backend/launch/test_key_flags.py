"""How `serve` takes API keys, and what it closes and hides once it has them."""

import contextlib
import http.client
import json
import os
import subprocess

import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from support.launcher import HEADRACE
from support.serving import TIMEOUT, Server, refusal

KEYS = {"flag": "#sesame-flag", "joined": "sesame-joined", "file": "sesame-file", "variable": "sesame-variable"}
NO_PORTS = ["--allow-http=false", "--allow-grpc=false", "--allow-metrics=false"]
SHORT = {"input_ids": [5], "max_tokens": 2}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(f"# tenants\n{KEYS['file']}\n")
    return path


@pytest.fixture(scope="module")
def server(chatting, key_file):
    keys = ["--api-key", KEYS["flag"], f"--api-key={KEYS['joined']}", "--api-key-file", key_file]
    own = ["--log-verbose=1", "--http-restricted-api=logging:operator=yes"]
    options = ["--dialects=native", "--enable-control", "--verbose"]
    with Server(*keys, chatting, *options, "--", *own, environment={"HEADRACE_API_KEY": KEYS["variable"]}) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def request(server, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=TIMEOUT)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers or {})
        response = connection.getresponse()
        response.read()
        return response


def run(server, *arguments, **environment):
    command = [*HEADRACE, *map(str, arguments), f"--url={server.http}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT)


@pytest.mark.parametrize("source", KEYS)
def test_a_key_from_any_source_opens_both_protocols(server, source):
    headers = bearer(KEYS[source])
    tensor = {"name": "input_ids", "datatype": "INT32", "shape": [1], "data": [5]}
    infer = {"inputs": [tensor], "parameters": {"max_tokens": 2}}
    assert request(server, "/v2/models/headrace/generate", SHORT, headers).status == 200
    assert request(server, "/v2/models/headrace_unary/infer", infer, headers).status == 200
    assert "output_ids" in server.call(input_ids=[5], parameters={"max_tokens": 2}, headers=headers).rest()[0]


@pytest.mark.parametrize("headers", [{}, bearer("sesame-wrong")])
def test_without_a_valid_key_the_body_is_not_waited_for(server, headers):
    response = request(server, "/v2/models/headrace/generate", SHORT, headers | {"Content-Length": "1000000"})
    assert (response.status, response.getheader("WWW-Authenticate")) == (401, "Bearer")


def test_health_metadata_and_metrics_stay_open(server):
    for path in ("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/headrace", "/v2/models/headrace/ready"):
        assert request(server, path).status == 200
    assert server.scrape()


def test_a_tenant_cannot_administer_triton(server):
    headers = bearer(KEYS["file"])
    for path in ("/v2/logging", "/v2/trace/setting", "/v2/systemsharedmemory/status", "/v2/repository/index"):
        assert request(server, path, headers=headers).status == 403
    assert request(server, "/v2/logging", headers={"operator": "yes"}).status == 200
    with triton.InferenceServerClient(server.grpc) as client:
        for name in ("log_settings", "trace_settings", "system_shared_memory_status", "model_repository_index"):
            with pytest.raises(InferenceServerException, match="restricted"):
                getattr(client, f"get_{name}")(headers=headers)


def test_the_commands_send_a_key(server, key_file):
    assert run(server, "generate", "a", "--max-tokens=2", "--api-key", KEYS["flag"]).returncode == 0
    assert run(server, "control", "loads", "--api-key-file", key_file).returncode == 0
    assert run(server, "control", "loads", HEADRACE_API_KEY=KEYS["variable"]).returncode == 0
    assert "needs an API key" in run(server, "generate", "a").stderr


def test_no_key_is_in_a_log_a_command_line_or_a_childs_environment(server):
    headers = bearer(KEYS["flag"])
    request(server, "/v2/models/headrace/generate", SHORT, headers)
    server.call(input_ids=[-1], headers=headers).rest()
    assert "HTTP request" in server.log
    assert "sesame" not in server.log
    assert "sesame" not in str(psutil.Process(server.process.pid).cmdline())
    for child in server.children():
        assert "sesame" not in str((child.cmdline(), child.environ()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host=0.0.0.0"], "or add --allow-anonymous"),
        (["--host=0.0.0.0", "--allow-anonymous", "--", *NO_PORTS], "there is no folder ./nowhere"),
        (["--api-key="], "--api-key needs a key"),
        (["--api-key", "sesame", "sesame-2"], "each key needs a --api-key of its own"),
        (["--api-key", "open sesame"], "no space or comma"),
        (["--api-key-file", "sesame"], "cannot read the file that --api-key-file names"),
        (["--api-keys=sesame"], "did you mean '--api-key'?"),
        (["--", "--api-key=sesame"], "cannot follow `--`"),
    ],
)
def test_wrong_flags_get_one_message_that_quotes_no_key(arguments, message):
    error = refusal("./nowhere", *arguments)
    assert message in error
    assert "sesame" not in error
