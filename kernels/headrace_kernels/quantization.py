"""8-bit weights, as every form makes them at load."""

import torch

from headrace_kernels import SMALLEST_PEAK

FP8 = torch.float8_e4m3fn
FP8_PEAK = 448.0

_VALUES_AT_ONCE = 2**22  # bounds the float32 copies of a large matrix


def quantize(matrix: torch.Tensor, scheme: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives codes, and float32 [2, outputs]: a value is its code times its output's step, plus its output's offset."""
    convert = {"int8": _to_int8, "fp8": to_fp8}[scheme]
    parts = [convert(part.float()) for part in matrix.split(max(_VALUES_AT_ONCE // matrix.shape[1], 1))]
    codes, steps, offsets = (torch.cat(column) for column in zip(*parts, strict=True))
    return codes, torch.cat([steps, offsets], dim=1).T.contiguous()


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    lowest, highest = rows.aminmax(dim=1, keepdim=True)
    steps = _divide_exactly((highest - lowest).clamp(min=SMALLEST_PEAK), 255)
    return ((rows - lowest) / steps).round().sub(128).to(torch.int8), steps, lowest + 128 * steps


def to_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    steps = _divide_exactly(rows.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK), FP8_PEAK)
    return (rows / steps).to(FP8), steps, torch.zeros_like(steps)


def _divide_exactly(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, torch multiplies by the reciprocal of a scalar divisor, which would give other codes than a CPU."""
    return values / torch.full_like(values, divisor)
