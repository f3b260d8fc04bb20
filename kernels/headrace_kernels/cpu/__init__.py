"""The CPU kernels, in Numba with explicit vectors.

Vectors run across outputs, and every sum keeps one order whatever the batch, the chunk or the thread count. That is why
a token's result is bit-identical alone and in a batch. `CpuKernels` records each call once, and a `Team` of threads
replays the calls in compiled code.
"""
