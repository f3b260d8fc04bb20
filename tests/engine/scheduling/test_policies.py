"""Who runs when, and whose blocks stay, on an engine without a model."""

import itertools

import pytest

from headrace.kv.tiers import HostTier
from headrace.protocol.kv_layout import group_layers
from headrace.protocol.request import EngineRequest, LogitsParams, Retention, StopParams
from headrace.scheduling.waiting import MAX_OVERTAKES
from support.simulation import MemoryStore, make_engine

_ids = itertools.count(1000)
FIRST, SECOND, THIRD = ([token] * 9 for token in range(3))


def add(engine, request_id, prompt, max_tokens=1, **options):
    engine.add(EngineRequest(request_id, prompt, StopParams(max_tokens), **options), 0.0)


def finish(engine, store=None):
    """The summaries, in the order in which their requests end."""
    summaries = {}
    while engine.busy:
        summaries |= {output.request_id: output.summary for output in engine.step() if output.summary}
        if store is not None:
            store.work()
    return summaries


def drain(engine, prompts, max_tokens=1, store=None, **options):
    for prompt in prompts:
        add(engine, next(_ids), prompt, max_tokens, **options)
    return list(finish(engine, store).values())


def cached(engine, prompt, **options):
    (summary,) = drain(engine, [prompt], **options)
    return {tier: count for tier, count in summary.metrics.cached_tokens.items() if count}


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = make_engine()
    drain(engine, [[0] * 16 + [own] for own in range(4)])
    assert engine.runner.num_computed == 16 + 4


def test_without_reuse_nothing_is_shared():
    engine = make_engine(reuse=False)
    drain(engine, [[0] * 17] * 2)
    assert engine.runner.num_computed == 2 * 17


def test_the_least_recently_used_prefix_is_evicted_first():
    engine, (first, second, third) = make_engine(blocks=5), ([token] * 9 for token in range(3))
    cached = [drain(engine, [prompt])[0].num_cached_tokens for prompt in (first, second, first, third, first, second)]
    assert cached == [0, 0, 8, 0, 8, 0]


def test_a_long_prompt_does_not_stall_a_running_answer():
    engine = make_engine(budget=8)
    engine.add(EngineRequest(0, [0], StopParams(20)), 0.0)
    engine.step()
    engine.add(EngineRequest(1, [1] * 60, StopParams(1)), 0.0)
    assert [[output.request_id for output in engine.step()] for _ in range(9)] == [[0]] * 8 + [[0, 1]]


def test_equal_progress_shares_the_budget_and_still_computes_a_prefix_once():
    for equal_progress, order in ((False, [0, 1]), (True, [1, 0])):
        engine = make_engine(budget=16, equal_progress=equal_progress)
        add(engine, 0, [0] * 80)
        add(engine, 1, [1] * 16)
        assert list(finish(engine)) == order
    drain(engine := make_engine(budget=16, equal_progress=True), [[0] * 80 + [own] for own in range(4)])
    assert engine.runner.num_computed == 80 + 4


@pytest.mark.parametrize(("no_evict", "most_running", "preempts"), [(False, 4, True), (True, 2, False)])
def test_capacity_policies(no_evict, most_running, preempts):
    engine = make_engine(blocks=10, no_evict=no_evict)
    summaries = drain(engine, [[own] * 4 for own in range(4)], max_tokens=16)
    assert max(step.num_active_requests for step in engine.recorder.iterations) == most_running
    assert any(one.metrics.num_preemptions for one in summaries) == preempts


def test_a_static_batch_takes_nobody_in_until_it_has_ended():
    engine = make_engine(rows=3, static=True, no_evict=True)
    for request_id, max_tokens in enumerate([1, 2, 4, 1]):
        add(engine, request_id, [request_id] * 2, max_tokens)
    assert list(finish(engine)) == [0, 1, 2, 3]
    steps = [step.static_batching_stats for step in engine.recorder.iterations]
    counts = [(step.num_ctx_tokens, step.num_gen_tokens, step.empty_gen_slots) for step in steps]
    assert counts == [(6, 0, 0), (0, 2, 1), (0, 1, 2), (0, 1, 2), (2, 0, 0)]


@pytest.mark.parametrize("limit", [{"rows": 2}, {"blocks": 9}])
@pytest.mark.parametrize("no_evict", [False, True])
def test_an_urgent_request_preempts_the_lowest_priority(limit, no_evict):
    engine = make_engine(**limit, no_evict=no_evict)
    add(engine, 0, [0] * 9, 6, priority=5)
    add(engine, 1, [1] * 9, 6, priority=1)
    engine.step()
    add(engine, 2, [2] * 9, 1, priority=9)
    add(engine, 3, [3] * 13, 1, priority=-1)
    summaries = finish(engine)
    assert [key for key in summaries if key in (0, 3)] == ([0, 3] if no_evict else [3, 0])
    kinds = [event.kind for event in summaries[0].metrics.events]
    assert kinds == ["queued", "scheduled", "first_token", *["preempted", "scheduled"] * (not no_evict), "finished"]
    assert summaries[1].metrics.num_preemptions == 0


def test_an_urgent_prompt_passes_one_that_has_started():
    engine = make_engine(budget=8)
    add(engine, 0, [0] * 80, priority=1)
    engine.step()
    add(engine, 1, [1] * 16)
    assert [[output.request_id for output in engine.step()] for _ in range(2)] == [[], [1]]


