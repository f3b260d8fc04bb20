"""Measures the memory that a served engine takes after the `batch` workload, and the CPU time of an idle server."""

import argparse
import time
from pathlib import Path

import psutil

from ceilings import kv_bytes_per_token
from contenders import served
from headrace.models.checkpoint.files import find_checkpoint, read_json
from headrace.models.loading import describe_decoder
from precision import formats
from server import Server
from workloads import CPU_WORKLOADS, MODEL

_IDLE_SECONDS = 5


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="A folder with llama-cpp-python's `venv`, to make GGUF files")
    args = parser.parse_args()
    spec = describe_decoder(read_json(find_checkpoint(MODEL, None) / "config.json"))
    requests = CPU_WORKLOADS["batch"].draw(spec.vocab_size, seed=0)
    kv_bytes = kv_bytes_per_token(spec) * sum(len(prompt) + count for prompt, count in requests)
    print("| | The engine, resident | All processes, proportional | Idle, of a core |\n|---|---|---|---|")
    for name, (model, settings) in formats(args.llama_cpp).items():
        flags = (f"--{key.replace('_', '-')}={value}" for key, value in settings.items())
        with Server(model, "--device=cpu", *flags) as server, served(server, True) as run:
            run(requests)
            root = psutil.Process(server.process.pid)
            processes = [root, *root.children(recursive=True)]
            engine = max(process.memory_info().rss for process in processes)
            total = sum(process.memory_full_info().pss for process in processes)
            time.sleep(1)
            before = _cpu_seconds(processes)
            time.sleep(_IDLE_SECONDS)
            idle = (_cpu_seconds(processes) - before) / _IDLE_SECONDS
        print(f"| {name} | {engine / 1e6:,.0f} | {total / 1e6:,.0f} | {idle:.1%} |", flush=True)
    print(f"The workload fills {kv_bytes / 1e6:,.0f} MB of a 16-bit KV cache.")


if __name__ == "__main__":
    main()
