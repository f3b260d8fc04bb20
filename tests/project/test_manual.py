"""The commands of docs/tasks.md run as they are printed, and get the replies that the page shows."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import SMOLLM
from support.encoders import write_vision_model
from support.launcher import HEADRACE
from support.serving import Server, as_list

PAGE = Path(__file__).parents[2] / "docs/tasks.md"
RECORDING = Path(sysconfig.get_path("stdlib")) / "test/audiotest.au"
WHISPER_SAMPLE_RATE = 16000

ON_THE_SHARED_SERVER = [
    "The OpenAI SDK",
    "Chat",
    "Tool calls",
    "JSON schema",
    "A vllm_backend client",
    "A tensorrtllm_backend client",
]
ON_THEIR_OWN_SERVER = [
    "LoRA",
    "Embeddings",
    "Reranking",
    "A vllm_backend repository",
    "A tensorrtllm_backend repository",
]


@dataclass
class Block:
    language: str
    text: str


@dataclass
class Task:
    """A section of the page: blocks that prepare files, the `serve` command, and then requests with their replies."""

    setup: list[Block]
    serve_arguments: list[str]
    exchanges: list[tuple[Block, Block]]


def parse_task(section):
    blocks = [Block(*match) for match in re.findall(r"^```(\w+)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)]
    (index,) = (index for index, block in enumerate(blocks) if block.text.startswith("headrace serve "))
    exchanges = list(zip(blocks[index + 1 :: 2], blocks[index + 2 :: 2], strict=True))
    assert exchanges
    return Task(blocks[:index], shlex.split(blocks[index].text)[2:], exchanges)


def read_tasks():
    sections = PAGE.read_text().split("\n## ")[1:]
    return {section.partition("\n")[0]: parse_task(section) for section in sections}


TASKS = read_tasks()


def run(block, folder, server=None):
    """Runs a block in `folder`, with the server's ports in place of the default ones, and returns what it prints."""
    text = block.text
    if server is not None:
        text = text.replace("127.0.0.1:8000", server.http).replace("127.0.0.1:8001", server.grpc)
        text = text.replace("127.0.0.1:9000", server.openai)
    interpreter = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[block.language]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.check_output([*interpreter, text], cwd=folder, env=environment, text=True, timeout=300)


def start(task, folder, openai=False):
    for block in task.setup:
        run(block, folder)
    return Server(*task.serve_arguments, program=("env", f"--chdir={folder}", *HEADRACE), openai=openai)


def merge_events(text):
    """Joins a stream into one reply, since a busy server puts several tokens into one event."""
    events = [json.loads(line.removeprefix("data:")) for line in text.splitlines() if line]
    return events[-1] | {
        "text_output": "".join(event["text_output"] for event in events),
        "output_ids": [token_id for event in events for token_id in as_list(event["output_ids"])],
    }


def parse_replies(text):
    if text.startswith("data:"):
        return [merge_events(text)]
    replies = []
    while text := text.lstrip():
        reply, end = json.JSONDecoder().raw_decode(text)
        replies.append(reply)
        text = text[end:]
    return replies


def assert_same_values(actual, shown):
    if not isinstance(shown, dict):
        assert actual == shown
        return
    for key, value in shown.items():
        if key in ("embeddings", "scores"):
            assert actual[key] == pytest.approx(value, abs=1e-3)
        elif key != "num_cached_tokens":  # It depends on what the server was asked before.
            assert actual[key] == value, key


def check(task, folder, server, compare_values=True):
    for request, reply in task.exchanges:
        printed = run(request, folder, server)
        for actual, shown in zip(parse_replies(printed), parse_replies(reply.text), strict=True):
            if isinstance(shown, dict):
                assert actual.keys() == shown.keys(), printed
            if compare_values:
                assert_same_values(actual, shown)


def read_recording():
    """Decodes the mu-law samples of the standard library's recording, and resamples them for Whisper."""
    content = RECORDING.read_bytes()
    _, offset, _, _, sample_rate = np.frombuffer(content[:20], ">u4")
    codes = 255 - np.frombuffer(content[offset:], np.uint8).astype(int)
    magnitudes = ((codes % 16 * 8 + 132) << (codes // 16 % 8)) - 132
    samples = np.where(codes >= 128, -magnitudes, magnitudes)
    positions = np.arange(0, len(samples), sample_rate / WHISPER_SAMPLE_RATE)
    return np.interp(positions, np.arange(len(samples)), samples)


def write_speech(folder):
    """Some distributions ship Python without its recording, and then get a second of silence."""
    samples = read_recording() if RECORDING.exists() else np.zeros(WHISPER_SAMPLE_RATE)
    with wave.open(str(folder / "speech.wav"), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(WHISPER_SAMPLE_RATE)
        file.writeframes(samples.astype(np.int16).tobytes())


def test_every_task_has_a_test():
    assert set(TASKS) == {*ON_THE_SHARED_SERVER, *ON_THEIR_OWN_SERVER, "Images", "Speech"}


@pytest.mark.parametrize("title", ON_THE_SHARED_SERVER)
def test_a_task_on_the_default_model(title, smollm, tmp_path):
    assert TASKS[title].serve_arguments == [SMOLLM, "--dtype", "float32"]
    check(TASKS[title], tmp_path, smollm)


@pytest.mark.slow
@pytest.mark.parametrize("title", ON_THEIR_OWN_SERVER)
def test_a_task_with_its_own_server(title, tmp_path):
    with start(TASKS[title], tmp_path) as server:
        check(TASKS[title], tmp_path, server)


@pytest.mark.slow
def test_speech(tmp_path):
    write_speech(tmp_path)
    with start(TASKS["Speech"], tmp_path, openai=True) as server:
        check(TASKS["Speech"], tmp_path, server, compare_values=RECORDING.exists())


@pytest.mark.large
def test_images(tmp_path):
    with start(TASKS["Images"], tmp_path) as server:
        check(TASKS["Images"], tmp_path, server)


@pytest.mark.slow
def test_images_on_a_tiny_checkpoint(tmp_path):
    write_vision_model(tmp_path / "model", "llava")
    with Server(tmp_path / "model", *TASKS["Images"].serve_arguments[1:]) as server:
        check(TASKS["Images"], tmp_path, server, compare_values=False)
