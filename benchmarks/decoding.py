"""Measures speculation, beams and grammars on real text, in process. Each pair takes turns, and ratios are medians."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace import Executor, ExecutorConfig
from workloads import MODEL

CODE = '''def read_levels(path):
    """Returns the water levels in a file, one for each line."""
    levels = []
    with open(path) as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            levels.append(float(line))
    return levels


def mean_level(path):
    """Returns the mean of the water levels in a file."""
    levels = read_levels(path)
    if not levels:
        raise ValueError("the file has no levels")
    return sum(levels) / len(levels)
'''
EDIT = f"Rename the variable `file` to `stream` in this code, and give the whole code back.\n\n```python\n{CODE}```"
CHATS = ["Why is the sky blue?", "Write a short story about a mill.", "How do I brew good tea?", "What is inflation?"]
PERSON = "Describe a fictional engineer as JSON, with a name, an age, a city and a long biography."
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "biography": {"type": "string"},
    },
    "required": ["name", "age", "city", "biography"],
}
_SETTLE_SECONDS = 0.2

Run = Callable[[int], int]
"""Takes the number of the repeat, and gives the tokens that it generated."""


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def compare(title: str, ours: Run, other: Run, repeats: int) -> None:
    def speed(run: Run, repeat: int) -> float:
        time.sleep(_SETTLE_SECONDS)
        began = time.perf_counter()
        return run(repeat) / (time.perf_counter() - began)

    ours(0), other(0)
    ratios = []
    for repeat in range(repeats):
        speeds = {run: speed(run, repeat) for run in ((ours, other) if repeat % 2 else (other, ours))}
        ratios.append(speeds[ours] / speeds[other])
    quartiles = statistics.quantiles(ratios, n=4)
    print(
        f"| {title} | {statistics.median(ratios):.2f} | {quartiles[0]:.2f} to {quartiles[2]:.2f} | {repeats} |",
        flush=True,
    )


def answers(executor: Executor, texts: list[str], **options: Any) -> Run:
    return lambda repeat: executor.generate(chat(texts[repeat % len(texts)]), **options).num_output_tokens


def transformers_beams(text: str, width: int, tokens: int) -> Run:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, return_tensors="pt")
    options = {"num_beams": width, "min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda _: model.generate(**inputs, **options).shape[1] - inputs["input_ids"].shape[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="Small costs get eight times as many")
    repeats = parser.parse_args().repeats
    # One engine for both sides, so that its memory is the same. Without the cache, a repeat costs what the first did.
    with Executor(MODEL, ExecutorConfig(device="cpu", speculation="ngram", prefix_caching=False)) as executor:

        def plain(texts: list[str], **options: Any) -> Run:
            return answers(executor, texts, num_draft_tokens=0, **options)

        print("| Case | Speed ratio | Middle half | Repeats |\n|---|---|---|---|")
        compare(
            "`ngram` to plain, copy and edit",
            answers(executor, [EDIT], max_tokens=160),
            plain([EDIT], max_tokens=160),
            repeats,
        )
        compare(
            "`ngram` to plain, open chat",
            answers(executor, CHATS, max_tokens=64),
            plain(CHATS, max_tokens=64),
            8 * repeats,
        )
        guided = plain([PERSON], max_tokens=40, structured_outputs={"json": SCHEMA})
        compare("A JSON schema to plain", guided, plain([PERSON], max_tokens=40), 8 * repeats)
        beams = plain(CHATS[:1], beam_width=4, n=1, min_tokens=32, max_tokens=32)
        compare(
            "4 beams to transformers'", lambda repeat: beams(repeat) // 4, transformers_beams(CHATS[0], 4, 32), repeats
        )


if __name__ == "__main__":
    main()
