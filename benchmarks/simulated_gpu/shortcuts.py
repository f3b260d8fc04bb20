"""Leaves out the parts of a start that take minutes in the interpreter, or that a stub cannot pass."""

from contextlib import AbstractContextManager
from unittest import mock


def _do_nothing(*_: object) -> None:
    """Unlike a mock, this does not keep its arguments, and their tensors, alive."""


def skip_kernel_checks() -> AbstractContextManager[object]:
    return mock.patch("headrace.startup.device.check_kernels", _do_nothing)


def skip_tuning() -> AbstractContextManager[object]:
    return mock.patch("headrace_kernels.cuda.tuning.tune", _do_nothing)
