"""Compares a backend with the reference, kernel by kernel, on random data of a model's own sizes."""

from collections.abc import Collection

import numpy as np
import torch

from headrace_kernels import ops
from headrace_kernels.checks import CHECKS
from headrace_kernels.checks.layers import unpack_records
from headrace_kernels.interface import Kernels
from headrace_kernels.reference.backend import ReferenceKernels
from headrace_kernels.trial import FIRST_STEP, LIMITS, Check, Sizes, Trial

# The largest error allowed, as a share of a result's largest value.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A value may round to its next code. With quantized weights, only the CPU backend rounds the inputs too.
_SCHEME_TOLERANCES = {"int8": 1e-2, "fp8": 4e-2, "codes": 3e-2}
# Where a value lies on a tie, its last bit decides its FP8 code. The largest codes are a fourteenth of the peak apart.
_ONE_FP8_CODE = 1 / 14
_MAX_FLIPPED_SHARE = 1e-3

# These are the tokens of each row in each step: a prefill, a mix that resumes inside a block, and decodes of two sizes.
_STEPS = [FIRST_STEP, [75, 1, 2, 1, 1, 1], [1, 1, 1, 1, 1, 1], [1]]
_TREE_MASK = {33: 0b110, 64: 2**31 - 1, 65: 0b1, 69: 0b10101}


def results_of(trial: Trial, calls: list[ops.Op]) -> list[torch.Tensor]:
    program = trial.kernels.build(calls, trial.batch)
    last = calls[-1]
    results = []
    starts = np.zeros(LIMITS.rows, np.int32)
    # These calls need all of an input, or all of an image, in one step.
    sees_ahead = isinstance(last, ops.Attention) and (last.looks_ahead or (last.whole and last.window is not None))
    for step in _STEPS[: 1 if isinstance(last, ops.Pool) or sees_ahead else None]:
        trial.fill_buffers()
        rows = np.arange(len(step), dtype=np.int32)
        counts = np.array(step, np.int32)
        tree_mask = _TREE_MASK if trial.batch.limits.trees and step[0] > max(_TREE_MASK) else None
        shape = trial.batch.describe_step(
            rows,
            starts[rows],
            counts,
            counts != 2,
            np.ones_like(counts),
            tree_mask,
            draft_lengths={0: min(step[0] - 1, 2)},
        )
        program.run(shape)
        starts[rows] += counts
        if isinstance(last, ops.Sample):
            results += [trial.batch.sampled[: shape.outputs].cpu().clone(), trial.batch.tokens.cpu().clone()]
        elif isinstance(last, ops.Mask):
            results.append(last.logits.isinf().int().cpu())
        elif isinstance(last, ops.SavedHead):
            logits = last.out[: shape.outputs].cpu()
            results += [logits.isinf().int(), logits.nan_to_num(torch.nan, neginf=0.0)]
        elif isinstance(last, ops.Score):
            results += unpack_records(last.records.cpu(), shape.outputs)
        elif not isinstance(last, ops.RopeWrite | ops.Store | ops.Route | ops.Exchange):
            results.append(last.out[: shape[getattr(last, "rows", ops.Rows.TOKENS)]].float().cpu().clone())
    return results + [call.load.cpu() for call in calls if isinstance(call, ops.Route)]


def checks_for(schemes: Collection[str]) -> list[str]:
    """Lists all checks but those of the schemes that are not named: `int8`, `fp8`, and `codes` for other formats."""
    return [check for check in CHECKS if (last := check.split()[-1]) in schemes or last not in _SCHEME_TOLERANCES]


def mismatch(kernels: Kernels, sizes: Sizes, check: str, trees: bool = False, calls: Check | None = None) -> str | None:
    """Says how the backend differs from the reference, or returns None if they agree.

    The check is one of `CHECKS`, unless its `calls` are given.
    """
    trials = [
        Trial(backend, sizes, trees) for backend in (kernels, ReferenceKernels(torch.device("cpu"), kernels.dtype))
    ]
    tolerance = max(_TOLERANCES[kernels.dtype], _SCHEME_TOLERANCES.get(check.split()[-1], 0))
    if check.endswith("codes") and kernels.dtype == torch.float32:
        tolerance = _TOLERANCES[torch.float32]
    for got, wanted in zip(*(results_of(trial, (calls or CHECKS[check])(trial)) for trial in trials), strict=True):
        peak = wanted.abs().max() if wanted.is_floating_point() else 0
        errors = (got - wanted).abs()
        allowed = tolerance * peak
        if check.endswith("fp8") and (errors > allowed).sum() <= _MAX_FLIPPED_SHARE * errors.numel():
            allowed += _ONE_FP8_CODE * peak
        if not errors.max() <= allowed:
            return f"{check} is off by {errors.max():.3g}, where {allowed:.3g} is allowed"
    return None


def mismatches(
    kernels: Kernels, sizes: Sizes, trees: bool = False, schemes: Collection[str] = (), unused: Collection[str] = ()
) -> list[str]:
    """Leaves out the checks with one of the `unused` words in their name, since each costs a compilation."""
    unknown = set(unused).difference(word for check in CHECKS for word in check.split())
    if unknown:
        raise ValueError(f"no check has the word {min(unknown)!r} in its name")
    checks = (check for check in checks_for(schemes) if set(check.split()).isdisjoint(unused))
    return [found for check in checks if (found := mismatch(kernels, sizes, check, trees))]
