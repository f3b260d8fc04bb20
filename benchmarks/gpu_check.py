"""Every check and timing that needs a real GPU, offline, from a bare checkout. It writes a report in Markdown.

Each stage is a process of its own, so a fault in one leaves the others' results. Checks spend their time compiling, so
they run side by side, together with stages that compile what the timings will need. The timings then have the GPU to
themselves. No stage has a deadline that a slow compiler could miss, and the report is saved after each.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gpu.report import Report

_ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(_ROOT / "engine"), str(_ROOT / "kernels")]


class Stage(NamedTuple):
    kind: str
    model: str
    dtype: str = "bfloat16"


_CHECKS = ("kernels", "tree-kernels", "deterministic-kernels", "engine", "model-kernels", "model")
_ENGINE_TIMINGS = ("headrace", "fp8", "int4", "deterministic")
_TIMINGS = (*_ENGINE_TIMINGS, "drafts", "transformers")
_COMPILE = "compile-"
_STAGES = [
    Stage("kernels", "Llama-3.1-8B"),
    Stage("kernels", "Qwen3-0.6B"),
    Stage("kernels", "Gemma-2-9B"),
    Stage("kernels", "SmolLM2-135M", "float16"),
    Stage("tree-kernels", "Qwen2.5-7B"),
    Stage("deterministic-kernels", "SmolLM2-135M", "float32"),
    Stage("deterministic-kernels", "Qwen3-0.6B"),
    Stage("engine", "Qwen3-0.6B", "float32"),
    Stage("engine", "Qwen3-0.6B"),
    Stage("headrace", "Llama-3.1-8B"),
    Stage("fp8", "Llama-3.1-8B"),
    Stage("int4", "Llama-3.1-8B"),
    Stage("headrace", "Qwen3-0.6B"),
    Stage("transformers", "Llama-3.1-8B"),
    Stage("transformers", "Qwen3-0.6B"),
]
_MODEL_KERNEL_STAGES = [Stage("model-kernels", "SmolLM2-135M", dtype) for dtype in ("bfloat16", "float32")]
_DRY_STAGES = [Stage(kind, "tiny") for kind in ("kernels", "engine", "headrace", "transformers")]
_HANG_SECONDS = 1800
"""A stage that lasts this long is taken to hang. Its compilations take a few minutes at most."""
_THREADS_PER_CHECK = 2


def run_stage(stage: Stage, figures: str, profiles: bool = False) -> None:
    import torch

    from gpu import correctness, models, speed

    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; --dry-run needs none")
    device = torch.device("cuda", 0)
    checks: dict[str, Callable[[torch.device, str, str], None]] = {
        "kernels": correctness.check_kernels,
        "tree-kernels": functools.partial(correctness.check_kernels, trees=True),
        "deterministic-kernels": functools.partial(correctness.check_kernels, deterministic=True, trees=True),
        "engine": correctness.check_engine,
        "model-kernels": models.check_model_kernels,
        "model": models.check_model,
    }
    if stage.kind not in _TIMINGS:
        torch.set_num_threads(_THREADS_PER_CHECK)
    if check := checks.get(stage.kind):
        return check(device, stage.model, stage.dtype)
    dtype = getattr(torch, stage.dtype)
    if stage.kind.startswith(_COMPILE):
        return speed.compile_headrace(device, stage.model, dtype, stage.kind.removeprefix(_COMPILE))
    own_timings = {"transformers": speed.time_transformers, "drafts": speed.time_drafts}
    timing = own_timings.get(stage.kind) or functools.partial(
        speed.time_headrace, variant=stage.kind, profiles=profiles
    )
    with open(figures, "a", buffering=1) as file:
        for figure in timing(device, stage.model, dtype):
            print(json.dumps(figure), file=file)


def run_simulated_stage(stage: Stage, figures: str) -> None:
    import simulated_gpu
    from simulated_gpu.shortcuts import skip_kernel_checks, skip_tuning

    simulated_gpu.install()
    # A stage of its own checks the kernels, and one tuning is enough.
    with skip_kernel_checks(), contextlib.nullcontext() if stage.kind == "headrace" else skip_tuning():
        run_stage(stage, figures)
    if faults := simulated_gpu.monitor.take_faults():
        raise SystemExit("\n".join(faults))


class Runner:
    def __init__(self, dry_run: bool, profiles: bool, scratch: Path, report_path: Path) -> None:
        self.report = Report()
        self._dry_run = dry_run
        self._profiles = profiles
        self._scratch = scratch
        self._figures = scratch / "figures"
        self._figures.touch()
        self._report_path = report_path
        self._lock = threading.Lock()

    def run(self, stage: Stage) -> None:
        """Runs a stage in a new process. Once that has ended, prints its output and saves the report."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(self._dry_run))}
        if self._dry_run or stage.kind not in _TIMINGS:
            # Tiles that were timed beside other stages must not be remembered as the fastest.
            environment["XDG_CACHE_HOME"] = str(self._scratch)
        command = [sys.executable, "-u", __file__, "--stage", *stage, str(self._figures)]
        command += ["--dry-run"] if self._dry_run else []
        command += ["--profile"] if self._profiles else []
        began = time.monotonic()
        with tempfile.TemporaryFile("w+") as output:
            try:
                done = subprocess.run(command, env=environment, timeout=_HANG_SECONDS, stdout=output, stderr=output)
                outcome = f"FAILED with status {done.returncode}" if done.returncode else "passed"
            except subprocess.TimeoutExpired:
                outcome = "FAILED to end"
            output.seek(0)
            text = output.read()
        seconds = time.monotonic() - began
        with self._lock:
            print(f"== {stage.kind}: {stage.model}\n{text}== {outcome}, {seconds:.0f} s", flush=True)
            self.report.stages.append((*stage, outcome, seconds))
            self.report.figures = [json.loads(line) for line in self._figures.read_text().splitlines()]
            self._report_path.write_text(self.report.markdown())


