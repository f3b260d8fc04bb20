"""Host memory and storage: the same tokens from every tier, and a miss for every fault."""

import errno
import hashlib
import logging
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from headrace import StartupError
from headrace.base import io_threads
from headrace.kv.storage.directory import DirectoryStore
from headrace.kv.storage.remote import RemoteStore
from headrace.runner import block_copier
from support.checkpoints import assert_greedy, random_ids, write_tiny
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, preemptions, request, run_together
from support.serving import eventually
from support.stores import RemoteServer

PROMPT, OTHER = random_ids(100, seed=0), random_ids(120, seed=1)
SAME = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0}


def ask(executor, prompt=PROMPT, **options):
    result = executor.generate(prompt, **SAME | options)
    return result.completions, {tier: count for tier, count in result.metrics.cached_tokens.items() if count}


def ask_once(model, storage, **options):
    with open_executor(model, storage=storage, **options) as executor:
        return ask(executor)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == io_threads.logger.name]


@pytest.fixture(scope="module")
def wanted(tiny):
    return ask_once(tiny, None)[0]


@pytest.fixture
def remote():
    with RemoteServer() as server:
        yield server


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_blocks_return_from_the_host_and_after_a_restart(tiny, tmp_path, monkeypatch, form, kv_cache_dtype):
    monkeypatch.setattr(block_copier, "_STAGING_BYTES", 1)
    options = {"kernels": form, "kv_cache_dtype": kv_cache_dtype, "kv_cache_tokens": 128, "max_batch_size": 1}
    with open_executor(tiny, host_cache_bytes="1MiB", storage=tmp_path, overlap=True, **options) as executor:
        (cold, nothing), _, (warm, from_host) = (ask(executor, prompt) for prompt in (PROMPT, OTHER, PROMPT))
    restarted, from_storage = ask_once(tiny, tmp_path, **options)
    assert (nothing, from_host, from_storage) == ({}, {"host": 96}, {"storage": 96})
    assert cold[0].token_ids == warm[0].token_ids == restarted[0].token_ids
    assert form != "cpu" or cold == warm == restarted
    assert_greedy(tiny, PROMPT, cold[0].token_ids, tie=0.1 if kv_cache_dtype == "int8" else 2e-3)


@pytest.mark.parametrize("speculation", ["none", "auto"])
@pytest.mark.parametrize("kv_cache_tokens", [192, 224, 256])
def test_a_repeated_answer_stays_cached_when_its_first_copy_is_evicted(tiny, kv_cache_tokens, speculation):
    prompt = PROMPT[:40]
    with open_executor(tiny, kv_cache_tokens=kv_cache_tokens, max_batch_size=1, speculation=speculation) as executor:
        ask(executor, prompt, max_tokens=90)
        (answer,), _ = ask(executor, prompt, max_tokens=130)
        next_turn = prompt + answer.token_ids
        _, cached = ask(executor, next_turn)
    assert cached == {"device": 160}
    assert_greedy(tiny, prompt, answer.token_ids)


def test_every_policy_gives_the_same_tokens(tiny):
    requests = [request(random_ids(20 + 9 * seed, seed), **SAME | {"max_tokens": 70}, seed=seed) for seed in range(6)]
    with open_executor(tiny) as executor:
        roomy = [one.completions for one in run_together(executor, requests)]
    swapping = {"host_cache_bytes": "8MiB", "preemption_mode": "swap"}
    for options, preempts, onboards in (
        ({}, True, False),
        (swapping, True, True),
        (swapping | {"prefix_caching": False, "overlap": True}, True, True),
        (swapping | {"preemption_mode": "recompute"}, True, False),
        ({"capacity_policy": "guaranteed_no_evict", "chunking_policy": "equal_progress"}, False, False),
        ({"batching_type": "static"}, False, False),
    ):
        with open_executor(tiny, kv_cache_tokens=256, max_num_tokens=64, **options) as executor:
            results = run_together(executor, requests)
            last = executor.get_latest_iteration_stats()[-1]
        assert [one.completions for one in results] == roomy
        assert any(one.metrics.num_preemptions for one in results) == preempts
        assert (last.kv_cache_stats.onboarded_blocks > 0) == onboards


