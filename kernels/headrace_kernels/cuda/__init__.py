"""The CUDA kernels: Triton language, with cuBLAS for plain products and graphs for decode steps.

Under `TRITON_INTERPRET=1` they run on CPU tensors. Every size of a model is a compile-time constant, so no
step meets a specialization that the warm-up has not compiled.
"""
