"""Quantized matrices keep every weight while they are grouped, sliced, fused and packed."""

import itertools

import gguf
import pytest
import torch

from headrace.models.gguf.blocks import DECODERS
from headrace_kernels import ops
from headrace_kernels.backends import open_kernels
from headrace_kernels.batch import StepShape
from headrace_kernels.checks.formats import SAMPLE_FORMATS
from headrace_kernels.cpu.code_panels import as_code_panels
from headrace_kernels.formats.fusing import fuse
from headrace_kernels.formats.grouping import grouped, take_inputs
from headrace_kernels.formats.rows import as_rows, from_rows
from headrace_kernels.formats.search import quantize_in_groups
from headrace_kernels.trial import Sizes, Trial
from support.gguf_files import random_blocks

INTEGER_TYPES = [name for name in DECODERS if name != "MXFP4"]


def decoded(name, outputs=32, inputs=512):
    """Returns the matrix, the weights that the gguf package gives, and the size in the file."""
    kind = gguf.GGMLQuantizationType[name]
    stored = random_blocks(kind, outputs, inputs)
    blocks = torch.from_numpy(stored).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1]))
    return DECODERS[name](blocks), torch.from_numpy(gguf.dequantize(stored, kind)), stored.nbytes


@pytest.mark.parametrize("name", DECODERS)
def test_a_gguf_type_keeps_its_exact_values_and_nearly_its_size(name):
    matrix, wanted, file_bytes = decoded(name, inputs=4096)
    rows = as_rows(matrix)
    assert torch.equal(matrix.dequantize(), wanted)
    assert torch.equal(from_rows(rows, matrix.format, matrix.depth, None).dequantize(), wanted)
    assert max(rows.nbytes, as_code_panels(matrix).nbytes) <= 1.2 * file_bytes


def test_any_two_integer_types_fuse_without_a_change():
    for names in itertools.combinations(INTEGER_TYPES, 2):
        matrices, wanted, _ = zip(*map(decoded, names), strict=True)
        fused = fuse(matrices)
        assert torch.equal(fused.dequantize(), torch.cat(wanted)), names
        assert fused.bits == max(matrix.bits for matrix in matrices), names
    assert fuse([decoded("Q4_0")[0], decoded("MXFP4")[0]]) is None


@pytest.mark.parametrize("is_reordered", [False, True])
@pytest.mark.parametrize("inputs", [slice(0, 384), slice(192, 384), slice(100, 250)], ids=str)
def test_any_slice_of_the_inputs_keeps_its_weights(is_reordered, inputs):
    torch.manual_seed(0)
    codes = torch.randint(16, (20, 384), dtype=torch.uint8)
    scales = torch.rand(20, 3).half()
    groups = (torch.randperm(384) if is_reordered else torch.arange(384)) // 128
    sliced = take_inputs(grouped(codes, 4, {"scales": (scales, groups)}, zero=8), inputs)
    wanted = ((codes - 8.0) * scales[:, groups])[:, inputs]
    assert torch.equal(sliced.dequantize(), wanted)
    assert sliced.depth <= wanted.shape[1] + 3 * 32

    kernels = open_kernels("cpu", torch.device("cpu"), torch.float32)
    trial = Trial(kernels, Sizes(8, 1, 1, 8, 8))
    x = trial.buffer(wanted.shape[1]).normal_()
    out = trial.buffer(20)
    kernels.build([ops.Linear(x, out, kernels.pack_codes(sliced))], trial.batch).run(StepShape(9, 1, 1))
    kernels.close()
    torch.testing.assert_close(out[:9], x[:9] @ wanted.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["int4", "GPTQ", "NVFP4", "FP8 blocks"])
def test_a_row_has_the_same_product_in_any_batch_and_on_any_number_of_threads(name):
    def products(threads, counts):
        kernels = open_kernels("cpu", torch.device("cpu"), torch.bfloat16, threads)
        trial = Trial(kernels, Sizes(8, 1, 1, 8, 8))
        x = trial.buffer(2000)
        out = trial.buffer(900)
        program = kernels.build([ops.Linear(x, out, trial.weight(900, 2000, SAMPLE_FORMATS[name]))], trial.batch)
        trial.fill_buffers()
        x[3, 77] = torch.nan
        for count in counts:
            program.run(StepShape(count, 1, 1))
            yield out[:count].clone()
        kernels.close()

    (whole,) = products(1, [160])
    assert whole.isnan().sum(1).nonzero().tolist() == [[3]]
    assert whole[3].isnan().all()
    # So many threads form three groups.
    for part in products(19, [1, 2, 5, 7, 33, 160]):
        assert torch.equal(part.nan_to_num(), whole[: len(part)].nan_to_num())


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_and_equal_inputs_overflow_no_sum(bits):
    """Without VNNI, products are first added in 16 bits."""
    kernels = open_kernels("cpu", torch.device("cpu"), torch.bfloat16)
    trial = Trial(kernels, Sizes(8, 1, 1, 8, 8))
    codes = torch.full((16, 64), 2**bits - 1, dtype=torch.uint8)
    matrix = grouped(codes, bits, {"scales": (torch.ones(16, 2).half(), torch.arange(64) // 32)})
    x = trial.buffer(64, rows=2).copy_(torch.tensor([[1.0], [-1.0]]))
    out = trial.buffer(16, rows=2)
    kernels.build([ops.Linear(x, out, kernels.pack_codes(matrix))], trial.batch).run(StepShape(2, 1, 1))
    kernels.close()
    torch.testing.assert_close(out, x @ codes.float().T, atol=0, rtol=0.01)


def test_the_search_beats_rounding_to_the_nearest_step_and_q4_0():
    torch.manual_seed(0)
    matrix = torch.randn(64, 1024) * torch.rand(64, 1) * 0.1
    groups = matrix.unflatten(1, (-1, 32))
    lowest = groups.amin(2, keepdim=True)
    steps = (groups.amax(2, keepdim=True) - lowest) / 15
    nearest = (((groups - lowest) / steps).round() * steps + lowest).flatten(1)
    kind = gguf.GGMLQuantizationType.Q4_0
    q4_0 = torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind))
    searched = quantize_in_groups(matrix, 4).dequantize()
    error, nearest_error, q4_0_error = ((one - matrix).square().mean() for one in (searched, nearest, q4_0))
    assert error < 0.9 * nearest_error < 0.9 * q4_0_error


def test_the_search_takes_constant_rows_outliers_and_a_ragged_width():
    matrix = torch.zeros(4, 70)
    matrix[1] = 0.37
    matrix[2] = torch.linspace(-1e4, 3e4, 70)
    matrix[3, 69] = -5
    errors = (quantize_in_groups(matrix, 4).dequantize() - matrix).abs().amax(1)
    assert (errors <= 0.03 * matrix.abs().amax(1)).all()
