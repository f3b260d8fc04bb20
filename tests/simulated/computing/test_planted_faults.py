"""The simulated GPUs find a fault of each kind that is planted in the engine."""

import contextlib

import pytest
import torch

from headrace import HeadraceError
from headrace.runner.block_copier import BlockCopier
from headrace.runner.model_runner import ModelRunner
from headrace_kernels.batch import Batch
from headrace_kernels.cuda import graphs
from support.checkpoints import write_tiny
from support.gpu_features import FEATURES, ONE_LAYER
from support.library import open_executor, run_together

pytestmark = pytest.mark.usefixtures("untuned")
SMALL = {"max_batch_size": 1, "max_num_tokens": 8}


def serve(folder, feature="the host tier", device="cuda:0"):
    options = FEATURES[feature].prepare(folder)
    with open_executor(folder, device=device, **SMALL | options) as executor:
        return [run_together(executor, requests) for requests in FEATURES[feature].rounds]


def test_a_tensor_on_the_wrong_gpu(tmp_path, monkeypatch, monitor):
    upload = Batch.upload
    monkeypatch.setattr(Batch, "upload", lambda *arguments: upload(*arguments).to("cuda:0", non_blocking=True))
    with contextlib.suppress(AssertionError, HeadraceError):
        serve(tmp_path, device="cuda:1")
    assert any("the tensors of index_select are on different devices" in fault for fault in monitor.take_faults())


def test_a_capture_on_the_wrong_gpu(tmp_path, monkeypatch, monitor):
    monkeypatch.setattr(graphs, "_capture_stream", lambda device: torch.cuda.Stream(0))
    with contextlib.suppress(AssertionError, HeadraceError):
        serve(tmp_path, "prompt lookup", device="cuda:1")
    faults = monitor.take_faults()
    assert any("work on GPU 1 escapes a capture on GPU 0" in fault for fault in faults)
    assert any("is launched on GPU 0 with a tensor of another device" in fault for fault in faults)


def test_a_stream_that_does_not_wait_for_another(tmp_path, monkeypatch, monitor):
    monkeypatch.setattr(BlockCopier, "_wait_for_copy_stream", lambda copier: None)
    serve(tmp_path)
    assert any("index_copy_ is unordered with a copy on another stream" in fault for fault in monitor.take_faults())


def test_a_wait_in_the_step_loop(tmp_path, monkeypatch, monitor):
    monkeypatch.setattr(Batch, "read_sampled", lambda batch, count: batch.sampled[:count].cpu().numpy())
    serve(tmp_path, "prompt lookup")
    (fault,) = monitor.take_faults()
    assert fault.startswith("the step loop waits for a blocking copy (at model_runner.py")


def test_results_that_are_read_before_their_event_are_poison(tmp_path, monkeypatch):
    sample_tokens = ModelRunner.sample_tokens

    def without_waiting(runner, *sampling):
        wait = sample_tokens(runner, *sampling)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda.Event, "synchronize", lambda event: None)
            output = wait()
        return lambda: output

    monkeypatch.setattr(ModelRunner, "sample_tokens", without_waiting)
    write_tiny(tmp_path, **ONE_LAYER)
    with open_executor(tmp_path, **SMALL) as executor, pytest.raises(HeadraceError, match="the model gave NaN"):
        executor.generate([5], max_tokens=1)
