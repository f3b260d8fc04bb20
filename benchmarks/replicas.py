"""Measures layouts against one engine on one core, routing in multi-turn chat, and moving a prompt's blocks."""

import argparse
import contextlib
import dataclasses
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import truediv
from typing import Any

from server import Server
from traces import native_request
from turns import Burst, take_turns
from workloads import CPU_WORKLOADS, MODEL, VOCABULARY, Requests, Workload

# The pool holds a full batch, so that one engine preempts no more than two.
_ONE_CORE_EACH = MODEL, "--device=cpu", "--dialects=native", "--threads=1", "--kv-cache-tokens=65536"
# Streaming takes time from the replicas' cores, while one engine on one core leaves the other to Triton and the client.
# Each layout has its flag, whether it streams, and the seconds of its turn.
_LAYOUTS = {
    "One engine, one core": ("--threads=1", False, 1.0),
    "`--data-parallel 2`": ("--data-parallel=2", False, 0.6),
    "The same, streaming": ("--data-parallel=2", True, 0.6),
    "One engine, two cores": ("--threads=2", False, 0.6),
}
# Each replica first gets as many requests as the workload `batch` has, and then a full batch.
_BURSTS = [64, 256]
_CHATS = 16
_TURNS = 6
_SYSTEM_TOKENS = 64
_USER_TOKENS = (32, 96)
_ANSWER_TOKENS = (16, 48)
_LONG = Workload(1, (2000, 2000), (1, 1))


def _post(server: Server, model: str, **body: Any) -> Any:
    with urllib.request.urlopen(
        f"http://{server.http}/v2/models/{model}/generate", json.dumps(body).encode()
    ) as answer:
        return json.load(answer)


def _spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _speeds(servers: Sequence[Server], requests: Requests) -> list[float]:
    bursts = [
        Burst(server, [native_request(*one, stream=streams) for one in requests], turn_seconds)
        for server, (_, streams, turn_seconds) in zip(servers, _LAYOUTS.values(), strict=True)
    ]
    take_turns(bursts)
    return [sum(count for _, count in requests) / burst.seconds for burst in bursts]


def measure_layouts(repeats: int, bursts: Sequence[int]) -> None:
    print(f"| Requests | {' | '.join(_LAYOUTS)} |\n|---{'|---' * len(_LAYOUTS)}|")
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(*_ONE_CORE_EACH, flag)) for flag, *_ in _LAYOUTS.values()]
        for burst in bursts:
            workload = dataclasses.replace(CPU_WORKLOADS["batch"], requests=burst)
            _warm_up, *runs = (_speeds(servers, workload.draw(VOCABULARY, seed)) for seed in range(1 + repeats))
            base, *others = zip(*runs, strict=True)
            cells = [f"{statistics.median(own):.0f}: {_spread(list(map(truediv, own, base)))}" for own in others]
            print(f"| {burst} | {statistics.median(base):.0f} | {' | '.join(cells)} |", flush=True)


def _chat(server: Server, system: list[int], seed: str) -> tuple[int, int]:
    """Runs one chat, and returns the tokens of its prompts and how many of them came from the cache."""
    draws = random.Random(seed)
    history = list(system)
    counts = []
    for _ in range(_TURNS):
        history += draws.choices(range(1000, VOCABULARY), k=draws.randint(*_USER_TOKENS))
        answer = _post(
            server, "headrace", input_ids=history, max_tokens=draws.randint(*_ANSWER_TOKENS), ignore_eos=True
        )
        counts.append((len(history), answer["num_cached_tokens"]))
        history += answer["output_ids"]
    return sum(count for count, _ in counts), sum(cached for _, cached in counts)


def measure_routing(repeats: int) -> None:
    runs: dict[str, list[tuple[float, float]]] = {"round_robin": [], "prefix": []}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_CHATS) as pool:
        flags = *_ONE_CORE_EACH, "--data-parallel=2"
        servers = {name: stack.enter_context(Server(*flags, f"--routing={name}")) for name in runs}
        for seed in range(repeats):
            system = random.Random(seed).choices(range(1000, VOCABULARY), k=_SYSTEM_TOKENS)
            for name, server in servers.items():
                began = time.perf_counter()
                chats = [pool.submit(_chat, server, system, f"{seed} {chat}") for chat in range(_CHATS)]
                prompts, cached = map(sum, zip(*(chat.result() for chat in chats), strict=True))
                runs[name].append((100 * cached / prompts, time.perf_counter() - began))
    print("| `--routing` | Prompt tokens from the cache, % | Speed ratio |\n|---|---|---|")
    for name, own in runs.items():
        ratios = [base / seconds for (_, seconds), (_, base) in zip(own, runs["round_robin"], strict=True)]
        print(f"| `{name}` | {_spread([hits for hits, _ in own], 0)} | {_spread(ratios)} |", flush=True)


def measure_transfers(repeats: int) -> None:
    with Server(*_ONE_CORE_EACH, "--prefill-replicas=1", "--enable-control") as server:
        began = time.perf_counter()
        for seed in range(repeats):
            _post(server, "headrace", input_ids=_LONG.draw(VOCABULARY, seed)[0][0], max_tokens=1)
        first_token = (time.perf_counter() - began) / repeats
        moved = json.loads(_post(server, "headrace_control", request='{"op": "loads"}')["response"])["transfers"]
    if moved["transfers"] != repeats:
        raise SystemExit(f"not every prompt was moved: {moved}")
    size = moved["transfer_bytes"] / repeats
    seconds = moved["transfer_seconds"] / repeats
    print(
        f"A prompt's {size / 1e6:.0f} MB take {seconds * 1000:.0f} ms, of {first_token * 1000:,.0f} to its first token."
    )


def main() -> None:
    parts: dict[str, Callable[[int], None]] = {
        "layouts": lambda repeats: measure_layouts(repeats, args.bursts),
        "routing": measure_routing,
        "transfers": measure_transfers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bursts", nargs="+", type=int, default=_BURSTS, help="Requests that a layout gets at once")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args.repeats)


if __name__ == "__main__":
    main()
