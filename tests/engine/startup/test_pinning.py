"""Which cores each rank's kernel threads get, on a made-up machine with two NUMA nodes."""

import os
import threading

import pytest

from headrace import ExecutorConfig
from headrace.base.host import allowed_cores
from headrace.startup import pinning
from support.library import open_executor


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """It has eight cores that alternate between the nodes, and the hardware threads `n` and `n + 8` share a core."""
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(pinning, "allowed_cores", lambda: allowed_cores(tmp_path))


@pytest.mark.parametrize("parallelism", ["data_parallel", "tensor_parallel"])
def test_each_process_gets_a_node_of_its_own(two_nodes, caplog, parallelism):
    config = ExecutorConfig(device="cpu", threads=4, **{parallelism: 2})
    for node in range(2):
        wanted = [(node, {core, core + 8}) for core in range(node, 8, 2)]
        assert pinning.cores_to_pin(config, node) == wanted
    assert not caplog.text


def test_one_process_on_two_nodes_is_told_how_to_split(two_nodes, caplog):
    assert len(pinning.cores_to_pin(ExecutorConfig(device="cpu", threads=8), 0)) == 8
    assert "data_parallel or tensor_parallel to 2" in caplog.text


def test_threads_that_do_not_fill_the_machine_float(two_nodes):
    assert pinning.cores_to_pin(ExecutorConfig(device="cpu", threads=3), 0) == []


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
def test_an_engine_pins_its_own_threads_and_not_the_callers(tiny):
    before = os.sched_getaffinity(0)
    earlier_threads = set(threading.enumerate())
    with open_executor(tiny, device="cpu", threads=len(allowed_cores())) as executor:
        executor.generate([3, 4], max_tokens=1)
        (first,) = (one for one in set(threading.enumerate()) - earlier_threads if one.name == "headrace-kernels-1")
        assert os.sched_getaffinity(first.native_id) == allowed_cores()[1].cpus
    assert os.sched_getaffinity(0) == before
