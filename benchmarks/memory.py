"""Measures the cache's tiers and a long windowed stream, in process and on real text."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from headrace import Executor, ExecutorConfig, Request, SamplingConfig
from text import logprobs_of, perplexity, real_text
from workloads import MODEL

_PROMPT_TOKENS = 2000
_SEGMENT_TOKENS = 2000
_STREAM_TOKENS = 20_000
_WINDOW = 1024
_SINKS = 4


def _open(**options: Any) -> Executor:
    return Executor(MODEL, ExecutorConfig(device="cpu", speculation="none", **options))


def _first_token_seconds(executor: Executor, prompt: list[int], tier: str | None) -> float:
    began = time.perf_counter()
    result = executor.generate(prompt, max_tokens=1)
    seconds = time.perf_counter() - began
    assert result.metrics is not None
    if [name for name, count in result.metrics.cached_tokens.items() if count] != ([tier] if tier else []):
        raise SystemExit(f"the prompt was to come from {tier}, but came from {result.metrics.cached_tokens}")
    return seconds


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_tiers(text: list[int], repeats: int, folder: Path) -> None:
    prompts = [text[index * _PROMPT_TOKENS :][:_PROMPT_TOKENS] for index in range(repeats + 1)]
    # The pool is so small that each prompt evicts the last.
    pool = {"kv_cache_tokens": _PROMPT_TOKENS + 1}
    seconds: dict[str, list[float]] = {"Recomputed": [], "Host memory": [], "Disk": []}
    with (
        _open(host_cache_bytes="1GiB", storage=folder, **pool) as writer,
        _open(storage=folder, storage_prefetch_policy="wait", **pool) as reader,
    ):
        _first_token_seconds(writer, prompts[0], None)
        for earlier, prompt in itertools.pairwise(prompts):
            seconds["Recomputed"].append(_first_token_seconds(writer, prompt, None))
            _drop_from_page_cache(folder)
            seconds["Disk"].append(_first_token_seconds(reader, earlier, "storage"))
            seconds["Host memory"].append(_first_token_seconds(writer, earlier, "host"))
    print("| Prompt from | First token, ms | Times sooner |\n|---|---|---|")
    for name, own in seconds.items():
        ratios = [slow / fast for slow, fast in zip(seconds["Recomputed"], own, strict=True)]
        spread = f"{statistics.median(ratios):.0f} ({min(ratios):.0f} to {max(ratios):.0f})"
        print(f"| {name} | {statistics.median(own) * 1000:.0f} | {spread * (name != 'Recomputed')} |", flush=True)


def measure_stream(text: list[int]) -> None:
    """A part's perplexity depends on its topic. So each is scored afresh too, after a window's worth of context."""
    with _open(max_attention_window=_WINDOW, sink_token_length=_SINKS, prefix_caching=False) as executor:
        streamed = [0.0, *logprobs_of(executor, text[:_STREAM_TOKENS])]
        print("| Tokens | Perplexity in the stream | Started afresh | Ratio |\n|---|---|---|---|")
        for end in range(4000, _STREAM_TOKENS + 1, 4000):
            start = end - _SEGMENT_TOKENS
            fresh = perplexity(logprobs_of(executor, text[start - _WINDOW : end], prompt_logprobs_start=_WINDOW))
            own = perplexity(streamed[start:end])
            print(f"| {start:,} to {end:,} | {own:.2f} | {fresh:.2f} | {own / fresh:.3f} |", flush=True)
    with _open(max_attention_window=_WINDOW, sink_token_length=_SINKS) as executor:
        options = SamplingConfig(max_tokens=_STREAM_TOKENS, ignore_eos=True, seed=0)
        request_id = executor.enqueue_request(Request(text[:32], options, streaming=True))
        reported = 0
        print("| Tokens generated | Blocks held | Resident MiB |\n|---|---|---|")
        while responses := executor.await_responses(request_id):
            assert responses[-1].result is not None
            if (count := responses[-1].result.num_output_tokens) >= reported + 4000:
                held = max(step.kv_cache_stats.used_num_blocks for step in executor.get_latest_iteration_stats())
                print(f"| {count:,} | {held} | {psutil.Process().memory_info().rss / 2**20:.0f} |", flush=True)
                reported += 4000


def main() -> None:
    parts = "tiers", "stream"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="On the disk to measure. Default: the system's temporary folder")
    args = parser.parse_args()
    text = real_text()
    if "tiers" in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            measure_tiers(text, args.repeats, Path(folder))
    if "stream" in args.parts:
        measure_stream(text)


if __name__ == "__main__":
    main()