def test_metrics_account_for_a_requests_whole_stay(tiny):
    with open_executor(tiny, kv_cache_tokens=128) as executor:
        results = run_together(executor, [request([seed] * 30, max_tokens=60, ignore_eos=True) for seed in (3, 4)])
        assert preemptions(executor) == 1
    metrics = results[1].metrics
    kinds, moments = zip(*((event.kind, event.timestamp) for event in metrics.events), strict=True)
    assert kinds == ("queued", "scheduled", "first_token", "preempted", "scheduled", "finished")
    spans = np.diff(moments)
    times = metrics.queue_seconds, metrics.prefill_seconds, metrics.decode_seconds
    assert times == pytest.approx((spans[0] + spans[3], spans[1], spans[2] + spans[4]), abs=1e-5)
    assert (metrics.stage, metrics.num_preemptions, min(spans) >= 0) == ("generation_complete", 1, True)


@pytest.mark.slow
def test_two_running_engines_share_a_server_and_a_salt_keeps_them_apart(tiny, remote, wanted):
    with open_executor(tiny, storage=remote.url) as one, open_executor(tiny, storage=remote.url) as other:
        ask(one)
        eventually(lambda: len(remote.client.keys("headrace:kv:*")) == 3)
        assert [ask(other, cache_salt="b"), ask(other)] == [(wanted, {}), (wanted, {"storage": 96})]


def test_two_running_engines_share_a_folder_and_a_salt_keeps_them_apart(tiny, tmp_path, wanted):
    with open_executor(tiny, storage=tmp_path) as one, open_executor(tiny, storage=tmp_path) as other:
        ask(one)
        eventually(lambda: len(list(tmp_path.rglob("*.kv"))) == 3)
        assert [ask(other, cache_salt="b"), ask(other)] == [(wanted, {}), (wanted, {"storage": 96})]


def test_write_back_saves_at_shutdown_and_windows_read_only_what_they_need(tiny, tmp_path):
    options = {"storage_write_policy": "write_back", "max_attention_window": 20}
    with open_executor(tiny, storage=tmp_path, **options) as executor:
        cold, _ = ask(executor)
        assert not list(tmp_path.rglob("*.kv"))
    with open_executor(tiny, storage=tmp_path, **options) as executor:
        assert ask(executor) == (cold, {"storage": 96})
        assert executor.get_latest_iteration_stats()[-1].kv_cache_stats.onboarded_blocks == 1


def test_other_weights_types_or_windows_miss(tiny, tmp_path):
    store = tmp_path / "store"
    ask_once(tiny, store)
    assert ask_once(write_tiny(tmp_path / "tuned", seed=1), store)[1] == {}
    for options in ({"dtype": "float16"}, {"kernels": "reference"}, {"max_attention_window": 64}):
        assert ask_once(tiny, store, **options)[1] == {}
    assert ask_once(write_tiny(tmp_path / "copy", shard_size="50KB"), store, max_batch_size=3)[1] == {"storage": 96}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda own, other: own[:-1] + bytes([own[-1] ^ 1]), "fails its checksum"),
        (lambda own, other: own[:1000], "does not have"),
        (lambda own, other: own + b"x", "does not have"),
        (lambda own, other: other, "belongs to another model or other tokens"),
        (lambda own, other: own[:8] + b"\x02" + own[9:], "is not in format version 1"),
    ],
)
def test_a_bad_entry_is_a_miss_with_one_log_line_and_is_replaced(tiny, tmp_path, wanted, caplog, spoil, cause):
    ask_once(tiny, tmp_path)
    entries = {path: path.read_bytes() for path in tmp_path.rglob("*.kv")}
    for (path, own), other in zip(entries.items(), np.roll(list(entries), 1), strict=True):
        path.write_bytes(spoil(own, entries[other]))
    assert ask_once(tiny, tmp_path) == (wanted, {})
    assert [cause in line for line in warnings_in(caplog)] == [True]
    assert ask_once(tiny, tmp_path) == (wanted, {"storage": 96})


def test_a_full_disk_costs_one_log_line_and_leaves_no_scraps(tiny, tmp_path, wanted, caplog, monkeypatch):
    def fill_up(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    ask_once(tiny, tmp_path)
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with open_executor(tiny, storage=tmp_path) as executor:
        assert [ask(executor, OTHER)[1], ask(executor)] == [{}, (wanted, {"storage": 96})]
    assert ["No space left" in line for line in warnings_in(caplog)] == [True]
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".kv"] * 3


