"""Tenants and costly requests beside each other, on an engine without a model and with a simulated clock."""

import itertools
import logging
from collections import Counter

import pytest

from headrace.base.tenants import ANONYMOUS, Tenant
from headrace.protocol.request import (
    BeamSearchParams,
    ClientDraft,
    EncoderInput,
    EngineRequest,
    LogitsParams,
    LogprobsParams,
    LoraRequest,
    Retention,
    SamplingParams,
    StopParams,
)
from headrace.scheduling import fairness
from support.simulation import STEP_SECONDS, attached_to, make_engine, next_token

ALICE = Tenant("alice", 2)
BOB = Tenant("bob", 2)
ENDLESS = 10**6


class Bench:
    def __init__(self, **limits):
        self.engine = make_engine(**{"blocks": 4000} | limits)
        self.scheduler = self.engine.scheduler
        self.runner = self.engine.runner
        self.scheduler.pacer.long_prompt_tokens = 99
        self.tokens = Counter()
        self.ended = []
        self._ids = itertools.count(1)

    def add(self, length=2, max_tokens=1, tenant=ANONYMOUS, token_seconds=0, **options):
        """No two prompts share a block."""
        request_id = next(self._ids)
        options = {"prompt_token_ids": [0] * length, "cache_salt": str(request_id)} | options
        request = EngineRequest(
            request_id,
            stopping=StopParams(max_tokens),
            sampling=SamplingParams(seed=request_id),
            tenant=tenant,
            **options,
        )
        self.runner.jobs[request_id] = request
        self.runner.token_seconds[request_id] = token_seconds
        self.engine.add(request, 0.0, attachments=attached_to(request))
        return request_id

    def step(self, count=1):
        for _ in range(count):
            for output in self.engine.step():
                self.tokens[output.request_id] += len(output.token_ids)
                if output.summary:
                    self.ended.append(output.request_id)
            self.runner.finish_adapter_copies()

    def steps_until_end(self, request_id, limit=60):
        for count in range(1, limit):
            self.step()
            if request_id in self.ended:
                return count
        return None

    def running(self, tenant):
        return sum(request.params.tenant == tenant for request in self.scheduler.running.values())


def test_a_flood_of_urgent_requests_neither_delays_nor_preempts_another_tenant():
    bench = Bench(rows=2)
    patient = bench.add(max_tokens=30, tenant=BOB, priority=9)
    bench.step()
    flood = [bench.add(max_tokens=3, tenant=ALICE, priority=-9) for _ in range(40)]
    assert bench.steps_until_end(patient) == 29
    assert bench.scheduler.num_preempted == 0
    assert bench.steps_until_end(bench.add(tenant=BOB, priority=9)) == 1
    assert flood[-1] not in bench.ended


@pytest.mark.parametrize("no_evict", [False, True])
def test_two_floods_get_equal_rows(no_evict):
    bench = Bench(rows=6, no_evict=no_evict)
    for _ in range(30):
        bench.add(max_tokens=20, tenant=ALICE)
    bench.step()
    for _ in range(90):
        bench.add(max_tokens=3, tenant=BOB)
    bench.step(50)
    assert bench.running(ALICE) == 3
    assert bench.scheduler.num_preempted == (0 if no_evict else 3)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("resource", ["rows", "blocks", "slots", "source_blocks"])
def test_a_tenant_that_holds_everything_gives_way(resource, overlap):
    bench = Bench(**{resource: 30 if resource == "blocks" else 3}, overlap=overlap)

    def needs(index):
        if resource == "source_blocks":
            return {"encoder_input": EncoderInput([index])}
        return {"lora": LoraRequest(str(index))} if resource == "slots" else {}

    for index in range(6):
        bench.add(30, ENDLESS, ALICE, **needs(index))
    bench.step(5)
    assert bench.running(ALICE) == 3
    assert bench.steps_until_end(bench.add(28, 1, BOB, **needs(9))) <= 4
    assert bench.scheduler.num_preempted == 1


