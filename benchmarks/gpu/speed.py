"""Times a model's workloads on random weights: on the engine, and on transformers' continuous batching."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from ceilings import Ceilings, least_seconds
from gpu.report import NOTE, Figure
from gpu.shapes import CONFIGS, TINY, WORKLOADS, sizes_of
from gpu.timeline import print_timeline
from headrace import ExecutorConfig
from headrace.engine.core import EngineCore
from headrace.models.families.spec import DecoderSpec, WeightNames
from headrace.models.heads.spec import LayerHeadSpec
from headrace.models.loading import Model, describe_decoder
from headrace.protocol.request import EngineRequest, SamplingParams, StopParams
from headrace.startup.engine import start_engine
from headrace_kernels import BLOCK_TOKENS, ops
from headrace_kernels.backends import open_kernels
from headrace_kernels.batch import BatchLimits
from workloads import Requests, Workload

VARIANTS: dict[str, dict[str, Any]] = {
    "headrace": {},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4": {"quantization": "int4"},
    "deterministic": {"deterministic": True},
}
_WITHOUT_DRAFTS: dict[str, Any] = {"speculation": "none"}
DRAFT_TOKENS = 3
DRAFTING_SEQUENCES = 32
_LARGEST_BATCH = 1024


class RandomWeights:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._empty = functools.partial(torch.empty, device=device, dtype=dtype)

    def __contains__(self, name: str) -> bool:
        # Any name can be read, but a tied head must not be.
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._empty(shape).normal_(mean=float(len(shape) == 1), std=0.02)

    def read_quantized(self, name: str, shape: tuple[int, ...]) -> None:
        return None

    def close(self) -> None:
        pass


class _RandomHeadWeights(RandomWeights):
    def __init__(self, device: torch.device, dtype: torch.dtype, draft_vocab_size: int) -> None:
        super().__init__(device, dtype)
        self._draft_vocab_size = draft_vocab_size

    def stored(self, name: str) -> torch.Tensor:
        """The only tensor that is no weight is `d2t`."""
        return torch.zeros(self._draft_vocab_size, dtype=torch.long)


@contextlib.contextmanager
def random_eagle3(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """Gives the options with which an engine that starts within it verifies whole drafts of a random EAGLE-3 head."""
    attention, mlp = spec.layers[0]
    decoder = replace(spec, layers=((replace(attention, input_norm=None), mlp),), names=WeightNames(embedding=()))
    draft_vocab_size = spec.vocab_size // 4
    weights: Any = _RandomHeadWeights(device, dtype, draft_vocab_size)
    taps = 0, spec.num_layers // 2, spec.num_layers - 1
    names = "fc", "input_layernorm", "hidden_norm"
    head = LayerHeadSpec(True, decoder, lambda: weights, taps, *names, spec.hidden_size, False, draft_vocab_size)
    with mock.patch("headrace.startup.heads.open_eagle3", return_value=head):
        yield {
            "speculation": "eagle3",
            "draft_model": "random",
            "adaptive_drafts": False,
            "max_draft_tokens": DRAFT_TOKENS,
        }


def _timed(run: Callable[[Requests], int], workload: Workload, vocabulary: int) -> float:
    run([(prompt, 2) for prompt, _ in workload.draw(vocabulary, seed=0)[:64]])
    requests = workload.draw(vocabulary, seed=1)
    began = time.perf_counter()
    generated = run(requests)
    seconds = time.perf_counter() - began
    if generated != sum(count for _, count in requests):
        raise SystemExit(f"{generated} tokens were generated, which is not what was asked for")
    return generated / seconds


def _start(device: torch.device, model: str, dtype: torch.dtype, variant: str, **options: Any) -> EngineCore:
    config = ExecutorConfig(
        device=str(device),
        kernels="cuda",
        max_batch_size=min(_LARGEST_BATCH, max(workload.requests for workload in WORKLOADS[model].values())),
        max_num_tokens=8 if model == TINY else None,
        iter_stats_max_iterations=0,
        request_stats_max_iterations=0,
        **_WITHOUT_DRAFTS | VARIANTS[variant] | options,
    )
    return start_engine(Model(describe_decoder(CONFIGS[model]), RandomWeights(device, dtype), dtype), config)


def compile_headrace(device: torch.device, model: str, dtype: torch.dtype, variant: str) -> None:
    """Fills the compiler's cache for a timing. Its small pool leaves the GPU's memory to the other stages."""
    _start(device, model, dtype, variant, kv_cache_tokens=2 * CONFIGS[model]["max_position_embeddings"]).close()


def time_headrace(
    device: torch.device, model: str, dtype: torch.dtype, variant: str, profiles: bool
) -> Iterator[Figure]:
    spec = describe_decoder(CONFIGS[model])
    versions = f"torch {torch.__version__} and Triton language {triton.__version__}"
    yield NOTE, "", f"The GPU is one {torch.cuda.get_device_name(device)}, with {versions}."
    ceilings = Ceilings.measure(device, dtype, side=64 if model == TINY else 8192)
    if variant == "headrace":
        yield NOTE, "", f"The ceiling for {model} rests on {ceilings}."
    engine = _start(device, model, dtype, variant)

    def run(temperature: float, requests: Requests) -> int:
        for index, (prompt, count) in enumerate(requests):
            engine.add(
                EngineRequest(index, prompt, StopParams(count), SamplingParams(temperature, seed=index)),
                time.monotonic(),
            )
        generated = 0
        while engine.busy:
            generated += sum(len(output.token_ids) for output in engine.step())
        return generated

    for name, workload in WORKLOADS[model].items():
        if variant == "headrace":
            yield name, "ceiling", ceilings.tokens_per_second(spec, workload)
        yield name, variant, _timed(functools.partial(run, workload.temperature), workload, spec.vocab_size)
        if profiles:
            print_timeline(functools.partial(run, workload.temperature, workload.draw(spec.vocab_size, seed=2)))
    if variant == "headrace":
        engine.close()
        share = _attention_bytes_per_second(device, model, dtype) / ceilings.bytes_per_second
        yield NOTE, "", f"At {model}'s sizes, decode attention reads at {share:.0%} of the measured bandwidth."


def time_drafts(device: torch.device, model: str, dtype: torch.dtype) -> Iterator[Figure]:
    """A random head is never right, so this times the steps, and not the tokens that a real head would gain."""
    spec = describe_decoder(CONFIGS[model])
    workload = Workload(2, (5, 5), (6, 6)) if model == TINY else Workload(DRAFTING_SEQUENCES, (128, 128), (200, 200))
    with random_eagle3(spec, device, dtype) as options:
        engine = _start(device, model, dtype, "headrace", **options)
    milliseconds = []
    for num_draft_tokens in (0, DRAFT_TOKENS):
        for index, (prompt, count) in enumerate(workload.draw(spec.vocab_size, num_draft_tokens)):
            request = EngineRequest(index, prompt, StopParams(count), max_draft_tokens=num_draft_tokens)
            engine.add(request, time.monotonic())
        times = []
        while engine.busy:
            if engine.step():
                times.append(time.perf_counter())
        milliseconds.append(1000 * float(np.median(np.diff(times))))
    engine.close()
    plain, drafting = milliseconds
    steps = f"a step of {workload.requests} sequences takes {plain:.2f} ms without drafts"
    yield NOTE, "", f"On {model} with an EAGLE-3 head, {steps}, and {drafting:.2f} ms with {DRAFT_TOKENS} tokens each."


def _attention_bytes_per_second(device: torch.device, model: str, dtype: torch.dtype) -> float:
    rows, length = (2, BLOCK_TOKENS) if model == TINY else (256, 2048)
    kernels = open_kernels("cuda", device, dtype)
    sizes = sizes_of(model)
    indices = np.arange(rows, dtype=np.int32)
    batch = kernels.batch(BatchLimits(rows, rows, length), sizes.num_heads // sizes.num_kv_heads, sizes.num_kv_heads)
    table = batch.block_tables[0]
    table.copy_(torch.randperm(table.numel()).view(table.shape))
    pool = kernels.kv_pool(table.numel(), kernels.block_format(1, sizes.num_kv_heads, sizes.head_dim)).normal_()
    qkv, out = (kernels.buffer(rows, (sizes.num_heads + more) * sizes.head_dim) for more in (2 * sizes.num_kv_heads, 0))
    attention = ops.Attention(qkv, out, ops.PagedKV(pool[:, 0], table, sizes.num_heads, sizes.head_dim), 1.0)
    program = kernels.build([attention], batch)
    ones = np.ones_like(indices)
    shape = batch.describe_step(indices, ones * (length - 1), ones, ones > 0)
    program.tune()
    program.capture(shape)
    return pool.nbytes / least_seconds(device, lambda: program.run(shape))


def time_transformers(device: torch.device, model: str, dtype: torch.dtype) -> Iterator[Figure]:
    from transformers import ContinuousBatchingConfig

    batching = None  # On a real GPU, it sizes its own cache.
    if model == TINY:
        # The peer's own use of a GPU is not simulated.
        device = torch.device("cpu")
        batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    with device:
        peer: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[model]), dtype=dtype).eval()

    def run(manager: Any, requests: Requests) -> int:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)
        return sum(len(manager.get_result(timeout=60).generated_tokens) for _ in requests)

    for name, workload in WORKLOADS[model].items():
        sampling: dict[str, Any] = {"do_sample": True, "temperature": workload.temperature, "top_k": 0}
        generation = GenerationConfig(eos_token_id=-1, **sampling if workload.temperature else {})
        with peer.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:
            yield name, "transformers", _timed(functools.partial(run, manager), workload, peer.config.vocab_size)
