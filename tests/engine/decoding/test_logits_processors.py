"""Biases, bans, processors and grammars."""

import json
import re

import pytest
import torch

from headrace import HeadraceError, RequestError, StartupError
from headrace.engine.core import EngineCore
from headrace.scheduling.scheduler import Scheduler
from support import processors
from support.checkpoints import SMOLLM, random_ids, reference_of
from support.library import FORMS_SLOW_ON_CUDA, open_executor, request, run_together

PROMPT = random_ids(12, seed=0)
ASK = [{"role": "user", "content": "Describe Paris."}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}, "rank": {"enum": [1, 2]}},
    "required": ["name", "big", "rank"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=FORMS_SLOW_ON_CUDA)
def executor(request, tiny):
    options = {"max_batch_size": 4, "overlap": True, "logits_processors": processors.REGISTERED}
    with open_executor(tiny, kernels=request.param, **options) as opened:
        yield opened


@pytest.fixture(scope="module")
def chat():
    with open_executor(SMOLLM, speculation="ngram") as opened:
        yield opened


def test_biases_allowed_ids_and_ngram_bans(executor, tiny):
    few = {"allowed_token_ids": [5, 6, 7]}
    cases = [few, few | {"logit_bias": {"6": 99}}, few | {"no_repeat_ngram_size": 2}]
    allowed, biased, unrepeated = (
        one.token_ids for one in run_together(executor, [request(PROMPT, max_tokens=6, **case) for case in cases])
    )
    for answer, size in ((allowed, 0), (unrepeated, 2)):
        wanted = reference_of(tiny).generate(
            torch.tensor([PROMPT]),
            max_new_tokens=6,
            no_repeat_ngram_size=size,
            prefix_allowed_tokens_fn=lambda *_: [5, 6, 7],
        )
        assert answer == wanted[0, 12:].tolist()
    assert (biased, allowed != unrepeated) == ([6] * 6, True)


def test_top_p_decays_to_greedy_and_a_reset_id_restores_it(executor):
    options = {"max_tokens": 5, "temperature": 50, "seed": 1, "logprobs": 0, "ignore_eos": True}
    plain, decayed = run_together(executor, [request(PROMPT, **options), request(PROMPT, top_p_decay=1e-6, **options)])
    reset = executor.generate(PROMPT, top_p_decay=1e-6, top_p_reset_ids=plain.token_ids[:2], **options)
    assert [place.chosen.rank == 1 for place in decayed.completions[0].scores] == [False, True, True, True, True]
    assert reset.token_ids[:3] == plain.token_ids[:3]
    assert [place.chosen.rank for place in reset.completions[0].scores[3:]] == [1, 1]


def test_processors_run_by_name_and_one_that_raises_fails_alone(executor):
    names = ["count_up", "broken", "only_even", "only_even"]
    ids = executor.enqueue_requests(
        [request([10], max_tokens=3, ignore_eos=True, logits_processors=name) for name in names]
    )
    (counted,), (failed,), (even,), _ = executor.await_responses(ids)
    assert counted.result.token_ids == [11, 12, 13]
    assert "the logits processor 'broken' failed" in failed.error_msg
    assert not any(token_id % 2 for token_id in even.result.token_ids)
    assert processors.only_even.largest_call == 2
    with pytest.raises(RequestError, match="did you mean 'count_up'"):
        executor.generate([10], logits_processors="countup")


