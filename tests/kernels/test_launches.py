"""What a decode step asks of a GPU: few launches, and no wait before its tokens are wanted."""

import itertools
from collections import Counter

import pytest
from torch.overrides import TorchFunctionMode

from headrace import ExecutorConfig
from headrace.models.loading import open_model
from headrace.protocol.request import EngineRequest, SamplingParams, StopParams
from headrace.runner.model_runner import ModelRunner
from headrace.startup.engine import start_engine
from headrace_kernels.cuda.backend import CudaProgram
from headrace_kernels.cuda.launch import Launch

WAITS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "__bool__", "__int__", "__float__", "__index__"}
PRODUCTS = {"mm", "addmm", "addmm_", "linear"}
LAYERS = 2


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = function.__name__ in WAITS or (args[1:] == ("cpu",) and not (kwargs or {}).get("non_blocking"))
        self.counts.update(["wait"] * waits + ["cuBLAS"] * (function.__name__ in PRODUCTS))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, {"cuBLAS": 4 * LAYERS + 1}),
        ({"deterministic": True}, {"_product": 4 * LAYERS + 1}),
        ({"quantization": "fp8"}, {"_product": 4 * LAYERS + 1, "_round_to_fp8": LAYERS}),
    ],
)
def test_launches_and_waits_of_a_decode_step(tiny, monkeypatch, options, products):
    mode, launch, plan = Counting(), ModelRunner.launch, CudaProgram.plan
    monkeypatch.setattr(Launch, "__call__", lambda self: mode.counts.update([self.kernel.fn.__name__]))
    config = ExecutorConfig(kernels="cuda", device="cpu", max_batch_size=16, overlap=True, **options)
    engine = start_engine(open_model(str(tiny), config.load_config), config)
    for index in range(13):
        engine.add(
            EngineRequest(index, [5] * (20 + index), StopParams(40), SamplingParams(0.6, top_p=0.9, seed=index)), 0.0
        )
    engine.step()

    def counted(runner, step, *sampling):
        with mode:
            return launch(runner, step, *sampling)

    monkeypatch.setattr(ModelRunner, "launch", counted)
    monkeypatch.setattr(CudaProgram, "plan", lambda *args: mode.counts.update(["not a graph"]) or plan(*args))
    per_layer = {"_norm": 2 * LAYERS + 1} | dict.fromkeys(("_rope_write", "_attention", "_activation"), LAYERS)
    for _ in range(3):
        mode.counts.clear()
        assert len(engine.step()) == 13
        # Only the sampler is launched apart, since edits of the logits may come before it.
        assert mode.counts == per_layer | products | {"_embed": 1, "_gather": 2, "_sample": 1, "not a graph": 1}
    engine.close()


def test_a_step_with_a_prefill_is_replayed_from_a_graph_unless_it_is_large(tiny, monkeypatch):
    monkeypatch.setattr(Launch, "__call__", lambda self: None)
    config = ExecutorConfig(kernels="cuda", device="cpu", max_batch_size=64, max_num_tokens=8192, overlap=False)
    engine = start_engine(open_model(str(tiny), config.load_config), config)
    planned, plan = [], CudaProgram.plan

    def count_forward_passes(program, shape):
        actions = plan(program, shape)
        planned.extend([shape.tokens] * (len(actions) > 1))  # The sampler is a program of one launch.
        return actions

    monkeypatch.setattr(CudaProgram, "plan", count_forward_passes)
    requests = itertools.count()
    for lengths in ([3], [17], [300, 2], [5] * 40, [500] * 9):
        for length in lengths:
            index = next(requests)
            engine.add(EngineRequest(index, [5 + index] * length, StopParams(10), SamplingParams()), 0.0)
        engine.step()
    engine.close()
    assert planned == [44 + 9 * 500]
