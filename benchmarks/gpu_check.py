"""Every check and timing that needs a real GPU, in under nine minutes, offline, from a bare checkout.

Each stage is a process with a time limit, so a fault in one leaves the others' results.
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
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(_ROOT / "engine"), str(_ROOT / "kernels")]

# Kind, model, dtypes, and the most seconds that the stage may take.
_STAGES = [
    ("kernels", "SmolLM2-135M", "bfloat16,float16,float32", 80),
    ("engine", "Qwen3-0.6B", "float32,bfloat16", 90),
    ("headrace", "Llama-3.1-8B", "bfloat16", 110),
    ("headrace", "Qwen3-0.6B", "bfloat16", 70),
    ("transformers", "Llama-3.1-8B", "bfloat16", 90),
    ("transformers", "Qwen3-0.6B", "bfloat16", 90),
]
# These would not fit into the nine minutes.
_VARIANT_STAGES = [
    ("fp8", "Llama-3.1-8B", "bfloat16", 150),
    ("headrace", "Llama-3.1-8B", "bfloat16", 110),
    ("deterministic", "Llama-3.1-8B", "bfloat16", 150),
]
_MODEL_STAGES = [("models", "SmolLM2-135M", "bfloat16,float32", 400)]
_KINDS = "kernels", "engine", "models", "headrace", "transformers", "fp8", "deterministic"
_DRY_STAGES = [(kind, "tiny", "float32", 300) for kind in _KINDS]
_COLUMNS = ("headrace", "transformers", "ceiling")


def run_stage(device_name: str, figures: str, kind: str, model: str, dtypes: str) -> None:
    import torch

    from gpu import correctness, models, speed

    if device_name != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; --dry-run needs none")
    device = torch.device(device_name)
    if device.type == "cpu":
        from gpu.interpreter import hasten

        hasten()
    print(f"torch {torch.__version__} on {'the CPU' if device.type == 'cpu' else torch.cuda.get_device_name(device)}")
    checks = {"kernels": correctness.check_kernels, "engine": correctness.check_engine, "models": models.check_models}
    if check := checks.get(kind):
        return check(device, model, dtypes.split(","))
    timing = speed.time_transformers if kind == "transformers" else functools.partial(speed.time_headrace, variant=kind)
    with open(figures, "a", buffering=1) as file:
        for figure in timing(device, model, getattr(torch, dtypes)):
            print(json.dumps(figure), file=file)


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
    parser.add_argument("--only", nargs="+", choices=_KINDS, help="Stages to run")
    parser.add_argument("--variants", action="store_true", help="Time FP8 and deterministic beside plain, instead")
    parser.add_argument("--models", action="store_true", help="Check adapters, experts and encoders, instead")
    parser.add_argument("--stage", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage:
        run_stage(*args.stage)
        return 0

    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(args.dry_run))}
    device, failed = "cpu" if args.dry_run else "cuda:0", []
    stages = _VARIANT_STAGES if args.variants else _MODEL_STAGES if args.models else _STAGES
    with tempfile.NamedTemporaryFile("r") as figures:
        for kind, model, dtypes, limit in _DRY_STAGES if args.dry_run else stages:
            if args.only and kind not in args.only:
                continue
            print(f"== {kind}: {model}", flush=True)
            command = [sys.executable, "-u", __file__, "--stage", device, figures.name, kind, model, dtypes]
            began = time.monotonic()
            try:
                status = subprocess.run(command, env=environment, timeout=limit).returncode
                outcome = f"FAILED with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                outcome = "FAILED to end in time"
            print(f"== {outcome}, {time.monotonic() - began:.0f} s", flush=True)
            failed += [kind] * (outcome != "passed")
        print_table(figures.readlines())
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
