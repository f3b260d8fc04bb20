"""Operations on requests, caches and adapters, and what is written down of requests."""

import json
import logging
import time

import pytest
from safetensors.torch import load_file

from headrace import RequestError, UnavailableError
from headrace.api.operations import OPERATIONS
from headrace.runner.model_runner import ModelRunner
from support import faults
from support.adapters import adapted_logits, write_adapter
from support.checkpoints import assert_close, logits_of, random_ids, write_tiny
from support.library import open_executor, request, run_together
from support.serving import eventually

PROMPT, LONG = random_ids(70, seed=0), {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture
def executor(tiny):
    with open_executor(tiny, overlap=True, host_cache_bytes="1MiB") as executor:
        yield executor


def start_slowly(executor, count=3):
    """Running requests, and the tokens that they will end with."""
    requests = [request(random_ids(40, seed), **LONG) for seed in range(count)]
    wanted = [result.token_ids for result in run_together(executor, requests)]
    executor.slow_down(seconds=0.05)
    ids, before = executor.enqueue_requests(requests), executor.loads()["generation_tokens"]
    eventually(lambda: executor.loads()["generation_tokens"] > before + count)
    return ids, wanted


def ends_of(executor, ids):
    executor.slow_down()
    return [response.result for (response,) in executor.await_responses(ids, timeout=60)]


def test_every_operation_is_a_method(executor):
    assert [op for op in OPERATIONS if getattr(executor, op).__doc__ != OPERATIONS[op].__doc__] == []


@pytest.mark.parametrize(("mode", "running", "waiting"), [("in_place", 3, 1), ("retract", 0, 4)])
def test_a_pause_and_a_flush_change_no_token(executor, mode, running, waiting):
    ids, wanted = start_slowly(executor)
    assert executor.pause(mode=mode)["requests"] == 3
    late = executor.enqueue_request(request(PROMPT, max_tokens=1))
    assert executor.flush_cache()["blocks"] > 0
    before = executor.loads()
    time.sleep(0.2)
    assert (before["running"], before["waiting"], before["paused"]) == (running, waiting, True)
    assert executor.loads()["generation_tokens"] == before["generation_tokens"]
    assert executor.health()["step_seconds"] > 0
    executor.resume()
    assert [result.token_ids for result in ends_of(executor, [*ids, late])[:3]] == wanted
    assert executor.loads()["tokens_used"] == 0


def test_aborts_end_requests_with_what_they_have(executor):
    ids, wanted = start_slowly(executor)
    assert [executor.abort(request_id=ids[1])["requests"], executor.abort(request_id="none")["requests"]] == [1, 0]
    assert executor.pause()["requests"] == 2
    for result, tokens in zip(ends_of(executor, ids), wanted, strict=True):
        assert (result.finish_reason, result.completions[0].stop_reason) == ("abort", "operator")
        assert 0 < len(result.token_ids) < len(tokens)
        assert result.token_ids == tokens[: len(result.token_ids)]


def test_storage_is_attached_cleared_and_detached(executor, tmp_path):
    def cached_after_a_flush():
        executor.flush_cache()
        return executor.generate(PROMPT, max_tokens=2).num_cached_tokens

    executor.attach_storage(storage=tmp_path)
    assert cached_after_a_flush() == 0
    executor.detach_storage()
    assert cached_after_a_flush() == 0
    executor.attach_storage(storage=tmp_path)
    assert cached_after_a_flush() == 64
    executor.clear_storage()
    assert cached_after_a_flush() == 0


def test_adapters_come_and_go(executor, tiny, tmp_path):
    first, second = (write_adapter(tmp_path / str(seed), tiny, seed) for seed in (1, 2))
    settings = json.loads((second / "adapter_config.json").read_text())
    from_tensors = {"tensors": load_file(second / "adapter_model.safetensors"), "config": settings}
    for folder, source in ((first, {"path": first}), (second, from_tensors)):
        executor.load_adapter(name="own", **source)
        result = executor.generate(PROMPT, max_tokens=3, lora_name="own", return_generation_logits=True)
        assert_close(logits_of(result), adapted_logits(tiny, folder, PROMPT, result.token_ids))
    assert [one["name"] for one in executor.list_adapters()["adapters"]] == ["own"]
    executor.unload_adapter(name="own")
    with pytest.raises(RequestError, match="lora_name"):
        executor.generate(PROMPT, lora_name="own")


def test_limits_change_while_serving(executor):
    executor.set_state(max_running_requests=2, max_num_tokens=16)
    assert [executor.get_state()[name] for name in ("max_running_requests", "max_num_tokens")] == [2, 16]
    run_together(executor, [request(random_ids(40, seed), max_tokens=5) for seed in range(5)])
    steps = [one.inflight_batching_stats for one in executor.get_latest_iteration_stats()]
    assert max(step.num_scheduled_requests for step in steps) == 2
    assert max(step.num_ctx_tokens for step in steps) == 16


def test_the_profiler_writes_a_trace_of_so_many_steps(executor, tmp_path):
    executor.start_profile(path=tmp_path, steps=3)
    executor.generate(PROMPT, **LONG)
    with open(executor.stop_profile()["trace"]) as file:
        assert [event.get("name") for event in json.load(file)["traceEvents"]].count("headrace step") == 3


def test_the_load_of_experts_is_recorded(tmp_path):
    with open_executor(write_tiny(tmp_path, "mixtral", num_local_experts=4)) as executor:
        executor.generate(PROMPT[:9], max_tokens=1)
        executor.start_expert_record()
        executor.generate(PROMPT, max_tokens=1)
        assert list(map(sum, executor.stop_expert_record()["tokens"])) == [2 * len(PROMPT)] * 2


def test_requests_are_logged_and_dumped_unless_they_opt_out(executor, tmp_path, caplog):
    caplog.set_level(logging.INFO, "headrace")
    executor.configure_logging(log_requests=True, request_dump_folder=tmp_path)
    executor.generate([7, 8], max_tokens=2, no_logs=True)
    result = executor.generate([5, 6], max_tokens=3)
    executor.configure_logging(log_prompts=True, request_dump_folder="none")
    executor.generate([9], max_tokens=1)
    lines = [json.loads(one.removeprefix("request ")) for one in caplog.messages if one.startswith("request ")]
    assert [(line["output_tokens"], line.get("prompt")) for line in lines] == [(3, None), (1, [9])]
    entry = json.loads(eventually(lambda: "".join(path.read_text() for path in tmp_path.iterdir())))
    assert (entry["input_ids"], entry["output_ids"]) == ([5, 6], [result.token_ids])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"n": 2, "seed": 1, "temperature": 1}, {"beam_width": 2}, {"prompt_logprobs": 1}]
)
def test_others_keep_their_answers_when_a_step_fails(tiny, monkeypatch, overlap, options):
    monkeypatch.setattr(ModelRunner, "execute_model", faults.faulty_execute_model)
    with open_executor(tiny, overlap=overlap, max_num_tokens=48) as executor:
        requests = [request(random_ids(70, seed), max_tokens=12, **options) for seed in range(3)]
        wanted = run_together(executor, requests)
        executor.flush_cache()
        faulty = [request(prompt, max_tokens=12) for prompt in (faults.RAISES, faults.NEEDS_MEMORY)]
        responses = [one for (one,) in executor.await_responses(executor.enqueue_requests(faulty + requests), 60)]
        assert [bool(response.error) for response in responses] == [True] + [False] * 4
        for response, alone in zip(responses[2:], wanted, strict=True):
            assert (response.result.completions, response.result.prompt_scores) == (
                alone.completions,
                alone.prompt_scores,
            )
        assert executor.loads()["tokens_used"] == 0


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("paws", {}, "did you mean 'pause'"),
        ("pause", {"mod": "abort"}, "did you mean 'mode'"),
        ("pause", {"mode": "gently"}, "mode must be one of"),
        ("abort", {}, "either request_id or all"),
        ("detach_storage", {}, "no storage is attached"),
        ("attach_storage", {"storage": "redis://127.0.0.1:1"}, "must be a folder"),
        ("unload_adapter", {"name": "none"}, "there is no adapter 'none'"),
        ("load_adapter", {"name": "own", "path": "/nowhere"}, "nowhere"),
        ("set_state", {"max_num_tokens": 10**6}, "its most"),
        ("stop_profile", {}, "was not started"),
        ("start_expert_record", {}, "no experts"),
        ("send_weights", {}, "there is no group"),
        ("get_weights", {"name": "norm.weigth"}, "did you mean 'model.norm.weight'"),
    ],
)
def test_a_bad_operation_names_its_fault(executor, op, arguments, message):
    with pytest.raises(RequestError, match=message):
        executor.control(op, **arguments)


def test_operations_end_with_the_engine(executor):
    executor.shutdown()
    with pytest.raises(UnavailableError, match="shut down"):
        executor.health()
