"""Replicas behind one set of Triton models: routing, operations, scaling, and the death of one."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file, save

from headrace.training import WeightsGroup, share_weights
from server import free_ports
from support.adapters import as_tensors, write_adapter
from support.checkpoints import assert_greedy, random_ids, write_speaking
from support.serving import ENDLESS, ENGINE, REPLICA, Server, eventually, is_alive, joined, rows

PROMPT = random_ids(70, seed=0)
BRIEF = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared(speaking):
    flags = "--data-parallel=2", "--enable-control", "--watchdog-timeout=5", "--drain-timeout=1"
    with Server(speaking, *flags) as server:
        yield server
        processes = server.children()
    assert not any(map(is_alive, processes))


@pytest.fixture
def server(shared):
    yield shared
    shared.operate("slow_down", seconds=0)
    await_all(shared)


def replicas_of(server):
    return server.operate("loads")["replicas"]


def await_all(server):
    eventually(lambda: all(one["ready"] for one in replicas_of(server)), seconds=120)


def process_of(server, replica):
    return psutil.Process(replicas_of(server)[replica]["engine_pid"])


def start(server, prompt=PROMPT, **options):
    return server.call(input_ids=prompt, stream=True, sampling_parameters=json.dumps(options))


def test_a_prefix_draws_its_requests_and_load_spreads_the_others(server):
    prompts = [random_ids(200, seed) for seed in range(10, 14)]
    first = [server.generate(input_ids=prompt, **BRIEF) for prompt in prompts]
    again = [server.generate(input_ids=[*prompt, 5], **BRIEF) for prompt in reversed(prompts)][::-1]
    assert sorted(one["replica"] for one in first) == [0, 0, 1, 1]
    assert [(one["replica"], one["num_cached_tokens"]) for one in again] == [(one["replica"], 192) for one in first]
    calls = [start(server, prompts[0], ignore_eos=True) for _ in range(12)]
    eventually(lambda: server.operate("loads")["running"] == 12)
    assert sorted(one["running"] for one in replicas_of(server)) == [6, 6]
    eventually(lambda: [server.metric("replica_requests_running", replica=name) for name in "01"] == [6, 6])
    assert (server.metric("requests_running"), server.operate("abort", all=True)["requests"]) == (12, 12)
    assert [call.rest()[-1]["finish_reason"] for call in calls] == [["abort"]] * 12


def test_a_rank_or_a_key_decides_in_every_dialect(server):
    def generated():
        return [one["generation_tokens"] for one in replicas_of(server)]

    before, core = generated(), rows(input_ids=PROMPT, input_lengths=70, request_output_len=6, data_parallel_rank=1)
    server.generate(input_ids=PROMPT, data_parallel_rank=1, **BRIEF)
    server.generate("vllm_model", text_input="a", data_parallel_rank=1, **BRIEF)
    server.generate("ensemble", text_input="a", data_parallel_rank=1, max_tokens=6, min_tokens=6)
    server.call("tensorrt_llm", **core).rest()
    assert np.subtract(generated(), before).tolist() == [0, 24]
    homes = [
        {server.generate(input_ids=[5], routing_key=key, **BRIEF)["replica"] for _ in range(3)} for key in "abcdef"
    ]
    assert sorted({tuple(home) for home in homes}) == [(0,), (1,)]
    assert "the replicas are 0 to 1" in server.post(input_ids=[5], data_parallel_rank=2)[1]["error"]


def test_a_session_stays_on_its_replica(server, single):
    opened = [server.generate(input_ids=PROMPT[:9], open_session=True, **BRIEF) for _ in range(2)]
    assert {one["replica"] for one in opened} == {0, 1}
    for one in opened * 2:
        answer = server.generate(input_ids=[7], session_id=one["session_id"], continue_from=1, **BRIEF)
        assert (answer["replica"], answer["session_id"]) == (one["replica"], one["session_id"])
        assert answer["output_ids"] == single.generate([*PROMPT[:9], *one["output_ids"], 7], **BRIEF).token_ids
    assert "session_id is unknown" in server.post(input_ids=[7], session_id="9-none")[1]["error"]


def test_a_clients_adapter_follows_its_id(server, single, speaking, tmp_path):
    tensors = as_tensors(write_adapter(tmp_path, speaking))
    wanted = single.generate(PROMPT, lora_task_id=4, **tensors, **BRIEF).token_ids
    for replica, inputs in enumerate([tensors, {}]):
        parameters = {"lora_task_id": 4, "data_parallel_rank": replica, **BRIEF}
        assert server.call(input_ids=PROMPT, parameters=parameters, **inputs).rest()[0]["output_ids"] == wanted


def test_a_dead_replicas_requests_go_on_elsewhere_with_the_same_tokens(server, single):
    long = {"max_tokens": 60, "ignore_eos": True}
    text = single.generate(PROMPT, allowed_token_ids=list(range(64, 90)), **long).text
    ways = [
        {"temperature": 1.5, "seed": 1, "frequency_penalty": 0.5, "prompt_logprobs": 0, "logprobs": 0, **long},
        {"allowed_token_ids": list(range(64, 90)), "stop": text[2:40], **long},
        {"structured_outputs": {"regex": "[a-m]{30}[n-z]{20}"}},
        {"n": 3, "temperature": 1.5, "seed": 2, "max_tokens": 60, "stop_token_ids": list(range(8))},
        {"beam_width": 2, **long},
    ]
    victim = process_of(server, 1)
    start(server, data_parallel_rank=1, **ways[2]).rest()  # Otherwise, the others would end while its grammar compiles.
    server.operate("slow_down", seconds=0.02)
    calls = [start(server, data_parallel_rank=1, **way) for way in ways]
    in_session = start(server, data_parallel_rank=1, open_session=True, ignore_eos=True)
    early = [[call.next() for _ in range(8)] for call in calls]
    victim.kill()
    answers = [begun + call.rest() for begun, call in zip(early, calls, strict=True)]
    wanted = [single.generate(PROMPT, **way) for way in ways]
    assert [answer[-1]["replica"] for answer in answers] == [[0]] * len(ways)
    for answer, result in zip(answers[:3], wanted, strict=False):
        assert (joined(answer, "output_ids"), joined(answer)) == (result.token_ids, result.text)
    assert [len(json.loads(one)) for one in joined(answers[0], "prompt_logprobs")] == [len(wanted[0].prompt_scores)]
    for index, sequence in enumerate(wanted[3].completions):
        assert (
            joined([one for one in answers[3] if one["sequence_index"] == [index]], "output_ids") == sequence.token_ids
        )
    assert [one["output_ids"] for one in answers[4][-2:]] == [one.token_ids for one in wanted[4].completions]
    assert in_session.rest()[-1]["error"].startswith("UNAVAILABLE: replica 1 has stopped")
    assert server.post(input_ids=[5], data_parallel_rank=1)[1]["error"].startswith("UNAVAILABLE")


@pytest.mark.slow
def test_a_replica_that_hangs_is_replaced(server):
    victim, call = process_of(server, 0), start(server, data_parallel_rank=0, ignore_eos=True)
    call.next()
    victim.send_signal(signal.SIGSTOP)
    eventually(lambda: not is_alive(victim))
    eventually(lambda: server.operate("loads")["running"] == 1)
    server.operate("abort", all=True)
    assert call.rest()[-1]["replica"] == [1]


def test_scaling_loses_no_request_and_a_new_replica_has_the_others_state(server, speaking, tmp_path):
    trained, (port,) = write_speaking(tmp_path / "trained", seed=1), free_ports(1)
    adapter = write_adapter(tmp_path / "adapter", trained)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(lambda: WeightsGroup(port=port, rank=0).send(load_file(trained / "model.safetensors")))
        server.operate("init_weights_group", port=port, rank=1)
        assert server.operate("update_weights_from_group", weight_version="b")["weight_version"] == "b"
        sent.result()
    settings = json.loads((adapter / "adapter_config.json").read_text())
    server.operate("load_adapter", (adapter / "adapter_model.safetensors").read_bytes(), name="a", config=settings)

    assert server.operate("scale", data_parallel=3)["data_parallel"] == 3
    assert len({one["device_checksum"] for one in server.operate("checksum_weights")["replicas"]}) == 1
    adapted = [server.generate(input_ids=PROMPT, data_parallel_rank=rank, lora_name="a", **BRIEF) for rank in range(3)]
    assert [(one["output_ids"], one["weight_version"]) for one in adapted] == [(adapted[0]["output_ids"], "b")] * 3
    eventually(lambda: server.metric("replica_ready") == 3)

    server.operate("slow_down", seconds=0.02)
    calls = [start(server, data_parallel_rank=2, max_tokens=count, ignore_eos=True) for count in (10, 150)]
    early = [call.next() for call in calls]
    assert server.operate("scale", data_parallel=2)["data_parallel"] == 2
    for begun, call, count, replica in zip(early, calls, (10, 150), ([[2]], [[0], [1]]), strict=True):
        answer = [begun, *call.rest()]
        assert (len(joined(answer, "output_ids")), answer[-1]["replica"] in replica) == (count, True)
        assert_greedy(trained, PROMPT, joined(answer, "output_ids"))
    assert len(server.children(REPLICA)) == 2

    assert server.operate("update_weights_from_tensors", save(load_file(speaking / "model.safetensors")))["tensors"]
    for rank in range(2):
        assert_greedy(
            speaking, PROMPT, server.generate(input_ids=PROMPT, data_parallel_rank=rank, **BRIEF)["output_ids"]
        )


def test_a_cancel_and_a_deadline_reach_the_replica(server):
    call = server.call(**ENDLESS)
    call.next()
    call.cancel()
    assert (
        server.generate(input_ids=[5], ignore_eos=True, sampling_parameters='{"timeout": 0.2}')["finish_reason"]
        == "abort"
    )
    server.await_idle()


def test_the_operators_state_outlives_the_router_and_all_replicas(server, speaking, tmp_path):
    def answers():
        replies = [
            server.post(input_ids=PROMPT, data_parallel_rank=rank, lora_name="own", **BRIEF)[1] for rank in (0, 1)
        ]
        return [(one.get("output_ids"), one.get("weight_version")) for one in replies]

    adapter = write_adapter(tmp_path, speaking, seed=5)
    settings = (adapter / "adapter_config.json").read_text()
    server.operate("load_adapter", (adapter / "adapter_model.safetensors").read_bytes(), name="own", config=settings)
    untrained = answers()
    norm = -load_file(speaking / "model.safetensors")["model.norm.weight"]
    with share_weights({"model.norm.weight": norm}) as handles:
        server.operate("update_weights_from_handles", handles=handles, weight_version="kept")
    before = answers()
    assert before[0] == before[1]
    assert before[0][0] not in (None, untrained[0][0])

    processes = server.children(REPLICA)
    server.children(ENGINE)[0].kill()
    eventually(lambda: not any(map(is_alive, processes)))
    assert eventually(lambda: (None, None) not in (found := answers()) and found, seconds=120) == before
    eventually(lambda: "error" not in server.operate("loads"))
    assert "unknown op" in server.operate("restore_weights")["error"]
