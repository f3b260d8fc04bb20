"""What a step of 256 sequences asks of a GPU. `benchmarks/gpu_host_time.py` times the same steps."""

import pytest
import torch

import gpu_host_time
from gpu.shapes import CONFIGS
from headrace.runner.sizing import usable_memory
from headrace_kernels.cuda.backend import CudaProgram

STEPS = 32


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize("name", gpu_host_time.CASES)
def test_a_step_is_a_few_graph_replays_one_upload_and_one_wait(monitor, monkeypatch, name):
    # No count depends on the number of layers, and starting with 32 takes long.
    monkeypatch.setitem(CONFIGS[gpu_host_time.MODEL], "num_hidden_layers", 2)
    case = gpu_host_time.CASES[name]
    with gpu_host_time.busy_engine(case) as engine:
        engine.fill()
        recorder = engine.loop.engine.recorder
        before = recorder.load()
        num_drafted = recorder.num_drafted
        monkeypatch.setattr(CudaProgram, "_plan_stretch", None)
        monitor.counts.clear()
        for _ in range(STEPS):
            engine.step()
        counts = {what: monitor.counts[what] / STEPS for what in gpu_host_time.COUNTED}
        after = recorder.load()
        monkeypatch.undo()

    assert after.steps - before.steps == STEPS
    assert after.requests_scheduled == case.num_sequences
    assert after.context_tokens == (512 if case.prompt_tokens else 0)
    num_passes = gpu_host_time.DRAFT_TOKENS * case.has_drafts
    assert recorder.num_drafted - num_drafted == num_passes * case.num_sequences * STEPS
    is_scored = case.num_logprobs is not None
    # The graphs hold the layers, the LM head and the sampler. The one operation scatters the upload. A draft head adds
    # a graph for its keys and values, and for each pass two graphs, an upload and a result.
    assert counts["graph replays"] == 3 + is_scored + case.has_drafts + 2 * num_passes
    assert (counts["kernel launches"], counts["torch operations"], counts["waits"]) == (
        0,
        1 + num_passes,
        1 + num_passes,
    )
    assert counts["copies"] == 2 + is_scored + 2 * num_passes
    assert counts["bytes to the device"] < (100_000 if case.prompt_tokens else 50_000)
    assert counts["bytes to the host"] <= (256 + 32) * 4 + (256 * 92 if is_scored else 0)


@pytest.mark.parametrize(("used", "has_peers", "counted"), [(0.5, False, 0.5), (1.25, True, 1.25), (20, False, 0.75)])
def test_the_context_and_nccls_buffers_count_toward_the_engines_share(monkeypatch, used, has_peers, counted):
    """The sizes are in GiB. Beyond a bound, used memory is another program's."""
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: ((80 - used) * 2**30, 80 * 2**30))
    assert usable_memory(torch.device("cuda", 0), 0.5, has_peers) == (40 - counted - 1) * 2**30
