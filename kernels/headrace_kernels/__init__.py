"""The engine's kernels: one interface, with the three backends `reference`, `cpu` and `cuda` behind it.

A model describes its forward pass as a list of the calls in `ops`, over fixed buffers. `Kernels.build` turns that list
into a `Program`, which runs for whatever step a `Batch` describes. `verify` compares a backend with the reference. This
module imports no torch, so that the scheduler and the frontends can read its constants.
"""

BLOCK_TOKENS = 32
"""The number of positions in one KV block."""

MAX_TREE_NODES = 31
"""The most nodes of a draft tree, which is as many as the bits of `Batch.tree_mask` cover."""

SMALLEST_PEAK = 1e-6
"""An 8-bit head is scaled as if its largest value were at least this, so that a head of zeros has a scale."""

EMBEDDED_BIT = 2**30
"""A token id with this bit stands for a prompt embedding. `EmbedNgrams` hashes it as the id without the bit."""

NO_TOKEN = -1
"""The sampler reports this id for logits that hold a NaN or have no finite maximum."""

BACKENDS = ("cpu", "cuda", "reference")