@pytest.mark.slow
def test_a_full_server_still_gives_what_it_has(tiny, remote, wanted, caplog):
    ask_once(tiny, remote.url)
    remote.client.config_set("maxmemory", 1)
    with open_executor(tiny, storage=remote.url) as executor:
        assert [ask(executor, OTHER)[1], ask(executor)] == [{}, (wanted, {"storage": 96})]
    assert ["cannot be written" in line for line in warnings_in(caplog)] == [True]


@pytest.mark.slow
def test_a_server_that_is_down_is_a_miss_until_it_is_back(tiny, wanted, caplog, monkeypatch):
    monkeypatch.setattr(io_threads, "_BACKOFF_SECONDS", 0)
    server = RemoteServer()
    with open_executor(tiny, storage=server.url, storage_prefetch_policy="wait") as executor:
        assert [ask(executor, cache_salt=salt) for salt in "abc"] == [(wanted, {})] * 3
        assert sorted(line[:22] for line in eventually(lambda: warnings_in(caplog)[1:] and warnings_in(caplog))) == [
            "storage cannot be read",
            "storage cannot be writ",
        ]
        with server:
            ask_once(tiny, server.url)
            assert ask(executor) == (wanted, {"storage": 96})


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["wait", "timeout", "best_effort"])
def test_a_server_that_hangs_is_a_miss(tiny, remote, wanted, policy):
    ask_once(tiny, remote.url)
    remote.process.send_signal(signal.SIGSTOP)
    assert ask_once(tiny, remote.url, storage_prefetch_policy=policy, storage_timeout=0.2) == (wanted, {})


def test_a_disk_that_hangs_stalls_no_step(tiny, tmp_path, wanted, caplog, monkeypatch):
    released = threading.Event()
    for name in ("has", "put"):
        monkeypatch.setattr(DirectoryStore, name, lambda *_: released.wait() and [])
    with open_executor(tiny, storage=tmp_path, storage_prefetch_policy="wait", storage_timeout=0.2) as executor:
        assert [ask(executor, cache_salt=salt) for salt in "abc"] == [(wanted, {})] * 3
        assert ["storage_timeout" in line for line in warnings_in(caplog)] == [True]
        released.set()


@pytest.mark.slow
def test_a_password_comes_from_the_environment_and_stays_out_of_the_log(tiny, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with RemoteServer("--requirepass", "sesame") as server:
        assert ask_once(tiny, server.url.replace("//", "//:sesamy@"))[1] == {}
        monkeypatch.setenv("HEADRACE_STORAGE_PASSWORD", "sesame")
        assert [ask_once(tiny, server.url)[1] for _ in range(2)] == [{}, {"storage": 96}]
    assert "cannot be read" in caplog.text
    assert "sesam" not in caplog.text


@pytest.mark.parametrize("kind", ["directory", pytest.param("remote", marks=pytest.mark.slow)])
def test_stores_that_share_a_place_keep_its_limit_and_drop_the_least_recently_used(request, tmp_path, kind):
    if kind == "directory":
        stores = [DirectoryStore(tmp_path, 16000) for _ in range(2)]
    else:
        stores = [RemoteStore(request.getfixturevalue("remote").url, 16000, 9) for _ in range(2)]
    keys = [hashlib.sha256(bytes([index])).hexdigest() for index in range(40)]
    (tmp_path / keys[1][:2]).mkdir()
    (bystander := tmp_path / keys[1][:2] / "notes.txt").write_bytes(bytes(99999))
    for index, key in enumerate(keys):
        stores[index % 2].put(key, bytes(1000))
        assert stores[0].get(keys[0], 9999) == bytes(1000)
        threading.Event().wait(0.005)  # files' times are coarse
    assert stores[0].has(keys) == [True] + [False] * 24 + [True] * 15
    assert bystander.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": "http://127.0.0.1"}, "storage must be a folder, or a URL like"),
        ({"storage": __file__}, "storage cannot be used as a folder"),
        ({"storage": "x", "prefix_caching": False}, "storage would have no effect without prefix_caching"),
        ({"storage_bytes": "1GB"}, "storage_bytes would have no effect without storage"),
        ({"host_cache_bytes": 10}, "host_cache_bytes is 10, but one block takes"),
        ({"host_cache_bytes": "4 gigs"}, "host_cache_bytes must be a number of bytes"),
        ({"preemption_mode": "swap"}, "needs host_cache_bytes"),
    ],
)
def test_a_wrong_setup_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(tiny, **options)
