"""Each form against the reference, kernel by kernel."""

import os
import subprocess
import sys

import pytest
import torch

from headrace import StartupError
from headrace.models.loading import describe_decoder
from headrace.startup.device import check_kernels
from headrace_kernels import ops
from headrace_kernels.backends import open_kernels
from headrace_kernels.batch import StepShape
from headrace_kernels.checks import CHECKS
from headrace_kernels.cpu.jit import FEATURES
from headrace_kernels.trial import Sizes, Trial
from headrace_kernels.verify import checks_for, mismatch

CPU = torch.device("cpu")
RAGGED = Sizes(hidden=75, num_heads=6, num_kv_heads=2, head_dim=20, vocabulary=4201)  # no multiple of any tile
UNGROUPED = Sizes(hidden=128, num_heads=2, num_kv_heads=2, head_dim=64, vocabulary=512)


@pytest.mark.parametrize("check", checks_for(["int8", "codes"]))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_cpu_kernels_agree_with_the_reference(dtype, check):
    kernels = open_kernels("cpu", CPU, dtype, threads=3)
    try:
        assert [mismatch(kernels, sizes, check, trees=sizes is RAGGED) for sizes in (RAGGED, UNGROUPED)] == [None, None]
    finally:
        kernels.close()


def in_sweep_if_repeated(check):
    """Experts read their codes as linear layers do, and the other formats have every plane and table of these two."""
    is_repeated = check.startswith("experts") and check.endswith("codes") and check != "experts in GPTQ codes"
    is_repeated |= check.endswith(("int4 codes", "8-bit GPTQ codes"))
    return pytest.param(check, marks=[pytest.mark.sweep] * is_repeated)


@pytest.mark.parametrize("check", [in_sweep_if_repeated(check) for check in CHECKS])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float32, RAGGED), pytest.param(torch.float16, UNGROUPED, marks=pytest.mark.sweep)],
    ids=str,
)
def test_cuda_kernels_agree_with_the_reference(dtype, sizes, check):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    assert mismatch(open_kernels("cuda", device, dtype), sizes, check, trees=sizes is RAGGED) is None


@pytest.mark.parametrize(
    ("hidden", "num_heads", "head_dim", "vocabulary"),
    [
        pytest.param(4096, 4, 128, 12800, marks=pytest.mark.slow, id="Llama-3.1-8B"),
        pytest.param(1024, 2, 128, 15193, marks=pytest.mark.sweep, id="Qwen3-0.6B"),
        pytest.param(3584, 2, 256, 25600, marks=pytest.mark.sweep, id="Gemma-2-9B"),
    ],
)
def test_the_cuda_start_up_check_passes_in_bfloat16_at_real_sizes(hidden, num_heads, head_dim, vocabulary):
    """Each has one of the model's KV heads with its query heads, and a tenth of its vocabulary."""
    sizes = {"hidden_size": hidden, "num_attention_heads": num_heads, "head_dim": head_dim, "vocab_size": vocabulary}
    spec = describe_decoder({"model_type": "llama", "num_key_value_heads": 1, **sizes})
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    check_kernels(open_kernels("cuda", device, torch.bfloat16), spec, schemes=["int8", "fp8"], adapters=True)


@pytest.mark.parametrize("rows", [1, 7, 13, 90])
def test_compact_weights_lose_no_bit(rows):
    kernels = open_kernels("cpu", CPU, torch.float32, threads=2)
    trial = Trial(kernels, UNGROUPED)
    matrix = trial.random(90, 4400).bfloat16()
    matrix[0, ::9], matrix[1, 5], matrix[2], matrix[40, 7::50], matrix[70, -1] = 0, 1e30, 0, -1e-20, 2.0**-130
    compact, plain = kernels.pack(matrix), kernels.pack(matrix.float())
    assert kernels.pack(matrix[3:35]).data.nbytes < 0.77 * matrix[3:35].nbytes
    x, outs = trial.buffer(4400).normal_(), [trial.buffer(width) for width in (90, 90, 4400, 4400)]
    calls = [ops.Linear(x, outs[0], compact), ops.Linear(x, outs[1], plain)]
    trial.batch.write_tokens(0, 0, range(90))
    shape = trial.batch.describe_decodes([0] * rows, range(rows))
    kernels.build([*calls, ops.Embed(compact, outs[2]), ops.Embed(plain, outs[3])], trial.batch).run(shape)
    kernels.close()
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(outs[2][:rows], matrix[:rows].float())
    assert torch.equal(outs[2], outs[3])


@pytest.mark.parametrize("inputs", [32, 100, 4416])
def test_a_bfloat16_product_is_the_same_in_any_number_of_rows_and_rounds_only_its_inputs(inputs):
    kernels = open_kernels("cpu", CPU, torch.bfloat16, threads=2)
    trial = Trial(kernels, UNGROUPED)
    matrix, bias, x, before = (trial.random(*shape) for shape in ([90, inputs], [90], [160, inputs], [160, 90]))
    matrix[0, ::9], matrix[2], matrix[40, 7::50] = 0, 0, -1e-20
    given, out = trial.buffer(inputs), trial.buffer(90)
    program = kernels.build([ops.Linear(given, out, kernels.pack(matrix), kernels.vector(bias), True)], trial.batch)

    def product(rows, first=0):
        given.copy_(x.roll(-first, 0))
        out.copy_(before.roll(-first, 0))
        program.run(StepShape(rows, 1, 1))
        return out.clone()

    whole, parts = product(160), {rows: product(rows) for rows in (1, 15, 16, 17, 32, 33, 49, 159)}
    moved = product(1, first=77)[0]
    kernels.close()
    wanted = x.double() @ matrix.double().T + bias + before
    assert (whole - wanted).abs().max() < 1e-5 * wanted.abs().max()
    assert torch.equal(moved, whole[77])
    for rows, part in parts.items():
        assert torch.equal(part, torch.cat([whole[:rows], before[rows:]])), rows


def test_an_engine_refuses_kernels_that_disagree(monkeypatch):
    monkeypatch.setitem(ops.SIGMOID_CURVES, "silu", (1.01, 0.0))
    spec = describe_decoder({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "vocab_size": 100})
    kernels = open_kernels("cpu", CPU, torch.float32)
    with pytest.raises(StartupError, match=r"refusing to serve.*gated SiLU is off by"):
        check_kernels(kernels, spec)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        ("+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl", "int8 and float32"),
        ("+avx,+avx2,+fma,+f16c", ""),
        pytest.param("+avx,+f16c", "int8 and float32", marks=pytest.mark.sweep),
    ],
)
def test_cpu_kernels_built_for_older_processors_agree_too(features, chosen):
    if missing := set(features.split(",")) - set(FEATURES):
        pytest.skip(f"needs {missing}")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    tests = f"{__file__}::test_cpu_kernels_agree_with_the_reference", f"{__file__}::test_compact_weights_lose_no_bit"
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen], env=os.environ | target, check=True)
