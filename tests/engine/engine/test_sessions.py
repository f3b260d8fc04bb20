"""Sessions and deadlines. A turn must get what its whole prompt would get by itself."""

import asyncio
import time

import pytest

from headrace import RequestError, UnavailableError
from support.checkpoints import SMOLLM, random_ids, tokenizer_of
from support.library import open_executor, request, run_together

A, B, C = (random_ids(40, seed) for seed in range(3))
SAME = {"max_tokens": 8, "ignore_eos": True}
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def executor(tiny):
    with open_executor(tiny, sink_token_length=4) as opened:
        yield opened


def answer(executor, prompt, **options):
    return executor.generate(prompt, **SAME | options).token_ids


def test_continuing_branching_dropping_and_replacing(executor):
    session = {"session_id": executor.open_session()}
    a = answer(executor, A, **session)
    b = answer(executor, A + a + B)
    cases = [
        (B, {}, A + a + B),
        (C, {}, A + a + B + b + C),
        (C, {"continue_from": 1}, A + a + C),
        (C, {"continue_from": 3, "session_offset": 50}, A + a + B[:2] + C),
        (C, {"continue_from": 2, "drop_previous_output": True}, A + a + B + C),
        (A, {"session_replace": True}, A + a + B + b + A),
        ([], {"continue_from": 1}, A + a),
        (B, {"continue_from": 0}, B),
        (A, {"continue_from": 1, "session_replace": True}, A + a + A),
    ]
    for turn, (own, options, whole) in enumerate(cases, 2):
        result = executor.generate(own, **SAME | session | options)
        assert (result.session_turn, result.num_input_tokens) == (turn, len(whole))
        assert result.token_ids == answer(executor, whole)
    for gone in (2, 3, 6, 99):
        with pytest.raises(RequestError, match=f"continue_from is {gone}, but that turn was replaced"):
            answer(executor, A, continue_from=gone, **session)
    with pytest.raises(RequestError, match="session_offset is 49, but turn 1 ends at token 48"):
        answer(executor, A, continue_from=1, session_offset=49, session_replace=True, close_session=True, **session)
    assert answer(executor, B, continue_from=10, **session) == answer(executor, whole + result.token_ids + B)
    executor.close_session(session["session_id"])
    with pytest.raises(RequestError, match="session_id is unknown"):
        answer(executor, A, **session)


def test_a_turn_keeps_its_best_beam_and_scores_only_its_own_input(executor):
    first = executor.generate(A, open_session=True, beam_width=3, **SAME)
    scoring = {"prompt_logprobs": 0, "return_context_logits": True, "max_tokens": 0}
    own = executor.generate(B, session_id=first.session_id, close_session=True, **scoring)
    whole = executor.generate(A + first.token_ids + B, **scoring)
    assert (own.prompt_scores, own.num_cached_tokens) == (whole.prompt_scores[-39:], 32)
    assert (own.context_logits == whole.context_logits[-40:]).all()


def test_turns_sent_at_once_wait_for_each_other_and_replacing_aborts(executor):
    session = {"session_id": executor.open_session()}
    a, b = run_together(executor, [request(own, **SAME | session) for own in (A, B)])
    assert b.token_ids == answer(executor, A + a.token_ids + B)
    replacing = request(B, continue_from=1, session_replace=True, **SAME | session)
    results = run_together(executor, [request(C, **ENDLESS | session), request(C, **session), replacing])
    assert [one.finish_reason for one in results] == ["abort", "abort", "length"]
    assert results[2].token_ids == b.token_ids


