"""Cancellation, preemption, and the metrics that show them."""

import time

import pytest

from support.checkpoints import COUNTING, random_ids
from support.serving import eventually, joined

LONG = {"max_tokens": 1000, "min_tokens": 1000}
# After this long without tokens, the histogram of token gaps takes the next 32 of them without sampling.
SAMPLES_REFILL_SECONDS = 1.7


def close_the_http_stream(server):
    events = server.events(text_input=COUNTING, **LONG)
    for _ in range(3):
        next(events)
    events.close()


def cancel_over_grpc(server):
    call = server.call(text_input=COUNTING, stream=True, parameters=LONG)
    call.next()
    call.cancel()


@pytest.mark.parametrize("leave", [close_the_http_stream, cancel_over_grpc])
def test_a_client_that_leaves_frees_its_blocks(gpt2, leave):
    gpt2.await_idle()
    tokens, cancelled = gpt2.metric("generation_tokens_total"), gpt2.metric("requests_total", outcome="cancelled")
    for _ in range(20):
        leave(gpt2)
    gpt2.await_idle()
    assert gpt2.metric("requests_total", outcome="cancelled") == cancelled + 20
    assert gpt2.metric("generation_tokens_total") - tokens < 20 * 200
    assert gpt2.generate(text_input=COUNTING, max_tokens=2)["text_output"] == " 5,"


def test_the_server_survives_clients_that_leave_unstreamed_requests(gpt2):
    connections = [
        gpt2.send("/v2/models/headrace/generate", {"text_input": COUNTING, "max_tokens": 60}) for _ in range(20)
    ]
    time.sleep(0.2)
    for connection in connections:
        connection.close()
    gpt2.await_idle()
    assert gpt2.generate(text_input=COUNTING, max_tokens=2)["text_output"] == " 5,"


def test_a_queued_request_is_cancelled_before_it_runs(cramped):
    cramped.await_idle()
    started = cramped.metric("prompt_tokens_total")
    running = cramped.call(input_ids=random_ids(100, seed=1), stream=True, parameters={"ignore_eos": True})
    running.next()
    queued = cramped.call(input_ids=random_ids(500, seed=2))
    eventually(lambda: cramped.metric("requests_waiting") == 1)
    queued.cancel()
    eventually(lambda: cramped.metric("requests_waiting") == 0)
    running.cancel()
    cramped.await_idle()
    assert cramped.metric("prompt_tokens_total") == started + 100


@pytest.mark.slow
def test_preempted_requests_resume_with_their_own_tokens(cramped, gpt2):
    def start(server, seed):
        options = {"min_tokens": 200, "max_tokens": 200, "seed": seed, "top_k": 50, "frequency_penalty": 0.5}
        return server.call(input_ids=random_ids(32, seed), stream=True, parameters=options)

    roomy = [joined(call.rest(), "output_ids") for call in [start(gpt2, seed) for seed in range(7)]]
    before = cramped.metric("preemptions_total")
    calls = [start(cramped, seed) for seed in range(7)]
    eventually(lambda: cramped.metric("requests_running") == 7)
    youngest = start(cramped, 7)
    eventually(lambda: cramped.metric("preemptions_total") > before)
    youngest.cancel()
    assert [joined(call.rest(), "output_ids") for call in calls] == roomy
    assert {len(answer) for answer in roomy} == {200}
    cramped.await_idle()


def test_counters_agree_with_what_clients_saw(gpt2):
    def read():
        gpt2.await_idle()
        histograms = "queue_time", "time_to_first_token", "time_between_tokens", "request_duration"
        names = "prompt_tokens_total", "generation_tokens_total", *(f"{name}_seconds_count" for name in histograms)
        outcomes = [gpt2.metric("requests_total", outcome=outcome) for outcome in ("success", "error", "cancelled")]
        return [*outcomes, *map(gpt2.metric, names), gpt2.metric("request_duration_seconds_sum")]

    before = read()
    time.sleep(SAMPLES_REFILL_SECONDS)
    began = time.monotonic()
    for _ in range(5):
        gpt2.generate(text_input=COUNTING, max_tokens=7)
    waited = time.monotonic() - began
    for _ in range(3):
        gpt2.post(text_input=" a" * 2000)
    *counts, seconds = (now - then for now, then in zip(read(), before, strict=True))
    assert counts == [5, 3, 0, 40, 35, 5, 5, 30, 5]
    assert 0 < seconds < waited


def test_each_token_of_a_step_with_drafts_has_a_gap(gpt2):
    gpt2.await_idle()
    before = gpt2.metric("time_between_tokens_seconds_count")
    time.sleep(SAMPLES_REFILL_SECONDS)
    gpt2.generate(text_input=" red green blue" * 8, max_tokens=30, min_tokens=30, temperature=0)
    gpt2.await_idle()
    assert gpt2.metric("time_between_tokens_seconds_count") - before == 29


def test_cache_hits_are_counted(gpt2):
    gpt2.await_idle()
    before = gpt2.metric("cached_prompt_tokens_total")
    for _ in range(2):
        gpt2.generate(input_ids=random_ids(70, "counted"), max_tokens=1)
    gpt2.await_idle()
    assert gpt2.metric("cached_prompt_tokens_total") == before + 64
    assert 2 <= gpt2.metric("kv_blocks_cached") < gpt2.metric("kv_blocks_capacity")
