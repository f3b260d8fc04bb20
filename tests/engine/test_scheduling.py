"""Drives the scheduler and the block pool with random workloads, on a runner that checks what it is told."""

import zlib
from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.core.engine import Engine
from headrace.core.protocol import Bans, Job, ModelInfo, Stopping
from headrace.core.recorder import Recorder
from headrace.kv.manager import KvManager
from headrace.scheduling.scheduler import Scheduler

VOCABULARY, STOP = 5, 4


def next_token(history):
    return zlib.crc32(bytes(history)) % VOCABULARY


class CheckingRunner:
    """A KV slot holds the tokens up to its position, so a wrong, stale or missing block is seen at once."""

    def __init__(self, block_tokens, budget):
        self.block_tokens, self.budget = block_tokens, budget
        self.histories, self.tables, self.slots = {}, {}, {}
        self.num_computed = 0

    def slot(self, row, position):
        return self.tables[row, position // self.block_tokens], position % self.block_tokens

    def launch(self, step):
        assert 0 < sum(step.counts) <= self.budget
        assert len(set(step.rows)) == len(step.rows)
        self.num_computed += sum(step.counts)
        self.histories |= {start.row: list(start.token_ids) for start in step.row_starts}
        self.tables |= {(row, index): block for _, row, index, block in step.new_blocks}
        work = list(zip(step.rows, step.starts, step.counts, step.samples, strict=True))
        for row, start, count, _ in work:
            for position in range(start, start + count):
                self.slots[self.slot(row, position)] = self.histories[row][: position + 1]
        sampled = []
        for row, start, count, samples in work:
            history = self.histories[row]
            assert all(self.slots[self.slot(row, place)] == history[: place + 1] for place in range(start + count))
            if samples:
                assert start + count == len(history)
                history.append(next_token(history))
                sampled.append(history[-1])
        return lambda: sampled


def make_engine(blocks=64, block_tokens=4, rows=8, budget=64, reuse=True, chunking=True, overlap=False):
    scheduler = Scheduler(KvManager(blocks, block_tokens, reuse), rows, budget, chunking)
    model = ModelInfo(VOCABULARY, blocks * block_tokens, blocks * block_tokens - 1)
    return Engine(model, scheduler, CheckingRunner(block_tokens, budget), Recorder(scheduler, 4, 4, int), None, overlap)


def audit(scheduler, sequences):
    pool = scheduler.kv.pool
    holders = Counter(block for sequence in sequences for table in sequence.blocks.tables for block in table)
    assert pool.holders == [holders[block] for block in range(pool.capacity)]
    assert sorted([*holders, *pool.cached, *pool.blank]) == list(range(pool.capacity))
    assert pool.by_name == {name: block for block, name in enumerate(pool.names) if name}
    assert all(pool.names[block] for block in pool.cached)
    assert not any(pool.names[block] for block in pool.blank)
    rows = [sequence.row for sequence in sequences if sequence.row is not None]
    assert sorted(rows + scheduler.free_rows) == list(range(scheduler.max_batch_size))
    assert not any(len(one.blocks) for request in scheduler.waiting.values() for one in request.sequences)


def alone(job):
    history = list(job.prompt)
    for _ in range(job.stopping.max_tokens):
        history.append(next_token(history))
        if history[-1] in job.stopping.token_ids:
            break
    return history[len(job.prompt) :]


LIMITS = st.fixed_dictionaries(
    {
        "blocks": st.integers(2, 12),
        "block_tokens": st.integers(1, 4),
        "rows": st.integers(1, 6),
        "budget": st.integers(1, 24),
    }
    | dict.fromkeys(("reuse", "chunking", "overlap"), st.booleans())
)
# Prompts of two letters share prefixes often.
ARRIVALS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=16),
        "max_tokens": st.integers(1, 20),
        "stops": st.booleans(),
        "bans": st.sampled_from([None, Bans()]),  # makes a request wait for each of its tokens
        "step": st.integers(0, 12),
        "cancel_after": st.none() | st.integers(0, 12),
    }
)


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(LIMITS, st.lists(ARRIVALS, min_size=1, max_size=12))
def test_any_workload_ends_with_its_own_answers_and_a_whole_pool(limits, arrivals):
    engine, jobs, sequences, news = make_engine(**limits), {}, [], defaultdict(list)
    longest = min(engine.model.max_prompt_len, 99 if limits["chunking"] else limits["budget"])
    for step in range(5000):
        deltas = []
        for index, arrival in enumerate(arrivals):
            if arrival["step"] == step:
                prompt = arrival["prompt"][:longest]
                max_tokens = min(arrival["max_tokens"], engine.model.max_model_len - len(prompt))
                stopping = Stopping(max_tokens, token_ids=frozenset([STOP] * arrival["stops"]))
                jobs[index] = Job(index, prompt, stopping, bans=arrival["bans"])
                engine.add(jobs[index], 0.0)
                sequences += engine.scheduler.find(index).sequences
            if arrival["cancel_after"] == step - arrival["step"]:
                deltas += engine.cancel(index)
        for delta in deltas + (engine.step() if engine.busy else []):
            news[delta.job_id].append(delta)
        audit(engine.scheduler, sequences)
        if len(jobs) == len(arrivals) and not engine.busy:
            break
    assert not engine.busy
    assert engine.scheduler.kv.pool.num_free == limits["blocks"]
    for index, job in jobs.items():
        *earlier, last = news[index]
        assert last.summary
        assert not any(delta.summary or delta.ending for delta in earlier)
        answer = [token for delta in news[index] for token in delta.token_ids]
        assert answer == alone(job)[: len(answer) if last.ending.reason == "abort" else None]


def drain(engine, prompts, max_tokens=1):
    for index, prompt in enumerate(prompts):
        engine.add(Job(index, prompt, Stopping(max_tokens)), 0.0)
    deltas = []
    while engine.busy:
        deltas += engine.step()
    return [delta.summary for delta in deltas if delta.summary]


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
    engine.add(Job(0, [0], Stopping(20)), 0.0)
    engine.step()
    engine.add(Job(1, [1] * 60, Stopping(1)), 0.0)
    assert [[delta.job_id for delta in engine.step()] for _ in range(9)] == [[0]] * 8 + [[0, 1]]
