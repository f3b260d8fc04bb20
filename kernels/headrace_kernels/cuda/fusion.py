"""Lets a norm or an activation round its result for the FP8 product that follows, which saves a pass over memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace_kernels import ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.fp8 import Rounded
from headrace_kernels.cuda.launch import Action, Workspace
from headrace_kernels.cuda.linear import plan_product
from headrace_kernels.cuda.rowwise import plan_activation, plan_norm
from headrace_kernels.quantization import FP8

_MAX_WIDTH = 16384  # A wider row would not fit in the registers of one program.


@dataclass(frozen=True)
class FusedLinear:
    """Gives exactly what its two calls would give one after the other."""

    producer: ops.Norm | ops.Activation
    linear: ops.Linear
    has_other_readers: bool
    """Whether another call, such as an adapter's, reads the producer's result unrounded."""

    @property
    def rows(self) -> ops.Rows:
        return self.linear.rows


def fuse(calls: Sequence[ops.Op]) -> list[ops.Op | FusedLinear]:
    inputs = (getattr(call, "x", None) for call in calls if not _is_fp8(call))
    read_unrounded = {x.data_ptr() for x in inputs if x is not None}
    fused: list[ops.Op | FusedLinear] = []
    for call in calls:
        producer = fused[-1] if fused else None
        if isinstance(producer, ops.Norm | ops.Activation) and isinstance(call, ops.Linear) and _feeds(producer, call):
            fused[-1] = FusedLinear(producer, call, producer.out.data_ptr() in read_unrounded)
        else:
            fused.append(call)
    return fused


def _is_fp8(call: ops.Op) -> bool:
    return isinstance(call, ops.Linear) and call.weight.data.dtype == FP8


def _feeds(producer: ops.Norm | ops.Activation, linear: ops.Linear) -> bool:
    is_input = linear.x is producer.out and linear.rows is producer.rows
    return is_input and _is_fp8(linear) and linear.weight.inputs <= _MAX_WIDTH


def plan_fused_linear(op: FusedLinear, shape: StepShape, workspace: Workspace) -> list[Action]:
    rounded = Rounded.scratch_for(op.linear.x, workspace)
    if isinstance(op.producer, ops.Norm):
        launches = plan_norm(op.producer, shape, workspace, rounded)
    else:
        launches = plan_activation(op.producer, shape, workspace, rounded, keeps_out=op.has_other_readers)
    return [*launches, *plan_product(op.linear, shape[op.rows], workspace, rounded)]