@pytest.mark.parametrize(("rows", "most_steps"), [(1, 2 * MAX_OVERTAKES + 12), (8, 48)])
def test_an_endless_stream_of_urgent_requests_starves_nobody(rows, most_steps):
    engine, ended = make_engine(rows=rows, budget=8, reuse=False), []
    add(engine, 0, [0] * 32, 4, priority=1000)
    engine.step()
    for request_id in range(1, most_steps):
        add(engine, request_id, [1] * 8)
        ended += [output.request_id for output in engine.step() if output.summary]
    assert ended.index(0) > 8


def test_retention_priorities_and_durations():
    def after_pressure(keep):
        engine = make_engine(blocks=5)
        drain(engine, [FIRST], retention=(keep,))
        drain(engine, [SECOND])
        drain(engine, [THIRD])
        return cached(engine, FIRST)

    assert after_pressure(Retention(0, None, 90)) == after_pressure(Retention(4, 8, 90, 3600)) == {"device": 8}
    assert after_pressure(Retention(0, 4, 90)) == {"device": 4}
    assert after_pressure(Retention(0, None, 90, seconds=0)) == after_pressure(Retention(0, None, 35)) == {}

    engine = make_engine(blocks=5, host=HostTier(9))
    drain(engine, [FIRST])
    drain(engine, [SECOND], retention=(Retention(0, 4, 10),))
    drain(engine, [THIRD])
    assert [cached(engine, FIRST), cached(engine, SECOND)] == [{"device": 8}, {}]


@pytest.mark.parametrize("onboards", [True, False])
def test_evicted_blocks_come_back_from_the_host(onboards):
    engine = make_engine(blocks=3, host=HostTier(4, onboards))
    found = [cached(engine, prompt) for prompt in (FIRST, SECOND, FIRST)]
    assert found == [{}, {}, {"host": 8} if onboards else {}]


@pytest.mark.parametrize("reuse", [True, False])
def test_a_swapped_request_recomputes_less_than_a_block(reuse):
    def computed(swaps):
        engine = make_engine(blocks=8, reuse=reuse, host=HostTier(99, onboards=False, swaps=swaps))
        assert sum(one.metrics.num_preemptions for one in drain(engine, [FIRST, SECOND], max_tokens=23)) == 1
        return engine.runner.num_computed - 2 * (9 + 22)

    assert computed(swaps=True) < 4 < 16 <= computed(swaps=False)


@pytest.mark.parametrize(
    ("policy", "stored"), [("write_through", [2, 2, 4]), ("selective", [0, 2, 2]), ("write_back", [0, 0, 2])]
)
def test_write_policies(policy, stored):
    store, sizes = MemoryStore(), []
    engine = make_engine(blocks=3, storage=store.open(policy))
    for prompt in (FIRST, FIRST, SECOND):
        drain(engine, [prompt], store=store)
        sizes.append(len(store))
    assert sizes == stored
    assert cached(make_engine(storage=store.open(policy)), FIRST, store=store) == {"storage": 8}


def test_a_request_that_waits_for_storage_blocks_nobody_and_best_effort_does_not_wait():
    store = MemoryStore()
    drain(make_engine(storage=store.open()), [[0] * 41], store=store)
    engine = make_engine(storage=store.open(prefetch_policy="wait"))
    add(engine, 0, [0] * 41)
    add(engine, 1, [1])
    assert [[output.request_id for output in engine.step()] for _ in range(3)] == [[1], [], []]
    assert finish(engine, store)[0].num_cached_tokens == 40

    engine = make_engine(budget=8, storage=store.open(prefetch_policy="best_effort"))
    assert (cached(engine, [0] * 41, store=store), engine.runner.num_computed) == ({"storage": 32}, 9)


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_a_salt_keeps_tenants_apart(tier):
    store = MemoryStore()
    limits = {
        "device": {},
        "host": {"blocks": 3, "host": HostTier(99)},
        "storage": {"blocks": 3, "storage": store.open()},
    }
    engine = make_engine(**limits[tier])
    found = [cached(engine, FIRST, cache_salt=salt, store=store) for salt in ("a", "b", None, "a")]
    assert found == [{}, {}, {}, {tier: 8}]


def test_a_window_holds_few_blocks_and_its_answer_flushes_no_cache():
    engine = make_engine(blocks=9, windows=(8,), sinks=2, chunk=4)
    drain(engine, [FIRST])
    drain(engine, [[1] * 4], max_tokens=90)
    assert max(step.kv_cache_stats.used_num_blocks for step in engine.recorder.iterations) == 4
    assert cached(engine, FIRST) == {"device": 8}


def test_layers_form_few_groups():
    assert group_layers([None] * 30) == [list(range(30))]
    assert group_layers([8, None] * 2) == [[0, 2], [1, 3]]
    assert list(map(len, group_layers([8, 8, 8, 8, 8, None] * 4 + [8, 8]))) == [4, 4, 4, 4, 4, 2, 4]


def test_blocked_requests_are_not_preempted_and_hold_nobody_up():
    engine = make_engine()
    scheduler = engine.scheduler
    add(engine, 0, FIRST, 4, logits_params=LogitsParams())
    engine.step()
    add(engine, 1, SECOND)
    scheduler.find(0).is_blocked = True
    scheduler.find(1).is_blocked = True
    assert scheduler.schedule() is None
    add(engine, 2, THIRD)
    assert [[output.request_id for output in engine.step()] for _ in range(2)] == [[2], []]
    scheduler.find(0).is_blocked = False
    scheduler.find(1).is_blocked = False
    assert list(finish(engine)) == [1, 0]
    assert scheduler.num_preempted == 0