def _stages_for(args: argparse.Namespace) -> list[Stage]:
    if args.models:
        from gpu.models import CASES

        # The tests check these kernels in the interpreter, so a dry run leaves them out.
        kernel_stages = [] if args.dry_run else _MODEL_KERNEL_STAGES
        return kernel_stages + [Stage("model", name, "float32") for name in CASES]
    if args.variants:
        return [Stage(kind, "tiny" if args.dry_run else "Llama-3.1-8B") for kind in (*_ENGINE_TIMINGS, "drafts")]
    return _DRY_STAGES if args.dry_run else _STAGES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="Run a tiny model on a simulated GPU.")
    parser.add_argument("--only", nargs="+", choices=_CHECKS + _TIMINGS, help="Run only these kinds of stage.")
    parser.add_argument("--variants", action="store_true", help="Only time the precisions, deterministic and drafts.")
    parser.add_argument("--models", action="store_true", help="Only check adapters, experts and encoders.")
    parser.add_argument("--profile", action="store_true", help="Print where the GPU's time goes in each workload.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="Write the report to this file.")
    parser.add_argument("--stage", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        run = run_simulated_stage if args.dry_run else functools.partial(run_stage, profiles=args.profile)
        run(Stage(*args.stage[:3]), args.stage[3])
        return 0

    stages = [stage for stage in _stages_for(args) if not args.only or stage.kind in args.only]
    timings = [stage for stage in stages if stage.kind in _TIMINGS]
    compilations = [stage._replace(kind=_COMPILE + stage.kind) for stage in timings if stage.kind in _ENGINE_TIMINGS]
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(args.dry_run, args.profile, Path(scratch), args.report)
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 3 // 4, 1)) as pool:
            checks = [stage for stage in stages if stage.kind in _CHECKS]
            list(pool.map(runner.run, compilations[: 1 if args.dry_run else None] + checks))
        for stage in timings:
            runner.run(stage)
    print(f"\n{runner.report.markdown()}")
    return 0 if runner.report.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
