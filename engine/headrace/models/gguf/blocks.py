"""Decodes GGUF's blocks into codes and tables, without changing a weight.

Each function takes uint8 blocks of the shape [outputs, blocks, bytes], and splits them into the fields of ggml's type.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace_kernels.formats import QuantizedMatrix, Table
from headrace_kernels.formats.rows import unpack_fields

_BLOCK = 32
_SUPER_BLOCK = 256


def _fields(packed: Tensor, width: int, run: int) -> Tensor:
    """Each run of bytes holds its first values in its lowest bits, the next ones above those, and so on."""
    return unpack_fields(packed.unflatten(-1, (-1, run)), width, dim=-2).flatten(1)


def _halves(pairs: Tensor, span: int, sign: int = 1) -> Table:
    return Table(pairs.flatten().view(torch.float16).view(len(pairs), -1) * sign, span)


def _signed(values: Tensor, span: int) -> Table:
    return Table(values.flatten(1).view(torch.int8), span)


def _simple(bits: int, has_offsets: bool) -> Callable[[Tensor], QuantizedMatrix]:
    def decode(blocks: Tensor) -> QuantizedMatrix:
        scales, offsets, fifth_bits, low = blocks.split([2, 2 * has_offsets, 4 * (bits - 4), 16], dim=2)
        codes = _fields(low, 4, 16)
        if bits == 5:
            codes |= _fields(fifth_bits, 1, 1) << 4
        tables = {"scales": _halves(scales, _BLOCK)}
        if has_offsets:
            return QuantizedMatrix(codes, bits, tables | {"offsets": _halves(offsets, _BLOCK)})
        return QuantizedMatrix(codes, bits, tables, 2 ** (bits - 1))

    return decode


def _q8_0(blocks: Tensor) -> QuantizedMatrix:
    scales, codes = blocks.split([2, 32], dim=2)
    return QuantizedMatrix(codes.flatten(1) ^ 128, 8, {"scales": _halves(scales, _BLOCK)}, 128)


def _mxfp4(blocks: Tensor) -> QuantizedMatrix:
    exponents, codes = blocks.split([1, 16], dim=2)
    scales = Table(exponents.flatten(1).view(torch.float8_e8m0fnu).bfloat16(), _BLOCK)
    return QuantizedMatrix(_fields(codes, 4, 16), 4, {"scales": scales}, kind="fp4")


def _with_minimums(scales: Tensor, minimums: Tensor, span: int, factors: Tensor) -> dict[str, Table]:
    return {
        "scales": _signed(scales, span),
        "block_scales": _halves(factors[..., :2], _SUPER_BLOCK),
        "offsets": _signed(minimums, span),
        "block_offsets": _halves(factors[..., 2:], _SUPER_BLOCK, sign=-1),
    }


def _q2_k(blocks: Tensor) -> QuantizedMatrix:
    groups, codes, factors = blocks.split([16, 64, 4], dim=2)
    return QuantizedMatrix(_fields(codes, 2, 32), 2, _with_minimums(groups & 15, groups >> 4, 16, factors))


def _q3_k(blocks: Tensor) -> QuantizedMatrix:
    high, low, low_scales, high_scales, factors = blocks.split([32, 64, 8, 4, 2], dim=2)
    scales = (_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4) - 32
    tables = {"scales": _signed(scales, 16), "block_scales": _halves(factors, _SUPER_BLOCK)}
    return QuantizedMatrix(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 3, tables, 4)


def _q4_k_or_q5_k(bits: int) -> Callable[[Tensor], QuantizedMatrix]:
    def decode(blocks: Tensor) -> QuantizedMatrix:
        factors, scales, minimums, shared, fifth_bits, low = blocks.split([4, 4, 4, 4, 32 * (bits - 4), 128], dim=2)
        codes = _fields(low, 4, 32)
        if bits == 5:
            codes |= _fields(fifth_bits, 1, 32) << 4
        # The first four groups' values take six bits of a byte each, whose top bits complete those of the last four.
        all_scales = torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], dim=2)
        all_minimums = torch.cat([minimums & 63, shared >> 4 | minimums >> 6 << 4], dim=2)
        return QuantizedMatrix(codes, bits, _with_minimums(all_scales, all_minimums, _BLOCK, factors))

    return decode


def _q6_k(blocks: Tensor) -> QuantizedMatrix:
    low, high, scales, factors = blocks.split([128, 64, 16, 2], dim=2)
    tables = {"scales": _signed(scales, 16), "block_scales": _halves(factors, _SUPER_BLOCK)}
    return QuantizedMatrix(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 6, tables, 32)


DECODERS: dict[str, Callable[[Tensor], QuantizedMatrix]] = {
    "Q4_0": _simple(4, has_offsets=False),
    "Q4_1": _simple(4, has_offsets=True),
    "Q5_0": _simple(5, has_offsets=False),
    "Q5_1": _simple(5, has_offsets=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k_or_q5_k(4),
    "Q5_K": _q4_k_or_q5_k(5),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
