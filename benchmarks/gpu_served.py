"""Serves random weights of Qwen3-0.6B's shape through Triton on a GPU.

It checks a served answer against transformers, and then times the server beside the same engine in process.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import urllib.request
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import contenders
from cpu import measure
from gpu.correctness import TIES, largest_gap
from gpu.shapes import CONFIGS, WORKLOADS
from server import Server
from workloads import Workload

_MODEL = "Qwen3-0.6B"
_WORKLOADS = {"single": Workload(1, (16, 16), (512, 512)), "small": WORKLOADS[_MODEL]["small"]}
_MEMORY_SHARE = 0.42  # The two engines share the GPU.


def check_answer(server: Server, reference: Any) -> None:
    ((prompt, count),) = Workload(1, (700, 700), (64, 64)).draw(reference.config.vocab_size, seed=0)
    body = {"input_ids": prompt, "parameters": {"max_tokens": count, "temperature": 0, "ignore_eos": True}}
    url = f"http://{server.http}/v2/models/headrace_unary/generate"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        gap = largest_gap(reference, prompt, json.load(response)["output_ids"])
    if gap > TIES["bfloat16"]:
        raise SystemExit(f"a served token lies {gap:.3g} deviations below transformers' choice")
    print(f"{count} served tokens lie at most {gap:.3f} deviations below transformers' choices", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="Runs of each contender, of which the median counts")
    args = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        with torch.device(device):
            config = AutoConfig.for_model(**CONFIGS[_MODEL])
            reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        reference.save_pretrained(folder)
        server = stack.enter_context(Server(folder, f"--gpu-memory-utilization={_MEMORY_SHARE}"))
        print(f"the server was ready on {device} after {time.monotonic() - server.started_at:.0f} s", flush=True)
        check_answer(server, reference.float())
        del reference

        entries = {
            "in process": contenders.in_process(folder, gpu_memory_utilization=_MEMORY_SHARE),
            "served": contenders.served(server, stream=False),
            "served, streaming": contenders.served(server, stream=True),
        }
        running = {name: stack.enter_context(entry) for name, entry in entries.items()}
        for title, workload in _WORKLOADS.items():
            speeds = measure(running, workload, config.vocab_size, args.repeats)
            medians = (f"{name} {statistics.median(values):,.0f}" for name, values in speeds.items())
            print(f"`{title}`, tokens a second: {'; '.join(medians)}", flush=True)


if __name__ == "__main__":
    main()
