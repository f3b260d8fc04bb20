import pytest

from support.checkpoints import GPT2, SMOLLM
from support.serving import Server


@pytest.fixture(scope="session")
def gpt2():
    with Server(GPT2, "--dtype=float32") as server:
        yield server


@pytest.fixture(scope="session")
def smollm():
    with Server(SMOLLM, "--dtype=float32") as server:
        yield server


@pytest.fixture(scope="session")
def cramped():
    """Has room for 8 running requests, 2 more in the queue, and 512 tokens of KV."""
    limits = "--kv-cache-tokens=512", "--max-batch-size=8", "--max-queue-size=2"
    with Server(GPT2, "--dtype=float32", "--overlap", *limits) as server:
        yield server
