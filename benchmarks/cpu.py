"""Measures Headrace, served through Triton, beside its peers on this CPU.

The contenders take turns on requests of the same lengths, since a shared machine's speed drifts. A ratio is the
median of the repeats' ratios.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time
from pathlib import Path

import cpu_ceilings
from contenders import Contender, in_process, peer, primed, served
from headrace import ExecutorConfig
from headrace.models.loading import open_model
from peers.gguf_files import gguf_of
from server import Server
from workloads import CPU_WORKLOADS, MODEL, Requests, Workload

# The last contender's threads need this long to stop spinning.
_SETTLE_SECONDS = 0.5
_WARM_UP = Workload(4, (40, 80), (8, 8))
_PRIMED = "OpenVINO, primed"
_LLAMA_CPP = "llama.cpp"
_IK_LLAMA_CPP = "ik_llama.cpp"
_WEIGHT_BYTES = {"none": 2, "int8": 1, "int4": 4.625 / 8}


def tokens_per_second(contender: Contender, requests: Requests) -> float:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    counts = contender(requests)
    seconds = time.perf_counter() - began
    if counts != [wanted for _, wanted in requests]:
        raise RuntimeError(f"a contender generated {counts} tokens, which is not what was asked for")
    return sum(counts) / seconds


def measure(
    contenders: dict[str, Contender], workload: Workload, vocabulary: int, repeats: int
) -> dict[str, list[float]]:
    turns = list(enumerate(contenders))
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for index, name in turns[::-1] if repeat % 2 else turns:
            # Each contender gets other prompts, since two may share a cache.
            requests = workload.draw(vocabulary, repeat * len(turns) + index)
            speeds[name].append(tokens_per_second(contenders[name], requests))
    return speeds


def table_row(workload: str, speeds: dict[str, list[float]], peers: list[str], ceiling: float) -> str:
    ours = speeds["Headrace"]
    cells = [f"{statistics.median(ours):.0f}", f"{statistics.median(ours) / ceiling:.0%}"]
    for theirs in (speeds.get(name, []) for name in peers):
        ratios = [one / other for one, other in zip(ours, theirs, strict=False)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""
        cells.append(spread and f"{statistics.median(theirs):.0f}: {spread}")
    return f"| `{workload}` | {' | '.join(cells)} |"


def _takes_part(name: str, workload: Workload) -> bool:
    if workload == CPU_WORKLOADS["decode"]:  # This is measured against the ceiling alone.
        return name == "Headrace"
    return {
        _PRIMED: workload.shared > 0,
        _LLAMA_CPP: workload.requests == 1,
        _IK_LLAMA_CPP: workload.requests == 1,
    }.get(name, True)


def _open_contenders(args: argparse.Namespace, server: Server, stack: contextlib.ExitStack) -> dict[str, Contender]:
    precision = args.export or ("f16" if args.quantization == "none" else args.quantization)
    contenders = {"Headrace": stack.enter_context(served(server, args.stream))}
    if args.openvino:
        python = args.openvino / "venv/bin/python"
        export = args.openvino / precision
        contenders["OpenVINO"] = stack.enter_context(peer(python, "run_openvino.py", export))
        contenders[_PRIMED] = primed(contenders["OpenVINO"])
    if args.llama_cpp:
        python = args.llama_cpp / "venv/bin/python"
        path = gguf_of(args.model, args.quantization, args.llama_cpp)
        contenders[_LLAMA_CPP] = stack.enter_context(peer(python, "run_llama_cpp.py", path))
    if args.ik_llama_cpp:
        python = args.ik_llama_cpp / "venv/bin/python"
        path = gguf_of(args.model, args.quantization, args.llama_cpp)
        contenders[_IK_LLAMA_CPP] = stack.enter_context(peer(python, "run_ik_llama_cpp.py", path))
    if args.transformers:
        contenders["transformers"] = stack.enter_context(peer(Path(sys.executable), "run_transformers.py", args.model))
    if args.in_process:
        contenders["`Executor`"] = stack.enter_context(
            in_process(args.model, device="cpu", quantization=args.quantization)
        )
    return contenders


def _name_or_absolute_path(model: str) -> str:
    """The server runs in another folder, where a relative path would not lead to the model."""
    folder = Path(model)
    return str(folder.resolve()) if folder.exists() else model


def _parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `headrace serve`.")
    parser.add_argument("--model", type=_name_or_absolute_path, default=MODEL)
    parser.add_argument(
        "--quantization", choices=_WEIGHT_BYTES, default="none", help="The precision of every contender's weights"
    )
    parser.add_argument(
        "--openvino", type=Path, help="A folder with OpenVINO's `venv`, and exports in `f16`, `int8` and `int4`"
    )
    parser.add_argument("--export", help="Another export in that folder")
    parser.add_argument("--llama-cpp", type=Path, help="A folder with llama-cpp-python's `venv`")
    parser.add_argument(
        "--ik-llama-cpp", type=Path, help="A folder with ik-llama-cpp-python's `venv`; it needs --llama-cpp"
    )
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--in-process", action="store_true", help="Headrace's `Executor` too")
    parser.add_argument("--stream", action=argparse.BooleanOptionalAction, default=True, help="Of Headrace's answers")
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, default=list(CPU_WORKLOADS))
    parser.add_argument("--repeats", nargs="+", type=int, default=[5], help="One count, or one for each workload")
    return parser.parse_known_args()


def main() -> None:
    args, serve_arguments = _parse()
    spec = open_model(args.model, ExecutorConfig().load_config).spec
    quantized = args.quantization != "none"
    workloads = {name: CPU_WORKLOADS[name] for name in args.workloads}
    ceilings = cpu_ceilings.measure(quantized)
    print(f"\n{args.model}, quantization {args.quantization}")
    with contextlib.ExitStack() as stack:
        options = "--device=cpu", f"--quantization={args.quantization}", *serve_arguments
        server = stack.enter_context(Server(args.model, *options))
        print(f"`headrace serve` was ready in {time.monotonic() - server.started_at:.1f} s", file=sys.stderr)
        contenders = _open_contenders(args, server, stack)
        measure(contenders, _WARM_UP, spec.vocab_size, repeats=1)

        peers = [name for name in list(contenders)[1:] if any(_takes_part(name, one) for one in workloads.values())]
        columns = ["Workload", "Headrace", "Of the ceiling", *peers]
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for (name, workload), repeats in zip(workloads.items(), itertools.cycle(args.repeats)):
            present = {name: one for name, one in contenders.items() if _takes_part(name, workload)}
            speeds = measure(present, workload, spec.vocab_size, repeats)
            ceilings = ceilings.best(cpu_ceilings.measure(quantized))
            ceiling = ceilings.tokens_per_second(spec, workload, weight_bytes=_WEIGHT_BYTES[args.quantization])
            print(table_row(name, speeds, peers, ceiling), flush=True)
    print(f"The ceiling is from {ceilings}")


if __name__ == "__main__":
    main()
