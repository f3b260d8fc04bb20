"""The guides that hash their history, against the plain definitions of their bans."""

import functools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.decoding.logits_processors.token_sequences import BadSequences, NoRepeatNgrams

IDS = st.lists(st.integers(0, 2), min_size=1, max_size=24)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def banned_by(guide, state, token_ids):
    return {int(token_id) for edit in guide.edits(state, token_ids) for token_id in edit.token_ids}


def completing(runs, token_ids):
    return {run[-1] for run in runs if [*token_ids, run[-1]][-len(run) :] == list(run)}


@seeded
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple), max_size=9), IDS)
def test_exactly_the_ids_that_complete_a_bad_run_are_banned(runs, token_ids):
    assert banned_by(BadSequences(runs), None, token_ids) == completing(runs, token_ids)


@seeded
@given(
    st.integers(1, 6) | st.just(2**31 - 1), IDS, st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=40)
)
def test_exactly_the_ids_that_repeat_an_ngram_are_banned_on_every_branch(size, prompt, moves):
    guide = NoRepeatNgrams(size, prompt)
    branches = [(guide.start, prompt)]
    for back, token_id in moves:
        state, token_ids = branches[max(len(branches) - 1 - back, 0)]
        branches.append((guide.advance(state, token_id), [*token_ids, token_id]))
    for state, token_ids in branches:
        ngrams = [token_ids[start : start + size] for start in range(len(token_ids) - size + 1)]
        assert banned_by(guide, state, token_ids) == completing(ngrams, token_ids)


def test_long_runs_and_long_ngrams_are_found():
    history = np.random.default_rng(0).integers(0, 250, 2**17).tolist()
    runs = [(*history[-length:], length) for length in range(1, 1024)]
    assert banned_by(BadSequences(runs), None, history) == set(range(1, 1024))
    guide = NoRepeatNgrams(5000, history)
    state = functools.reduce(guide.advance, history[7:5006], guide.start)
    assert banned_by(guide, state, history + history[7:5006]) == {history[5006]}
