"""Quantizes a matrix to a few bits as it loads, with a search for each group's scale and offset.

Scales and offsets are themselves int8, with a 16-bit factor for each block of groups. So 4 bits take 4.625 in all.
"""

import torch
from torch import Tensor

from headrace_kernels import SMALLEST_PEAK
from headrace_kernels.formats.fusing import fuse
from headrace_kernels.formats.matrix import QuantizedMatrix, Table

_GROUP = 32
_BLOCK = 256
# Each trial spreads a group's range over so many more steps than the codes have, which clips its ends.
_EXTRA_STEPS = (-0.6, 0.0, 0.6, 1.2)
# On a CPU, so many values stay in the cache through all trials. A GPU needs more to be busy.
_VALUES_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}


def quantize_in_groups(matrix: Tensor, bits: int) -> QuantizedMatrix:
    num_rows = max(_VALUES_AT_ONCE[matrix.device.type] // matrix.shape[1], 1)
    fused = fuse([_quantize_rows(rows.float(), bits) for rows in matrix.split(num_rows)])
    assert fused is not None
    return fused


def _quantize_rows(rows: Tensor, bits: int) -> QuantizedMatrix:
    num_inputs = rows.shape[1]
    top = 2**bits - 1
    if num_inputs % _GROUP:
        rows = torch.cat([rows, rows[:, -1:].expand(-1, -num_inputs % _GROUP)], dim=1)
    groups = rows.unflatten(1, (-1, _GROUP))
    best_scales, best_offsets = _search(groups, top)
    tables: dict[str, Table] = {}
    tables["scales"], tables["block_scales"], scales = _in_two_levels(best_scales)
    # The middle of the range stays where it was, although the scale has been rounded.
    tables["offsets"], tables["block_offsets"], offsets = _in_two_levels(
        best_offsets + (best_scales - scales) * top / 2
    )
    codes = (groups - offsets[..., None]).div_(scales[..., None].clamp(min=SMALLEST_PEAK)).round_().clamp_(0, top)
    return QuantizedMatrix(codes.to(torch.uint8).flatten(1)[:, :num_inputs], bits, tables)


def _search(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each trial rounds the weights and fits a line to its codes. The line with the least squared error is kept."""
    means = groups.mean(-1)
    centered = groups - means[..., None]
    lowest = centered.amin(-1, keepdim=True)
    highest = centered.amax(-1, keepdim=True)
    places = (centered - (lowest + highest) / 2).div_((highest - lowest).clamp(min=SMALLEST_PEAK))
    trials = []
    for extra in _EXTRA_STEPS:
        codes = (places * (top + extra)).add_(top / 2).round_().clamp_(0, top)
        mean_codes = codes.mean(-1)
        covariances = torch.linalg.vecdot(codes, centered)
        variances = torch.linalg.vecdot(codes, codes) - _GROUP * mean_codes**2
        scales = covariances / variances.clamp(min=0.5)
        trials.append(torch.stack([scales * covariances, scales, means - scales * mean_codes]))
    best = trials[0]
    for trial in trials[1:]:
        best = torch.where(trial[0] > best[0], trial, best)
    return best[1], best[2]


def _in_two_levels(values: Tensor) -> tuple[Table, Table, Tensor]:
    """Returns the table of groups, the table of blocks, and the values that they stand for."""
    per_block = _BLOCK // _GROUP
    count = values.shape[1]
    blocks = torch.nn.functional.pad(values, (0, -count % per_block)).unflatten(1, (-1, per_block))
    # bfloat16 has float32's range, and rounding it up keeps every quotient inside int8.
    factors = (blocks.abs().amax(-1) * (1.01 / 127)).clamp(min=SMALLEST_PEAK).bfloat16()
    spread = factors.float().repeat_interleave(per_block, dim=1)[:, :count]
    codes = (values / spread).round_()
    return Table(codes.to(torch.int8), _GROUP), Table(factors, _BLOCK), codes * spread
