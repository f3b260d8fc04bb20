"""Costly requests on a real server, beside clients that they must not hold up."""

import json

import pytest

from support.checkpoints import random_ids
from support.serving import ENDLESS, eventually

WIDE = {"max_tokens": 10_000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("prompt_length", "options"),
    [(131_000, {"max_tokens": 1}), (8, WIDE | {"n": 128}), (8, WIDE | {"beam_width": 128, "n": 1})],
    ids=["long prompt", "samples in all rows", "beams in all rows"],
)
def test_short_requests_are_answered_while_a_costly_one_runs(crowded, prompt_length, options):
    costly = crowded.call(input_ids=random_ids(prompt_length, seed=0), sampling_parameters=json.dumps(options))
    neighbor = None
    try:
        eventually(lambda: crowded.operate("loads")["running"] == 1)
        neighbor = crowded.call(**ENDLESS)
        num_tokens = 0
        while num_tokens < 200:
            num_tokens += len(neighbor.next()["output_ids"])
        assert len(crowded.generate(input_ids=[7, 8], max_tokens=4, ignore_eos=True)["output_ids"]) == 4
        assert crowded.operate("loads")["running"] == 2
    finally:
        costly.cancel()
        if neighbor is not None:
            neighbor.cancel()
        crowded.await_idle()
