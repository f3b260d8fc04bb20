"""Measures how fast this processor reads memory and multiplies, with code that is not the engine's."""

import numba
import numpy as np
import torch

from ceilings import Ceilings, least_seconds

# With one stream for each thread, a third of the bandwidth would stay unused.
_STREAMS = 8
_MEMORY_BYTES = 2**30
_SIDE = 2048


@numba.njit(parallel=True)
def _read(memory: np.ndarray) -> int:
    total = 0
    for thread in numba.prange(len(memory)):
        own = 0
        for line in range(0, memory.shape[2], 8):
            for stream in range(_STREAMS):
                own += memory[thread, stream, line]
        total += own
    return total


def measure(quantized: bool) -> Ceilings:
    """The arithmetic is the faster of torch's float32 and bfloat16 products, or with VNNI its int8 one."""
    cpu = torch.device("cpu")
    threads = numba.get_num_threads()
    # A stream is some lines longer than a power of two, or all would fall into the same cache sets.
    memory = np.ones((threads, _STREAMS, _MEMORY_BYTES // 8 // threads // _STREAMS + 72), np.int64)
    full = torch.randn(_SIDE, _SIDE)
    half = full.bfloat16()
    codes = full.to(torch.int8)
    # Without VNNI, torch's int8 product is a plain loop, far slower than float32.
    quantized = quantized and torch.cpu._is_vnni_supported()
    products = [lambda: torch._int_mm(codes, codes)] if quantized else [lambda: full @ full]
    if not quantized and torch.cpu._is_avx512_bf16_supported():
        products.append(lambda: half @ half)
    seconds = min(least_seconds(cpu, product) for product in products)
    return Ceilings(memory.nbytes / least_seconds(cpu, lambda: _read(memory)), 2 * _SIDE**3 / seconds)
