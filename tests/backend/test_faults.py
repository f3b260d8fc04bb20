"""An engine that fails, stalls or dies, and clients that stop reading. No request may hang."""

import contextlib
import json
import os
import shutil
import signal
import time

import pytest
from safetensors.torch import load_file, save, save_file

from headrace_kernels.cpu import jit
from support import faults
from support.adapters import write_adapter
from support.checkpoints import assert_greedy, random_ids, write_speaking
from support.launcher import SUPPORT_ON_PATH
from support.serving import ENDLESS, ENGINE, Server, eventually, is_alive, joined, rows

GIVES_NAN = 104
NORM = "model.norm.weight"
SUPERVISOR = "headrace.service.supervisor"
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
def folder(tmp_path_factory, model):
    """Holds the server's adapters, its temporary folder and its copy of the kernel cache."""
    folder = tmp_path_factory.mktemp("operator")
    write_adapter(folder / "startup", model)
    (folder / "tmp").mkdir()
    if jit._CACHE.exists():
        shutil.copytree(jit._CACHE, folder / "headrace/kernels" / jit._CACHE.name)
    return folder


@pytest.fixture(scope="module")
def shared(model, dumps, folder):
    flags = "--enable-control", "--overlap", "--watchdog-timeout=3", f"--crash-dump-folder={dumps}", *faults.FLAGS
    adapters = [f"--lora={name}={folder / 'startup'}" for name in ("kept", "unloaded")]
    environment = SUPPORT_ON_PATH | {"TMPDIR": str(folder / "tmp"), "XDG_CACHE_HOME": str(folder)}
    with Server(model, *flags, *adapters, f"--control-folders={folder}", environment=environment) as server:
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


def test_others_go_on_while_an_unstreamed_beam_request_outlasts_a_failed_step(server):
    endless = {"max_tokens": 10**5, "ignore_eos": True, "allowed_token_ids": [5, 6], "beam_width": 2, "n": 1}
    server.operate("pause")
    calls = []
    for prompt, options in (([5], endless), (faults.RAISES, OPTIONS), ([6], OPTIONS)):
        calls.append(server.call(input_ids=prompt, sampling_parameters=json.dumps(options)))
        eventually(lambda: server.operate("loads")["waiting"] == len(calls))
    server.operate("resume")
    beams, culprit, other = calls
    try:
        assert "a fault in the step" in culprit.rest()[0]["error"]
        assert other.rest()[0]["finish_reason"] == ["length"]
        assert server.operate("loads")["running"] == 1
    finally:
        beams.cancel()


def test_a_control_call_that_raises_timeout_error_reports_it(server, folder):
    switch = folder / "tmp" / faults.TIMING_OUT
    switch.touch()
    report = server.operate("flush_cache")
    switch.unlink()
    assert "the store did not answer" in report["error"]


def test_nan_fails_its_own_request_and_spoils_no_block(server):
    for _ in range(2):
        assert "NaN" in beside_others(server, [5, GIVES_NAN] * 40)["error"]


def test_a_lack_of_memory_preempts_and_retries(server):
    before, alone = server.metric("preemptions_total"), ask(server, faults.NEEDS_MEMORY).rest()[0]["output_ids"]
    assert beside_others(server, faults.NEEDS_MEMORY)["output_ids"] == alone
    eventually(lambda: server.metric("preemptions_total") > before)


@pytest.mark.parametrize(
    "fault", ["killed", "stalled", *(pytest.param(fault, marks=pytest.mark.slow) for fault in ("frozen", "device"))]
)
def test_a_lost_engine_fails_every_open_request_and_serves_all_dialects_again(server, folder, fault):
    shutil.rmtree(folder / "tmp", ignore_errors=True)  # A cleaner of temporary files does this.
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
    assert ("watchdog_timeout" in server.log.rpartition("] the engine")[2]) == (fault in ("frozen", "stalled"))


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


def restart(server, marker):
    """Kills the engine or its supervisor, and returns the first answer of the engine that follows."""
    (engine,) = server.children(ENGINE)
    server.children(marker)[0].kill()
    eventually(lambda: not is_alive(engine))

    def answer():
        reply = greedy(server)
        return not reply.get("error", "").endswith(("is restarting", "try again shortly")) and reply

    first = eventually(answer, seconds=120)
    eventually(lambda: "error" not in server.operate("loads"))
    return first


def greedy(server, **options):
    answer = server.post(input_ids=[5, 6], sampling_parameters=json.dumps(OPTIONS), **options)[1]
    return {key: answer[key] for key in ("output_ids", "weight_version", "error") if key in answer}


