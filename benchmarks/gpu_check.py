"""Every check and timing that needs a real GPU, in under nine minutes, offline, from a bare checkout.

Each stage is a process of its own, so a fault in one leaves the others' results. Checks spend their time compiling,
so they run side by side. Timings then have the GPU to themselves. All stages share one deadline.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(_ROOT / "engine"), str(_ROOT / "kernels")]


class Stage(NamedTuple):
    kind: str
    model: str
    dtypes: str = "bfloat16"


_CHECKS = ("kernels", "tree-kernels", "deterministic-kernels", "engine", "models")
_TIMINGS = ("headrace", "transformers", "fp8", "deterministic")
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
    Stage("headrace", "Qwen3-0.6B"),
    Stage("transformers", "Llama-3.1-8B"),
    Stage("transformers", "Qwen3-0.6B"),
]
# These two modes would not fit into the same nine minutes.
_VARIANT_STAGES = [Stage(kind, "Llama-3.1-8B") for kind in ("fp8", "headrace", "deterministic")]
_MODEL_STAGES = [Stage("models", "SmolLM2-135M"), Stage("models", "SmolLM2-135M", "float32")]
_DRY_STAGES = [Stage(kind, "tiny", "float32") for kind in ("deterministic-kernels", "engine", "models", *_TIMINGS)]
_SECONDS = 530
_DRY_SECONDS = 1800
_THREADS_PER_CHECK = 2
_COLUMNS = ("headrace", "transformers", "ceiling")


def run_stage(device_name: str, figures: str, kind: str, model: str, dtypes: str) -> None:
    import torch

    from gpu import correctness, models, speed

    if device_name != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; --dry-run needs none")
    device = torch.device(device_name)
    if device.type == "cpu":
        from headrace_kernels.cuda.interpreter import prepare_interpreter

        prepare_interpreter()
    print(f"torch {torch.__version__} on {'the CPU' if device.type == 'cpu' else torch.cuda.get_device_name(device)}")
    checks: dict[str, Callable[[torch.device, str, list[str]], None]] = {
        "kernels": correctness.check_kernels,
        "tree-kernels": functools.partial(correctness.check_kernels, trees=True),
        "deterministic-kernels": functools.partial(correctness.check_kernels, deterministic=True, trees=True),
        "engine": correctness.check_engine,
        "models": models.check_models,
    }
    if check := checks.get(kind):
        torch.set_num_threads(_THREADS_PER_CHECK)
        return check(device, model, dtypes.split(","))
    timing = speed.time_transformers if kind == "transformers" else functools.partial(speed.time_headrace, variant=kind)
    with open(figures, "a", buffering=1) as file:
        for figure in timing(device, model, getattr(torch, dtypes)):
            print(json.dumps(figure), file=file)


def passes(stage: Stage, dry_run: bool, figures: str, deadline: float) -> bool:
    """Runs a stage in a new process, and prints its output once it has ended."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(dry_run))}
    command = [sys.executable, "-u", __file__, "--stage", "cpu" if dry_run else "cuda:0", figures, *stage]
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        try:
            done = subprocess.run(command, env=environment, timeout=deadline - began, stdout=output, stderr=output)
            outcome = f"FAILED with status {done.returncode}" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED to end in time"
        output.seek(0)
        title = f"== {stage.kind}: {stage.model}"
        print(f"{title}\n{output.read()}== {outcome}, {time.monotonic() - began:.0f} s", flush=True)
    return outcome == "passed"


def print_table(lines: list[str]) -> None:
    speeds: dict[str, dict[str, float]] = defaultdict(dict)
    for workload, contender, speed in map(json.loads, lines):
        speeds[workload][contender] = speed
    print("\n| Workload | Headrace | transformers | Ceiling | Ratio to transformers | Share of ceiling |")
    print("|---" * 6 + "|")
    for workload, row in speeds.items():
        ours, peer, ceiling = (row.get(name, float("nan")) for name in _COLUMNS)
        print(
            f"| `{workload}` | {ours:,.0f} | {peer:,.0f} | {ceiling:,.0f} | {ours / peer:.2f} | {ours / ceiling:.0%} |"
        )
    for workload, row in speeds.items():
        for variant in sorted(row.keys() - _COLUMNS):
            ratio = row[variant] / row.get("headrace", float("nan"))
            print(f"`{workload}` with {variant}: {row[variant]:,.0f}, {ratio:.2f} times the plain speed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="A tiny model under the interpreter, without a GPU")
    parser.add_argument("--only", nargs="+", choices=_CHECKS + _TIMINGS, help="Stages to run")
    parser.add_argument("--variants", action="store_true", help="Time FP8 and deterministic beside plain, instead")
    parser.add_argument("--models", action="store_true", help="Check adapters, experts and encoders, instead")
    parser.add_argument("--stage", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        run_stage(*args.stage)
        return 0

    stages = _VARIANT_STAGES if args.variants else _MODEL_STAGES if args.models else _STAGES
    stages = _DRY_STAGES if args.dry_run else stages
    stages = [stage for stage in stages if not args.only or stage.kind in args.only]
    deadline = time.monotonic() + (_DRY_SECONDS if args.dry_run else _SECONDS)
    with tempfile.NamedTemporaryFile("r") as figures:
        run = functools.partial(passes, dry_run=args.dry_run, figures=figures.name, deadline=deadline)
        with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) * 3 // 4, 1)) as pool:
            results = list(pool.map(run, [stage for stage in stages if stage.kind in _CHECKS]))
        results += [run(stage) for stage in stages if stage.kind in _TIMINGS]
        print_table(figures.readlines())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