def test_processors_come_from_entry_points_or_fail_the_start(tiny, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[headrace.logits_processors]\nup = support.processors:count_up"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with open_executor(tiny) as opened:
        assert opened.generate([10], max_tokens=1, logits_processors="up").token_ids == [11]
    with pytest.raises(StartupError, match="cannot load the logits processor 'x'"):
        open_executor(tiny, logits_processors="x=no.such:thing")


def test_banning_everything_is_an_error(executor):
    with pytest.raises(HeadraceError, match="every token is banned"):
        executor.generate(PROMPT, allowed_token_ids=[5], bad_token_sequences=[[5]])


@pytest.mark.parametrize(
    ("described", "pattern"),
    [
        ({"json": SCHEMA}, r'\{"name": ?".*", ?"big": ?(true|false), ?"rank": ?[12]\}'),
        ({"regex": r"[A-Z][a-z]{2,8}, \d{4}"}, r"[A-Z][a-z]{2,8}, \d{4}"),
        ({"choice": ["größer", "日本"]}, "größer|日本"),
        ({"grammar": 'root ::= "yes " [0-9] | "no"'}, r"yes \d|no"),
        ({"grammar": 'start: "a" /[0-9]{2}/'}, r"a\d\d"),
    ],
    ids=["schema", "regex", "choice", "GBNF", "Lark"],
)
def test_answers_fit_their_grammar_and_end(chat, described, pattern):
    ways = [{}, {"n": 3, "temperature": 3, "seed": 1, "ignore_eos": True}, {"beam_width": 3}]
    for result in run_together(
        chat, [request(ASK, max_tokens=80, structured_outputs=described, **way) for way in ways]
    ):
        for completion in result.completions:
            assert re.fullmatch(pattern, completion.text, re.DOTALL)
            assert completion.finish_reason == "stop"


def test_any_json_object_and_drafts_that_break_the_grammar(chat):
    ask = [{"role": "user", "content": 'Repeat this JSON: {"a": 1, "b": [2, 3]}'}]
    plain = chat.generate(ask, max_tokens=60, structured_outputs={"json_object": True})
    assert isinstance(json.loads(plain.text), dict)
    draft = [*plain.token_ids[:3], 2, 500, 600]
    assert (
        chat.generate(ask, max_tokens=60, structured_outputs={"json_object": True}, draft_token_ids=draft).text
        == plain.text
    )


@pytest.mark.parametrize(
    "described",
    [
        {"json": "{"},
        {"json": {"type": "nope"}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"enum": ["x" * 300000]}},
        {"regex": "(a"},
        {"regex": "a", "choice": ["b"]},
        {"choice": []},
        {"grammar": "root ::= missing"},
        {"jsno": {}},
    ],
    ids=lambda described: str(described)[:30],
)
def test_a_bad_grammar_fails_alone(chat, described):
    alone = chat.generate(ASK, max_tokens=8)
    ids = chat.enqueue_requests([request(ASK, max_tokens=8), request(ASK, structured_outputs=described)])
    (neighbor,), (refused,) = chat.await_responses(ids, timeout=60)
    assert isinstance(refused.error, RequestError)
    assert refused.error_msg.startswith("structured_outputs ")
    assert neighbor.result.token_ids == alone.token_ids


def test_a_request_can_be_cancelled_while_its_grammar_compiles(chat):
    request_id = chat.enqueue_request(request(ASK, structured_outputs={"regex": "[a-z ]{900}"}))
    chat.cancel_request(request_id)
    assert chat.await_responses(request_id)[0].result.finish_reason == "abort"


def test_a_call_that_raises_timeout_error_gets_its_own_error(executor):
    def time_out():
        raise TimeoutError("the store did not answer")

    for timeout in (None, 60):
        with pytest.raises(TimeoutError, match="the store did not answer"):
            executor._loop.call(time_out, timeout=timeout)


@pytest.mark.parametrize("mask_wait", [0.0, 10.0], ids=["late masks", "timely masks"])
def test_with_overlap_a_request_that_reads_its_tokens_gets_the_same_answer(speaking, monkeypatch, mask_wait):
    """Its forward pass starts before its last token is known. If its mask is late, that step's token is given up."""
    ways = [
        {"structured_outputs": {"regex": "([a-f]{3}-[0-9]){20}"}, "n": 2, "temperature": 1, "frequency_penalty": 0.3},
        {"structured_outputs": {"regex": "[a-z]{37}"}},
        {"no_repeat_ngram_size": 1, "temperature": 1, "top_p": 0.9, "top_p_decay": 0.8},
        {"ignore_eos": True},
    ]
    requests = [request("a" * 25, max_tokens=45, seed=3, logprobs=1, **way) for way in ways]
    with open_executor(speaking, overlap=False) as executor:
        wanted = run_together(executor, requests)
    discarded = []
    discard = Scheduler.discard_sample
    monkeypatch.setattr(Scheduler, "discard_sample", lambda *args: discarded.append(1) or discard(*args))
    monkeypatch.setattr(EngineCore, "_mask_wait_seconds", lambda engine: mask_wait)
    with open_executor(speaking, overlap=True) as executor:
        results = run_together(executor, requests)
    assert [result.completions for result in results] == [result.completions for result in wanted]
    assert bool(discarded) == (not mask_wait)
