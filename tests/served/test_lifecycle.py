"""Starting, stopping, unloading and dying."""

import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from support.checkpoints import edit_json, write_tiny
from support.serving import Server, eventually, is_alive, joined

ENGINE, STUB = "headrace.service.server", "triton_python_backend_stub"
NATIVE = "--dialects=native"
ENDLESS = {"input_ids": [5], "stream": True, "parameters": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def long_winded(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=2**17)


@pytest.fixture
def scratch():
    """A server's temporary folder, with a path short enough for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def shared_memory(server):
    maps = [region.path for process in server.children() for region in process.memory_maps()]
    return {path for path in maps if path.startswith("/dev/shm/headrace")}


def leftovers(scratch):
    return list(scratch.glob("headrace*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_lets_a_stream_end_and_leaves_nothing_behind(long_winded, scratch, number):
    with Server(long_winded, environment={"TMPDIR": str(scratch)}) as server:
        processes, regions = server.children(), shared_memory(server)
        assert regions
        assert leftovers(scratch)
        events = server.events(input_ids=[5], max_tokens=3000, ignore_eos=True)
        first = next(events)
        server.process.send_signal(number)
        assert len(joined([first, *events], "output_ids")) == 3000
        assert server.process.wait(60) == 0
    assert not any(map(is_alive, processes))
    assert not any(map(os.path.exists, regions))
    assert not leftovers(scratch)
    ours = "headrace: ", "Headrace is ready", "  models: ", "  curl"
    assert [line for line in server.log.splitlines() if line and not line.startswith(ours)] == []


def test_a_client_that_never_hangs_up_cannot_keep_the_server(tiny):
    with Server(tiny, NATIVE, "--", "--exit-timeout-secs=2") as server:
        idle, processes = server.call("no such model", input_ids=[5]), server.children()
        idle.next()
        assert server.stop() == 0
    assert not any(map(is_alive, processes))


def test_a_signal_while_loading_leaves_nothing_behind(tiny, scratch):
    server = Server(tiny, environment={"TMPDIR": str(scratch)})
    eventually(lambda: server.children(ENGINE))
    processes = server.children()
    assert server.stop() == 0
    assert not any(map(is_alive, processes))
    assert not leftovers(scratch)


def test_a_dead_engine_fails_its_streams_and_starts_again(long_winded):
    with Server(long_winded, "--verbose", NATIVE) as server:
        assert "| headrace " in server.log  # Triton's table of models
        before = server.generate(input_ids=[5], max_tokens=4)
        call = server.call(**ENDLESS)
        call.next()
        (engine,) = server.children(ENGINE)
        engine.kill()
        assert "the engine stopped" in call.rest()[-1]["error"]
        assert server.post(input_ids=[5], max_tokens=4)[1]["error"].startswith("UNAVAILABLE: the engine is restarting")
        eventually(lambda: server.post(input_ids=[5], max_tokens=4) == (200, before), seconds=120)
        server.await_idle()


def test_a_dead_model_process_ends_the_server_rather_than_leave_it_green(long_winded):
    with Server(long_winded, NATIVE) as server:
        processes, call = server.children(), server.call(input_ids=[5], parameters={"ignore_eos": True})
        eventually(lambda: server.metric("requests_running") == 1)
        server.children("headrace_0_0")[0].kill()
        assert "error" in call.rest()[-1]
        assert server.process.wait(30) == 1
    assert not any(map(is_alive, processes))


def test_the_triton_processes_hold_no_torch(gpt2):
    assert not any("libtorch" in region.path for stub in gpt2.children(STUB) for region in stub.memory_maps())
    assert any("libtorch" in region.path for region in gpt2.children(ENGINE)[0].memory_maps())


@pytest.mark.slow
def test_unloading_after_streams_ends_every_process(long_winded):
    def control(action):
        for model in ("headrace_unary", "headrace"):
            server.control(action, model)

    with Server(long_winded, NATIVE, "--", "--model-control-mode=explicit") as server:
        for _ in range(3):
            regions, processes = shared_memory(server), server.children(STUB) + server.children("headrace.service")
            for index in range(200):
                if index % 3:
                    server.call(input_ids=[5 if index % 7 else -1], stream=True, parameters={"max_tokens": 50}).rest()
                else:
                    # Midway, since a cancel at a request's start or end can keep any model loaded in Triton 2.51.
                    call = server.call(**ENDLESS)
                    call.next()
                    call.cancel()
            last = server.call(input_ids=[5], stream=True, parameters={"max_tokens": 3000, "ignore_eos": True})
            last.next()
            control("unload")
            assert last.rest()[-1]["finish_reason"] == ["length"]
            eventually(lambda processes=processes: not any(map(is_alive, processes)))
            eventually(lambda regions=regions: not any(map(os.path.exists, regions)))
            control("load")


def refusal(*arguments, **options):
    server = Server(*arguments, **options)
    assert server.process.wait(120) != 0
    assert "Traceback" not in server.log
    (error,) = (line for line in server.log.splitlines() if "error" in line)
    return error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["not/a/model"], "cannot get the model 'not/a/model'"),
        (["./nowhere"], "there is no folder ./nowhere"),
        (["gpt2", "--dtpye=float32"], "did you mean '--dtype'?"),
        (["gpt2", "--max-batch-size=0"], "max_batch_size must be an integer from 1"),
        (["gpt2", "--", "--http-port=1"], "use --http-port before it"),
    ],
)
def test_wrong_arguments_get_one_message(arguments, message):
    assert message in refusal(*arguments)


def test_an_unsupported_architecture_gets_one_message(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "copy") / "config.json", model_type="mamba")
    assert "'mamba') is not supported" in refusal(tmp_path / "copy")


def test_too_little_memory_gets_one_message(tiny):
    assert "too little memory" in refusal(tiny, "--kv-cache-tokens=2000000000")


def test_a_taken_port_gets_one_message(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is taken; choose another with --grpc-port" in refusal(tiny, f"--grpc-port={port}")


def test_numpy_2_gets_one_message(tiny, tmp_path):
    (tmp_path / "numpy-2.1.0.dist-info").mkdir()
    (tmp_path / "numpy-2.1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.1.0\n")
    assert "pip install 'numpy<2'" in refusal(tiny, environment={"PYTHONPATH": str(tmp_path)})


def test_the_server_listens_on_loopback_only(gpt2):
    sockets = [
        one for process in gpt2.children() for one in process.net_connections() if one.status == psutil.CONN_LISTEN
    ]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
