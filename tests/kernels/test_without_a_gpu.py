"""What holds the CUDA path up on machines that have no GPU. The tests in `tests/simulated` do the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KERNELS = ("_embed", "_gather", "_norm", "_product", "_activation", "_rope_write", "paged_attention", "_sample")
KERNELS += ("_vector_product", "_pool", "_shrink", "_expand", "_route", "_list_pairs", "_grouped_product", "_combine")
KERNELS += ("_mask", "_score")


def run(script, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, *(pytest.param(one, marks=pytest.mark.sweep) for one in (89, 100))])
@pytest.mark.parametrize("flags", [["--usual"], pytest.param([], marks=pytest.mark.sweep)], ids=["usual", "all"])
def test_every_kernel_compiles_without_spills(flags, capability):
    """The script fails on any fault that it finds."""
    report = run("gpu_compile.py", "--models=Llama-3.1-8B", "--dtypes=bfloat16", f"--capabilities={capability}", *flags)
    assert all(f"bfloat16 sm_{capability} {kernel} " in report for kernel in KERNELS)
    assert (f"sm_{capability} _round_to_fp8 " in report) == (capability >= 89)
    if capability == 90:
        attentions = [line for line in report.splitlines() if "paged_attention" in line]
        assert all("overlaps its loads" in line for line in attentions if "candidate" not in line)
        # One candidate has a shallow pipeline, which shows that the script can tell the two apart.
        assert flags or not all("overlaps its loads" in line for line in attentions)


@pytest.mark.slow
def test_the_gpu_check_runs_through_on_a_simulated_gpu(tmp_path):
    output = run("gpu_check.py", "--dry-run", f"--report={tmp_path / 'report.md'}")
    report = (tmp_path / "report.md").read_text()
    assert output.count("== passed") == report.count("| passed |") == 5
    assert "The GPU is one Simulated GPU" in report
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| `dry run` |")]
    assert [row[1] for row in rows] == ["bfloat16"]
    assert all(float(row[4]) >= 0 for row in rows)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("mode", "rows"),
    [
        ("--models", ["| BERT | float32 | passed |"]),
        ("--variants", ["| FP8 weights and KV |", "| 4-bit weights |", "with an EAGLE-3 head"]),
    ],
)
def test_its_other_modes_run_through_too(tmp_path, mode, rows):
    output = run("gpu_check.py", "--dry-run", mode, f"--report={tmp_path / 'report.md'}")
    assert all(row in output for row in rows)
