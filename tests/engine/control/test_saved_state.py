"""The record from which a restarted engine is restored, and the sockets at which its processes meet."""

import json
import os
import random
import shutil
import socket
import tempfile
import threading

import numpy as np
import pytest

from headrace import ExecutorConfig, StartupError
from headrace.api import operations as ops
from headrace.control.operation_log import OperationLog
from headrace.control.saved_state import Manifest, Setting, Spool, State
from headrace.control.versions import VersionCounter
from headrace.models.checkpoint.fingerprint import Fingerprint
from headrace.service.registry import FrontendRegistry
from headrace.service.rendezvous import Descriptors, Registration


@pytest.fixture
def spool():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


@pytest.fixture
def manifest():
    descriptor = Manifest.create()
    yield descriptor
    os.close(descriptor)


def test_a_default_version_never_repeats_an_earlier_one():
    draw = random.Random(0)
    counter = VersionCounter()
    used = {"0"}
    for _ in range(3000):
        given = str(draw.randrange(20000)) if draw.random() < 0.7 else None
        assert counter.next_default() not in used
        used.add(given or counter.next_default())
        counter = counter.after_update(given)
    assert len(counter.taken) <= 1024


def test_the_spool_stays_small_however_many_updates_come(spool):
    draw = random.Random(0)
    sizes = [draw.randrange(1, 5000) for _ in range(30)]
    extents = {}
    contents = {}
    for _ in range(500):
        writer = Spool(spool, extents.values())
        for index in draw.sample(range(30), draw.choice([1, 5, 30])):
            contents[index] = draw.randbytes(sizes[index])
            extents[index] = writer.write(memoryview(contents[index]))
        assert os.fstat(spool).st_size <= 3 * sum(sizes)
        Spool(spool, extents.values()).trim()
    assert {index: Spool(spool).read(extent) for index, extent in extents.items()} == contents


def test_a_kill_during_a_write_leaves_the_old_state(manifest, monkeypatch):
    write = os.pwrite

    def die_before_the_header(descriptor, content, offset):
        if offset == 0:
            raise SystemExit
        return write(descriptor, content, offset)

    for size in (1, 900, 20, 30, 2000, 5):
        state = State(settings={"pause": Setting("pause", "a" * size)})
        Manifest(manifest).write(state)
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", die_before_the_header)
            with pytest.raises(SystemExit):
                Manifest(manifest).write(State(settings={"pause": Setting("resume", "b" * 100)}))
        assert Manifest(manifest).read() == state


def repeated(manifest, spool):
    """The operations that a keeper in a new process sends to its engine."""
    asked = []
    with OperationLog("", ExecutorConfig(), manifest, spool).restoring_settings(asked.append):
        return asked


def test_only_the_last_operation_on_each_subject_is_repeated(manifest, spool):
    keeper = OperationLog("", ExecutorConfig(), manifest, spool)
    lasting = [ops.SetState(max_queue_size=3), ops.ReleaseMemory(tags=["kv_cache"]), ops.Pause(mode="retract")]
    undone = [ops.AttachStorage(storage="a"), ops.DetachStorage(), ops.Resume(), ops.SetState(max_queue_size=9)]
    adapter = [ops.LoadAdapter(name="a", tensors=np.ones(9, np.uint8), config={}), ops.UnloadAdapter(name="a")]
    for operation in (*undone, *adapter, ops.Scale(data_parallel=3), ops.FlushCache(), *lasting):
        keeper.record(operation, None)
    assert repeated(manifest, spool) == lasting
    assert OperationLog("", ExecutorConfig(), manifest, spool).replica_counts() == (3, 0)
    assert os.fstat(spool).st_size == 0


def test_an_adapter_that_a_full_disk_did_not_take_is_reported_as_lost(manifest):
    with open("/dev/full", "r+b") as full:
        keeper = OperationLog("", ExecutorConfig(), manifest, full.fileno())
        keeper.record(ops.LoadAdapter(name="a", tensors=np.ones(9, np.uint8), config=json.dumps({})), None)
        (operation,) = repeated(manifest, full.fileno())
    assert (operation.op, operation.name) == ("lose_adapter", "a")
    assert "No space left" in operation.reason


def test_only_new_content_changes_a_fingerprint(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    fingerprint = Fingerprint([path])
    fingerprint.digests()
    shutil.copy(path, tmp_path / "copy")
    (tmp_path / "copy").replace(path)
    assert not fingerprint.has_changed()
    path.write_bytes(b"other")
    assert fingerprint.has_changed()


def test_a_later_front_end_shares_the_first_ones_engine_and_another_user_does_not(monkeypatch):
    name = f"\0headrace-test-{os.urandom(8).hex()}"
    first = Registration(name)
    lobby = FrontendRegistry(Descriptors(os.dup(first.descriptors.registry), *first.descriptors[1:]))
    supervisor = threading.Thread(target=lobby.serve_until_empty, daemon=True)
    supervisor.start()
    later = Registration(name)
    assert all(map(os.path.sameopenfile, first.descriptors, later.descriptors))
    with first.claim_supervision():
        assert later.claim_supervision() is None
    lobby.report_failure("no memory")
    later.poll()
    assert later.failure == "no memory"

    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StartupError, match="another user"):
        Registration(name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.connect(name)
        assert socket.recv_fds(stranger, 1, 4)[:2] == (b"", [])

    first.close()
    assert supervisor.is_alive()
    later.close()
    supervisor.join(30)
    assert not supervisor.is_alive()
