"""The library's interface."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from headrace import RequestError, UnavailableError
from headrace.runner.model_runner import ModelRunner
from support.checkpoints import random_ids
from support.library import open_executor, request, run_together

PROMPT = random_ids(40, seed=0)


@pytest.fixture
def executor(tiny):
    with open_executor(tiny, max_batch_size=2, max_queue_size=1, iter_stats_max_iterations=5) as opened:
        yield opened


@pytest.fixture
def steps(executor, monkeypatch):
    """Each step waits for a release of this semaphore."""
    permits, execute = threading.Semaphore(0), ModelRunner.execute_model
    monkeypatch.setattr(ModelRunner, "execute_model", lambda runner, step: permits.acquire() and execute(runner, step))
    yield permits
    permits.release(1000)


def test_responses_are_awaited_by_one_id_many_or_any(executor):
    ids = executor.enqueue_requests([request(PROMPT, client_id=name, max_tokens=3) for name in "abc"])
    (last,) = executor.await_responses(ids[2])
    assert (last.request_id, last.client_id, last.is_final) == (ids[2], "c", True)
    assert (executor.get_num_responses_ready(), executor.get_num_responses_ready(ids[0])) == (2, 1)
    assert [[one.client_id for one in responses] for responses in executor.await_responses(ids[1:])] == [["b"], []]
    assert [one.client_id for one in executor.await_responses()] == ["a"]
    assert executor.await_responses(timeout=timedelta(milliseconds=1)) == []


def test_a_bad_request_fails_alone(executor):
    (bad,), (good,) = executor.await_responses(
        executor.enqueue_requests([request([999]), request(PROMPT, max_tokens=1)])
    )
    assert (bad.has_error(), good.has_error()) == (True, False)
    assert bad.error_msg == "prompt has 999 at index 0; token ids are from 0 to 210"
    with pytest.raises(RequestError, match="did you mean 'top_k'"):
        executor.generate(PROMPT, topk=1)


def test_any_number_of_prompts_run_in_order_through_a_short_queue(executor):
    prompts = [random_ids(5, seed) for seed in range(30)]
    requests = [request(prompt, max_tokens=index % 7 + 1) for index, prompt in enumerate(prompts)]
    alone = [executor.generate(one.prompt, **one.sampling_config.changed()).token_ids for one in requests]
    assert [result.token_ids for result in executor.generate_many(requests, max_tokens=99)] == alone
    endless = executor.generate_many(itertools.repeat(PROMPT), max_tokens=2)
    assert len(list(itertools.islice(endless, 10))) == 10
    endless.close()
    with pytest.raises(RequestError, match="use generate_many"):
        executor.generate(["a", "b"])


def test_a_bad_prompt_among_many_is_raised_in_its_place(executor):
    results = executor.generate_many([PROMPT, [999], PROMPT], max_tokens=1)
    assert next(results).num_output_tokens == 1
    with pytest.raises(RequestError, match="999"):
        next(results)


def test_a_full_queue_refuses_at_once(executor, steps):
    ids = executor.enqueue_requests([request(PROMPT, max_tokens=1)] * 4)
    assert not executor.can_enqueue_requests()
    assert executor.await_responses(ids[0], timeout=0.01) == []
    (refusal,) = executor.await_responses(ids[3])
    assert isinstance(refusal.error, UnavailableError)
    steps.release(2)
    executor.await_responses(ids[:3])
    assert executor.can_enqueue_requests()


def test_cancelling_ends_a_running_and_a_queued_request(executor, steps):
    running, _, queued = executor.enqueue_requests([request(PROMPT, streaming=True, ignore_eos=True)] * 3)
    steps.release()
    executor.await_responses(running)
    executor.cancel_request(queued)
    executor.cancel_request(running)
    steps.release()
    (never_ran,) = executor.await_responses(queued)
    while not (last := executor.await_responses(running)[-1]).is_final:
        pass
    assert (never_ran.result.finish_reason, never_ran.result.num_output_tokens) == ("abort", 0)
    assert last.result.finish_reason == "abort"
    assert last.result.num_output_tokens in (1, 2)


def test_shutdown_aborts_open_requests_and_refuses_new_ones(executor):
    open_id = executor.enqueue_request(request(PROMPT, ignore_eos=True))
    executor.shutdown()
    assert executor.await_responses(open_id)[0].result.finish_reason == "abort"
    assert not executor.can_enqueue_requests()
    with pytest.raises(UnavailableError, match="shut down"):
        executor.generate(PROMPT)


def test_a_failed_step_fails_open_requests(executor, monkeypatch):
    monkeypatch.setattr(ModelRunner, "execute_model", lambda *_: 1 / 0)
    with pytest.raises(UnavailableError, match="the engine failed: division by zero"):
        executor.generate(PROMPT)


def test_statistics_describe_the_latest_steps(executor):
    run_together(executor, [request(PROMPT, max_tokens=7, ignore_eos=True)] * 2)
    steps, requests = executor.get_latest_iteration_stats(), executor.get_latest_request_stats()
    assert [step.iter for step in steps] == [2, 3, 4, 5, 6]
    assert executor.get_latest_iteration_stats() == []
    first, last = (json.loads(step.to_json_str()) for step in (steps[0], steps[-1]))
    assert min(first["iter_latency_ms"], first["cpu_mem_usage"]) > 0
    assert first["inflight_batching_stats"]["num_gen_requests"] == last["num_completed_requests"] == 2
    assert (first["kv_cache_stats"]["used_num_blocks"], first["kv_cache_stats"]["reused_blocks"]) == (3, 1)
    assert [(one.stage, one.num_generated_tokens) for one in requests[-1].request_stats] == [
        ("generation_complete", 7)
    ] * 2


def test_the_async_stream_joins_to_the_whole_answer(executor):
    async def collect():
        return [token async for result in executor.stream(PROMPT, max_tokens=9) for token in result.token_ids]

    assert asyncio.run(collect()) == executor.generate(PROMPT, max_tokens=9).token_ids


def test_closing_the_async_stream_cancels(executor, steps):
    async def take_one():
        async with contextlib.aclosing(executor.stream(PROMPT, ignore_eos=True)) as results:
            await anext(results)

    steps.release()
    asyncio.run(take_one())
    steps.release(1000)
    executor.generate([5], max_tokens=9, ignore_eos=True)
    assert executor.get_latest_iteration_stats()[-1].num_active_requests == 0


def test_threads_get_their_own_answers(executor):
    def answer(seed):
        return executor.generate(random_ids(9, seed), max_tokens=9).token_ids

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(30))) == list(map(answer, range(30)))


def test_only_an_executor_imports_torch_and_it_needs_no_service_packages(tiny):
    program = f"""
import sys
sys.modules["zmq"] = sys.modules["msgspec"] = None
import headrace.executor, headrace.scheduling.scheduler
assert "torch" not in sys.modules
print(headrace.Executor({str(tiny)!r}).generate([5], max_tokens=2).num_output_tokens)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"
