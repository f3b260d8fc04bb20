"""Whatever a client's grammar does to its worker, only that request can fail."""

import dataclasses
import json
import re
import signal
import subprocess
import sys

import jsonschema
import psutil
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from headrace import RequestError, UnavailableError
from headrace.decoding.grammar_workers import limits, pool, processes
from headrace.engine import core
from support.grammars import LONG_WORD, doubling, grammar_processes, reference_chain
from support.library import open_executor, preemptions, request, run_together
from support.serving import eventually, is_alive

NEIGHBORS = [
    request("Hello", max_tokens=24, ignore_eos=True),
    request("Hello", max_tokens=24, structured_outputs={"regex": "[a-z]{20}"}),
]
# The fork server of these tests has lower limits, so that they are soon reached. A mask after a "!" never ends.
LOWERED = f"""
import runpy
from headrace.guides.workers import limits, serving
follow = serving._Matcher.follow
def follow_or_spin(self, kept, token_ids):
    while 0 in token_ids:
        pass
    return follow(self, kept, token_ids)
serving._Matcher.follow = follow_or_spin
limits.COMPILE_SECONDS, limits.MASK_SECONDS, limits.MEMORY_BYTES, limits.STACK_BYTES = {{}}
runpy.run_module("{processes.FORK_SERVER}", run_name="__main__")
"""


@pytest.fixture(scope="module")
def executor(chatting):
    with open_executor(chatting, threads=1, max_batch_size=16, kv_cache_tokens=8192) as opened:
        yield opened


@pytest.fixture(scope="module")
def neighbors_alone(executor):
    return [result.token_ids for result in run_together(executor, NEIGHBORS)]


def workers_of(executor):
    return executor._loop.engine.grammar_workers


def fork_server_of(executor):
    return psutil.Process(workers_of(executor)._fork_server._process.pid)


def end_fork_server(executor):
    executor.generate("a", max_tokens=1, structured_outputs=LONG_WORD)
    server = fork_server_of(executor)
    server.kill()
    eventually(lambda: not is_alive(server))


@pytest.fixture
def lower_limits(executor, monkeypatch):
    def lower(compile_seconds=10, mask_seconds=2, memory=2**30, stack=2**28):
        end_fork_server(executor)
        script = LOWERED.format((compile_seconds, mask_seconds, memory, stack))
        monkeypatch.setattr(processes, "module_command", lambda _, given: [sys.executable, "-c", script, *given])

    yield lower
    end_fork_server(executor)


def beside_neighbors(executor, neighbors_alone, described, **options):
    ids = executor.enqueue_requests([request("Hi", structured_outputs=described, **options), *NEIGHBORS])
    (response,), *others = executor.await_responses(ids, timeout=300)
    assert [other.result.token_ids for (other,) in others] == neighbors_alone
    return response


@pytest.mark.parametrize(
    ("lowered", "described", "cause"),
    [
        ({"stack": 2**20}, {"json": reference_chain(1500)}, "nested too deeply for a stack"),
        ({"compile_seconds": 0.3}, doubling(), "compiling it takes more than the limit"),
        ({"memory": 2**22, "stack": 2**21}, {"regex": "|".join(map(str, range(40_000)))}, "MiB of memory"),
        ({"mask_seconds": 0.3}, {"regex": "a!b"}, "one of its masks takes more than the limit"),
    ],
    ids=["stack", "compile time", "memory", "mask time"],
)
def test_a_grammar_past_a_limit_is_refused_alone(executor, neighbors_alone, lower_limits, lowered, described, cause):
    lower_limits(**lowered)
    response = beside_neighbors(executor, neighbors_alone, described, max_tokens=9)
    assert isinstance(response.error, RequestError)
    assert cause in response.error_msg


def test_a_request_goes_on_when_another_with_its_grammar_ends_their_worker(executor, lower_limits):
    lower_limits(mask_seconds=0.3)
    options = {"structured_outputs": {"regex": "[a-z]{9}[a-z!][a-z]{50}"}, "max_tokens": 99}
    innocent = request("Hi", logit_bias={0: -99}, **options)
    (alone,) = run_together(executor, [innocent])
    ids = executor.enqueue_requests([request("Hi", logit_bias={0: 99}, **options), innocent])
    (refused,), (beside,) = executor.await_responses(ids, timeout=300)
    assert "one of its masks takes more" in refused.error_msg
    assert beside.result.token_ids == alone.token_ids


