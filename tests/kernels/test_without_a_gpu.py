"""What holds the CUDA path up on machines that have no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KERNELS = ("_embed", "_gather", "_norm", "_product", "_activation", "_rope_write", "_attention", "_sample")
KERNELS += ("_vector_product", "_pool", "_shrink", "_expand", "_route", "_list_pairs", "_grouped_product", "_combine")


def run(script, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "capability", [90, pytest.param(80, marks=pytest.mark.sweep), pytest.param(89, marks=pytest.mark.sweep)]
)
def test_every_kernel_compiles_cleanly(capability):
    report = run("gpu_compile.py", "--models=Llama-3.1-8B", "--dtypes=bfloat16", f"--capabilities={capability}")
    assert all(f"bfloat16 sm_{capability} {kernel} " in report for kernel in KERNELS)
    assert (f"sm_{capability} _round_to_fp8 " in report) == (capability >= 89)


@pytest.mark.slow
def test_the_gpu_check_has_a_dry_run():
    report = run("gpu_check.py", "--dry-run")
    assert report.count("== passed") == 7
    assert "| `dry run` |" in report
    assert "nan" not in report
