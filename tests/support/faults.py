"""Faults for an engine's steps. A prompt that starts with one of these pairs of ids brings its fault along.

A served engine gets them by `FLAGS`, which make it import this module.
"""

import threading
from pathlib import Path

import torch

from headrace.core.runner import Runner

RAISES, NEEDS_MEMORY, BREAKS_THE_DEVICE, STALLS = ([token_id] * 2 for token_id in range(100, 104))
FLAGS = ("--logits-processors=faults=support.faults:install",)
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}
_launch = Runner.launch


def faulty_launch(runner, step):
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
    outcome = _launch(runner, step)
    if RAISES in present:
        raise ArithmeticError("a fault in the step")
    return outcome


def __getattr__(name):
    if name != "install":
        raise AttributeError(name)
    Runner.launch = faulty_launch
    return print
