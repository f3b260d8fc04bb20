"""Builds every specialization of the CUDA kernels that a model needs, without a GPU, and inspects the binaries.

It fails if one spills registers, needs more shared memory than a GPU has, or leaves narrow products off tensor cores.
It also fails if attention's default tiles on sm_90 wait for the keys that they have just asked for.
"""

import argparse
import functools
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu.shapes import CONFIGS, sizes_of
from headrace.base.host import usable_cores
from headrace_kernels.batch import StepShape
from headrace_kernels.checks import CHECKS
from headrace_kernels.cuda.backend import CudaKernels
from headrace_kernels.cuda.choices import Choices
from headrace_kernels.cuda.gpu import Gpu
from headrace_kernels.cuda.launch import Launch
from headrace_kernels.quantization import FP8
from headrace_kernels.trial import Trial
from headrace_kernels.verify import checks_for

_SMALL_SHARED_BYTES = 99 * 1024
_LARGE_SHARED_BYTES = 227 * 1024
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    FP8: "*fp8e4nv",
}
_PRODUCTS = (
    "paged_attention",
    "_product",
    "_grouped_product",
    "_shrink",
    "_expand",
    "_gathered_attention",
    "_rank_entries",
    "_head_linear",
    "_saved_head",
)
_H100_PROCESSORS = 132
_MAX_CANDIDATES = 5
_SHAPES = [StepShape(100, 4, 4), *(StepShape(2**power, 2**power, 1) for power in range(10))]
_USUAL_CHECKS = {"embed", "gather", "RMSNorm", "gated SiLU", "linear with residual", "attention with RoPE", "sampling"}
_USUAL_CHECKS |= {"masks", "log-probs", "pooling by mean", "adapters", "experts"}
_USUAL_CHECKS |= {"linear with residual in int8", "linear with residual in fp8", "attention in fp8"}
_USUAL_CHECKS |= {"embedding and linear in int4 codes"}


class Variant(NamedTuple):
    label: str
    trees: bool = False
    deterministic: bool = False
    candidate: int = 0
    """Wherever timing would choose, it takes the candidate with this index, or else the last."""


_USUAL_VARIANTS = [Variant("")]
_ALL_VARIANTS = [
    *_USUAL_VARIANTS,
    Variant(", trees", trees=True),
    Variant(", deterministic", deterministic=True),
    *(Variant(f", candidate {index + 1}", candidate=index) for index in range(1, _MAX_CANDIDATES)),
]


class _FixedChoices(Choices):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index

    def pick(self, key: str, candidates: Mapping[str, Any]) -> Any:
        return list(candidates.values())[: self._index + 1][-1]


def specializations(
    model: str, dtype: torch.dtype, gpu: Gpu, only_usual: bool
) -> Iterator[tuple[str, Variant, ASTSource, Launch]]:
    seen = set()
    checks = checks_for(["int8", "codes", *["fp8"] * gpu.has_fp8])
    checks = [check for check in checks if check in _USUAL_CHECKS or not only_usual]
    for check, variant in itertools.product(checks, _USUAL_VARIANTS if only_usual else _ALL_VARIANTS):
        kernels = CudaKernels(torch.device("cpu"), dtype, variant.deterministic, gpu)
        kernels.choices = _FixedChoices(variant.candidate)
        trial = Trial(kernels, sizes_of(model), variant.trees)
        program = kernels.build(CHECKS[check](trial), trial.batch)
        for launch in (action for shape in _SHAPES for action in program.plan(shape) if isinstance(action, Launch)):
            source = _source(launch)
            identity = source.hash(), tuple(launch.options.items())
            if identity not in seen:
                seen.add(identity)
                yield check, variant, source, launch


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


def overlaps_its_loads(gpu_ir: str) -> bool:
    """Whether the last loop that copies tiles always leaves the copies of a later tile in flight when it waits."""
    loops = []
    for start in re.finditer(r"^( +).*scf\.for .*$", gpu_ir, re.MULTILINE):
        body = gpu_ir[start.end() : gpu_ir.index(f"\n{start[1]}}}", start.end())]
        if "async_copy_global_to_local" in body and "scf.for" not in body:
            loops.append(body)
    if not loops:
        return False
    pending = [int(count) for count in re.findall(r"async_wait .*num = (\d+)", loops[-1])]
    return bool(pending) and min(pending) >= loops[-1].count("async_commit_group")


def describe(compiled: Any, variant: Variant, dtype: str, gpu: Gpu) -> str:
    """Returns what a compiled kernel uses, and then its faults."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    shared = compiled.metadata.shared
    max_shared = _LARGE_SHARED_BYTES if gpu.has_large_shared_memory else _SMALL_SHARED_BYTES
    wants_tensor_cores = compiled.name in _PRODUCTS and dtype != "float32"
    has_tensor_cores = bool(re.search(r"mma\.(sync|mma_async)|tcgen05", compiled.asm["ptx"]))
    is_attention = compiled.name == "paged_attention"
    must_overlap = is_attention and wants_tensor_cores and gpu.capability == 90 and not variant.candidate
    overlaps = is_attention and overlaps_its_loads(compiled.asm["ttgir"])
    faults = {
        f"spills {usage['STACK']} bytes": int(usage["STACK"]) > 0,
        "needs too much shared memory": shared > max_shared,
        "uses no tensor cores": wants_tensor_cores and not has_tensor_cores,
        "waits for its loads": must_overlap and not overlaps,
    }
    uses = f"{usage['REG']} registers, {shared} bytes shared" + (", overlaps its loads" if overlaps else "")
    return ", FAULT: ".join([uses, *(fault for fault, holds in faults.items() if holds)])


def inspect(model: str, dtype: str, capability: int, only_usual: bool) -> list[str]:
    gpu = Gpu(_H100_PROCESSORS, capability)
    lines = []
    for check, variant, source, launch in specializations(model, getattr(torch, dtype), gpu, only_usual):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch.compiler_options)
        title = f"{model} {dtype} sm_{capability} {source.name} ({check}{variant.label})"
        lines.append(f"{title}: {describe(compiled, variant, dtype, gpu)}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=[name for name in CONFIGS if name != "tiny"])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--capabilities", nargs="+", type=int, default=[80, 89, 90, 100])
    parser.add_argument("--usual", action="store_true", help="Build each kernel only in its most usual forms.")
    args = parser.parse_args()
    targets = itertools.product(args.models, args.dtypes, args.capabilities)
    has_faults = False
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for lines in pool.map(functools.partial(inspect, only_usual=args.usual), *zip(*targets, strict=True)):
            print(*lines, sep="\n", flush=True)
            has_faults |= any("FAULT" in line for line in lines)
    return int(has_faults)


if __name__ == "__main__":
    sys.exit(main())
