"""Measures adapters, log-probs, an encoder-decoder and encoders, served through Triton on this CPU."""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from contenders import embedding, peer, served
from server import Server
from text import python_reference
from workloads import CPU_WORKLOADS, MODEL, VOCABULARY

_T5 = "google-t5/t5-small"
_T5_VOCABULARY = 32000
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_ADAPTERS = 8
_RANK = 16
_TEXTS = 256
# The last contender's threads need this long to stop spinning.
_SETTLE_SECONDS = 0.5
_BATCH = CPU_WORKLOADS["batch"]
_PYTHON = Path(sys.executable)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(
    case: str, contenders: Mapping[str, Callable[[Any], list[int]]], draw: Callable[[int], Any], repeats: int
) -> None:
    """Contenders take turns on the same requests, after a round of warming up. The first is set against each other."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats + 1):
        counts = set()
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            requests = draw(repeat)
            began = time.perf_counter()
            counts.add(tuple(contenders[name](requests)))
            seconds[name] += [time.perf_counter() - began] * bool(repeat)
        if len(counts) > 1:
            raise RuntimeError(f"the contenders of {case} gave answers of different sizes")
    first, *others = seconds
    for other in others:
        ratios = [theirs / ours for ours, theirs in zip(seconds[first], seconds[other], strict=True)]
        times = " | ".join(f"{name}: {statistics.median(seconds[name]):.2f}" for name in (first, other))
        print(f"| {case} | {times} | {spread(ratios)} |", flush=True)


def adapters(repeats: int) -> None:
    config = LoraConfig(r=_RANK, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)
    with tempfile.TemporaryDirectory() as folder:
        paths = {str(number): f"{folder}/{number}" for number in range(_ADAPTERS)}
        for path in paths.values():
            for name, parameter in model.named_parameters():
                if "lora_" in name:
                    torch.nn.init.normal_(parameter, std=0.02)
            model.save_pretrained(path)
        with (
            Server(MODEL, "--device=cpu", f"--lora={json.dumps(paths)}") as server,
            served(server, stream=True, adapters=list(paths)) as mixed,
            served(server, stream=True) as base,
        ):
            contenders = {"adapters": mixed, "base model": base}
            compare(f"{_ADAPTERS} adapters", contenders, lambda seed: _BATCH.draw(VOCABULARY, seed), repeats)


def logprobs(repeats: int) -> None:
    with (
        Server(MODEL, "--device=cpu") as server,
        served(server, stream=True, logprobs=5) as scored,
        served(server, stream=True) as plain,
    ):
        # Each contender draws prompts of its own, since the second would find the first one's in the cache.
        seeds = itertools.count()
        compare(
            "`logprobs=5`", {"with": scored, "without": plain}, lambda _: _BATCH.draw(VOCABULARY, next(seeds)), repeats
        )


def t5(repeats: int) -> None:
    with (
        Server(_T5, "--device=cpu") as server,
        served(server, stream=True) as ours,
        peer(_PYTHON, "run_transformers.py", _T5) as theirs,
    ):
        contenders = {"Headrace": ours, "transformers": theirs}
        compare("t5-small", contenders, lambda seed: _BATCH.draw(_T5_VOCABULARY, seed), repeats)


def passages(seed: int, count: int = _TEXTS) -> list[str]:
    """Every seed gives other texts of the same lengths."""
    words = python_reference().split()
    lengths = random.Random(0)
    starts = random.Random(seed).choices(range(len(words) - 200), k=count)
    return [" ".join(words[start : start + lengths.randint(5, 150)]) for start in starts]


def _compare_embedder(case: str, name: str, num_texts: int, repeats: int) -> None:
    with (
        Server(name, "--device=cpu") as server,
        embedding(server) as ours,
        peer(_PYTHON, "run_sentence_transformers.py", name) as theirs,
    ):
        contenders = {"Headrace": ours, "sentence-transformers": theirs}
        compare(case, contenders, lambda seed: passages(seed, num_texts), repeats)


def minilm(repeats: int) -> None:
    _compare_embedder("MiniLM", MINILM, _TEXTS, repeats)


def mpnet(repeats: int) -> None:
    _compare_embedder("MPNet", "sentence-transformers/all-mpnet-base-v2", _TEXTS // 4, repeats)


def modernbert(repeats: int) -> None:
    _compare_embedder("ModernBERT", "answerdotai/ModernBERT-base", _TEXTS // 4, repeats)


def run_cases(description: str | None, *functions: Callable[[int], None]) -> None:
    """Runs the cases that the command line names. Each function takes the number of repeats."""
    cases = {case.__name__: case for case in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    print("| Case | Seconds | Against | Speed ratio |\n|---|---|---|---|")
    for name in args.cases:
        cases[name](args.repeats)


def main() -> None:
    run_cases(__doc__, adapters, logprobs, t5, minilm, mpnet, modernbert)


if __name__ == "__main__":
    main()
