"""Simulated GPUs on a CPU build of torch, under which the engine's CUDA branches run and are checked.

Data really lives on the host, and a tag on its storage says which GPU holds it. The simulation has devices, streams,
events, graphs and NCCL groups. It reports these faults to `monitor`:

- an operation or a kernel whose tensors are on the wrong device;
- two streams that touch the same memory with no order between them, if either writes;
- a kernel that touches memory outside its arguments;
- a wait of the step loop for anything but an event, and any wait or compilation during a graph's capture.

It has two modes. Under `TRITON_INTERPRET=1`, the GPUs compute, and the interpreter runs the kernels. Otherwise they are
stubs: the Triton language's real JIT dispatches to a driver that launches nothing, no operation is computed, and every
read gives zeros. Stubs take models of any size, and show what is compiled and what the host spends.

It knows nothing of speed, of races inside a kernel, or of how torch's allocator reuses memory across streams.
"""

import functools

from simulated_gpu.monitor import monitor

__all__ = ["install", "monitor"]


@functools.cache
def install() -> None:
    """Gives this process its GPUs, for good."""
    from simulated_gpu import kernels, nccl, operations, torch_cuda

    torch_cuda.install()
    operations.install()
    kernels.install()
    nccl.install()
