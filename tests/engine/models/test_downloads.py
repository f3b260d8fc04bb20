"""Models come from the hub, a mirror or the cache, and a refusal is explained."""

import contextlib
import hashlib
import http.server
import json
import re
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from headrace.models.checkpoint.files import find_checkpoint
from support.checkpoints import GPT2, assert_greedy
from support.serving import Server

COMMIT = "c0ffee" * 6 + "0123"
LIST_FILES = """
import os, sys, time
time.sleep = lambda seconds: None  # The hub's client pauses between its retries.
from headrace.api.config import ExecutorConfig
from headrace.models.checkpoint.files import find_checkpoint
trust = ExecutorConfig(**dict.fromkeys(sys.argv[1:], True))
print(*os.listdir(find_checkpoint("owner/model", None, trust.trust_remote_code, trust.allow_pickle)))
"""
PRINT_TIMEOUTS = """
import socket, sys
connect = socket.create_connection
def connect_and_tell(address, timeout, **options):
    print("timeout", timeout, file=sys.stderr)
    return connect(address, timeout, **options)
socket.create_connection = connect_and_tell
"""


def python(*arguments, **environment):
    command = ["env", *(f"{name}={value}" for name, value in environment.items()), sys.executable]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)


def init(model, folder, **environment):
    return python("-m", "headrace_triton", "init", model, folder, **environment)


@contextlib.contextmanager
def serving(handler):
    """Serves the handler on loopback, and yields the environment variables that make it the hub."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        hub.shutdown()


def mirror_of(files, broken=()):
    """A hub that describes the main branch and serves files. `broken` files get a 503, and other routes a 404."""
    listing = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    routes = {f"/owner/model/resolve/{COMMIT}/{name}": content for name, content in files.items()}
    routes["/api/models/owner/model"] = json.dumps(listing).encode()

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = routes.get(self.path, b"")
            if self.path.endswith(broken):
                self.send_response(503)
            else:
                self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(routes.get(self.path, b""))

    return Mirror


def test_a_mirror_completes_a_partly_cached_model_which_then_opens_without_it(tiny, tmp_path):
    wanted = {"config.json": (tiny / "config.json").read_bytes(), "tokenizer.json": b"{}", "model.safetensors": b"1"}
    snapshot = tmp_path / "models--owner--model/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    shutil.copy(tiny / "config.json", snapshot)
    with serving(mirror_of({**wanted, "pytorch_model.bin": b"2", "modeling.py": b"3"})) as environment:
        online = python("-c", LIST_FILES, HF_HUB_CACHE=tmp_path, **environment)
    unreachable = python("-c", LIST_FILES, HF_HUB_CACHE=tmp_path, **environment)
    assert set(online.stdout.split()) == set(wanted), online.stderr
    assert set(unreachable.stdout.split()) == set(wanted), unreachable.stderr


def test_the_files_that_a_config_names_are_downloaded(tiny, tmp_path):
    named = {"transformers_weights": "own.safetensors.index.json", "configuration_files": ["config.4.0.0.json"]}
    config = json.dumps(json.loads((tiny / "config.json").read_text()) | named).encode()
    wanted = {"config.json": config, "config.4.0.0.json": config, "own-1.safetensors": b"1"}
    wanted["own.safetensors.index.json"] = b'{"weight_map": {"lm_head.weight": "own-1.safetensors"}}'
    with serving(mirror_of({**wanted, "model.safetensors": b"2"})) as environment:
        listed = python("-c", LIST_FILES, HF_HUB_CACHE=tmp_path, **environment)
    assert set(listed.stdout.split()) == set(wanted), listed.stderr


def test_pickles_and_code_are_downloaded_only_when_allowed(tiny, tmp_path):
    files = {"config.json": (tiny / "config.json").read_bytes(), "pytorch_model.bin": b"2", "modeling.py": b"3"}
    with serving(mirror_of(files)) as environment:
        refused = python("-c", LIST_FILES, HF_HUB_CACHE=tmp_path, **environment)
        assert "has no model.safetensors" in refused.stderr
        assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
        allowed = python("-c", LIST_FILES, "allow_pickle", "trust_remote_code", HF_HUB_CACHE=tmp_path, **environment)
    assert set(allowed.stdout.split()) == set(files), allowed.stderr


@pytest.mark.parametrize(("weights", "trust"), [("model.safetensors", []), ("pytorch_model.bin", ["allow_pickle"])])
def test_a_cached_model_opens_within_seconds_if_the_hub_never_answers(tiny, tmp_path, weights, trust):
    files = {"config.json": (tiny / "config.json").read_bytes(), weights: b"1"}
    with serving(mirror_of(files)) as environment:
        python("-c", LIST_FILES, *trust, HF_HUB_CACHE=tmp_path, **environment)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        environment["HF_HUB_ETAG_TIMEOUT"] = 9999
        cached = python("-c", PRINT_TIMEOUTS + LIST_FILES, *trust, HF_HUB_CACHE=tmp_path, **environment)
    timeouts = re.findall(r"^timeout (.*)", cached.stderr, re.MULTILINE)
    assert 0 < sum(map(float, timeouts)) <= 15
    assert set(cached.stdout.split()) == set(files), cached.stderr
    assert "using the cached copy of owner/model" in cached.stderr


@pytest.mark.slow
def test_a_server_starts_from_the_cache_if_the_hub_never_answers(tiny, tmp_path):
    with serving(mirror_of({path.name: path.read_bytes() for path in tiny.iterdir()})) as environment:
        python("-c", LIST_FILES, HF_HUB_CACHE=tmp_path, **environment)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        with Server("owner/model", "--dialects=native", environment=environment) as server:
            assert_greedy(tiny, [5, 6], server.generate(input_ids=[5, 6], max_tokens=4)["output_ids"])


def test_the_hubs_error_on_the_weights_is_named_and_no_pickle_takes_their_place(tiny, tmp_path):
    files = {"config.json": (tiny / "config.json").read_bytes(), "model.safetensors": b"1", "pytorch_model.bin": b"2"}
    with serving(mirror_of(files, broken=".safetensors")) as environment:
        failed = python("-c", LIST_FILES, "allow_pickle", HF_HUB_CACHE=tmp_path, **environment)
    error = failed.stderr.splitlines()[-1]
    assert "model.safetensors is not in the local cache" in error
    assert "503 Service Unavailable" in error
    assert "allow_pickle" not in error


def test_offline_a_downloaded_model_opens_and_another_is_named(tmp_path):
    find_checkpoint(GPT2)
    assert init(GPT2, tmp_path, HF_HUB_OFFLINE=1).returncode == 0
    assert "not in the local cache" in init("nobody/nothing", tmp_path, HF_HUB_OFFLINE=1).stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [("GatedRepo", "accept its license"), ("RepoNotFound", "has that name"), ("RevisionNotFound", "has no revision")],
)
def test_the_hubs_refusal_is_explained_and_the_token_is_sent(tmp_path, code, message):
    tokens = set()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.add(self.headers["Authorization"])
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with serving(Hub) as environment:
        done = init("owner/model", tmp_path, HF_TOKEN="made-up", **environment)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Bearer made-up" in tokens