@pytest.mark.parametrize("limit", [{"rows": 1}, {"slots": 1}])
def test_equal_tenants_take_long_turns_with_what_only_one_can_have(limit, monkeypatch):
    monkeypatch.setattr(fairness, "TURN_TOKENS", 20)
    bench = Bench(**limit)
    requests = [bench.add(2, ENDLESS, tenant, lora=LoraRequest(tenant.name)) for tenant in (ALICE, BOB)]
    bench.step(90)
    assert min(bench.tokens[request_id] for request_id in requests) >= 30
    assert bench.scheduler.num_preempted <= 4


def test_a_lack_of_blocks_preempts_the_tenant_that_holds_most():
    bench = Bench(blocks=22)
    large = bench.add(60, 20, ALICE, priority=-9)
    small = bench.add(2, 20, BOB, priority=9)
    assert bench.steps_until_end(small) <= 21
    assert bench.scheduler.find(large).num_preemptions == bench.scheduler.num_preempted == 1


def test_tenants_share_the_budget_for_prompts():
    bench = Bench(budget=8)
    for _ in range(5):
        bench.add(80, tenant=ALICE, priority=-9)
    bench.step()
    assert bench.steps_until_end(bench.add(40, tenant=BOB)) == 9


@pytest.mark.parametrize("lacks", [{"lora": LoraRequest("other")}, {"num_sequences": 2}])
def test_a_request_that_cannot_start_holds_up_no_other_tenant(lacks):
    bench = Bench(rows=2, slots=1, no_evict=True)
    bench.add(2, 90, ALICE, lora=LoraRequest("first"))
    bench.step(2)
    stuck = bench.add(tenant=ALICE, **lacks)
    assert bench.steps_until_end(bench.add(tenant=BOB)) == 1
    assert stuck not in bench.ended


def test_a_request_without_an_adapter_passes_one_that_waits_for_a_slot():
    bench = Bench(slots=1)
    first = bench.add(2, 9, lora=LoraRequest("first"))
    bench.step(2)
    later = [bench.add(lora=LoraRequest(name)) for name in ("other", "first")]
    plain = bench.add()
    bench.step(20)
    assert bench.ended == [plain, first, *later]


def test_only_a_share_of_the_cache_keeps_a_tenants_raised_priority():
    bench = Bench(blocks=12)
    for _ in range(8):
        bench.steps_until_end(bench.add(9, tenant=ALICE, retention=(Retention(0, None, 100),)))
    for salt in "xyxy":
        bench.steps_until_end(bench.add(9, tenant=BOB, cache_salt=salt))
    assert sum(bench.scheduler.residency.cached_tokens) == 16


COSTLY = {
    "long prompt": {"length": 250, "token_seconds": 0.004},
    "scored prompt": {"length": 90, "token_seconds": 0.01, "logprobs": LogprobsParams(num_prompt_logprobs=1)},
    "long context": {"length": 100, "max_tokens": 60, "token_seconds": 0.005},
    "samples": {"num_sequences": 32, "max_tokens": 8, "token_seconds": 0.004},
    "beams": {"num_sequences": 32, "max_tokens": 8, "token_seconds": 0.004, "beam_search": BeamSearchParams()},
    "scored samples": {
        "num_sequences": 3,
        "max_tokens": 60,
        "token_seconds": 0.002,
        "logprobs": LogprobsParams(num_logprobs=1),
    },
}


def drafted(length):
    history = [0, 0]
    for _ in range(length):
        history.append(next_token(history, 0))
    return {"max_tokens": length, "token_seconds": 0.01, "draft": ClientDraft(history[2:])}


def stream_beside(bench, costly_ids):
    """Keeps a short request open until the others end. Returns its share of its own rate, and its longest gap."""
    began_at = last_at = bench.runner.now
    longest_gap = 0
    num_tokens = 0
    neighbor = bench.add(max_tokens=20)
    while not set(costly_ids) <= set(bench.ended):
        before = bench.tokens[neighbor]
        bench.step()
        if bench.tokens[neighbor] > before:
            num_tokens += 1
            longest_gap = max(longest_gap, bench.runner.now - last_at)
            last_at = bench.runner.now
        if bench.tokens[neighbor] == 18:
            bench.engine.cancel(neighbor)
            neighbor = bench.add(max_tokens=20)
    return num_tokens * STEP_SECONDS / (bench.runner.now - began_at), longest_gap


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", [*COSTLY, "draft"])
def test_short_requests_keep_half_their_rate_beside_a_costly_one(kind, overlap):
    bench = Bench(rows=32, extra=64, overlap=overlap)
    costly = bench.add(**COSTLY.get(kind) or drafted(90))
    rate, longest_gap = stream_beside(bench, [costly])
    assert 0.5 < rate < 0.9
    assert longest_gap < 0.25
    assert bench.scheduler.num_preempted == 0


