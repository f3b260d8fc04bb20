"""Every candidate of a kernel is right, and the fastest that is right is chosen and remembered."""

import itertools
import logging

import numpy as np
import pytest
import torch

from headrace_kernels import ops
from headrace_kernels.batch import BatchLimits
from headrace_kernels.cuda import attention_plans, batch, library_products, tuning
from headrace_kernels.cuda.backend import CudaKernels
from headrace_kernels.reference.backend import ReferenceKernels
from support.checkpoints import assert_close

GPU = torch.device("cuda", 0)
HEADS, HEAD_DIM = 4, 16
VECTOR = "vector of 2 columns on 4 warps"
SPLIT_TILES = [f"tile of {rows} by 64, 4 for each processor" for rows in (16, 64)]


@pytest.fixture(autouse=True)
def later_candidates_are_faster(monkeypatch):
    seconds = (0.5**power for power in itertools.count())
    monkeypatch.setattr(tuning, "_least_seconds", lambda replay: next(seconds))


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def tuned_product(kernels, scheme, rows=70):
    weight = kernels.pack_quantized(random(32, 48), scheme) if scheme else kernels.pack(random(32, 48))
    call = ops.Linear(kernels.buffer(rows, 48), kernels.buffer(rows, 32), weight, kernels.vector(random(32)), True)
    kernels.build([call], kernels.batch(BatchLimits(1, rows, 1), group=1)).tune()
    return list(kernels.choices.fastest.values())


@pytest.mark.parametrize(
    ("scheme", "winners"),
    [
        (None, ["cuBLAS", *SPLIT_TILES]),
        ("int8", [VECTOR, *SPLIT_TILES, "widened for cuBLAS"]),
        ("fp8", [VECTOR, "_scaled_mm", "_scaled_mm", "_scaled_mm"]),
    ],
)
def test_all_candidates_of_a_product_run_and_agree(caplog, scheme, winners):
    with caplog.at_level(logging.INFO):
        assert tuned_product(CudaKernels(GPU, torch.bfloat16), scheme) == winners
    assert not caplog.records


def test_a_candidate_that_fails_or_is_wrong_is_left_out(monkeypatch):
    def refuse(*_):
        raise RuntimeError("not supported on this GPU")

    for planted in (refuse, lambda op, *_: op.out.fill_(1)):
        monkeypatch.setattr(library_products, "_scaled_mm", planted)
        kernels = CudaKernels(GPU, torch.bfloat16)
        kernels.choices.fastest.clear()
        assert tuned_product(kernels, "fp8", rows=2) == [VECTOR, SPLIT_TILES[0]]


def test_choices_are_remembered_unless_the_file_is_damaged_or_the_engine_is_deterministic(tmp_path, monitor):
    chosen = tuned_product(CudaKernels(GPU, torch.bfloat16), None, rows=2)
    monitor.counts.clear()
    assert tuned_product(CudaKernels(GPU, torch.bfloat16), None, rows=2) == chosen
    assert not monitor.counts["kernel launches"]
    assert tuned_product(CudaKernels(GPU, torch.bfloat16, deterministic=True), None, rows=2) == []
    (path,) = (tmp_path / "cache").rglob("*.json")
    for damaged in (b"", b"[1]", b"\xff", path.read_bytes()[:20]):
        path.write_bytes(damaged)
        assert not CudaKernels(GPU, torch.bfloat16).choices.fastest


def attend(kernels):
    """Runs a step with a long prompt, a short one and a decode."""
    limits = BatchLimits(rows=4, tokens=64, length=64)
    step = kernels.batch(limits, group=2, num_kv_heads=2)
    step.assign_blocks([(0, *divmod(block, 2), 7 - block) for block in range(8)])
    pool = random(8, 2, 2, 32, HEAD_DIM).to(kernels.device)
    qkv = kernels.buffer(limits.tokens, 2 * HEADS * HEAD_DIM).copy_(random(limits.tokens, 2 * HEADS * HEAD_DIM, seed=1))
    out = kernels.buffer(limits.tokens, HEADS * HEAD_DIM)
    program = kernels.build(
        [ops.Attention(qkv, out, ops.PagedKV(pool, step.block_tables[0], HEADS, HEAD_DIM), 0.3)], step
    )
    program.tune()
    rows, starts, counts = np.array([[2, 0, 1], [40, 0, 0], [1, 12, 45]], np.int32)
    program.run(step.describe_step(rows, starts, counts, counts > 0))
    return out[:58].float().cpu()


def test_all_tiles_of_attention_agree_and_flash_attention_takes_a_long_prompt(monkeypatch, caplog):
    for module in (batch, tuning):
        monkeypatch.setattr(module, "LONG_PROMPT_TOKENS", 40)
    flashed = []
    flash = attention_plans._flash_attention
    monkeypatch.setattr(attention_plans, "_flash_attention", lambda *args: flashed.append(args[1]) or flash(*args))
    kernels = CudaKernels(GPU, torch.bfloat16)
    with caplog.at_level(logging.INFO):
        got = attend(kernels)
    assert not caplog.records
    assert list(kernels.choices.fastest.values())[-1] == "flash"
    assert flashed[-1] == batch.LongPrompt(row=1, first_token=13, num_tokens=45)
    wanted = attend(ReferenceKernels(torch.device("cpu"), torch.bfloat16))
    assert_close(got, wanted, tolerance=2e-2)
