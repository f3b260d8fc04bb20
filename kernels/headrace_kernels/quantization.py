"""Rounds weights to 8 bits as they load, in the same way for every backend."""

import torch

from headrace_kernels import SMALLEST_PEAK

FP8 = torch.float8_e4m3fn
FP8_PEAK = 448.0

# Working on so many values at once bounds the float32 copies of a large matrix.
_VALUES_AT_ONCE = 2**22


def quantize(matrix: torch.Tensor, scheme: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, and float32 [2, outputs] of scales and offsets.

    A value is its code times the scale, plus the offset.
    """
    convert = {"int8": _to_int8, "fp8": to_fp8}[scheme]
    parts = [convert(part.float()) for part in matrix.split(max(_VALUES_AT_ONCE // matrix.shape[1], 1))]
    codes, scales, offsets = (torch.cat(column) for column in zip(*parts, strict=True))
    return codes, torch.cat([scales, offsets], dim=1).T.contiguous()


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    lowest, highest = rows.aminmax(dim=1, keepdim=True)
    scales = _divide_exactly((highest - lowest).clamp(min=SMALLEST_PEAK), 255)
    return ((rows - lowest) / scales).round().sub(128).to(torch.int8), scales, lowest + 128 * scales


def to_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scales = _divide_exactly(rows.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK), FP8_PEAK)
    return (rows / scales).to(FP8), scales, torch.zeros_like(scales)


def _divide_exactly(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, torch multiplies by the reciprocal of a scalar divisor, which would give other codes than a CPU."""
    return values / torch.full_like(values, divisor)