def test_the_rows_of_a_large_batch_count_as_one_costly_request():
    bench = Bench(rows=16)
    rows = [bench.add(max_tokens=12, token_seconds=0.002, batch_id="batch") for _ in range(32)]
    bench.step(4)
    rate, longest_gap = stream_beside(bench, rows)
    assert rate > 0.5
    assert longest_gap < 0.25


def test_a_costly_request_alone_never_rests_and_keeps_its_steps_short():
    bench = Bench()
    costly = bench.add(250, token_seconds=0.008)
    while costly not in bench.ended:
        before = bench.runner.now
        bench.step()
        assert 0 < bench.runner.now - before < 0.6
    assert bench.runner.num_launches <= 8


@pytest.mark.parametrize(
    "options", [{"length": 96}, {"num_sequences": 4, "beam_search": BeamSearchParams(), "max_tokens": 9}]
)
def test_ordinary_requests_are_not_paced_however_slow(options):
    def num_steps(token_seconds):
        bench = Bench(budget=16)
        bench.add(max_tokens=ENDLESS)
        bench.step(9)
        return bench.steps_until_end(bench.add(token_seconds=token_seconds, **options))

    assert num_steps(0.1) == num_steps(0) <= 10


def test_a_watched_request_that_proves_cheap_does_not_rest():
    bench = Bench(rows=32)
    bench.add(max_tokens=ENDLESS)
    bench.step(9)
    assert bench.steps_until_end(bench.add(num_sequences=5, max_tokens=40, token_seconds=0.00002)) <= 42


def test_short_prompts_pass_a_long_one_without_starving_it():
    bench = Bench(budget=16)
    long = bench.add(240, priority=-9)
    bench.step(3)
    assert bench.steps_until_end(bench.add(8)) == 1
    for _ in range(50):
        bench.add(16)
    assert bench.steps_until_end(long) <= 30


def test_a_costly_request_that_lacks_blocks_is_passed_only_while_older_ones_are_in_its_way():
    bench = Bench(blocks=30)
    older = bench.add(20, 9)
    bench.step()
    costly = bench.add(112)
    passer = bench.add(12, 20)
    bench.step(12)
    assert bench.ended == [older]
    late = bench.add()
    bench.step(30)
    assert bench.ended.index(passer) < bench.ended.index(late)
    assert costly in bench.ended


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("beams", [None, BeamSearchParams()])
def test_a_request_for_all_rows_leaves_one_to_a_newcomer(beams, overlap):
    bench = Bench(overlap=overlap)
    wide = bench.add(max_tokens=30, num_sequences=8, beam_search=beams)
    bench.step(9)
    assert not bench.scheduler.residency.rows.free
    assert bench.steps_until_end(bench.add()) <= 3
    assert bench.steps_until_end(wide)
    assert bench.scheduler.num_preempted == 0


@pytest.mark.parametrize("kind", ["beams", "long prompt", "blocked", "no tokens"])
def test_after_a_failed_step_no_suspect_holds_up_the_others(kind, caplog):
    caplog.set_level(logging.CRITICAL)
    bench = Bench(budget=8)
    options = {
        "beams": {"num_sequences": 2, "beam_search": BeamSearchParams(), "max_tokens": ENDLESS},
        "long prompt": {"length": 250},
        "blocked": {"max_tokens": 9, "logits_params": LogitsParams()},
        "no tokens": {"length": 90, "max_tokens": 0},
    }
    other = bench.add(max_tokens=4, priority=-1)
    suspect = bench.add(**options[kind])
    bench.runner.faults = {1: (ArithmeticError, True)}
    bench.step()
    assert len(bench.scheduler.limits.suspects) == 2
    bench.scheduler.find(suspect).is_blocked = kind == "blocked"
    newcomer = bench.add()
    bench.step(12)
    assert sorted(bench.ended) == [other, newcomer]
