"""Faults for an engine's steps. A prompt that starts with one of these pairs of ids brings its fault along.

A served engine gets them by `FLAGS` and `SUPPORT_ON_PATH`, which make it import this module.
"""

import os
import threading
from pathlib import Path

import torch

from headrace.runner.model_runner import ModelRunner
from headrace.scheduling.scheduler import Scheduler

RAISES, NEEDS_MEMORY, BREAKS_THE_DEVICE, STALLS = ([token_id] * 2 for token_id in range(100, 104))
FLAGS = ("--logits-processors=faults=support.faults:install",)
TIMING_OUT = "timing-out"
"""While a file of this name is in the engine's TMPDIR, a flush of the cache raises `TimeoutError`."""
_execute_model = ModelRunner.execute_model
_flush = Scheduler.flush


def faulty_execute_model(runner, step):
    starts = vars(runner).setdefault("starts", {})
    starts |= {row: token_ids[:2] for row, position, token_ids in step.token_writes if position == 0}
    present = [starts.get(row) for row in step.rows]
    if BREAKS_THE_DEVICE in present or "broken" in starts:
        starts["broken"] = True
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if STALLS in present:
        threading.Event().wait()
    if NEEDS_MEMORY in present and len(present) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    _execute_model(runner, step)
    if RAISES in present:
        raise ArithmeticError("a fault in the step")


def flush_that_times_out(scheduler):
    if Path(os.environ["TMPDIR"], TIMING_OUT).exists():
        raise TimeoutError("the store did not answer")
    return _flush(scheduler)


def __getattr__(name):
    if name != "install":
        raise AttributeError(name)
    ModelRunner.execute_model = faulty_execute_model
    Scheduler.flush = flush_that_times_out
    return print
