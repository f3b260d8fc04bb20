"""Opens a kernel backend by name. Each imports its compiler only when it is chosen."""

from collections.abc import Collection, Sequence

import torch

from headrace_kernels.interface import Kernels


def open_kernels(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    threads: int = 1,
    deterministic: bool = False,
    cores: Sequence[Collection[int]] = (),
) -> Kernels:
    """`cores` has the CPUs to which each of the CPU backend's threads is pinned."""
    if backend == "cpu":
        from headrace_kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, threads, cores)
    if backend == "cuda":
        from headrace_kernels.cuda.backend import CudaKernels

        return CudaKernels(device, dtype, deterministic)
    if backend == "reference":
        from headrace_kernels.reference.backend import ReferenceKernels

        return ReferenceKernels(device, dtype)
    raise ValueError(f"unknown kernel backend {backend!r}")
