"""Policies, tiers, windows, sessions and deadlines, through Triton and in every dialect that has them."""

import json

import pytest

from support.checkpoints import COUNTING, GPT2, random_ids, tokenizer_of, write_tiny
from support.serving import Server, eventually, joined, rows
from support.stores import RemoteServer

PROMPT = random_ids(100, seed=0)
GREEDY = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("model"), vocab_size=50257, tie_word_embeddings=True)
    tokenizer_of(GPT2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def endless(model):
    """Runs one request at a time, for as long as it is let."""
    flags = "--max-attention-window=64,48", "--sink-token-length=4", "--kv-cache-tokens=256", "--kv-cache-dtype=int8"
    with Server(model, *flags, "--max-batch-size=1", "--request-timeout=3") as server:
        yield server


def ask(server, prompt=PROMPT, model="headrace", **options):
    (response,) = server.call(model, input_ids=prompt, sampling_parameters=json.dumps(GREEDY | options)).rest()
    return response


def tiers(server, prompt=PROMPT, **options):
    response = ask(server, prompt, return_metrics=True, **options)
    cached = json.loads(response["request_metrics"][0])["cached_tokens"]
    return response["output_ids"], {tier: count for tier, count in cached.items() if count}


def core(server, prompt, **inputs):
    tensors = {"input_ids": prompt, "input_lengths": len(prompt), "request_output_len": 1, "return_perf_metrics": True}
    return server.call("tensorrt_llm", **rows(**tensors | inputs)).rest()[0]


@pytest.mark.slow
def test_blocks_come_from_the_host_and_outlive_the_server(model):
    with RemoteServer() as store:
        flags = "--kv-cache-tokens=128", f"--storage={store.url}", "--storage-write-policy=write_back"
        with Server(model, "--dialects=native", "--host-cache-bytes=1MiB", *flags) as server:
            (wanted, _), _, warm = (tiers(server, prompt) for prompt in (PROMPT, random_ids(120, 1), PROMPT))
            assert warm == (wanted, {"host": 96})
            eventually(lambda: server.metric("cached_tokens_by_tier_total", tier="host") == 96)
            assert [server.metric(name) for name in ("kv_blocks_onboarded_total", "host_blocks_used")] == [3, 6]
            assert not store.client.keys()
        with Server(model, "--dialects=tensorrt_llm,native", "--batching-type=static", *flags) as server:
            assert tiers(server) == (wanted, {"storage": 96})
            names = {name for name, _, _ in server.scrape()}
            assert ("nv_trt_llm_v1_metrics" in names, "nv_trt_llm_inflight_batcher_metrics" in names) == (True, False)


def test_a_stream_outgrows_the_pool_and_the_models_context(endless):
    assert ask(endless, random_ids(600, seed=0), max_tokens=200, timeout=300)["num_output_tokens"] == [200]


def test_a_deadline_ends_a_request_in_each_dialect(endless):
    assert endless.generate(text_input=COUNTING, ignore_eos=True)["finish_reason"] == "abort"
    answer = endless.generate(text_input=COUNTING, ignore_eos=True, timeout=0.1, return_metrics=True)
    events = json.loads(answer["request_metrics"])["events"]
    assert (answer["finish_reason"], events[-1]["timestamp"] - events[0]["timestamp"] < 3) == ("abort", True)
    options = json.dumps({"max_tokens": 99999, "ignore_eos": True, "timeout": 0.25})
    errors = [endless.post("vllm_model", text_input=COUNTING, sampling_parameters=options)[1]]
    errors += [
        endless.post(model, text_input=COUNTING, max_tokens=99999, end_id=-1, request_timeout=0.25)[1]
        for model in ("ensemble", "tensorrt_llm_bls")
    ]
    assert ["timed out after 0.25 s" in one["error"] for one in errors] == [True] * 3
    endless.await_idle()
    assert endless.metric("requests_total", outcome="timeout") == 5


def test_priority_preempts_in_each_dialect(endless):
    options = json.dumps({"ignore_eos": True, "timeout": 300})
    patient = endless.call(text_input=COUNTING, stream=True, sampling_parameters=options)
    for model, urgent in (
        ("headrace", {"priority": -1}),
        ("vllm_model", {"sampling_parameters": '{"priority": -1}'}),
        ("ensemble", {"max_tokens": 2, "request_priority": -1}),
    ):
        eventually(lambda: endless.metric("requests_running") == 1 and endless.metric("requests_waiting") == 0)
        before = endless.metric("preemptions_total")
        endless.generate(model, text_input=COUNTING, **urgent | ({"max_tokens": 2} if model == "headrace" else {}))
        eventually(lambda before=before: endless.metric("preemptions_total") == before + 1)
    patient.cancel()
    endless.await_idle()


def test_a_session_spans_models_and_takes_input_while_it_answers(endless):
    session = {"session_id": endless.generate(open_session=True)["session_id"]}
    options = json.dumps(GREEDY | session | {"max_tokens": 100})
    first = endless.call(input_ids=PROMPT, stream=True, sampling_parameters=options)
    responses = [first.next()]
    second = ask(endless, [5, 6], "headrace_unary", **session)
    whole = PROMPT + joined(responses + first.rest(), "output_ids") + [5, 6]
    assert [second[name] for name in ("session_turn", "num_input_tokens", "num_cached_tokens")] == [[2], [202], [192]]
    assert second["output_ids"] == ask(endless, whole)["output_ids"]
    assert endless.generate(close_session=True, **session)["finish_reason"] == "stop"
    assert "session_id is unknown" in ask(endless, **session)["error"]


def test_salts_and_retention_in_each_dialect(cramped):
    def reused(prompt, **inputs):
        return core(cramped, prompt, **inputs)["kv_cache_reused_blocks"][0][0]

    kept, plain = random_ids(70, seed=71), random_ids(70, seed=72)
    ranges = {"starts": [0], "ends": [-1], "priorities": [90], "durations_ms": [20_000]}
    retention = {f"retention_token_range_{name}": values for name, values in ranges.items()}
    assert [reused(kept, **retention, retention_decode_priority=9), reused(plain), reused(plain)] == [0, 0, 2]
    assert [reused(plain, cache_salt=salt) for salt in "aab"] == [0, 2, 0]
    for seed in range(4):
        reused(random_ids(200, seed))
    assert [reused(kept), reused(plain)] == [2, 0]
    refusal = core(cramped, kept, **retention | {"retention_token_range_ends": [1, 2]})
    assert "retention_token_range_ends has 2 values, for 1 starts" in refusal["error"]

    cramped.generate("vllm_model", text_input=COUNTING * 9, sampling_parameters='{"cache_salt": "v"}')
    answers = [cramped.generate(text_input=COUNTING * 9, max_tokens=1, cache_salt=salt) for salt in "vw"]
    assert [one["num_cached_tokens"] for one in answers] == [64, 0]
