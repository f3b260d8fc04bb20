"""Starting, stopping, unloading, and the death of Triton's processes."""

import asyncio
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from headrace.base.logs import read_line
from headrace_triton.launch.links import ModelLinks
from support.checkpoints import edit_json
from support.serving import ENDLESS, ENGINE, STUB, Server, eventually, is_alive, joined, refusal

NATIVE = "--dialects=native"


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


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        pytest.param(signal.SIGINT, [], id="SIGINT"),
        pytest.param(signal.SIGTERM, [NATIVE], id="SIGTERM", marks=pytest.mark.slow),
    ],
)
def test_a_signal_lets_a_stream_end_and_leaves_nothing_behind(long_winded, scratch, number, flags):
    with Server(long_winded, *flags, environment={"TMPDIR": str(scratch)}) as server:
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
    ready = "Headrace is ready", "  Triton: ", "  models: ", "  curl"
    assert [line for line in server.log.splitlines() if line and not (line.startswith(ready) or read_line(line))] == []


@pytest.mark.slow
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


def test_a_dead_model_process_ends_the_server_rather_than_leave_it_green(long_winded):
    with Server(long_winded, NATIVE) as server:
        processes, call = server.children(), server.call(input_ids=[5], parameters={"ignore_eos": True})
        eventually(lambda: server.metric("requests_running") == 1)
        events = server.events(**ENDLESS)
        next(events)
        server.children("headrace_0_0")[0].kill()
        assert "error" in call.rest()[-1]
        assert "UNAVAILABLE" in list(events)[-1]["error"]
        assert server.process.wait(30) == 1
        assert "a model's process has died" in server.log
    assert not any(map(is_alive, processes))


@pytest.mark.slow
def test_a_killed_triton_closes_its_streams_and_orphans_nothing(long_winded, scratch):
    with Server(long_winded, NATIVE, "--verbose", environment={"TMPDIR": str(scratch)}) as server:
        assert "| headrace " in server.log  # Triton's table of models
        processes, regions, call = server.children(), shared_memory(server), server.call(**ENDLESS)
        call.next()
        events = server.events(**ENDLESS)
        next(events)
        unstreamed = server.send("/v2/models/headrace/generate", ENDLESS | {"stream": False})
        eventually(lambda: server.metric("requests_running") == 3)
        psutil.Process(server.process.pid).children()[0].kill()
        assert "UNAVAILABLE" in list(events)[-1]["error"]
        assert unstreamed.getresponse().status == 503
        assert "error" in call.rest()[-1]
        assert server.process.wait(60) == 1
    assert not any(map(is_alive, processes))
    assert not any(map(os.path.exists, regions))
    assert not leftovers(scratch)


def test_a_stop_drains_for_a_set_time_and_then_fails_the_rest(long_winded):
    with Server(long_winded, NATIVE, "--drain-timeout=1", "--verbose") as server:
        processes, call = server.children(), server.call(**ENDLESS)
        unary = server.call("headrace_unary", **ENDLESS | {"stream": False})
        eventually(lambda: server.metric("requests_running") == 2)
        time.sleep(2)  # a model that is not stopping neither drains nor counts its probes
        assert (server.metric("requests_running"), server.metric("request_failure", "nv_inference_")) == (2, 0)
        idle = server.send("/v2/health/ready")
        assert idle.getresponse().read() == b""
        events = server.events(**ENDLESS)
        next(events)
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        assert server.fetch("/v2/health/ready")[0] == server.post(input_ids=[5])[0] == 503
        assert list(events)[-1]["error"].startswith("UNAVAILABLE: the model is stopping")
        assert all("outlasted 1 s (drain_timeout)" in one.rest()[-1]["error"] for one in (call, unary))
        assert server.process.wait(60) == 0
        assert "successfully unloaded 'headrace'" in server.log
        assert "Signal (11)" not in server.log
    assert not any(map(is_alive, processes))


@pytest.mark.slow
def test_an_unload_drains_too_and_loads_again_without_growth(long_winded, scratch):
    arguments = NATIVE, "--drain-timeout=1", "--", "--model-control-mode=explicit"
    with Server(long_winded, *arguments, environment={"TMPDIR": str(scratch)}) as server:
        (triton,), (engine,), sizes = psutil.Process(server.process.pid).children(), server.children(ENGINE), []
        for _ in range(3):
            call, (stub,) = server.call(**ENDLESS), server.children("headrace_0_0")
            call.next()
            server.control("unload", "headrace")
            assert "outlasted 1 s (drain_timeout)" in call.rest()[-1]["error"]
            eventually(lambda stub=stub: not is_alive(stub))
            (folder,) = scratch.glob("headrace-serve-*")
            shutil.rmtree(folder)  # as a cleaner of temporary files would
            server.control("load", "headrace")
            server.await_idle()
            sizes.append((len(server.children()), len(shared_memory(server)), engine.num_threads(), engine.num_fds()))
            sizes[-1] += (triton.num_threads(),)
        assert sizes[0] == sizes[-1]
        shutil.rmtree(folder)
        assert server.stop() == 0
    assert "Traceback" not in server.log
    assert not folder.exists()


def test_a_link_that_breaks_without_a_goodbye_is_a_dead_model():
    """This needs no zombie, which a newer Triton collects."""

    async def loses_a_model(ending):
        links = ModelLinks()
        links.start()
        source = f"import os, headrace_triton.launcher_link as l; link = l.connect_to_launcher(int, int); {ending}"
        model = await asyncio.create_subprocess_exec(sys.executable, "-c", source, env=os.environ | links.environment)
        assert await model.wait() == 0
        await asyncio.sleep(0.1)
        links.close()
        return links.has_lost_a_model

    assert not asyncio.run(loses_a_model("link.close()"))
    assert asyncio.run(loses_a_model("os._exit(0)"))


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
    edit_json(shutil.copytree(tiny, tmp_path / "copy") / "config.json", model_type="vit")
    assert "'vit') is not supported" in refusal(tmp_path / "copy")


def test_a_users_own_model_that_fails_to_load_has_its_error_last(tmp_path):
    (tmp_path / "own/1").mkdir(parents=True)
    (tmp_path / "own/config.pbtxt").write_text('backend: "python"\ninstance_group [{ kind: KIND_CPU }]')
    (tmp_path / "own/1/model.py").write_text("import a_missing_package")
    server = Server(tmp_path)
    assert server.process.wait(60) == 1
    assert "CUDA" not in server.log
    _, found, rest = server.log.rpartition("No module named 'a_missing_package'")
    assert found
    assert "failed to load all models" not in rest


def test_too_little_memory_gets_one_message(tiny):
    assert "too little memory" in refusal(tiny, NATIVE, "--kv-cache-tokens=2000000000")


def test_a_taken_port_gets_one_message(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is taken; choose another with --grpc-port" in refusal(tiny, f"--grpc-port={port}")


def test_numpy_2_gets_one_message(tiny, tmp_path):
    (tmp_path / "numpy-2.1.0.dist-info").mkdir()
    (tmp_path / "numpy-2.1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.1.0\n")
    assert "pip install 'numpy<2'" in refusal(tiny, environment={"PYTHONPATH": str(tmp_path)})


def test_the_server_listens_on_loopback_only(gpt2):
    processes = [psutil.Process(gpt2.process.pid), *gpt2.children()]
    sockets = [one for process in processes for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
    assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
