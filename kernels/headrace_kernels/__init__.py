"""One kernel interface with three forms behind it: `reference`, `cpu` and `cuda`.

This module imports no torch, so that schedulers and front ends can read the constants.
"""

BLOCK_TOKENS = 32
"""Positions in one KV block."""

MAX_TREE_NODES = 31
"""What the bits of `Batch.tree_mask` cover."""

SMALLEST_PEAK = 1e-6
"""An int8 head is scaled as if it reached at least this, so that one of zeros divides by no zero."""

NO_TOKEN = -1
"""What the sampler reports for logits that hold a NaN or have no finite maximum."""

BACKENDS = ("cpu", "cuda", "reference")
