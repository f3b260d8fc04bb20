"""Measures Headrace, served through Triton, beside OpenVINO and transformers on this CPU.

The contenders take turns on the same requests, since a shared machine's speed drifts. A ratio is the median of
the repeats' ratios.
"""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path

from contenders import Contender, peer, served
from server import Server
from workloads import CPU_WORKLOADS, Requests, Workload

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
_SETTLE_SECONDS = 0.5  # for the last contender's threads to stop spinning
_WARM_UP = Workload(4, (40, 80), (8, 8))


def tokens_per_second(contender: Contender, requests: Requests) -> float:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    counts = contender(requests)
    seconds = time.perf_counter() - began
    if counts != [wanted for _, wanted in requests]:
        raise RuntimeError(f"a contender generated {counts} tokens, which is not what was asked for")
    return sum(counts) / seconds


def measure(contenders: dict[str, Contender], workload: Workload, repeats: int) -> dict[str, list[float]]:
    names = list(contenders)
    speeds: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(repeats):
        for name in names[::-1] if repeat % 2 else names:
            speeds[name].append(tokens_per_second(contenders[name], workload.draw(VOCABULARY, repeat)))
    return speeds


def table_row(workload: str, speeds: dict[str, list[float]]) -> str:
    ours, *peers = speeds.values()
    cells = [f"{statistics.median(values):.0f}" for values in speeds.values()]
    for theirs in peers:
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return f"| `{workload}` | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `headrace serve`.")
    parser.add_argument("--openvino", type=Path, help="A folder with OpenVINO's `venv` and its export in `f16`")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--stream", action=argparse.BooleanOptionalAction, default=True, help="Of Headrace's answers")
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, default=list(CPU_WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    args, serve_arguments = parser.parse_known_args()

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(MODEL, "--device=cpu", *serve_arguments))
        print(f"`headrace serve` was ready in {time.monotonic() - server.started_at:.1f} s", file=sys.stderr)
        opened = {"Headrace": served(server, args.stream)}
        if args.openvino:
            opened["OpenVINO"] = peer(args.openvino / "venv/bin/python", "run_openvino.py", args.openvino / "f16")
        if args.transformers:
            opened["transformers"] = peer(Path(sys.executable), "run_transformers.py", MODEL)
        contenders = {name: stack.enter_context(contender) for name, contender in opened.items()}
        measure(contenders, _WARM_UP, repeats=2)

        columns = ["Workload", *contenders, *(f"Ratio to {name}" for name in list(contenders)[1:])]
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for name in args.workloads:
            print(table_row(name, measure(contenders, CPU_WORKLOADS[name], args.repeats)), flush=True)


if __name__ == "__main__":
    main()
