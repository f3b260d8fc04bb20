"""Gives the tests below this folder simulated GPUs, and fails each test in which those see a fault."""

import importlib
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))
simulated_gpu = importlib.import_module("simulated_gpu")
shortcuts = importlib.import_module("simulated_gpu.shortcuts")
simulated_gpu.install()


@pytest.fixture(autouse=True)
def monitor(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(BENCHMARKS))
    monkeypatch.setattr("headrace.parallel.followers.FOLLOWER_MODULE", "simulated_gpu.follower")
    with shortcuts.skip_kernel_checks():
        yield simulated_gpu.monitor
    assert simulated_gpu.monitor.take_faults() == []


@pytest.fixture
def untuned():
    with shortcuts.skip_tuning():
        yield
