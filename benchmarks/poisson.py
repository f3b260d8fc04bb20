"""Plots throughput against latency, for requests that reach the server at random times."""

import argparse
import dataclasses
import itertools
import random
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from server import Server
from traces import median_and_tail, native_request, run_traced, throughput
from workloads import CPU_WORKLOADS, MODEL, VOCABULARY

# The rates are in requests a second.
_RATES = {"none": (0.5, 1, 2, 3), "int8": (1, 2, 4, 6)}
_LABELS = {"none": "16-bit", "int8": "int8"}

Point = list[float]
"""A point holds the tokens a second, then the median and the 99th percentile of the time to the first token, and then
those of the time between tokens.
"""


def measure(server: Server, rate: float, seconds: float) -> Point:
    workload = dataclasses.replace(CPU_WORKLOADS["batch"], requests=round(rate * seconds))
    chance = random.Random(0)
    requests = workload.draw(VOCABULARY, seed=0)
    delays = list(itertools.accumulate(chance.expovariate(rate) for _ in requests))
    traces = run_traced(server.grpc, [native_request(*one) for one in requests], delays)
    firsts = [one.arrivals[0] - one.sent_at for one in traces]
    gaps = [gap for one in traces for gap in one.gaps]
    return [throughput(requests, traces), *median_and_tail(firsts), *median_and_tail(gaps)]


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "headrace"}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for panel, title in enumerate(("First token, ms", "Time between tokens, ms")):
        axes = figure.add_subplot(1, 2, panel + 1, title=title, xlabel="Output tokens a second", yscale="log")
        for index, (label, points) in enumerate(curves.items()):
            speeds, *columns = zip(*points, strict=True)
            axes.plot(speeds, columns[2 * panel], f"C{index}o-", label=f"{label}, median")
            axes.plot(speeds, columns[2 * panel + 1], f"C{index}^--", label=f"{label}, 99th percentile")
        axes.grid(alpha=0.3, which="both")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=25, help="For which requests arrive at each rate")
    parser.add_argument("--rates", nargs="+", type=float, help="Requests a second, for a faster or slower processor")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/poisson.svg")
    args = parser.parse_args()
    curves = dict[str, list[Point]]()
    print("| Weights | Requests a second | Tokens a second | First token | 99th | Between tokens | 99th |")
    print("|---" * 7 + "|")
    for quantization, rates in _RATES.items():
        with Server(MODEL, "--device=cpu", f"--quantization={quantization}") as server:
            for rate in args.rates or rates:
                label = _LABELS[quantization]
                point = measure(server, rate, args.seconds)
                curves.setdefault(label, []).append(point)
                print(f"| {label} | {rate} | {' | '.join(f'{one:.0f}' for one in point)} |", flush=True)
    plot(curves, args.plot)


if __name__ == "__main__":
    main()
