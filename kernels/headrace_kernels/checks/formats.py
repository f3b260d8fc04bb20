"""The checks of the kernels that read a `QuantizedMatrix`."""

import dataclasses
import functools

import torch

from headrace_kernels import ops
from headrace_kernels.checks.layers import embed_calls, experts_calls, linear_calls
from headrace_kernels.formats import Format
from headrace_kernels.formats.matrix import WHOLE_ROW, TableFormat
from headrace_kernels.trial import Check, StoredAs, Trial


def _tables(**dtypes_and_spans: tuple[torch.dtype, int]) -> tuple[TableFormat, ...]:
    return tuple(TableFormat(name, *dtype_and_span) for name, dtype_and_span in dtypes_and_spans.items())


def _two_levels(dtype: torch.dtype, group: int) -> tuple[TableFormat, ...]:
    fine = torch.int8, group
    coarse = dtype, 256
    return _tables(scales=fine, block_scales=coarse, offsets=fine, block_offsets=coarse)


_WITH_ZERO_POINTS = _tables(scales=(torch.float16, 64), zero_points=(torch.int8, 64))
SAMPLE_FORMATS = {
    "int4": StoredAs(Format("int", 4, 0, _two_levels(torch.bfloat16, 32))),
    "GPTQ": StoredAs(Format("int", 4, 8, _WITH_ZERO_POINTS), is_reordered=True),
    "8-bit GPTQ": StoredAs(Format("int", 8, 128, _WITH_ZERO_POINTS)),
    "7 bits by 16": StoredAs(Format("int", 7, 0, _two_levels(torch.float16, 16))),
    "NVFP4": StoredAs(
        Format("fp4", 4, 0, _tables(scales=(torch.float16, 16), block_scales=(torch.float32, WHOLE_ROW)))
    ),
    "FP8 blocks": StoredAs(Format("fp8", 8, 0, _tables(scales=(torch.float32, 128)))),
}
"""Between them, these have every plane, table and kind of code."""


def _embed_and_multiply(trial: Trial, stored_as: StoredAs) -> list[ops.Op]:
    (linear,) = linear_calls(trial, bias=True, accumulate=True, scheme=stored_as)
    (embed,) = embed_calls(trial, positions=False, scheme=stored_as._replace(is_reordered=False))
    assert isinstance(linear, ops.Linear)
    assert isinstance(embed, ops.Embed)
    return [embed, dataclasses.replace(linear, x=embed.out)]


def checks_of(name: str, stored_as: StoredAs) -> dict[str, Check]:
    return {
        f"embedding and linear in {name} codes": functools.partial(_embed_and_multiply, stored_as=stored_as),
        f"experts in {name} codes": functools.partial(experts_calls, normalize=True, scheme=stored_as),
    }


CHECKS = {name: check for sample in SAMPLE_FORMATS.items() for name, check in checks_of(*sample).items()}
