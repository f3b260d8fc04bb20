"""Builds every specialization of the CUDA kernels that a model needs, without a GPU, and inspects the binaries.

Fails if one spills registers, needs more shared memory than a GPU has, or leaves narrow products off tensor cores.
"""

import argparse
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu.shapes import CONFIGS, sizes_of
from headrace.base.host import usable_cores
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.backend import CudaKernels
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.cuda.launch import Launch
from headrace_kernels.quantization import FP8
from headrace_kernels.verify import CHECKS, Trial, checks_for

# Compute capabilities 8.6 and 8.9 have the least shared memory.
_MAX_SHARED_BYTES = 99 * 1024
_HOPPER_SHARED_BYTES = 227 * 1024
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.int8: "*i8",
    FP8: "*fp8e4nv",
}
_PRODUCTS = ("_attention", "_product", "_grouped_product", "_shrink", "_expand")
_H100_PROCESSORS = 132
_VARIANTS = ("", False, False), (", trees", True, False), (", deterministic", False, True)
# A prefill, and decodes that split their contexts in every way that there is.
_SHAPES = [StepShape(100, 4, 4), *(StepShape(2**power, 2**power, 1) for power in range(10))]


def specializations(model: str, dtype: torch.dtype, capability: int) -> Iterator[tuple[str, ASTSource, Launch]]:
    seen = set()
    checks = checks_for(["int8", "fp8"] if capability >= 89 else ["int8"])
    gpu = Gpu(_H100_PROCESSORS, capability)
    for check, (variant, trees, deterministic) in itertools.product(checks, _VARIANTS):
        kernels = CudaKernels(torch.device("cpu"), dtype, deterministic, gpu)
        make_calls = CHECKS[check]
        trial = Trial(kernels, sizes_of(model), trees)
        program = kernels.build(make_calls(trial), trial.batch)
        for launch in (action for shape in _SHAPES for action in program.plan(shape) if isinstance(action, Launch)):
            source = _source(launch)
            if source.hash() not in seen:
                seen.add(source.hash())
                yield check + variant, source, launch


def _source(launch: Launch) -> ASTSource:
    names = launch.kernel.arg_names
    tensors = dict(zip(names, launch.arguments, strict=False))
    constants = launch.constants | {name: None for name, tensor in tensors.items() if tensor is None}
    signature = dict.fromkeys(names, "constexpr")
    attributes = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        if isinstance(tensor, int):
            signature[name] = "i32"
        elif tensor is not None:
            signature[name] = _POINTERS[tensor.dtype]
            attributes[index,] = [["tt.divisibility", 16]] if tensor.data_ptr() % 16 == 0 else []
    return ASTSource(launch.kernel, signature, constants, attributes)


def faults(compiled: Any, wants_tensor_cores: bool, gpu: Gpu) -> tuple[str, list[str]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    shared = compiled.metadata.shared
    tensor_cores = bool(re.search(r"mma\.(sync|mma_async)|tcgen05", compiled.asm["ptx"]))
    found = {
        f"spills {usage['STACK']} bytes": int(usage["STACK"]) > 0,
        "needs too much shared memory": shared > (_HOPPER_SHARED_BYTES if gpu.is_hopper else _MAX_SHARED_BYTES),
        "uses no tensor cores": wants_tensor_cores and not tensor_cores,
    }
    return f"{usage['REG']} registers, {shared} bytes shared", [fault for fault, holds in found.items() if holds]


def inspect(model: str, dtype: str, capability: int) -> list[str]:
    lines = []
    for check, source, launch in specializations(model, getattr(torch, dtype), capability):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch.compiler_options)
        wants_tensor_cores = source.name in _PRODUCTS and dtype != "float32"
        usage, found = faults(compiled, wants_tensor_cores, Gpu(_H100_PROCESSORS, capability))
        lines.append(f"{model} {dtype} sm_{capability} {source.name} ({check}): {', FAULT: '.join([usage, *found])}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=[name for name in CONFIGS if name != "tiny"])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--capabilities", nargs="+", type=int, default=[80, 89, 90])
    args = parser.parse_args()
    targets = itertools.product(args.models, args.dtypes, args.capabilities)
    has_faults = False
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for lines in pool.map(inspect, *zip(*targets, strict=True)):
            print(*lines, sep="\n", flush=True)
            has_faults |= any("FAULT" in line for line in lines)
    return int(has_faults)


if __name__ == "__main__":
    sys.exit(main())
