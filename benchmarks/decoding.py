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
_QUESTIONS = """Why is the sky blue?|Write a short story about a mill.|How do I brew good tea?|What is inflation?
    |How do tides work?|Suggest a name for a bakery, and say why.|What makes a good teacher?|Who built the pyramids?
    |Plan a rainy Sunday for me.|Why do leaves fall?|How does a lock work?|Compare apples with pears.
    |My laptop is slow. What can I do?|What is a black hole?|How should I prepare for an interview?
    |Where does salt come from?|Why do we dream?
    |Recommend a way to learn Spanish.|Invent a board game.|How are candles made?
    |What did the Romans eat?|I have to move house next week. Help!|How far away is the moon?|What is a metaphor?
    |Convince me to visit Norway.|How do I fix a leaking tap?|Why is the sea salty?|What happens in a thunderstorm?
    |Thank my neighbor for a favor.|How do owls hunt?|What is the point of a budget?|Which knots should I know?"""
CHATS = [question.strip() for question in _QUESTIONS.split("|")]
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
RECORDS = [
    f"Extract the order as JSON: {name} of {city} ordered {count} {thing} at {price} dollars each, and has {paid}."
    for name, city, count, thing, price, paid in (
        ("Mara Quinn", "Leeds", 3, "lamps", 40, "paid"),
        ("Tomas Berg", "Oslo", 12, "mugs", 6, "not paid"),
        ("Ines Costa", "Porto", 2, "chairs", 85, "paid"),
        ("Kenji Mori", "Osaka", 7, "notebooks", 4, "not paid"),
        ("Lena Vogel", "Bern", 5, "blankets", 30, "paid"),
    )
]
_RECORD_TYPES = dict.fromkeys(("customer_name", "shipping_city", "product_name"), "string")
_RECORD_TYPES |= {"quantity": "integer", "unit_price": "number", "is_paid": "boolean"}
RECORD_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _RECORD_TYPES.items()},
    "required": list(_RECORD_TYPES),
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


def batches(executor: Executor, texts: list[str], **options: Any) -> Run:
    return lambda _: sum(result.num_output_tokens for result in executor.generate_many(map(chat, texts), **options))


def open_engine(**options: Any) -> Executor:
    """Without the prefix cache, a repeat costs what the first run did."""
    return Executor(MODEL, ExecutorConfig(device="cpu", prefix_caching=False, **options))


def compare_speculation(plain: Executor, repeats: int) -> None:
    record = {"structured_outputs": {"json": RECORD_SCHEMA}, "max_tokens": 160}
    cases: dict[str, tuple[Callable[[Executor], Run], int]] = {
        "copy and edit": (lambda engine: answers(engine, [EDIT], max_tokens=160), repeats),
        "JSON under a schema": (lambda engine: answers(engine, RECORDS, **record), 2 * repeats),
        "open chat": (lambda engine: answers(engine, CHATS, max_tokens=64), len(CHATS)),
        "32 open chats at once": (lambda engine: batches(engine, CHATS, max_tokens=64), 4 * repeats),
    }
    with open_engine() as auto:
        for title, (run_on, count) in cases.items():
            compare(f"`auto` to `none`, {title}", run_on(auto), run_on(plain), count)


def compare_head(plain: Executor, head: str) -> None:
    wanted = answers(plain, CHATS, max_tokens=128)
    for speculation in ("eagle3", "auto"):
        with open_engine(speculation=speculation, draft_model=head) as engine:
            title = f"`{speculation}` with the head to `none`, open chat"
            compare(title, answers(engine, CHATS, max_tokens=128), wanted, len(CHATS))
    with open_engine(speculation="eagle3", draft_model=head, adaptive_drafts=False, max_draft_tokens=3) as engine:
        drafts = [result.drafts for result in engine.generate_many(map(chat, CHATS), max_tokens=128)]
    length = 1 + sum(one.num_accepted for one in drafts) / sum(one.num_verifications for one in drafts)
    print(f"With chains of 3 tokens, the head's acceptance length is {length:.2f}.")


def compare_other_decoding(plain: Executor, repeats: int) -> None:
    guided = answers(plain, [PERSON], max_tokens=40, structured_outputs={"json": SCHEMA})
    compare("A JSON schema to plain", guided, answers(plain, [PERSON], max_tokens=40), 8 * repeats)
    beams = answers(plain, CHATS[:1], beam_width=4, n=1, min_tokens=32, max_tokens=32)
    compare("4 beams to transformers'", lambda repeat: beams(repeat) // 4, transformers_beams(CHATS[0], 4, 32), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="Small costs get several times as many")
    parser.add_argument("--head", help="Only measure this EAGLE-3 head, such as the one that distill_eagle.py writes")
    arguments = parser.parse_args()
    print("| Case | Speed ratio | Middle half | Repeats |\n|---|---|---|---|")
    with open_engine(speculation="none") as plain:
        if arguments.head:
            compare_head(plain, arguments.head)
        else:
            compare_speculation(plain, arguments.repeats)
            compare_other_decoding(plain, arguments.repeats)


if __name__ == "__main__":
    main()
