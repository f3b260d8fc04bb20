"""Short ways to drive an `Executor`."""

import pytest

from headrace import Executor, ExecutorConfig, Request, SamplingConfig
from headrace_kernels import BACKENDS

FORMS_SLOW_ON_CUDA = [pytest.param(form, marks=[pytest.mark.slow] * (form == "cuda")) for form in BACKENDS]
FORMS_SWEPT_ON_CUDA = [pytest.param(form, marks=[pytest.mark.sweep] * (form == "cuda")) for form in BACKENDS]
"""This is for features whose CUDA path `make test-gpu` checks already."""


def open_executor(model, **options):
    """By default, drafts would depend on measured times. So there are none, or all of the method that a test names."""
    steady = {"adaptive_drafts": False} if "speculation" in options else {"speculation": "none"}
    return Executor(model, ExecutorConfig(**steady | options))


def request(prompt, streaming=False, client_id=None, **options):
    return Request(prompt, SamplingConfig(**options), streaming, client_id)


def run_together(executor, requests):
    responses = executor.await_responses(executor.enqueue_requests(requests), timeout=300)
    errors = [response.error for (response,) in responses]
    assert errors == [None] * len(requests), errors
    return [response.result for (response,) in responses]


def preemptions(executor):
    return sum(step.inflight_batching_stats.num_paused_requests for step in executor.get_latest_iteration_stats())
