"""The kernel calls that a forward pass is made of, as plain data.

A model lists these once, over fixed buffers. Each backend turns the list into a program that runs for any step.
"""

from headrace_kernels.ops.adapters import (
    Adapt,
    AdapterExtras,
    AdapterSlots,
    AdaptHeads,
    Rescale,
    SavedHead,
    SavedTables,
)
from headrace_kernels.ops.attention import Attention, MeanSquares, NormRope, PagedKV, RopeWrite, Window
from headrace_kernels.ops.common import Exchange, Rows, Weight
from headrace_kernels.ops.gathered import INDEXED_TOKENS, GatheredAttention, Index, PagedRows, Store
from headrace_kernels.ops.products import SMALLEST_TOTAL_SHARE, Experts, Fetch, HeadLinear, Linear, Route
from headrace_kernels.ops.recurrent import L2_NORM_EPS, CausalConv, Recurrence
from headrace_kernels.ops.rowwise import (
    ACTIVATIONS,
    POOLINGS,
    SIGMOID_CURVES,
    SMALLEST_MATCH,
    Activation,
    Embed,
    EmbedNgrams,
    GatedNorm,
    Gather,
    Match,
    Multiply,
    Norm,
    Pool,
    Select,
    sigmoid_gate,
)
from headrace_kernels.ops.sampling import Mask, Sample, Score

__all__ = [
    "ACTIVATIONS",
    "INDEXED_TOKENS",
    "L2_NORM_EPS",
    "POOLINGS",
    "SIGMOID_CURVES",
    "SMALLEST_MATCH",
    "SMALLEST_TOTAL_SHARE",
    "Activation",
    "Adapt",
    "AdaptHeads",
    "AdapterExtras",
    "AdapterSlots",
    "Attention",
    "CausalConv",
    "Embed",
    "EmbedNgrams",
    "Exchange",
    "Experts",
    "Fetch",
    "GatedNorm",
    "Gather",
    "GatheredAttention",
    "HeadLinear",
    "Index",
    "Linear",
    "Mask",
    "Match",
    "MeanSquares",
    "Multiply",
    "Norm",
    "NormRope",
    "Op",
    "PagedKV",
    "PagedRows",
    "Pool",
    "Recurrence",
    "Rescale",
    "RopeWrite",
    "Route",
    "Rows",
    "Sample",
    "SavedHead",
    "SavedTables",
    "Score",
    "Select",
    "Store",
    "Weight",
    "Window",
    "sigmoid_gate",
]

Op = (
    Exchange
    | Embed
    | Gather
    | Pool
    | Norm
    | Select
    | GatedNorm
    | Activation
    | Multiply
    | Match
    | EmbedNgrams
    | Linear
    | HeadLinear
    | Fetch
    | Route
    | Experts
    | Adapt
    | AdaptHeads
    | Rescale
    | SavedHead
    | MeanSquares
    | RopeWrite
    | NormRope
    | Attention
    | Store
    | Index
    | GatheredAttention
    | CausalConv
    | Recurrence
    | Sample
    | Mask
    | Score
)
