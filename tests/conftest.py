"""The shared checkpoints and servers, and the markers that follow from what a test uses."""

import os

import pytest
import torch

from support import checkpoints
from support.checkpoints import GPT2, SMOLLM
from support.collector import running_collector
from support.needs import needed_markers
from support.serving import Server

# Read when the kernels are imported, here and in the servers that tests start.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

LONG_MARKERS = {"slow", "large", "sweep"}
LONG_TIMEOUT = 1800
# Tests of one group run on one worker, so that each shared server starts once. Some tests use two of the first three.
GROUP_OF_SERVER = {
    "gpt2": "real models",
    "smollm": "real models",
    "cramped": "real models",
    "crowded": "crowded",
    "gateway": "gateway",
}


def pytest_itemcollected(item):
    """This runs before `-m` and pytest-xdist read the markers."""
    for name in needed_markers(item):
        item.add_marker(name)
    markers = {marker.name for marker in item.iter_markers()}
    if markers & LONG_MARKERS and "timeout" not in markers:
        item.add_marker(pytest.mark.timeout(LONG_TIMEOUT))
    if not markers & {*LONG_MARKERS, "server", "hub", "lengthy"}:
        item.add_marker("quick")
    item.add_marker(pytest.mark.xdist_group(group_of(item)))


def group_of(item):
    """Without a shared server, a file is a group, so that its own fixtures are made once."""
    for name in item.fixturenames:
        if name in GROUP_OF_SERVER:
            return GROUP_OF_SERVER[name]
    return f"{item.path.parent.name}/{item.path.stem}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama without a tokenizer."""
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def long_winded(tmp_path_factory):
    """The same, with a context that no test outlasts."""
    return checkpoints.write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=2**17)


@pytest.fixture(scope="session")
def gpt2():
    with Server(GPT2, "--dtype=float32") as server:
        yield server


@pytest.fixture(scope="session")
def smollm():
    """Its TensorRT-LLM models are not decoupled."""
    with Server(SMOLLM, "--dtype=float32", "--no-decoupled", openai=True) as server:
        yield server


@pytest.fixture(scope="session")
def cramped():
    """Has room for 8 running requests, 2 more in the queue, and 512 tokens of KV."""
    limits = "--kv-cache-tokens=512", "--max-batch-size=8", "--max-queue-size=2"
    with Server(GPT2, "--dtype=float32", "--overlap", *limits) as server:
        yield server


@pytest.fixture(scope="session")
def chatting(tmp_path_factory):
    return checkpoints.write_chatting(tmp_path_factory.mktemp("chatting"))


@pytest.fixture(scope="session")
def crowded(chatting):
    """A server with default limits and a control model, for costly requests beside a neighbor."""
    with Server(chatting, "--enable-control", "--threads=1") as server:
        yield server


@pytest.fixture(scope="module")
def collector():
    with running_collector() as collector:
        yield collector