def test_a_resumable_request_takes_input_as_it_arrives(executor):
    async def converse():
        answered, results = asyncio.Event(), []

        async def inputs():
            yield request(A, max_tokens=0)
            yield B
            await answered.wait()
            yield C

        async for result in executor.stream_resumable(inputs(), **SAME):
            results.append(result)
            if result.is_final and result.session_turn == 2:
                answered.set()
        return results

    results, b = asyncio.run(converse()), answer(executor, A + B)
    assert [token for one in results for token in one.token_ids] == b + answer(executor, A + B + b + C)
    assert [one.num_cached_tokens for one in results if one.is_final][1:] == [32, 64]
    with pytest.raises(RequestError, match="session_id is unknown"):
        answer(executor, A, session_id=results[0].session_id)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_kv_is_kept_while_memory_allows_and_recomputed_when_not(tiny, prefix_caching):
    with open_executor(tiny, kv_cache_tokens=256, prefix_caching=prefix_caching) as executor:
        session = {"session_id": executor.generate(A + B, open_session=True, **SAME).session_id, "continue_from": 1}
        results = []
        for length in (100, 240):
            for seed in range(5):
                answer(executor, random_ids(length, length + seed))
            results.append(executor.generate(C, **SAME | session))
    assert [one.num_cached_tokens for one in results] == [64, 0]
    assert results[0].token_ids == results[1].token_ids


def test_count_length_and_idle_time_are_limited(tiny):
    with open_executor(tiny, max_sessions=2, max_session_tokens=600, session_timeout=1) as executor:
        one, other = executor.open_session(), executor.open_session()
        assert (len(one), one == other) == (32, False)
        with pytest.raises(UnavailableError, match="2 sessions are open"):
            executor.open_session()
        assert len(answer(executor, A * 12, session_id=one, max_tokens=99)) == 32
        with pytest.raises(RequestError, match="with its session, the prompt has 552 tokens"):
            answer(executor, A, session_id=one)
        with pytest.raises(RequestError, match=r"holds 512 tokens.*max_session_tokens"):
            answer(executor, A * 3, session_id=one, continue_from=0)
        time.sleep(1.1)
        with pytest.raises(RequestError, match=r"idle for 1 s"):
            answer(executor, A, session_id=other)
        assert executor.open_session() != executor.open_session()


def test_a_chat_in_a_session_is_the_whole_chat():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    with open_executor(SMOLLM) as executor:
        session_id = executor.open_session()
        for max_tokens, question in ((40, "And of Italy?"), (3, "And of Spain?"), (9, "")):
            result = executor.generate(chat[-1 if len(chat) > 2 else 0 :], session_id=session_id, max_tokens=max_tokens)
            whole = tokenizer_of(SMOLLM).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert result.num_input_tokens == len(whole)
            assert result.token_ids == executor.generate(whole, max_tokens=max_tokens).token_ids
            chat += [{"role": "assistant", "content": result.text}, {"role": "user", "content": question}]


def test_a_deadline_aborts_a_running_a_queued_and_a_held_request(tiny):
    with open_executor(tiny, sink_token_length=4, max_batch_size=1, request_timeout=0.5) as executor:
        session = {"session_id": executor.open_session()}
        requests = [request(A, **ENDLESS | session), request(B, timeout=0.05), request(C, timeout=0.05, **session)]
        *late, patient = run_together(executor, [*requests, request(C, timeout=300, **SAME)])
    endings = [(one.finish_reason, one.completions[0].stop_reason, bool(one.token_ids)) for one in late]
    assert endings == [("abort", "timeout", True), *[("abort", "timeout", False)] * 2]
    assert patient.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continue_from": 1}, "continue_from would have no effect without session_id"),
        ({"close_session": True}, "close_session would have no effect without session_id"),
        ({"open_session": True, "session_id": "mine"}, "the engine chooses the id"),
        ({"open_session": True, "echo": True}, "echo cannot be combined with a session"),
        ({"timeout": 0}, "timeout must be a number above 0"),
        ({"retention_ranges": [{"start": 5, "end": 5}]}, "bad range at index 0: end is 5"),
        ({"retention_ranges": [{"priorty": 5}]}, "did you mean 'priority'"),
        ({"retention_ranges": [{"priority": 101}]}, "priority must be an integer from 0 to 100"),
    ],
)
def test_wrong_options_are_refused(executor, options, message):
    with pytest.raises(RequestError, match=message):
        executor.generate(A, **options)
