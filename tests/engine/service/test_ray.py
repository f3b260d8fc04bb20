"""A Ray cluster of two machines, which are network namespaces with a cable between them."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.checkpoints import random_ids
from support.networks import Machine
from support.serving import FOLLOWER, REPLICA, Server, eventually, joined, refusal

ADDRESSES = "10.77.0.1", "10.77.0.2"
ENVIRONMENT = {"HEADRACE_CLUSTER_SECRET": secrets.token_hex(), "RAY_ADDRESS": f"{ADDRESSES[0]}:6379"}
ENVIRONMENT |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
PROMPT = random_ids(40, seed=0)
ON_RAY = "--dialects=native", "--workers=ray", "--enable-control", "--kv-cache-tokens=4096"

pytestmark = pytest.mark.slow


def start_node(machine, address, *flags):
    command = [Path(sys.executable).with_name("ray"), "start", f"--node-ip-address={address}", "--num-cpus=1"]
    command += ["--disable-usage-stats", f"--object-store-memory={2**27}", *flags]
    with machine.entered():
        subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture
def machines():
    with Machine() as first, Machine() as second, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        first.cable(second, ADDRESSES)
        start_node(first, ADDRESSES[0], "--head", "--include-dashboard=false", f"--temp-dir={folder}")
        start_node(second, ADDRESSES[1], f"--address={ENVIRONMENT['RAY_ADDRESS']}")
        with first.entered():
            yield first, second


def running(machine, module):
    count = 0
    for process in machine.processes():
        with contextlib.suppress(Exception):  # it may end at any moment
            count += module in process.cmdline()
    return count


def operate(server, op, **arguments):
    return json.loads(server.generate("headrace_control", request=json.dumps({"op": op, **arguments}))["response"])


def test_a_deployment_spans_both_and_survives_the_loss_of_the_second(machines, speaking, single):
    with Server(speaking, *ON_RAY, "--tensor-parallel=2", environment=ENVIRONMENT) as server:
        answer = server.generate(input_ids=PROMPT, max_tokens=12)
        assert answer["output_ids"] == single.generate(PROMPT, max_tokens=12).token_ids
        assert [running(machines[0], REPLICA), running(machines[1], FOLLOWER)] == [1, 1]

    with Server(speaking, *ON_RAY, "--data-parallel=2", environment=ENVIRONMENT) as server:
        assert [running(machine, REPLICA) for machine in machines] == [1, 1]
        operate(server, "slow_down", seconds=0.02)
        options = {"max_tokens": 100, "ignore_eos": True, "temperature": 1.0, "seed": 5}
        streams = [server.events(input_ids=PROMPT, data_parallel_rank=rank, **options) for rank in range(2)]
        early = [next(stream) for stream in streams]
        machines[1].ip("link set cable down")  # so that no connection is closed
        machines[1].switch_off()
        answers = [[begun, *stream] for begun, stream in zip(early, streams, strict=True)]
        assert [joined(one, "output_ids") for one in answers] == [single.generate(PROMPT, **options).token_ids] * 2
        assert (
            answers[0][-1]["replica"]
            == answers[1][-1]["replica"]
            == server.generate(input_ids=[5], max_tokens=1)["replica"]
        )
        assert sorted(one["ready"] for one in operate(server, "loads")["replicas"]) == [False, True]

        machines[1].ip("link set cable up")
        start_node(machines[1], ADDRESSES[1], f"--address={ENVIRONMENT['RAY_ADDRESS']}")
        eventually(lambda: all(one["ready"] for one in operate(server, "loads")["replicas"]), seconds=180)
    eventually(lambda: not any(running(machine, REPLICA) for machine in machines))
    assert "needs HEADRACE_CLUSTER_SECRET" in refusal(
        speaking, *ON_RAY, environment=ENVIRONMENT | {"HEADRACE_CLUSTER_SECRET": ""}
    )
