"""Sharded engines and weight updates, on the stand-in for NCCL."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from headrace import RequestError, UnavailableError
from headrace.training import WeightsGroup
from support.checkpoints import assert_close, assert_greedy, logits_of, random_ids, reference_logits, write_tiny
from support.gpu_features import ONE_LAYER, PROMPT, SCORED
from support.launcher import free_ports
from support.library import open_executor, request, run_together

pytestmark = pytest.mark.usefixtures("untuned")
SMALL = {"device": "cuda:0", "max_batch_size": 2, "max_num_tokens": 8}
TRAINERS_GPU = torch.device("cuda", 3)


@pytest.fixture
def models(tmp_path):
    return [write_tiny(tmp_path / str(seed), seed=seed, **ONE_LAYER) for seed in range(2)]


def assert_serves(executor, model):
    (result,) = run_together(executor, [request(PROMPT, **SCORED)])
    assert_greedy(model, PROMPT, result.token_ids)
    assert_close(logits_of(result), reference_logits(model, PROMPT, result.token_ids))


def join_group(executor, pool, timeout=30):
    """Returns the trainer's side of a group that the engine has joined."""
    (port,) = free_ports(1)
    trainer = pool.submit(WeightsGroup, port=port, rank=0, backend="nccl", device=TRAINERS_GPU)
    executor.init_weights_group(port=port, rank=1, backend="nccl", timeout=timeout)
    return trainer.result()


def weights_on_the_trainers_gpu(model):
    return {name: tensor.to(TRAINERS_GPU) for name, tensor in load_file(model / "model.safetensors").items()}


def test_tensor_parallel_steps_are_graphs_with_their_collectives_and_outlive_neither_update_nor_rank(models, monitor):
    old, new = models
    options = {"tensor_parallel": 2, "kv_cache_tokens": 64, "host_cache_bytes": "1MiB"}
    with open_executor(old, **SMALL | options) as executor, ThreadPoolExecutor() as pool:
        monitor.counts.clear()
        assert_serves(executor, old)
        assert monitor.counts["graph replays"] > 0 == monitor.counts["collectives"] + monitor.counts["kernel launches"]

        cold, _, warm = (executor.generate(random_ids(33, seed), **SCORED | {"max_tokens": 1}) for seed in (1, 2, 1))
        assert warm.metrics.cached_tokens["host"] == 32
        assert_close(logits_of(warm), logits_of(cold))

        # The steps of this request must not run beside the broadcasts.
        trainer = join_group(executor, pool)
        running = executor.enqueue_request(request(PROMPT, max_tokens=50, ignore_eos=True))
        sent = pool.submit(trainer.send, weights_on_the_trainers_gpu(new))
        executor.update_weights_from_group(running="abort")
        sent.result()
        executor.await_responses(running, timeout=60)
        assert_serves(executor, new)

        (follower,) = (child for child in psutil.Process().children() if "simulated_gpu.follower" in child.cmdline())
        follower.suspend()
        waiting = pool.submit(executor.generate, PROMPT, **SCORED)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=1)
        follower.kill()
        with pytest.raises(UnavailableError, match="rank 1"):
            waiting.result(timeout=30)


def test_pipeline_stages(tmp_path):
    with open_executor(write_tiny(tmp_path), pipeline_parallel=2, **SMALL) as executor:
        assert_serves(executor, tmp_path)


def test_an_engine_serves_while_it_waits_for_a_trainer_and_then_has_its_weights(models):
    old, new = models
    with open_executor(old, **SMALL) as executor, ThreadPoolExecutor() as pool:
        trainer = join_group(executor, pool)
        update = pool.submit(executor.update_weights_from_group)
        assert_serves(executor, old)
        trainer.send(weights_on_the_trainers_gpu(new))
        update.result()
        assert_serves(executor, new)
        executor.release_memory()
        executor.resume_memory()
        assert_serves(executor, new)
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ


def test_a_trainer_that_is_lost_within_a_broadcast_harms_no_request(models):
    old, _ = models
    with open_executor(old, **SMALL) as executor, ThreadPoolExecutor() as pool:
        # The interpreter is slow, so the group's patience is sized by what a request takes on this machine.
        began = time.monotonic()
        wanted = executor.generate(PROMPT[:1], max_tokens=1).token_ids
        trainer = join_group(executor, pool, timeout=4 + 6 * (time.monotonic() - began))
        manifest = [{"name": "model.norm.weight", "dtype": "float32", "shape": [72]}] * 2
        update = pool.submit(executor.update_weights_from_group, manifest=manifest)
        trainer.broadcast(torch.ones(72), 0)
        trainer.run_alone = lambda broadcast: None  # It says that it has come, and then sends nothing.
        trainer.broadcast(torch.ones(72), 0)
        assert executor.generate(PROMPT[:1], max_tokens=1).token_ids == wanted
        assert not update.done()
        with pytest.raises(RequestError, match="timed out; the engine has left the group"):
            update.result()
        assert_serves(executor, old)
