"""On the CPU, and on a GPU if deterministic, logits are the same to the bit, whatever else the engine does."""

import pytest

from headrace.engine.core import EngineCore
from support.checkpoints import SMOLLM, random_ids
from support.library import open_executor, preemptions, request, run_together

SHARED = random_ids(64, seed=0)
OPTIONS = [{}, {"temperature": 1.3, "top_p": 0.9, "seed": 1}, {"top_k": 50, "seed": 2, "frequency_penalty": 0.5}]
PRECISIONS = {dtype: {"dtype": dtype} for dtype in ("float32", "bfloat16", "float16")} | {
    scheme: {"quantization": scheme} for scheme in ("int8", "int4")
}
REQUESTS = [
    request(
        SHARED[: 64 * (index % 2)] + random_ids(length, seed=length),
        max_tokens=40,
        ignore_eos=True,
        **OPTIONS[index % 3],
    )
    for index, length in enumerate([1, 2, 31, 32, 33, 65])
]


@pytest.fixture
def logits_seen(monkeypatch):
    """Every row of logits that was sampled from, by prompt and position."""
    seen, launch = {}, EngineCore._launch

    def record(engine, plan, metadata):
        launch(engine, plan, metadata)
        sampling = [(scheduled.sampled_output, scheduled.sequence) for scheduled in plan.scheduled if scheduled.samples]
        for output, sequence in [*enumerate(plan.fast_decodes.sequences), *sampling]:
            key = tuple(sequence.request.params.prompt_token_ids), sequence.length
            seen.setdefault(key, set()).add(engine.runner._logits[output].numpy().tobytes())

    monkeypatch.setattr(EngineCore, "_launch", record)
    return seen


@pytest.mark.parametrize(
    ("real_model", "precision"),
    [
        *((None, precision) for precision in PRECISIONS),
        *(pytest.param(SMOLLM, precision, marks=pytest.mark.slow) for precision in ("bfloat16", "int8")),
        pytest.param(SMOLLM, "int4", marks=pytest.mark.sweep),
        *(pytest.param(SMOLLM, precision, marks=pytest.mark.sweep) for precision in ("float32", "float16")),
    ],
)
def test_alone_in_a_crowd_chunked_cached_and_preempted(tiny, logits_seen, real_model, precision):
    def engine(**options):
        return open_executor(real_model or tiny, device="cpu", **PRECISIONS[precision], **options)

    def tokens(results):
        return [result.token_ids for result in results]

    with engine(prefix_caching=False, chunked_prefill=False, threads=1) as executor:
        alone = tokens(run_together(executor, [one])[0] for one in REQUESTS)
        assert tokens(run_together(executor, REQUESTS)) == alone
    with engine(max_num_tokens=13, threads=3) as executor:
        assert tokens(run_together(executor, REQUESTS)) == alone
        cached = run_together(executor, REQUESTS)
        assert tokens(cached) == alone
        assert [result.num_cached_tokens for result in cached] == [0, 64, 0, 64, 32, 128]
    for overlap in (False, True):
        with engine(kv_cache_tokens=192, overlap=overlap, prefix_caching=overlap) as executor:
            assert tokens(run_together(executor, REQUESTS)) == alone
            assert preemptions(executor) > 0
    assert [len(rows) for rows in logits_seen.values()] == [1] * 40 * len(REQUESTS)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_attention_window": 40, "sink_token_length": 4}], ids=["full", "window"])
def test_deterministic_cuda_kernels_keep_the_same_promise(tiny, logits_seen, options):
    requests = [request(random_ids(length, seed=length), max_tokens=3, ignore_eos=True) for length in (3, 90)]
    common = {"kernels": "cuda", "dtype": "float16", "deterministic": True, "max_batch_size": 2} | options
    with open_executor(tiny, **common) as executor:
        for one in requests:
            run_together(executor, [one])
    with open_executor(tiny, max_num_tokens=37, **common) as executor:
        run_together(executor, requests)
    assert [len(rows) for rows in logits_seen.values()] == [1] * 3 * len(requests)
