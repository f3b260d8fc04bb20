"""The CUDA kernels: Triton language, with torch's own primitives where they are faster, and graphs for every step.

Under `TRITON_INTERPRET=1` they run on CPU tensors. Every size of a model is a compile-time constant, so no
step meets a specialization that the warm-up has not compiled.
"""
