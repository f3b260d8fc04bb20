"""Each form against the reference, kernel by kernel."""

import os
import subprocess
import sys

import pytest
import torch

from headrace import StartupError
from headrace.core.startup import check_kernels
from headrace.models.loading import describe_decoder
from headrace_kernels import ops
from headrace_kernels.forms import open_kernels
from headrace_kernels.verify import CHECKS, Sizes, checks_for, mismatch

CPU = torch.device("cpu")
RAGGED = Sizes(hidden=75, query_heads=6, kv_heads=2, head_dim=20, vocabulary=4201)  # no multiple of any tile
UNGROUPED = Sizes(hidden=128, query_heads=2, kv_heads=2, head_dim=64, vocabulary=512)


@pytest.mark.parametrize("check", checks_for(["int8"]))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_cpu_kernels_agree_with_the_reference(dtype, check):
    kernels = open_kernels("cpu", CPU, dtype, threads=3)
    try:
        assert [mismatch(kernels, sizes, check, trees=sizes is RAGGED) for sizes in (RAGGED, UNGROUPED)] == [None, None]
    finally:
        kernels.close()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, RAGGED), pytest.param(torch.float16, UNGROUPED, marks=pytest.mark.slow)],
    ids=str,
)
def test_cuda_kernels_agree_with_the_reference(dtype, sizes, check):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    assert mismatch(open_kernels("cuda", device, dtype), sizes, check, trees=sizes is RAGGED) is None


def test_an_engine_refuses_kernels_that_disagree(monkeypatch):
    monkeypatch.setitem(ops.SIGMOID_CURVES, "silu", (1.01, 0.0))
    spec = describe_decoder({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "vocab_size": 100})
    kernels = open_kernels("cpu", CPU, torch.float32)
    with pytest.raises(StartupError, match=r"refusing to serve.*gated SiLU is off by"):
        check_kernels(kernels, spec)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in open("/proc/cpuinfo").read(), reason="needs AVX2")  # noqa: SIM115
def test_cpu_kernels_built_for_avx2_agree_too():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_cpu_kernels_agree_with_the_reference"]
    subprocess.run(command, env=os.environ | target, check=True)
