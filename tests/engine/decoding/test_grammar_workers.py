"""Whatever a client's grammar does to its worker, only that request can fail."""

import dataclasses
import json
import random
import re
import signal
import subprocess
import sys

import jsonschema
import psutil
import pytest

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
from headrace.decoding.grammar_workers import limits, serving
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
    server = workers_of(executor)._fork_server
    if server is not None:
        server._process.kill()
        server._process.wait()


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
    executor.generate("Hi", max_tokens=1, structured_outputs=LONG_WORD)  # This starts the fork server.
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
        return [
            [(completion.token_ids, completion.finish_reason) for completion in result.completions]
            for result in run_together(opened, requests)
        ]

    wanted = answers(executor)
    with open_executor(
        chatting, threads=1, kv_cache_tokens=320, overlap=True, max_batch_size=10, speculation="lookahead"
    ) as cramped:
        assert answers(cramped) == wanted
        monkeypatch.setattr(core, "_MAX_MASK_WAIT_SECONDS", 0)
        assert answers(cramped) == wanted
        assert preemptions(cramped)
        server = fork_server_of(cramped)
        started = [server, *server.children()]
    eventually(lambda: not any(map(is_alive, started)))


def test_logits_processors_go_on_from_what_another_replica_has_answered(executor, monkeypatch):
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
from headrace.decoding.grammar_workers.processes import ForkServer
assert "torch" not in sys.modules
tokenizer = ByteLevelBPETokenizer()
tokenizer.train_from_iterator([], 256, show_progress=False)
tokenizer = types.SimpleNamespace(serialized=tokenizer.to_str())
server = ForkServer(types.SimpleNamespace(tokenizer=tokenizer, logits_size=256, eos_token_ids=[0]))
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


# The cases below come from seeded generators. Hypothesis would mix in constants from whichever of the project's modules
# are imported, so even with `derandomize` its examples would change with the source and with the other tests in a run.
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "maximum": 40},
    {"type": "string", "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}$"},
    {"enum": ["é", 2, None]},
]


def random_schema(rng, depth=3):
    if depth == 0:
        return rng.choice(LEAVES)
    members = [random_schema(rng, rng.randrange(depth)) for _ in range(3)]
    return rng.choice(
        [
            _object(members[: rng.randint(0, 3)], are_required=rng.random() < 0.5),
            _nested(members[0], rng.randint(1, 3)),
            {"anyOf": members[: rng.randint(1, 3)]},
            {"allOf": members[: rng.randint(1, 2)]},
        ]
    )


def random_pattern(rng, depth=3):
    """Returns a regular expression and the same in GBNF. No match is longer than 54 characters."""
    if depth == 0:
        return rng.choice([("a", '"a"'), ("bc", '"bc"'), ("[0-9]", "[0-9]"), ("[x-z]", "[x-z]")])
    first_regex, first_gbnf = random_pattern(rng, depth - 1)
    second_regex, second_gbnf = random_pattern(rng, rng.randrange(depth))
    repeat = f"{{1,{rng.randint(1, 3)}}}"
    return rng.choice(
        [
            (f"({first_regex}|{second_regex})", f"({first_gbnf} | {second_gbnf})"),
            (f"({first_regex} {second_regex})", f'({first_gbnf} " " {second_gbnf})'),
            (f"({first_regex}){repeat}", f"({first_gbnf}){repeat}"),
        ]
    )


def sample(executor, neighbors_alone, described, seed):
    return beside_neighbors(executor, neighbors_alone, described, max_tokens=200, temperature=1, seed=seed)


def complete_text(response):
    assert response.error is None
    assert response.result.finish_reason == "stop"
    return response.result.text


@pytest.mark.parametrize("seed", range(12))
def test_any_schema_gets_an_answer_that_fits_or_a_refusal(executor, neighbors_alone, seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    num_references = rng.choice([0, 0, 1, 300])
    described = {"json": reference_chain(num_references, schema) if num_references else schema}
    response = sample(executor, neighbors_alone, described, seed)
    if response.error is None:
        jsonschema.validate(json.loads(complete_text(response)), schema)
    else:
        # The parts of an `allOf` may contradict each other.
        assert isinstance(response.error, RequestError)
        assert "Unsatisfiable schema" in response.error_msg


@pytest.mark.parametrize(
    ("schema", "num_references"),
    [
        (_nested({"type": "null"}, 40), 0),
        (_object([{"type": "boolean"}] * 600, are_required=False), 0),
        ({"enum": list(range(3000))}, 0),
        ({"type": "boolean"}, 3000),
    ],
    ids=["deep", "wide", "long enum", "many references"],
)
def test_a_large_schema_gets_an_answer_that_fits(executor, neighbors_alone, schema, num_references):
    described = {"json": reference_chain(num_references, schema) if num_references else schema}
    response = sample(executor, neighbors_alone, described, seed=0)
    jsonschema.validate(json.loads(complete_text(response)), schema)


REFUSALS = {
    ("regex", 500): "exceed the maximum number of nested parentheses/brackets (250)",
    ("regex", 30_000): "exceed the maximum number of nested parentheses/brackets (250)",
    ("GBNF", 30_000): "it is nested too deeply",
}
"""By syntax and depth, the cause of each refusal. All other grammars must work."""


@pytest.mark.parametrize(("depth", "is_wide"), [(0, False), (0, True), (20, False), (500, True), (30_000, False)])
@pytest.mark.parametrize("syntax", ["regex", "Lark", "GBNF"])
def test_any_grammar_gets_an_answer_that_fits_or_a_refusal(executor, neighbors_alone, syntax, depth, is_wide):
    pattern, gbnf = random_pattern(random.Random(f"{syntax} {depth} {is_wide}"))
    if is_wide:
        pattern += "".join(f"|w{index}" for index in range(500))
        gbnf += "".join(f' | "w{index}"' for index in range(500))
    if syntax == "regex":
        described = {"regex": "(" * depth + pattern + ")" * depth}
    elif syntax == "Lark":
        rules = "".join(f"r{index}: r{index + 1}\n" for index in range(depth // 10))
        described = {"grammar": f"start: r0\n{rules}r{depth // 10}: /{pattern}/"}
    else:
        described = {"grammar": f"root ::= {'(' * depth}{gbnf}{')' * depth}"}
    response = sample(executor, neighbors_alone, described, seed=depth)
    if (syntax, depth) in REFUSALS:
        assert isinstance(response.error, RequestError)
        assert REFUSALS[syntax, depth] in response.error_msg
    else:
        assert re.fullmatch(pattern, complete_text(response))


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= (("a"){1,1}){1,1}', "a"),
        ('root ::= (("a"{2}){3}){2} "b"', "a{12}b"),
        ('# A comment\nroot ::= "<" item ">"\nitem ::= ([0-9]{2})? | ("x"?){2}', "<([0-9]{2}|x{0,2})>"),
    ],
)
def test_gbnf_may_repeat_a_repetition(executor, grammar, pattern):
    assert re.fullmatch(pattern, executor.generate("Hi", max_tokens=20, structured_outputs={"grammar": grammar}).text)


def test_gbnf_may_escape_any_character(executor):
    grammar = r'root ::= "\u00e9" [\u0041-\u0041] "\u000a" "\U0001F600" "\\u0041"'
    assert executor.generate("Hi", max_tokens=40, structured_outputs={"grammar": grammar}).text == "éA\n😀\\u0041"
