"""The target processor, and compiling for it with a cache on disk."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core import codegen, config
from numba.core.ccallback import CFunc

from headrace_kernels.cache import cache_folder
from headrace_kernels.cpu.disk_cache import DiskCache

FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# AVX2 has 16 registers of 8 lanes. NEON's 32 registers of 4 lanes hold the same, in pairs.
LANES = 16 if "+avx512f" in FEATURES else 8
PANEL = 2 * LANES
"""The number of outputs that a product computes together."""
TILE_ROWS = 12 if LANES == 16 else 6
"""The number of rows whose sums fit in registers beside one row of a panel."""
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES
IS_ZEN_5 = {"+avx512vp2intersect", "+sse4a"} <= set(FEATURES)
MULTIPLIES_PAIRS = {"+avx512bf16", "+sse4a"} <= set(FEATURES)
"""Whether bfloat16 dot products double the rate of float32 ones. They do on AMD's processors, and not on Intel's."""


def _may_use_amx() -> bool:
    """Linux lets a process use the tile registers only once it has asked."""
    arch_prctl = 158
    request_permission = 0x1023
    tile_data = 18
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0


HAS_AMX = {"+avx512bw", "+avx512vnni", "+amx-bf16"} <= set(FEATURES) and _may_use_amx()


def _l2_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) * 1024
    return 0


L2_BYTES = _l2_bytes()
_SOURCES = ("*.py", "cpu/*.py", "formats/matrix.py", "ops/*.py")


def _cache_folder() -> Path:
    """The name covers the processor and every source file, since a kernel includes code from other files."""
    processor = config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__} {processor} {FEATURES}".encode())
    package = Path(__file__).parents[1]
    for source in sorted(path for pattern in _SOURCES for path in package.glob(pattern)):
        digest.update(source.read_bytes())
    return cache_folder("kernels") / digest.hexdigest()[:16]


_CACHE = _cache_folder()
# Kernels neither raise nor allocate.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def helper(function: Callable[..., Any]) -> Any:
    """Marks a function that is compiled into its callers."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def entry(function: Callable[..., Any]) -> Any:
    """Marks a function that is called from Python, and runs without the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = DiskCache(_CACHE, function)
    return dispatcher


def by_address(function: Callable[..., Any], *argument_types: Any) -> Any:
    """Compiles a function that compiled code calls through its `address`."""
    # `numba.cfunc` would compile at once, before the cache can be replaced.
    callback: Any = CFunc(function, (argument_types, numba.void), locals={}, options=dict(_OPTIONS))
    callback._cache = DiskCache(_CACHE, function)
    callback.compile()
    return callback
