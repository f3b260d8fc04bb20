"""Measures the memory that a served engine takes after the `batch` workload, and the CPU time of an idle server."""

import argparse
import time

import psutil

from ceilings import kv_bytes_per_token
from contenders import served
from headrace.models.checkpoint.files import find_checkpoint, read_json
from headrace.models.loading import describe_decoder
from server import Server
from workloads import CPU_WORKLOADS, MODEL

_IDLE_SECONDS = 10


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    spec = describe_decoder(read_json(find_checkpoint(model, None) / "config.json"))
    requests = CPU_WORKLOADS["batch"].draw(spec.vocab_size, seed=0)
    kv_bytes = kv_bytes_per_token(spec) * sum(len(prompt) + count for prompt, count in requests)
    print(
        "| `quantization` | Weights, MB | KV | The engine, resident | All processes, proportional | Idle, of a core |"
    )
    print("|---" * 6 + "|")
    for quantization, weight_bytes in (("none", 2), ("int8", 1)):
        with Server(model, "--device=cpu", f"--quantization={quantization}") as server, served(server, True) as run:
            run(requests)
            root = psutil.Process(server.process.pid)
            processes = [root, *root.children(recursive=True)]
            engine = max(process.memory_info().rss for process in processes)
            total = sum(process.memory_full_info().pss for process in processes)
            time.sleep(1)
            before = _cpu_seconds(processes)
            time.sleep(_IDLE_SECONDS)
            idle = (_cpu_seconds(processes) - before) / _IDLE_SECONDS
        sizes = (f"{size / 1e6:,.0f}" for size in (spec.num_parameters * weight_bytes, kv_bytes, engine, total))
        print(f"| `{quantization}` | {' | '.join(sizes)} | {idle:.1%} |")


if __name__ == "__main__":
    main()
