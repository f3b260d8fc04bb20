"""Measures the OpenAI gateway: beside native gRPC streaming, beside sentence-transformers, and at its limit."""

import asyncio
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import psutil

from contenders import Contender, peer, served
from models import MINILM, compare, passages, run_cases
from server import Server
from tiny import write_tiny_model
from workloads import CPU_WORKLOADS, MODEL, VOCABULARY, Requests, Workload

_TINY_VOCABULARY = 320
_TINY_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_STREAMS = 256
_PACES = (2000, 32_000)


async def _stream_all(server: Server, requests: Requests, pace: bool = False) -> list[tuple[int, int]]:
    """Returns each request's numbers of tokens and of chunks. With `pace`, the first request slows each step."""

    async def stream(session: aiohttp.ClientSession, index: int) -> tuple[int, int]:
        prompt, max_tokens = requests[index]
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if pace and index == 0:
            body["logits_processors"] = ["pace"]
        async with session.post(f"http://{server.openai}/v1/completions", json=body) as response:
            response.raise_for_status()
            chunks = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        return chunks[-1]["usage"]["completion_tokens"], len(chunks) - 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(stream(session, index) for index in range(len(requests))))


def _through_gateway(server: Server) -> Contender:
    return lambda requests: [tokens for tokens, _ in asyncio.run(_stream_all(server, requests))]


def _embedding(server: Server) -> Callable[[list[str]], list[int]]:
    async def embed(texts: list[str]) -> list[int]:
        body = {"input": texts, "truncate_prompt_tokens": -1}
        async with aiohttp.request("POST", f"http://{server.openai}/v1/embeddings", json=body) as response:
            return [len(entry["embedding"]) for entry in (await response.json())["data"]]

    return lambda texts: asyncio.run(embed(texts))


def generation(repeats: int) -> None:
    """Both contenders use one engine, so it has no prefix cache."""
    with Server(MODEL, "--device=cpu", "--no-prefix-caching") as server, served(server, stream=True) as native:
        print(f"`headrace serve` was ready in {time.monotonic() - server.started_at:.1f} s", file=sys.stderr)
        for name in ("single", "batch"):
            contenders = {"gateway": _through_gateway(server), "gRPC": native}
            compare(f"`{name}`", contenders, functools.partial(CPU_WORKLOADS[name].draw, VOCABULARY), repeats)


def embeddings(repeats: int) -> None:
    with (
        Server(MINILM, "--device=cpu") as server,
        peer(Path(sys.executable), "run_sentence_transformers.py", MINILM) as theirs,
    ):
        compare("256 passages", {"gateway": _embedding(server), "sentence-transformers": theirs}, passages, repeats)


def streams(repeats: int) -> None:
    """The engine's model costs next to nothing, and is paced as a faster device would be."""
    print(
        "\n| The engine's pace | Tokens a second | Chunks a second | The gateway's CPU time for a chunk, µs |\n"
        + "|---" * 4
        + "|"
    )
    options = "--device=cpu", "--threads=1", f"--max-batch-size={_STREAMS}", "--max-attention-window=32"
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(folder, _TINY_VOCABULARY, **_TINY_SIZES)
        for pace in _PACES:
            environment = {"PYTHONPATH": str(Path(__file__).parent), "STEP_SECONDS": str(_STREAMS / pace)}
            with Server(folder, *options, "--logits-processors=pace=pacing:pace", environment=environment) as server:
                length = 12 * pace // _STREAMS
                _print_stream_row(server, pace, Workload(_STREAMS, (8, 8), (length, length)).draw(_TINY_VOCABULARY, 0))


def _print_stream_row(server: Server, pace: int, requests: Requests) -> None:
    children = psutil.Process(server.process.pid).children()
    (worker,) = (child for child in children if "headrace_triton.gateway.worker" in child.cmdline())
    cpu_before = sum(worker.cpu_times()[:2])
    began = time.perf_counter()
    counts = asyncio.run(_stream_all(server, requests, pace=True))
    seconds = time.perf_counter() - began
    tokens, chunks = map(sum, zip(*counts, strict=True))
    micros = (sum(worker.cpu_times()[:2]) - cpu_before) / chunks * 1e6
    print(f"| {pace:,} | {tokens / seconds:,.0f} | {chunks / seconds:,.0f} | {micros:.0f} |", flush=True)


def main() -> None:
    run_cases(__doc__, generation, embeddings, streams)


if __name__ == "__main__":
    main()
