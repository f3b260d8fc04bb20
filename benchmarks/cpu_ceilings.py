"""Measures how fast this processor reads memory and multiplies, with code that is not the engine's."""

import numba
import numpy as np
import torch

from ceilings import Ceilings, least_seconds

# One stream for each thread leaves bandwidth unused, and the best number depends on the processor.
_STREAM_COUNTS = (2, 8)
_MEMORY_BYTES = 2**30
_SIDE = 2048
_CPU = torch.device("cpu")


@numba.njit(parallel=True)
def _read(memory: np.ndarray) -> int:
    total = 0
    for thread in numba.prange(len(memory)):
        own = 0
        for line in range(0, memory.shape[2], 8):
            # The count is no constant, since the loop that is compiled for one reads far slower with AVX-512.
            for stream in range(memory.shape[1]):
                own += memory[thread, stream, line]
        total += own
    return total


def _bytes_per_second(num_streams: int) -> float:
    threads = numba.get_num_threads()
    # A stream is some lines longer than a power of two, or all would fall into the same cache sets.
    memory = np.ones((threads, num_streams, _MEMORY_BYTES // 8 // threads // num_streams + 72), np.int64)
    return memory.nbytes / least_seconds(_CPU, lambda: _read(memory))


def measure(quantized: bool) -> Ceilings:
    """The arithmetic is the faster of torch's float32 and bfloat16 products, or with VNNI its int8 one."""
    full = torch.randn(_SIDE, _SIDE)
    half = full.bfloat16()
    codes = full.to(torch.int8)
    # Without VNNI, torch's int8 product is a plain loop, far slower than float32.
    quantized = quantized and torch.cpu._is_vnni_supported()
    products = [lambda: torch._int_mm(codes, codes)] if quantized else [lambda: full @ full]
    if not quantized and torch.cpu._is_avx512_bf16_supported():
        products.append(lambda: half @ half)
    seconds = min(least_seconds(_CPU, product) for product in products)
    return Ceilings(max(map(_bytes_per_second, _STREAM_COUNTS)), 2 * _SIDE**3 / seconds)