def test_a_restart_keeps_what_the_operator_has_set(server, model, folder):
    def state():
        adapters = {one["name"]: one["pinned"] for one in server.operate("list_adapters")["adapters"]}
        answers = [greedy(server, lora_name=name) for name in ("kept", "read", "sent")]
        return server.operate("checksum_weights"), server.operate("get_state"), adapters, answers

    first = greedy(server)
    weights = load_file(write_speaking(folder / "trained", seed=1, max_position_embeddings=2**17) / "model.safetensors")
    sent = write_adapter(folder / "sent", model, seed=1)
    write_adapter(folder / "read", model, seed=2)
    tensors = (sent / "adapter_model.safetensors").read_bytes()
    reports = [
        server.operate("update_weights_from_disk", path="trained"),
        server.operate("update_weights_from_tensors", save({NORM: -weights[NORM]})),
        server.operate("set_weight_version", weight_version="3"),
        server.operate("load_adapter", tensors, name="sent", config=(sent / "adapter_config.json").read_text()),
        server.operate("load_adapter", name="read", path="read", pinned=True),
        server.operate("unload_adapter", name="unloaded"),
        server.operate("set_state", max_queue_size=77),
        server.operate("attach_storage", storage="blocks"),
    ]
    assert [report.get("error") for report in reports] == [None] * len(reports)
    before = greedy(server)
    state_before = state()
    assert before["output_ids"] != first["output_ids"]
    (folder / "trained/model.safetensors").touch()
    damaged = next(folder.glob("headrace/kernels/*/_lead-*"))
    damaged.write_bytes(b"")

    assert restart(server, SUPERVISOR) == before
    assert state() == state_before
    assert state_before[2] == {"kept": False, "sent": False, "read": True}
    assert "restored the weights of version '3'" in server.log
    assert damaged.stat().st_size
    assert server.operate("update_weights_from_tensors", save({NORM: weights[NORM]}))["weight_version"] == "4"

    shutil.rmtree(folder / "trained")
    shutil.rmtree(folder / "startup")
    write_adapter(folder / "read", model, seed=3)
    assert restart(server, ENGINE)["error"].startswith("UNAVAILABLE: the weights of version '4' cannot be restored")
    server.operate("update_weights_from_tensors", save(weights))
    assert_greedy(
        write_speaking(folder / "again", seed=1), [5], server.generate(input_ids=[5], max_tokens=2)["output_ids"]
    )
    for name in ("kept", "read"):
        assert greedy(server, lora_name=name)["error"].startswith(f"UNAVAILABLE: the adapter '{name}' cannot be")
    assert len(server.operate("health")["lost"]) == 2
    assert "error" not in greedy(server, lora_name="sent")
    server.operate("load_adapter", name="read", path="read")
    server.operate("unload_adapter", name="kept")
    assert "error" not in greedy(server, lora_name="read")
    assert server.operate("health")["lost"] == []


@pytest.mark.slow
def test_a_replaced_checkpoint_is_never_served_under_the_old_version(tmp_path):
    model = write_speaking(tmp_path / "model")
    other = write_speaking(tmp_path / "other", seed=1)
    file = model / "model.safetensors"
    original = file.read_bytes()

    def overwrite(content):
        status = file.stat()
        assert len(content) == status.st_size
        with file.open("r+b") as opened:
            opened.write(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    with Server(
        model,
        "--dialects=native",
        "--enable-control",
        f"--control-folders={tmp_path}",
        environment={"TMPDIR": str(tmp_path)},
    ) as server:
        first = greedy(server)
        server.operate("release_memory")
        queued = ask(server, [5])
        eventually(lambda: server.operate("loads")["waiting"])
        overwrite((other / "model.safetensors").read_bytes())
        assert "files have changed" in server.operate("resume_memory")["error"]
        assert queued.rest()[0]["error"].startswith("UNAVAILABLE: the weights of version '0' cannot be restored")
        overwrite(original)
        assert server.operate("resume_memory")["released"] == []
        overwrite((other / "model.safetensors").read_bytes())
        assert greedy(server) == first

        reason = restart(server, ENGINE)["error"]
        assert reason.startswith("UNAVAILABLE: the weights of version '0' cannot be restored: the files of the first")
        assert (
            server.operate("health")["error"]
            == server.operate("set_weight_version", weight_version="a")["error"]
            == reason
        )
        server.operate("update_weights_from_tensors", save({NORM: load_file(file)[NORM]}))
        assert "cannot be restored" in greedy(server)["error"]
        assert server.operate("update_weights_from_disk", path="other")["weight_version"] == "2"
        updated = greedy(server)
        shutil.rmtree(model)
        assert restart(server, ENGINE) == updated
        assert_greedy(other, [5, 6], server.generate(input_ids=[5, 6], max_tokens=8)["output_ids"])
    assert not list(tmp_path.glob("headrace*"))


@pytest.mark.slow
def test_the_requests_of_a_dead_model_process_are_cancelled(long_winded):
    with Server(long_winded, "--dialects=native", "--enable-control") as server:
        launcher = server.process
        server.grpc = server.tritons_own_grpc()
        call = server.call(**ENDLESS)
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
