"""The CUDA kernels at sizes that change how a step is launched. With a GPU they run there."""

import numpy as np
import pytest
import torch

from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.batch import BatchLimits, StepShape
from headrace_kernels.checks.formats import SAMPLE_FORMATS
from headrace_kernels.cuda import library_products, linear
from headrace_kernels.cuda.backend import CudaKernels
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.reference.backend import ReferenceKernels
from headrace_kernels.trial import Sizes, Trial

CPU = torch.device("cpu")
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else CPU
DTYPE = torch.bfloat16
TOLERANCE = 2e-2
GROUP, KV_HEADS, HEAD_DIM = 4, 2, 128 if ON_GPU else 16


def cuda_kernels():
    """The interpreter plans for enough processors that contexts are split."""
    return CudaKernels(DEVICE, DTYPE, gpu=None if ON_GPU else Gpu(16, 90, is_interpreted=True))


def random(*shape, seed, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(DTYPE)


def assert_close(got, wanted):
    torch.testing.assert_close(got.float().cpu(), wanted, rtol=0, atol=TOLERANCE * float(wanted.abs().max()))


def attend(kernels, contexts, counts, window, padded=None):
    """Attends over a pool of random keys and values, twice, since a merge must leave its counters ready for reuse."""
    limits = BatchLimits(rows=len(contexts) + 1, tokens=128, length=max(contexts))
    batch = kernels.batch(limits, GROUP, KV_HEADS)
    table = batch.block_tables[0]
    table.copy_(torch.arange(table.numel()).flip(0).view(table.shape))
    pool = random(table.numel(), 2, KV_HEADS, BLOCK_TOKENS, HEAD_DIM, seed=0).to(kernels.device)
    qkv = kernels.buffer(limits.tokens, (GROUP + 2) * KV_HEADS * HEAD_DIM)
    qkv.copy_(random(*qkv.shape, seed=1, scale=2))
    out = kernels.buffer(limits.tokens, GROUP * KV_HEADS * HEAD_DIM)
    kv = ops.PagedKV(pool, table, GROUP * KV_HEADS, HEAD_DIM)
    program = kernels.build([ops.Attention(qkv, out, kv, HEAD_DIM**-0.5, window)], batch)
    if padded:
        batch.describe_padding(padded)
        program.capture(padded)
    counts = np.array(counts, np.int32)
    rows = np.arange(len(counts), dtype=np.int32)
    shape = batch.describe_step(rows, np.array(contexts, np.int32) - counts, counts, counts > 0, padded=padded)
    for _ in range(2):
        out.fill_(torch.nan)
        program.run(shape)
    return out[: counts.sum()], batch


@pytest.mark.parametrize(
    ("contexts", "counts", "window", "padded"),
    [
        pytest.param([1500, 3, 300], [1, 1, 1], None, None, id="decodes"),
        pytest.param([1500, 40], [1, 1], ops.Window(200, 4), None, id="decodes in a window"),
        pytest.param([700, 1100, 9], [3, 20, 9], None, StepShape(64, 63, 32), id="padded mix"),
        pytest.param([600] + [5] * 7, [1] * 8, None, StepShape(8, 7, 8), id="decodes in a mixed shape"),
        pytest.param([1100] + [9] * 24, [5] * 25, None, None, id="more prefills than programs"),
    ],
)
def test_attention_over_split_contexts_agrees_with_the_reference(contexts, counts, window, padded):
    got, batch = attend(cuda_kernels(), contexts, counts, window, padded)
    wanted, _ = attend(ReferenceKernels(CPU, DTYPE), contexts, counts, window)
    assert max(int(work.items[1:, -1].max()) for work in (batch.decodes, batch.prefills)) > 1
    assert_close(got, wanted)


def test_the_work_list_starts_with_the_longest_context_and_splits_only_what_would_outlast_the_rest():
    batch = CudaKernels(CPU, DTYPE, gpu=Gpu(132, 90)).batch(BatchLimits(101, 128, 40000), group=4, num_kv_heads=8)
    batch.describe_decodes(range(100), [500] * 60 + [30000] + [900] * 39)
    count, *items = batch.decodes.items.tolist()
    rows = [row for _, _, row, *_ in items[: count[0]]]
    splits = rows.count(60)
    assert 8 <= splits <= batch.decodes.max_split_items
    assert rows[:splits] == [60] * splits
    assert sorted(rows[splits : splits + 39]) == list(range(61, 100))
    assert sorted(rows[splits + 39 :]) == list(range(60))


def multiply(kernels, rows, scheme, accumulate, dtype):
    inputs, outputs = (4608, 1040) if ON_GPU else (2100, 16)
    matrix = random(outputs, inputs, seed=0, scale=inputs**-0.5)
    weight = kernels.pack_quantized(matrix, scheme) if scheme else kernels.pack(matrix)
    x = kernels.buffer(rows, inputs).copy_(random(rows, inputs, seed=1))
    out = kernels.buffer(rows, outputs, dtype).copy_(random(rows, outputs, seed=2))
    bias = kernels.vector(random(outputs, seed=3)) if accumulate else None
    batch = kernels.batch(BatchLimits(1, rows, 1), GROUP)
    kernels.build([ops.Linear(x, out, weight, bias, accumulate)], batch).run(StepShape(rows, 1, 1))
    return out


@pytest.mark.parametrize("scheme", [None, "int8", "fp8"])
@pytest.mark.parametrize("rows", [1, 5, 40, 300] if ON_GPU else [1])
def test_products_of_every_height_agree_with_the_reference(rows, scheme):
    for case in ((False, None), (True, None), (False, torch.float32)):
        wanted = multiply(ReferenceKernels(CPU, DTYPE), rows, scheme, *case)
        assert_close(multiply(cuda_kernels(), rows, scheme, *case), wanted)


def multiply_twice(kernels, rows, scheme, sizes, candidate=None):
    """Adds a product to its output twice, since a merge must leave its counters ready for reuse."""
    trial = Trial(kernels, Sizes(1, 1, 1, 1, 1))
    weight = trial.weight(*sizes, SAMPLE_FORMATS.get(scheme, scheme))
    x, out = trial.buffer(weight.inputs, rows), trial.buffer(weight.outputs, rows)
    call = ops.Linear(x, out, weight, trial.vector(weight.outputs), accumulate=True)
    trial.fill_buffers()
    program = kernels.build([call], trial.batch)
    if candidate:
        assert candidate in linear.product_candidates(call, rows, program.workspace)
        kernels.choices.fastest[linear.tuning_key(call, rows)] = candidate
    for _ in range(2):
        program.run(StepShape(rows, 1, 1))
    return out.float(), program


@pytest.mark.parametrize("scheme", [None, "int8", "fp8", "int4"])
def test_programs_that_share_a_tile_add_up_to_its_product(scheme):
    case = 5, scheme, (70, 800)
    got, program = multiply_twice(cuda_kernels(), *case, "tile of 16 by 64, 2 for each processor")
    assert program.plan(StepShape(5, 1, 1))[-1].grid[2] >= 3
    assert_close(got, multiply_twice(ReferenceKernels(CPU, DTYPE), *case)[0])


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_matrix_that_is_widened_in_several_slabs(monkeypatch, scheme):
    monkeypatch.setattr(library_products, "_MAX_WIDENED_WEIGHTS", 1)
    case = 65, scheme, (270, 40)
    got, program = multiply_twice(cuda_kernels(), *case, "widened for cuBLAS")
    assert len(program.plan(StepShape(65, 1, 1))) == 4
    assert_close(got, multiply_twice(ReferenceKernels(CPU, DTYPE), *case)[0])


@pytest.mark.parametrize("rows", [1, 300 if ON_GPU else 3])
def test_rounding_to_fp8_inside_a_norm_or_an_activation_changes_nothing(rows):
    kernels = cuda_kernels()
    width = 14336 if ON_GPU else 200
    batch = kernels.batch(BatchLimits(1, rows, 1), GROUP)
    x, gated = (kernels.buffer(rows, one).copy_(random(rows, one, seed=0)) for one in (width, 2 * width))
    between, out = kernels.buffer(rows, width), kernels.buffer(rows, 32)
    product = ops.Linear(between, out, kernels.pack_quantized(random(32, width, seed=1), "fp8"))
    producers = [
        ops.Norm(x, between, kernels.vector(random(width, seed=2)), None, 1e-5),
        ops.Activation(gated, between, "silu", gated=True),
    ]
    shape = StepShape(rows, 1, 1)
    for producer in producers:
        fused = kernels.build([producer, product], batch)
        assert len(fused.plan(shape)) == 2
        fused.run(shape)
        got = out.clone()
        for call in (producer, product):
            kernels.build([call], batch).run(shape)
        assert torch.equal(got, out)


@pytest.mark.parametrize("held", [slice(0, 12), slice(4, 11)], ids=["all", "some"])
def test_experts_agree_with_the_reference_when_a_step_has_fewer_choices_than_experts(held):
    def mix(kernels):
        tokens, hidden, inner, experts, choices = 3, 64, 32, 12, 2
        logits = kernels.buffer(tokens, experts, torch.float32)
        for token, favourites in enumerate([[5, 1], [5, 10], [11, 5]]):
            logits[token, favourites] = torch.tensor([2.0, 1.0], device=kernels.device)
        chosen = torch.zeros(tokens, choices, dtype=torch.int32, device=kernels.device)
        load = torch.zeros(experts, dtype=torch.int64, device=kernels.device)
        route = ops.Route(logits, chosen, chosen.float(), True, load)
        ups, downs = (
            kernels.stack([kernels.pack(random(*shape, seed=one, scale=0.1)) for one in range(experts)[held]])
            for shape in ((2 * inner, hidden), (hidden, inner))
        )
        room = [kernels.buffer(tokens * choices, width) for width in (2 * inner, inner, hidden)]
        x, out = kernels.buffer(tokens, hidden).copy_(random(tokens, hidden, seed=20)), kernels.buffer(tokens, hidden)
        calls = [
            route,
            ops.Experts(x, out, route, ups, downs, ops.Activation(*room[:2], "silu", gated=True), room[2], held.start),
        ]
        kernels.build(calls, kernels.batch(BatchLimits(2, tokens, 1), GROUP)).run(StepShape(tokens, 1, 1))
        return out

    assert_close(mix(cuda_kernels()), mix(ReferenceKernels(CPU, DTYPE)))
