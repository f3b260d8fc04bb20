"""An engine that fails, stalls or dies, and clients that stop reading. No request may hang."""

import contextlib
import json
import signal
import time

import pytest
from safetensors.torch import load_file, save_file

from support import faults
from support.checkpoints import assert_greedy, random_ids, write_speaking
from support.serving import ENDLESS, ENGINE, Server, eventually, joined, rows

GIVES_NAN = 104
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "allowed_token_ids": list(range(3, 100))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_speaking(tmp_path_factory.mktemp("faulty"), max_position_embeddings=2**17)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][GIVES_NAN] = float("nan")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@pytest.fixture(scope="module")
def shared(model, dumps):
    flags = "--enable-control", "--overlap", "--watchdog-timeout=3", f"--crash-dump-folder={dumps}", *faults.FLAGS
    with Server(model, *flags, environment=faults.ENVIRONMENT) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    eventually(lambda: "error" not in shared.operate("health"), seconds=120)
    shared.await_idle()


def ask(server, prompt):
    return server.call(input_ids=prompt, sampling_parameters=json.dumps(OPTIONS))


def beside_others(server, prompt):
    """Its answer, from a batch whose others get the tokens that they get alone."""
    prompts = [random_ids(40, seed, vocabulary=100) for seed in range(5)]
    alone = [ask(server, one).rest()[0]["output_ids"] for one in prompts]
    server.operate("pause")
    calls = [ask(server, one) for one in (*prompts, prompt)]
    eventually(lambda: server.operate("loads")["waiting"] == len(calls))
    server.operate("resume")
    *others, own = (call.rest()[0] for call in calls)
    assert [answer.get("output_ids") for answer in others] == alone
    return own


def endless_in_every_dialect(server):
    text, unending = "3", {"max_tokens": 10**5, "ignore_eos": True, "allowed_token_ids": [5]}
    bias = [[-1e9 * (token_id == GIVES_NAN) for token_id in range(256)]]
    tensorrt = rows(input_ids=[5], input_lengths=1, request_output_len=10**5, end_id=-1, streaming=True) | {
        "embedding_bias": bias
    }
    banned = rows(text_input=text, max_tokens=10**5, end_id=-1, stream=True, bad_words=chr(GIVES_NAN + 68))
    calls = [
        server.call(input_ids=[5], stream=True, sampling_parameters=json.dumps(unending)),
        server.call("vllm_model", text_input=text, stream=True, sampling_parameters=json.dumps(unending)),
        server.call("tensorrt_llm", **tensorrt),
        server.call("tensorrt_llm_bls", **banned),
    ]
    assert [call.next().get("error") for call in calls] == [None] * len(calls)
    return calls


def answers_in_every_dialect(server):
    models = "headrace", "headrace_unary", "vllm_model"
    native = [server.post(name, text_input="3", max_tokens=2, temperature=0) for name in models]
    tensorrt = [server.call(name, **rows(text_input="3", max_tokens=2)) for name in ("ensemble", "tensorrt_llm_bls")]
    return native + [call.rest()[0].get("text_output") for call in tensorrt]


def test_an_exception_fails_the_request_at_fault_and_is_dumped(server, dumps):
    pid = server.operate("loads")["engine_pid"]
    assert "a fault in the step" in beside_others(server, faults.RAISES)["error"]
    assert server.operate("loads")["engine_pid"] == pid
    error, *requests = map(json.loads, min(dumps.iterdir()).read_text().splitlines())
    assert error == {"error": "a fault in the step"}
    assert faults.RAISES in [one["input_ids"] for one in requests]


def test_nan_fails_its_own_request_and_spoils_no_block(server):
    for _ in range(2):
        assert "NaN" in beside_others(server, [5, GIVES_NAN] * 40)["error"]


def test_a_lack_of_memory_preempts_and_retries(server):
    before, alone = server.metric("preemptions_total"), ask(server, faults.NEEDS_MEMORY).rest()[0]["output_ids"]
    assert beside_others(server, faults.NEEDS_MEMORY)["output_ids"] == alone
    eventually(lambda: server.metric("preemptions_total") > before)


@pytest.mark.parametrize("fault", ["killed", "frozen", "stalled", "device"])
def test_a_lost_engine_fails_every_open_request_and_serves_all_dialects_again(server, fault):
    before, calls, (engine,) = (
        answers_in_every_dialect(server),
        endless_in_every_dialect(server),
        server.children(ENGINE),
    )
    if fault in ("killed", "frozen"):
        engine.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    else:
        calls.append(ask(server, faults.STALLS if fault == "stalled" else faults.BREAKS_THE_DEVICE))
    for call in calls:
        assert "UNAVAILABLE: the engine stopped" in call.rest()[-1]["error"]
    assert server.post(input_ids=[5], max_tokens=4)[1]["error"].startswith("UNAVAILABLE: the engine is restarting")
    eventually(lambda: answers_in_every_dialect(server) == before, seconds=120)
    # Each model reconnects by itself, and the control model may be the last.
    assert eventually(lambda: server.operate("loads").get("engine_pid")) != engine.pid
    assert ("watchdog_timeout" in server.log.rpartition("headrace: warning: the engine")[2]) == (
        fault in ("frozen", "stalled")
    )


def test_a_pause_and_an_idle_engine_are_no_stall(server):
    pid = server.operate("loads")["engine_pid"]
    server.operate("pause")
    call = ask(server, [5])
    time.sleep(4)
    server.operate("resume")
    assert call.rest()[0]["finish_reason"] == ["length"]
    assert server.operate("loads")["engine_pid"] == pid


def test_clients_that_stop_reading_hold_up_no_other(server, model):
    body = {"input_ids": [5], "stream": True, "max_tokens": 2000, "logprobs": 100, "ignore_eos": True}
    body["sampling_parameters"] = json.dumps({"allowed_token_ids": [5]})
    with contextlib.ExitStack() as stack:
        deaf = [server.send("/v2/models/headrace/generate_stream", body) for _ in range(2)]
        for connection in deaf:
            stack.callback(connection.close)
        # Each answer is far larger than the sockets' buffers, and still ends, with its blocks returned.
        eventually(lambda: server.operate("loads")["running"])
        eventually(lambda: not server.operate("loads")["running"], seconds=120)
        assert len(joined(server.events(input_ids=[5], max_tokens=3), "output_ids")) == 3
        events = [json.loads(line.removeprefix(b"data:")) for line in deaf[0].getresponse() if line.strip()]
    assert len(joined(events, "output_ids")) == 2000


def test_the_requests_of_a_dead_model_process_are_cancelled(long_winded):
    with Server(long_winded, "--dialects=native", "--enable-control") as server:
        call, launcher = server.call(**ENDLESS), server.process
        call.next()
        launcher.send_signal(signal.SIGSTOP)  # it would end the server, and with it the engine
        try:
            server.children("headrace_0_0")[0].kill()
            eventually(lambda: server.operate("loads")["tokens_used"] == 0)
            (answer,) = server.call("headrace_unary", input_ids=[5], parameters={"max_tokens": 4}).rest()
            assert_greedy(long_winded, [5], answer["output_ids"])
        finally:
            launcher.send_signal(signal.SIGCONT)
        assert "error" in call.rest()[-1]
