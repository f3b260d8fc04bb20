"""A costly grammar or word list slows or fails only its own request, on the real server."""

import json
import signal

import psutil
import pytest

from support.grammars import AMBIGUOUS, grammar_processes, reference_chain
from support.serving import ENGINE, joined

NEIGHBOR = {"text_input": "Hello", "max_tokens": 200, "ignore_eos": True}
BAD_WORDS = [f"word {index}" for index in range(1023)] + ["z" * 1024]


def options(**values):
    return {"sampling_parameters": json.dumps(values)}


def test_a_chain_of_1500_references_is_answered_and_the_engine_lives(crowded):
    engines = crowded.children(ENGINE)
    wanted = crowded.generate(**NEIGHBOR)["text_output"]
    neighbor = crowded.events(**NEIGHBOR)
    first = next(neighbor)
    answer = crowded.generate(text_input="Hi", **options(structured_outputs={"json": reference_chain(1500)}))
    assert answer["text_output"] in ("true", "false")
    assert joined([first, *neighbor]) == wanted
    assert crowded.children(ENGINE) == engines


def test_a_neighbor_passes_an_ambiguous_grammar(crowded):
    wanted = crowded.generate(**NEIGHBOR)["text_output"]
    slow = crowded.call(text_input="Hi", stream=True, **options(structured_outputs=AMBIGUOUS, min_tokens=9999))
    text = ""
    while len(text) < 60:  # Its masks grow slower with each token.
        text += joined([slow.next()])
    assert crowded.generate(**NEIGHBOR)["text_output"] == wanted
    slow.cancel()
    crowded.await_idle()


def test_1024_bad_words_hold_beside_a_neighbor(crowded):
    wanted = crowded.generate(**NEIGHBOR)["text_output"]
    letter_z, letter_y = ord("z") - 33, ord("y") - 33
    steering = {"bad_words": BAD_WORDS, "logit_bias": {letter_z: 99, letter_y: 50}, "max_tokens": 1100}
    costly = crowded.events(text_input="Hi", **options(**steering))
    first = next(costly)
    assert crowded.generate(**NEIGHBOR)["text_output"] == wanted
    assert joined([first, *costly]) == "z" * 1023 + "y" + "z" * 76


@pytest.mark.parametrize("victim", ["worker", "fork server"])
def test_others_step_while_a_worker_stands_still_and_its_request_survives_its_death(crowded, victim):
    steering = options(structured_outputs={"regex": "([a-z][0-9]){500}"}, max_tokens=2000, temperature=1, seed=1)
    wanted = crowded.generate(text_input="Hi", **steering)["text_output"]
    plain = crowded.generate(**NEIGHBOR)["text_output"]
    servers, workers = grammar_processes(psutil.Process(crowded.process.pid))
    events = crowded.events(text_input="Hi", **steering)
    first = next(events)
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    try:
        assert crowded.generate(**NEIGHBOR)["text_output"] == plain
    finally:
        for process in workers if victim == "worker" else servers:
            process.kill()
    assert joined([first, *events]) == wanted
