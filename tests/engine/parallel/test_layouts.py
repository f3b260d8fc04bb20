"""Every layout through real Triton: its tokens, how it is started, and the death of a rank."""

import json
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.checkpoints import COUNTING, GPT2, assert_greedy, random_ids, tokenizer_of, write_tiny
from support.families import MECHANISMS
from support.launcher import HEADRACE, free_ports
from support.networks import Machine
from support.serving import ENDLESS, FOLLOWER, REPLICA, Server, eventually, is_alive, joined, refusal, rows

NATIVE = "--dialects=native"
PROMPT = random_ids(45, seed=0)
LAYOUTS = ["--tensor-parallel=2", "--pipeline-parallel=2", "--data-parallel=2", "--prefill-replicas=1"]


def assert_serves(server, model):
    assert_greedy(model, PROMPT, server.generate(input_ids=PROMPT, max_tokens=12, ignore_eos=True)["output_ids"])


def await_restart(server, **options):
    eventually(lambda: server.post(input_ids=[5], max_tokens=1, **options)[0] == 200, seconds=120)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dialect_gets_the_tokens_of_one_device(gpt2, layout):
    text = f"{COUNTING} and so on. " * 6
    token_ids = tokenizer_of(GPT2).encode(text)
    core = rows(input_ids=token_ids, input_lengths=len(token_ids), request_output_len=16)
    ways = [
        lambda server: server.generate(text_input=text, max_tokens=24)["output_ids"],
        lambda server: server.generate(text_input="Once", max_tokens=24, temperature=0.8, seed=1)["output_ids"],
        lambda server: server.generate(text_input="Once", max_tokens=8, beam_width=3)["output_ids"],
        lambda server: server.generate("vllm_model", text_input=text, temperature=0)["text_output"],
        lambda server: server.generate("ensemble", text_input=text, max_tokens=16)["text_output"],
        lambda server: joined(server.call("tensorrt_llm", **core).rest(), "output_ids"),
    ]
    with Server(GPT2, "--dtype=float32", layout) as server, ThreadPoolExecutor(len(ways)) as pool:
        answers = list(pool.map(lambda way: way(server), ways))
        listeners = [one for process in server.children() for one in process.net_connections() if not one.raddr]
    assert answers == [way(gpt2) for way in ways]
    assert_greedy(GPT2, token_ids, answers[0])
    assert {one.laddr.ip for one in listeners} <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fate: fate.name)
def test_a_dead_rank_fails_the_open_requests_and_the_group_restarts(long_winded, fate):
    with Server(long_winded, NATIVE, "--tensor-parallel=2") as server:
        (follower,), call = server.children(FOLLOWER), server.call(**ENDLESS)
        call.next()
        follower.send_signal(fate)
        began = time.monotonic()
        assert call.rest()[-1]["error"].startswith("UNAVAILABLE")
        assert time.monotonic() - began < 15
        await_restart(server)
        assert_serves(server, long_winded)
        processes = [follower, *server.children()]
    assert "rank 1" in server.log
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_size_that_does_not_divide_the_model_stops_the_start(tiny):
    assert refusal(tiny, NATIVE, "--tensor-parallel=4", "--data-parallel=2").endswith("these do: 1, 2")


def launcher(name):
    if name == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python", *HEADRACE]
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", *HEADRACE]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("torchrun", ["--participant-ids=1,0"]), ("mpirun", [])])
def test_a_launcher_starts_every_rank_and_a_dead_one_comes_back(tiny, name, flags):
    with Machine() as machine, machine.entered():
        with Server(tiny, NATIVE, "--pipeline-parallel=2", *flags, program=launcher(name)) as server:
            assert_serves(server, tiny)
            (follower,) = server.children(FOLLOWER)
            assert follower.parent().parent().pid == server.process.pid
            assert follower.environ().get("RANK", "0") == "0"
            follower.kill()
            eventually(lambda: "restarting" in server.log)
            await_restart(server)
            assert_serves(server, tiny)
        eventually(lambda: not any(map(is_alive, machine.processes())))


def test_a_launch_that_cannot_work_is_refused(tiny):
    ranks = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    apart = ranks | {"RANK": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "192.0.2.1", "HEADRACE_CLUSTER_SECRET": ""}
    assert "the launcher started 2 ranks" in refusal(tiny, "--tensor-parallel=3", environment=ranks)
    assert "needs HEADRACE_CLUSTER_SECRET" in refusal(tiny, "--tensor-parallel=2", environment=apart)
    assert "neither started this process" in refusal(tiny, "--participant-ids=3")


@pytest.mark.slow
def test_a_rank_with_another_secret_is_not_let_in(tiny):
    (port,) = free_ports(1)
    ranks = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(port - 1)}

    def start(rank, secret):
        environment = ranks | {"RANK": str(rank), "HEADRACE_CLUSTER_SECRET": secret * 16}
        return Server(tiny, NATIVE, "--tensor-parallel=2", "--drain-timeout=0", environment=environment)

    leader, stranger = start(0, "a"), start(1, "b")
    try:
        eventually(lambda: "secrets differ" in stranger.log, seconds=120)
        follower = start(1, "a")
        with leader:
            assert_serves(leader, tiny)
        assert follower.process.wait(30) == 0
    finally:
        leader.stop()
        stranger.process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["cpu", *(pytest.param(form, marks=pytest.mark.sweep) for form in ("cuda", "reference"))]
)
def test_replicas_that_share_experts_step_together_and_idle_together(tmp_path, form):
    model = write_tiny(tmp_path, **MECHANISMS["glm4_moe"] | {"first_k_dense_replace": 0})
    flags = "--data-parallel=2", "--expert-parallel", "--enable-control", f"--kernels={form}", "--max-batch-size=4"
    prompts = [random_ids(9 + 9 * seed, seed) for seed in range(4)]

    def ask(prompt, replica):
        options = {"max_tokens": 4, "ignore_eos": True, "data_parallel_rank": replica}
        return server.call(input_ids=prompt, sampling_parameters=json.dumps(options))

    with Server(model, NATIVE, *flags) as server:
        alone = ask(prompts[0], 1).rest()[0]["output_ids"]
        answers = [call.rest()[0]["output_ids"] for call in list(map(ask, prompts, [0, 1, 0, 1]))]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(model, prompt, answer)
        assert alone == answers[0]
        replicas = server.children(REPLICA)
        before = [sum(one.cpu_times()[:2]) for one in replicas]
        time.sleep(1)
        assert all(sum(one.cpu_times()[:2]) - then < 0.3 for one, then in zip(replicas, before, strict=True))
        assert "share experts" in server.operate("scale", data_parallel=4)["error"]
        if form == "cpu":
            replicas[1].kill()
            assert not psutil.wait_procs(replicas, 30)[1]
            for replica in range(2):  # one takes requests a moment before the other
                await_restart(server, data_parallel_rank=replica)
                assert ask(prompts[0], replica).rest()[0]["output_ids"] == alone
