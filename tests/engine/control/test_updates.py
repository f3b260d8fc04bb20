"""New weights without a restart, and memory that is released and resumed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save

from headrace import RequestError, UnavailableError
from headrace.training import WeightsGroup, share_weights
from support.checkpoints import assert_greedy, random_ids, write_tiny
from support.launcher import free_ports
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, request
from support.serving import eventually

PROMPT, NORM = random_ids(70, seed=0), "model.norm.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture
def executor(tiny):
    with open_executor(tiny, overlap=True) as executor:
        yield executor


def weights_of(model):
    return load_file(model / "model.safetensors")


def assert_serves(executor, model, version):
    result = executor.generate(PROMPT, max_tokens=6, ignore_eos=True)
    assert_greedy(model, PROMPT, result.token_ids)
    assert result.weight_version == version
    return result


def by_handles(executor, model):
    with share_weights(weights_of(model)) as handles:
        executor.update_weights_from_handles(handles=handles)


def by_group(executor, model):
    (port,) = free_ports(1)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(lambda: WeightsGroup(port=port, rank=0).send(weights_of(model)))
        executor.init_weights_group(port=port, rank=1)
        executor.update_weights_from_group()
        sent.result()
    executor.destroy_weights_group()


def from_another_instance(executor, model):
    (port,) = free_ports(1)
    with open_executor(model) as other, ThreadPoolExecutor() as pool:
        sent = pool.submit(lambda: [other.init_weights_group(port=port, rank=0), other.send_weights()])
        executor.init_weights_group(port=port, rank=1)
        executor.update_weights_from_group()
        sent.result()
        assert executor.checksum_weights() == other.checksum_weights()


@pytest.mark.parametrize(
    "update",
    [
        pytest.param(lambda executor, model: executor.update_weights_from_disk(path=model), id="disk"),
        pytest.param(
            lambda executor, model: executor.update_weights_from_tensors(tensors=weights_of(model)), id="tensors"
        ),
        pytest.param(
            lambda executor, model: executor.update_weights_from_tensors(tensors=save(weights_of(model))), id="file"
        ),
        by_handles,
        by_group,
        from_another_instance,
    ],
)
def test_each_way_brings_the_new_weights_and_no_old_block(executor, tiny, trained, update):
    before = executor.checksum_weights()
    assert_serves(executor, tiny, "0")
    update(executor, trained)
    assert assert_serves(executor, trained, "1").num_cached_tokens == 0
    assert executor.get_weights(name=NORM, count=5)["values"] == weights_of(trained)[NORM][:5].tolist()
    assert executor.checksum_weights().items() & before.items() == {("op", "checksum_weights")}


@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_updates_in_parts_and_released_memory_on_every_form(tiny, trained, form):
    with open_executor(tiny, kernels=form, max_batch_size=2) as executor:
        first, *rest = weights_of(trained).items()
        executor.update_weights_from_tensors(tensors=dict([first]))
        assert executor.release_memory()["released"] == ["graphs", "kv_cache", "weights"]
        with pytest.raises(UnavailableError, match="released"):
            executor.health()
        queued = executor.enqueue_request(request(PROMPT, max_tokens=3))
        executor.update_weights_from_tensors(tensors=dict(rest), weight_version="step 7")
        assert executor.resume_memory(tags=["weights"])["released"] == ["graphs", "kv_cache"]
        assert executor.await_responses(queued, timeout=0.1) == []
        executor.resume_memory()
        assert_greedy(trained, PROMPT, executor.await_responses(queued, timeout=120)[0].result.token_ids)
        assert_serves(executor, trained, "step 7")


@pytest.mark.parametrize("running", ["wait", "abort", "retract"])
def test_what_becomes_of_running_requests(executor, tiny, trained, running):
    executor.slow_down(seconds=0.02)
    request_id = executor.enqueue_request(request(PROMPT, max_tokens=60, ignore_eos=True))
    eventually(lambda: executor.loads()["generation_tokens"])
    executor.update_weights_from_disk(path=trained, running=running, stay_paused=True)
    assert executor.get_state()["paused"]
    num_old = executor.loads()["generation_tokens"]
    executor.resume()
    result = executor.await_responses(request_id, timeout=60)[0].result
    assert_greedy(tiny, PROMPT, result.token_ids[:num_old])
    wanted = {"wait": (True, "length", "0"), "abort": (False, "abort", "0"), "retract": (False, "length", "1")}
    assert (num_old == 60, result.finish_reason, result.weight_version) == wanted[running]
    if running == "retract":
        assert_greedy(trained, PROMPT + result.token_ids[:num_old], result.token_ids[num_old:])


def test_a_version_is_part_of_the_names_of_blocks(executor, tiny):
    assert [assert_serves(executor, tiny, "0").num_cached_tokens for _ in range(2)] == [0, 64]
    executor.set_weight_version(weight_version="b")
    assert [assert_serves(executor, tiny, "b").num_cached_tokens for _ in range(2)] == [0, 64]


def test_storage_never_gives_the_blocks_of_other_weights(tiny, trained, tmp_path):
    with open_executor(tiny, storage=tmp_path) as executor:
        assert_serves(executor, tiny, "0")
        executor.update_weights_from_disk(path=trained, weight_version="0")
        assert assert_serves(executor, trained, "0").num_cached_tokens == 0
        executor.update_weights_from_disk(path=tiny, weight_version="0")
        assert assert_serves(executor, tiny, "0").num_cached_tokens == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: torch.ones(3)}, r"has the shape \[3\], not \[72\]"),
        ({NORM: torch.full([72], torch.nan)}, "not finite"),
        ({NORM: torch.ones(72, dtype=torch.int8)}, "int8"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(100, 72)}, "unknown weight"),
    ],
)
def test_a_failed_update_leaves_the_old_weights_whole(executor, tiny, trained, change, message):
    before = executor.checksum_weights()
    with pytest.raises(RequestError, match=message):
        executor.update_weights_from_tensors(tensors=weights_of(trained) | change)
    assert executor.checksum_weights() == before
    assert_serves(executor, tiny, "0")


def test_bad_sources_are_refused(executor, tiny, tmp_path):
    handle = {"name": NORM, "dtype": "float32", "shape": [72], "segment": "../../etc/passwd"}
    for op, arguments, message in [
        ("disk", {"path": write_tiny(tmp_path, rms_norm_eps=0.1)}, "of another model: its norm_eps"),
        ("tensors", {"tensors": b"\x80\x04K\x01."}, "no safetensors file"),
        ("handles", {"handles": [handle]}, "not made by share_weights"),
    ]:
        with pytest.raises(RequestError, match=message):
            executor.control(f"update_weights_from_{op}", **arguments)
    assert_serves(executor, tiny, "0")


def test_a_sender_that_goes_away_leaves_the_old_weights(executor, tiny):
    (port,) = free_ports(1)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: WeightsGroup(port=port, rank=0).broadcast(torch.ones(72), 0))
        executor.init_weights_group(port=port, rank=1, timeout=5)
        manifest = [
            {"name": name, "dtype": "float32", "shape": [72]} for name in (NORM, "layers.0.input_layernorm.weight")
        ]
        with pytest.raises(RequestError, match="has left the group"):
            executor.update_weights_from_group(manifest=manifest)
    assert_serves(executor, tiny, "0")
