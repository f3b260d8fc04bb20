"""On a CPU, float32 weights are kept in 16 bits only if no value changes."""

import pytest
import torch

from headrace_kernels.backends import open_kernels


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_value_that_needs_more_bits_keeps_the_matrix_wide(dtype):
    kernels = open_kernels("cpu", torch.device("cpu"), torch.float32)
    matrix = torch.randn(3000, 8, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    narrowed = kernels.narrowed(matrix)
    assert narrowed.dtype == dtype
    assert torch.equal(narrowed.float(), matrix)
    matrix[-1, -1] = 1 + 2**-20
    assert kernels.narrowed(matrix) is matrix
    kernels.close()
