"""The commands and programs that users are told to run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import COUNTING, SMOLLM
from support.launcher import HEADRACE, free_ports
from support.serving import Server, joined, needs_curl

EXAMPLES = Path(__file__).parents[2] / "client_examples"


def run(*command):
    return subprocess.check_output(command, text=True, timeout=120)


def events(text):
    return [json.loads(line.removeprefix("data:")) for line in text.splitlines() if line.startswith("data:")]


@needs_curl
def test_the_ready_messages_curl_lines_get_answers(smollm):
    for_gateway, line = (line for line in smollm.log.splitlines() if "curl" in line)
    assert json.loads(run("sh", "-c", for_gateway))["choices"][0]["message"]["content"]
    assert "headrace" in joined(events(run("sh", "-c", line))).lower()


def test_generate_chats_if_the_model_can(smollm, gpt2):
    assert "Paris" in run(*HEADRACE, "generate", "What is the capital of France?", f"--url={smollm.http}")
    assert run(*HEADRACE, "generate", COUNTING, f"--url={gpt2.http}", "--stop=7") == " 5, 6, \n"


def test_generate_says_when_no_server_answers():
    command = [*HEADRACE, "generate", "Hi", f"--url=127.0.0.1:{free_ports(1)[0]}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "is `headrace serve` running there?" in done.stderr


@needs_curl
def test_curl(smollm):
    output = run(EXAMPLES / "curl.sh", smollm.http)
    assert "Paris" in json.loads(output.splitlines()[0])["text_output"]
    assert joined(events(output)) == " 5, 6, 7, "


def test_grpc_stream(smollm):
    assert "Paris" in run(sys.executable, EXAMPLES / "grpc_stream.py", smollm.grpc)


def test_asyncio_many(smollm):
    lines = run(sys.executable, EXAMPLES / "asyncio_many.py", smollm.grpc).splitlines()
    assert len(lines) == 32
    assert any(line.startswith("'1, 2, 3, 4, 5,") for line in lines)


def test_cancel(smollm):
    before = smollm.metric("requests_total", outcome="cancelled")
    assert run(sys.executable, EXAMPLES / "cancel.py", smollm.grpc).endswith("\ncancelled\n")
    smollm.await_idle()
    assert smollm.metric("requests_total", outcome="cancelled") == before + 1


@pytest.mark.slow
def test_train_and_push():
    with Server(SMOLLM, "--dtype=float32", "--enable-control", "--dialects=native") as server:
        output = run(sys.executable, EXAMPLES / "train_and_push.py", server.http)
    before, after = re.findall(r"version (\S+): log-prob (\S+), off the trainer's by (\S+)", output)
    assert (before[0], after[0]) == ("0", "step-1")
    assert float(after[1]) > float(before[1]) + 1
    assert max(float(before[2]), float(after[2])) < 1e-3
