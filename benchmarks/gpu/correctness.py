"""Checks the CUDA kernels against the reference, and the engine on them against transformers."""

import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu.models import OF_SOME_MODELS
from gpu.shapes import CONFIGS, TINY, sizes_of
from headrace import Executor, ExecutorConfig, Request, SamplingConfig
from headrace_kernels.backends import open_kernels
from headrace_kernels.verify import mismatches
from workloads import Workload

# How far a chosen token's logit may lie below the best, as a share of the logits' spread.
TIES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}


def check_kernels(
    device: torch.device, model: str, dtype: str, deterministic: bool = False, trees: bool = False
) -> None:
    kernels = open_kernels("cuda", device, getattr(torch, dtype), deterministic=deterministic)
    schemes = ["int8", "codes", *["fp8"] * kernels.has_fp8]
    # The tests run every check in the interpreter, so a dry run needs only the basic ones.
    unused = (*OF_SOME_MODELS, "with", "in") if model == TINY else OF_SOME_MODELS
    if found := mismatches(kernels, sizes_of(model), trees, schemes, unused):
        raise SystemExit(f"{model} in {dtype}: {'; '.join(found)}")
    print(f"{model} in {dtype}: every kernel that was checked agrees with the reference")


def check_engine(device: torch.device, model: str, dtype: str) -> None:
    """A small pool and budget bring in chunks, cache hits and preemption, beside graphs and overlap."""
    torch.manual_seed(0)
    num_layers = 1 if model == TINY else 2
    described: dict[str, Any] = CONFIGS[model] | {"num_hidden_layers": num_layers, "initializer_range": 0.05}
    reference: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**described)).to(device).eval()
    requests = Workload(3, (24, 28), (10, 12), shared=32).draw(described["vocab_size"], seed=0)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        limits: dict[str, Any] = {"kv_cache_tokens": 128, "max_num_tokens": 48, "max_batch_size": 4}
        with Executor(folder, ExecutorConfig(device=str(device), dtype=dtype, **limits)) as executor:
            sent = [Request(prompt, SamplingConfig(max_tokens=count, ignore_eos=True)) for prompt, count in requests]
            responses = executor.await_responses(executor.enqueue_requests(sent))
            steps = executor.get_latest_iteration_stats()
            _check_features(executor, requests[0][0][:20])
        for (prompt, _), (response,) in zip(requests, responses, strict=True):
            if response.result is None:
                raise SystemExit(f"{dtype}: {response.error}")
            if (gap := largest_gap(reference, prompt, response.result.token_ids)) > TIES[dtype]:
                raise SystemExit(f"{dtype}: a token lies {gap:.3g} deviations below transformers' choice")
        preemptions = sum(step.inflight_batching_stats.num_paused_requests for step in steps)
        print(f"{model} in {dtype}: greedy tokens are transformers', through {preemptions} preemptions")
        _check_tiers(folder, device, dtype, requests[0][0][:40])
        _check_determinism(folder, device, dtype, [prompt[32:] for prompt, _ in requests])


def _check_determinism(folder: str, device: torch.device, dtype: str, prompts: list[list[int]]) -> None:
    """Alone, a prompt gets the low tiles of the product. Beside the others, it gets the high ones."""
    options = SamplingConfig(max_tokens=3, ignore_eos=True, return_generation_logits=True)
    limits: dict[str, Any] = {"max_batch_size": 4, "max_num_tokens": 80}
    config = ExecutorConfig(device=str(device), dtype=dtype, deterministic=True, prefix_caching=False, **limits)
    seen = set()
    with Executor(folder, config) as executor:
        for crowd in (prompts[:1], prompts):
            (response,), *_ = executor.await_responses(
                executor.enqueue_requests([Request(one, options) for one in crowd])
            )
            assert response.result is not None
            seen.add(
                torch.stack([torch.tensor(one.logits) for one in response.result.completions[0].scores])
                .numpy()
                .tobytes()
            )
    if len(seen) > 1:
        raise SystemExit("with deterministic, a request's logits depend on its batch")
    print("with deterministic, logits are the same alone and in a batch")


def _check_tiers(folder: str, device: torch.device, dtype: str, prompt: list[int]) -> None:
    """Pinned pages and the copying stream run only on a GPU. A block that came back wrong would change the scores."""
    with tempfile.TemporaryDirectory() as storage:
        tiers: dict[str, Any] = {"kv_cache_tokens": 64, "host_cache_bytes": "64MiB", "storage": storage}
        config = ExecutorConfig(device=str(device), dtype=dtype, max_batch_size=1, max_num_tokens=8, **tiers)
        results = []
        for prompts in ([prompt, prompt[::-1], prompt], [prompt]):
            with Executor(folder, config) as executor:
                results += [executor.generate(one, max_tokens=1, return_generation_logits=True) for one in prompts]
    cold, _, *warm = (torch.tensor(one.completions[0].scores[0].logits) for one in results)
    for tier, logits, result in zip(("host", "storage"), warm, results[2:], strict=True):
        if not (
            result.metrics and result.metrics.cached_tokens[tier] and (logits - cold).abs().max() < 0.2 * cold.std()
        ):
            raise SystemExit(f"a block did not come back from {tier} as it was")
    print("blocks come back from host memory and from storage")


def _check_features(executor: Executor, prompt: list[int]) -> None:
    """Block copies, edits and rows that are read back all have code of their own for a GPU."""
    options: dict[str, Any] = {"max_tokens": 2, "allowed_token_ids": [5, 6], "logit_bias": {6: 99}, "logprobs": 1}
    first, second = executor.generate(prompt, n=2, **options).completions
    sums = [one.cumulative_logprob or 0.0 for one in (first, second)]
    if not (first.token_ids == second.token_ids == [6, 6] and sums[0] < 0 and abs(sums[0] - sums[1]) < 0.3):
        raise SystemExit(f"two forks gave {first} and {second}")


@torch.no_grad()
def largest_gap(reference: Any, prompt: list[int], answer: list[int]) -> float:
    token_ids = torch.tensor([prompt + answer], device=reference.device)
    logits = reference(token_ids).logits[0, len(prompt) - 1 : -1]
    chosen = logits.gather(1, token_ids[0, len(prompt) :, None])[:, 0]
    return float(((logits.amax(1) - chosen) / logits.std(1)).max())