def test_grammars_together_have_a_memory_limit(executor, monkeypatch):
    monkeypatch.setattr(limits, "TOTAL_MEMORY_BYTES", 0)
    monkeypatch.setattr(limits, "UNCOUNTED_BYTES", 0)
    with pytest.raises(RequestError, match="all grammars together may have"):
        executor.generate("Hi", structured_outputs={"json": reference_chain(200)})


def test_slow_compiles_hold_up_no_other_and_stop_when_cancelled(executor, neighbors_alone):
    server = fork_server_of(executor)
    earlier = set(server.children())
    slow = executor.enqueue_requests([request("Hi", structured_outputs=doubling(letter)) for letter in "abcdef"])
    assert executor.generate("Hi", structured_outputs={"choice": ["not cached"]}).text == "not cached"
    for request_id in slow:
        executor.cancel_request(request_id)
    assert [response.result.finish_reason for (response,) in executor.await_responses(slow)] == ["abort"] * 6
    eventually(lambda: len(set(server.children()) - earlier) == 1, seconds=5)


def test_the_cache_of_compiled_grammars_is_bounded(executor, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_SPARE_WORKERS", 2)
    words = [f"word {index}" for index in range(24)]
    results = run_together(executor, [request("Hi", structured_outputs={"choice": [word]}) for word in words])
    assert [result.text for result in results] == words
    eventually(lambda: len(fork_server_of(executor).children()) == 2)


@pytest.mark.parametrize("victim", ["worker", "fork server"])
def test_an_answer_is_the_same_if_its_worker_stands_still_and_is_killed(executor, neighbors_alone, victim):
    options = {"structured_outputs": {"regex": "([a-z][0-9]){300}"}, "temperature": 1, "seed": 3, "max_tokens": 999}
    wanted = executor.generate("Hi", **options).token_ids
    server = fork_server_of(executor)
    request_id = executor.enqueue_request(request("Hi", streaming=True, **options))
    responses = executor.await_responses(request_id, timeout=60)
    workers = server.children()
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    assert run_together(executor, NEIGHBORS[:1])[0].token_ids == neighbors_alone[0]
    for process in workers if victim == "worker" else [server]:
        process.kill()
    while not responses[-1].result.is_final:
        responses += executor.await_responses(request_id, timeout=60)
    assert [token_id for response in responses for token_id in response.result.token_ids] == wanted
    eventually(lambda: not any(map(is_alive, workers)))


def test_a_request_fails_if_no_worker_can_start(executor, monkeypatch):
    end_fork_server(executor)
    monkeypatch.setattr(processes, "module_command", lambda *_: ["false"])
    with pytest.raises(UnavailableError, match="grammar worker"):
        executor.generate("Hi", structured_outputs=LONG_WORD)


def test_late_masks_preemption_and_drafts_change_no_token(executor, chatting, monkeypatch):
    described = {"regex": "(ab|ba|c[0-9]){12,20}"}
    ways = [{}, {"n": 3, "temperature": 1, "seed": 2}, {"beam_width": 3}, {"max_tokens": 24}, {"beam_width": 2}]
    requests = [request("abab" * 9, structured_outputs=described, **{"max_tokens": 48} | way) for way in ways]

    def answers(opened):
        results = run_together(opened, requests)
        return [[(one.token_ids, one.finish_reason) for one in result.completions] for result in results]

    wanted = answers(executor)
    with open_executor(
        chatting, threads=1, kv_cache_tokens=320, overlap=True, max_batch_size=5, speculation="lookahead"
    ) as cramped:
        assert answers(cramped) == wanted
        monkeypatch.setattr(core, "_MAX_MASK_WAIT_SECONDS", 0)
        assert answers(cramped) == wanted
        assert preemptions(cramped)
        server = fork_server_of(cramped)
        started = [server, *server.children()]
    eventually(lambda: not any(map(is_alive, started)))


def test_guides_go_on_from_what_another_replica_has_answered(executor, monkeypatch):
    options = {"structured_outputs": {"regex": "([a-z][0-9]){60}"}, "no_repeat_ngram_size": 3, "max_tokens": 200}
    whole = executor.generate("Hi", **options).token_ids
    submit = executor._loop.submit

    def submit_resumed(requests):
        return submit(
            [dataclasses.replace(engine_request, resumed_token_ids=(tuple(whole[:81]),)) for engine_request in requests]
        )

    monkeypatch.setattr(executor._loop, "submit", submit_resumed)
    assert executor.generate("Hi", **options).token_ids == whole[81:]


def test_workers_need_no_torch_and_die_with_a_killed_engine():
    script = f"""
import os, sys, time, types
import {processes.FORK_SERVER}
from tokenizers import ByteLevelBPETokenizer
from headrace.guides.workers.processes import ForkServer
assert "torch" not in sys.modules
tokenizer = ByteLevelBPETokenizer()
tokenizer.train_from_iterator([], 256, show_progress=False)
tokenizer = types.SimpleNamespace(serialized=tokenizer.to_str())
server = ForkServer(types.SimpleNamespace(tokenizer=tokenizer, vocab_size=256, eos_token_ids=[0]))
connection = server.start(0, False)
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        try:
            eventually(lambda: grammar_processes(psutil.Process(owner.pid))[1], seconds=60)
            servers, workers = grammar_processes(psutil.Process(owner.pid))
            workers[0].send_signal(signal.SIGSTOP)  # It cannot notice anything, as if it were inside llguidance.
        finally:
            owner.kill()
    eventually(lambda: not any(map(is_alive, servers + workers)))


def _nested(schema, depth):
    for _ in range(depth):
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}
    return schema


def _object(members, are_required):
    properties = {f"k{index}": member for index, member in enumerate(members)}
    return {"type": "object", "properties": properties, "required": list(properties) if are_required else []}


LEAVES = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -5, "maximum": 40},
        {"type": "string", "maxLength": 3},
        {"type": "string", "pattern": "^[a-c]{2}$"},
        {"enum": ["é", 2, None]},
    ]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(_object, st.lists(inner, max_size=3), st.booleans()),
        st.builds(_nested, inner, st.integers(1, 3)),
        st.builds(dict, anyOf=st.lists(inner, min_size=1, max_size=3)),
        st.builds(dict, allOf=st.lists(inner, min_size=1, max_size=2)),
    ),
    max_leaves=6,
)
LARGE_SCHEMAS = st.one_of(
    st.builds(_nested, LEAVES, st.integers(20, 150)),
    st.builds(lambda leaf, width: _object([leaf] * width, False), LEAVES, st.integers(50, 600)),
    st.builds(lambda width: {"enum": list(range(width))}, st.integers(100, 3000)),
)
PATTERNS = st.recursive(
    st.sampled_from(["a", "bc", "[0-9]", "[x-z]"]),
    lambda inner: st.one_of(
        st.builds("({}|{})".format, inner, inner),
        st.builds("({} {})".format, inner, inner),
        st.builds("({}){{1,{}}}".format, inner, st.integers(1, 3)),
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=HealthCheck)


def answer_or_refusal(executor, neighbors_alone, described, seed):
    """The text if the answer is complete. It is None after a refusal, or if the answer was cut short."""
    response = beside_neighbors(executor, neighbors_alone, described, max_tokens=200, temperature=1, seed=seed)
    if response.error is not None:
        assert isinstance(response.error, RequestError)
        assert response.error_msg.startswith("structured_outputs has a ")
        return None
    return response.result.text if response.result.finish_reason == "stop" else None


@seeded
@given(SCHEMAS | LARGE_SCHEMAS, st.sampled_from([0, 0, 1, 300]), st.integers(0, 99))
@example({"type": "boolean"}, 3000, 0)
def test_any_schema_gets_an_answer_that_fits_or_a_refusal(executor, neighbors_alone, schema, num_references, seed):
    described = {"json": reference_chain(num_references, schema) if num_references else schema}
    text = answer_or_refusal(executor, neighbors_alone, described, seed)
    assert text is not None or schema != {"type": "boolean"}
    if text is not None:
        jsonschema.validate(json.loads(text), schema)


@seeded
@given(PATTERNS, st.sampled_from(["regex", "Lark", "GBNF"]), st.sampled_from([0, 0, 20, 500, 30_000]), st.booleans())
def test_any_grammar_gets_an_answer_that_fits_or_a_refusal(executor, neighbors_alone, pattern, syntax, depth, is_wide):
    if is_wide:
        pattern += "".join(f"|w{index}" for index in range(500))
    if syntax == "regex":
        described = {"regex": "(" * depth + pattern + ")" * depth}
    elif syntax == "Lark":
        rules = "".join(f"r{index}: r{index + 1}\n" for index in range(depth // 10))
        described = {"grammar": f"start: r0\n{rules}r{depth // 10}: /{pattern}/"}
    else:
        body = re.sub(r"\[.*?\]|\{.*?\}|([a-z]\w*| )", lambda one: f'"{one[1]}"' if one[1] else one[0], pattern)
        described = {"grammar": f"root ::= {'(' * depth}{body}{')' * depth}"}
    text = answer_or_refusal(executor, neighbors_alone, described, depth)
    assert text is not None or depth > 20
    assert text is None or re.fullmatch(pattern, text)
