"""The control model and its command, who may use them, and how requests are observed."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from headrace.training import share_weights
from support.adapters import write_adapter
from support.checkpoints import assert_greedy, random_ids, write_speaking
from support.launcher import HEADRACE, free_ports
from support.library import open_executor
from support.serving import ENDLESS, ENGINE, Server, eventually, joined, refusal, rows

TOKEN, TRACE = {"HEADRACE_CONTROL_TOKEN": "sesame"}, "ab" * 16
LONG = {"max_position_embeddings": 2**17}
PROMPT, NORM = random_ids(70, seed=0), "model.norm.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    write_speaking(folder / "first", **LONG)
    write_speaking(folder / "second", seed=1, **LONG)
    return folder


@pytest.fixture(scope="module")
def server(folder, collector):
    observing = f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}", '--metric-labels={"team": ["red", "blue"]}'
    flags = "--enable-control", f"--control-folders={folder}", "--log-requests", "--max-request-bytes=1MiB", *observing
    with Server(folder / "first", *flags, environment=TOKEN) as server:
        yield server


def operate(server, op, **arguments):
    return server.operate(op, token="sesame", **arguments)


def perform(server, op, **arguments):
    report = operate(server, op, **arguments)
    assert "error" not in report
    return report


def command(server, *arguments):
    line = [*HEADRACE, "control", *map(str, arguments), f"--url={server.http}"]
    return subprocess.run(line, env=os.environ | TOKEN, capture_output=True, text=True, timeout=120)


def test_there_is_no_control_model_unless_it_is_asked_for(gpt2):
    assert "headrace_control" in gpt2.operate("loads")["error"]


def test_it_does_not_start_in_the_open_without_a_token(tiny):
    assert "needs a token" in refusal(tiny, "--enable-control", "--host=0.0.0.0")


@pytest.mark.parametrize("token", [{}, {"token": "open"}, {"token": None}])
def test_a_wrong_token_does_nothing(server, token):
    assert server.operate("pause", **token)["error"] == "the token is missing or wrong"
    assert not operate(server, "get_state")["paused"]


def test_paths_stay_inside_the_operators_folders(server, folder, tmp_path):
    (folder / "link").symlink_to(tmp_path)
    for path in (str(tmp_path), "../elsewhere", "link/inner"):
        for op, name in [
            ("update_weights_from_disk", "path"),
            ("start_profile", "path"),
            ("attach_storage", "storage"),
            ("configure_logging", "request_dump_folder"),
        ]:
            assert "outside the engine's control_folders" in operate(server, op, **{name: path})["error"]
        assert "outside" in operate(server, "load_adapter", name="own", path=path)["error"]
    assert list(tmp_path.iterdir()) == []


def test_the_command_reports_loads_and_errors(server):
    report = json.loads(command(server, "loads", "--sections=queue").stdout)
    assert (report["engine_pid"], "queue" in report, "memory" in report) == (
        server.children(ENGINE)[0].pid,
        True,
        False,
    )
    failed = command(server, "unload-adapter", "--name=none")
    assert (failed.returncode, failed.stderr) == (1, "headrace: error: there is no adapter 'none'\n")


def test_an_abort_names_a_request_by_tritons_id(server):
    native = server.call(request_id="mine", **ENDLESS)
    other = server.call(
        "tensorrt_llm", **rows(input_ids=[5], input_lengths=1, request_output_len=10**5, end_id=-1, streaming=True)
    )
    native.next(), other.next()
    assert operate(server, "abort", request_id="mine")["requests"] == 1
    assert native.rest()[-1]["finish_reason"] == ["abort"]
    assert operate(server, "abort", all=True)["requests"] == 1
    assert "operator aborted" in other.rest()[-1]["error"]


def test_new_weights_show_in_every_dialect(server, folder):
    file = folder / "second/model.safetensors"
    assert command(server, "update_weights_from_tensors", f"--tensors={file}", "--weight-version=v2").returncode == 0
    answer = server.generate(input_ids=[5, 6], max_tokens=8, ignore_eos=True)
    assert_greedy(folder / "second", [5, 6], answer["output_ids"])
    tensorrt = rows(input_ids=[5], input_lengths=1, request_output_len=2, return_weight_version=True)
    assert answer["weight_version"] == "v2"
    assert server.generate("vllm_model", text_input="a", return_weight_version=True)["weight_version"] == "v2"
    assert server.call("tensorrt_llm", **tensorrt).rest()[0]["weight_version"] == [["v2"]]
    assert operate(server, "update_weights_from_disk", path="first")["weight_version"] == "2"
    assert_greedy(folder / "first", [5, 6], server.generate(input_ids=[5, 6], max_tokens=8)["output_ids"])


def test_weights_arrive_in_shared_memory_and_go_on_to_another_instance(server, folder):
    weights, (port,) = load_file(folder / "second/model.safetensors"), free_ports(1)
    with share_weights(weights) as handles:
        perform(server, "update_weights_from_handles", handles=handles)
    assert perform(server, "get_weights", name=NORM, count=5)["values"] == weights[NORM][:5].tolist()
    with open_executor(folder / "first") as other, ThreadPoolExecutor() as pool:
        received = pool.submit(lambda: [other.init_weights_group(port=port, rank=1), other.update_weights_from_group()])
        perform(server, "init_weights_group", port=port, rank=0)
        perform(server, "send_weights")
        received.result()
        perform(server, "destroy_weights_group")
        assert_greedy(folder / "second", PROMPT, other.generate(PROMPT, max_tokens=6).token_ids)
    perform(server, "update_weights_from_disk", path="first")
    perform(server, "set_weight_version", weight_version="again")
    assert server.generate(input_ids=[5], max_tokens=1)["weight_version"] == "again"


def test_a_request_waits_while_memory_is_released(server, folder):
    perform(server, "release_memory")
    queued = server.call(input_ids=PROMPT, parameters={"max_tokens": 6})
    eventually(lambda: perform(server, "loads")["waiting"] == 1)
    assert "released" in operate(server, "health")["error"]
    perform(server, "resume_memory")
    assert_greedy(folder / "first", PROMPT, joined(queued.rest(), "output_ids"))


def test_storage_is_attached_cleared_and_detached(server):
    def cached_after(op, **arguments):
        perform(server, op, **arguments)
        perform(server, "flush_cache")
        return server.generate(input_ids=PROMPT, max_tokens=2)["num_cached_tokens"]

    assert cached_after("attach_storage", storage="blocks") == 0
    assert cached_after("detach_storage") == 0
    assert cached_after("attach_storage", storage="blocks") == 64
    assert cached_after("clear_storage") == 0
    perform(server, "detach_storage")
    server.await_idle()


@pytest.mark.parametrize(("op", "arguments"), [("detach_storage", {}), ("update_weights_from_disk", {"path": "first"})])
def test_the_count_of_saved_blocks_outlasts_its_storage(server, op, arguments):
    before = server.metric("kv_blocks_saved_total")
    for seed in (1, 2):
        operate(server, "attach_storage", storage=op)
        server.generate(input_ids=[len(op), *random_ids(70, seed)], max_tokens=2)
        eventually(lambda: server.metric("kv_blocks_saved_total") == before + 2 * seed)  # noqa: B023 (called at once)
        perform(server, op, **arguments)
        server.await_idle()
    operate(server, "detach_storage")
    assert server.metric("kv_blocks_saved_total") == before + 4


def test_a_limit_changes_while_serving(server):
    most = perform(server, "get_state")["max_running_requests"]
    perform(server, "set_state", max_running_requests=1)
    first = server.call(**ENDLESS)
    first.next()
    second = server.call(input_ids=[6], parameters={"max_tokens": 2, "ignore_eos": True})
    eventually(lambda: perform(server, "loads")["waiting"] == 1)
    first.next()
    assert perform(server, "loads")["running"] == 1
    perform(server, "set_state", max_running_requests=most)
    assert len(joined(second.rest(), "output_ids")) == 2
    first.cancel()
    server.await_idle()


def test_a_profile_and_a_dump_land_in_the_operators_folder(server, folder):
    perform(server, "start_profile", path="traces", steps=3)
    perform(server, "configure_logging", request_dump_folder="dumps")
    answer = server.generate(input_ids=[5, 6], max_tokens=8, ignore_eos=True)
    perform(server, "configure_logging", request_dump_folder="none")
    (trace,) = (folder / "traces").iterdir()
    assert perform(server, "stop_profile")["trace"] == str(trace)
    assert [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]].count("headrace step") == 3
    dumped = eventually(lambda: "".join(path.read_text() for path in (folder / "dumps").iterdir()))
    assert json.loads(dumped)["output_ids"] == [answer["output_ids"]]


def test_the_garbage_collector_is_frozen(server):
    assert perform(server, "freeze_gc")["frozen_objects"] > 0


def test_an_adapter_arrives_as_tensors(server, folder):
    adapter = write_adapter(folder / "adapter", folder / "first")
    tensors, config = (
        (adapter / "adapter_model.safetensors").read_bytes(),
        (adapter / "adapter_config.json").read_text(),
    )
    assert operate(server, "load_adapter", name="sent", tensors=tensors, config=config) == {"op": "load_adapter"}
    operate(server, "load_adapter", name="read", path="adapter")
    sent, read, plain = (
        server.generate(input_ids=[5], max_tokens=20, **own)["output_ids"]
        for own in ({"lora_name": "sent"}, {"lora_name": "read"}, {})
    )
    assert sent == read != plain
    perform(server, "unload_adapter", name="read")
    assert [one["name"] for one in perform(server, "list_adapters")["adapters"]] == ["sent"]


def test_a_trace_header_gets_spans(server, collector):
    headers = {"traceparent": f"00-{TRACE}-{'cd' * 8}-01"}
    server.call(
        "tensorrt_llm", headers=headers, **rows(input_ids=[5], input_lengths=1, request_output_len=3, end_id=-1)
    ).rest()
    eventually(lambda: len(collector.spans) == 4)
    spans = {span.name: span for span in collector.spans}
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert spans["request"].parent_span_id.hex() == "cd" * 8
    assert {spans[name].parent_span_id for name in ("queue", "prefill", "decode")} == {spans["request"].span_id}


def test_labels_come_from_a_fixed_list_and_a_request_may_opt_out(server):
    server.await_idle()
    before = server.metric("requests_total", outcome="success")
    for own in ({}, {"no_metrics": True}):
        server.generate("vllm_model", text_input="a", max_tokens=3, ignore_eos=True, labels='{"team": "red"}', **own)
    assert "these are known: red, blue" in server.post(input_ids=[5], labels='{"team": "red\\"}"}')[1]["error"]
    server.await_idle()
    assert [server.metric("generation_tokens_by_team_total", team=team) for team in ("red", "blue")] == [3, 0]
    assert server.metric("requests_total", outcome="success") == before + 1


def test_the_log_has_no_prompt_and_no_line_of_a_clients(server):
    server.call(text_input="a secret", request_id="x\nheadrace: forged", parameters={"max_tokens": 1}).rest()
    eventually(lambda: "x\\nheadrace: forged" in server.log)
    assert "secret" not in server.log
    assert "\nheadrace: forged" not in server.log


def test_what_is_over_a_limit_is_refused_by_name(server):
    assert "max_request_bytes" in server.call(text_input="a" * 2**21).rest()[0]["error"]
    assert "nested more than 100 deep" in server.post(messages="[" * 200 + "]" * 200)[1]["error"]
    assert "up to 256 values" in server.post(text_input="a", stop=list(map(str, range(300))))[1]["error"]
