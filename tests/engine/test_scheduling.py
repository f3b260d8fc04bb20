"""Drives the scheduler and the block pool with random workloads, on a runner that checks what it is told."""

import itertools
import zlib
from collections import Counter, defaultdict

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.answer import Answer, Delivery
from headrace.core.engine import Engine
from headrace.core.protocol import Beams, ClientDraft, Job, Lookahead, ModelInfo, Scoring, Stopping
from headrace.core.recorder import Recorder
from headrace.decoding.scores import score
from headrace.kv.manager import KvManager
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.step import Outcome
from headrace.speculation.drafting import Drafting
from headrace.speculation.lookahead import LookaheadProposer

VOCABULARY, STOP = 5, 4


def next_token(history, index):
    return zlib.crc32(bytes([index, *history])) % VOCABULARY


def logits_after(history):
    return np.random.default_rng(zlib.crc32(bytes(history))).standard_normal(VOCABULARY, np.float32)


class CheckingRunner:
    """A KV slot holds the tokens up to its position, so a wrong, stale or missing block is seen at once."""

    def __init__(self, block_tokens, budget, most_outputs):
        self.block_tokens, self.budget, self.most_outputs = block_tokens, budget, most_outputs
        self.histories, self.indices, self.tables, self.slots = defaultdict(dict), {}, {}, {}
        self.num_computed = 0

    def slot(self, row, position):
        return self.tables[row, position // self.block_tokens], position % self.block_tokens

    def launch(self, step):
        assert 0 < sum(step.counts) <= self.budget
        assert sum(step.outputs) <= self.most_outputs
        assert len(set(step.rows)) == len(step.rows)
        self.num_computed += sum(step.counts)
        self.indices |= {settings.row: settings.sequence_index for settings in step.settings}
        for row, position, token_ids in step.token_writes:
            self.histories[row] |= dict(enumerate(token_ids, position))
        places = range(self.block_tokens)
        self.slots |= {(to, at): self.slots.get((block, at)) for block, to in step.block_copies for at in places}
        self.tables |= {(row, index): block for _, row, index, block in step.new_blocks}
        seen, tokens = {}, itertools.count()
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            for place in range(start, start + count):
                skips = step.skips.get(next(tokens), 0) << 1
                seen[row, place] = [earlier for earlier in range(place + 1) if not skips >> (place - earlier) & 1]
                self.slots[self.slot(row, place)] = [self.histories[row][earlier] for earlier in seen[row, place]]
        for (row, place), visible in seen.items():
            own = self.slots[self.slot(row, place)]
            assert all(self.slots[self.slot(row, earlier)] == own[:length] for length, earlier in enumerate(visible, 1))
        sampled, logits = [], []
        work = zip(step.rows, step.starts, step.counts, step.outputs, step.samples, strict=True)
        for row, start, count, outputs, samples in work:
            end = start + count
            for history in (self.slots[self.slot(row, place)] for place in range(end - outputs, end)):
                sampled.append(next_token(history, self.indices[row]))
                logits.append(logits_after(history) if step.raw else None)
            if samples:
                self.histories[row][end] = sampled[-1]
        return lambda: Outcome(
            sampled, *({one: logits[one] for one in wanted} for wanted in (step.raw, step.processed))
        )


def make_engine(
    blocks=64, block_tokens=4, rows=8, budget=64, reuse=True, chunking=True, overlap=False, extra=4, room=0
):
    scheduler = Scheduler(
        KvManager(blocks, block_tokens, reuse),
        rows,
        budget,
        chunking,
        extra,
        Drafting(LookaheadProposer(Lookahead(2, 3, 2)), 8, room),
    )
    model = ModelInfo(VOCABULARY, blocks * block_tokens, blocks * block_tokens - 1)
    runner = CheckingRunner(block_tokens, budget, rows + extra)
    return Engine(model, scheduler, runner, Recorder(scheduler, 4, 4, int), None, overlap)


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


def collect(job, deltas):
    answer = Answer(job, Delivery(num_returned=job.num_sequences), None)
    for delta in deltas:
        answer.add(delta)
    return answer.take()


def alone(job):
    """Sampled answers by their definition, and beams from a roomy engine."""
    if job.beams:
        engine, deltas = make_engine(blocks=999), []
        engine.add(job, 0.0)
        while engine.busy:
            deltas += engine.step()
        return [beam.token_ids for beam in collect(job, deltas).completions]
    histories = [list(job.prompt) for _ in range(job.num_sequences)]
    for index, history in enumerate(histories):
        for _ in range(job.stopping.max_tokens):
            history.append(next_token(history, index))
            if history[-1] in job.stopping.token_ids:
                break
    return [history[len(job.prompt) :] for history in histories]


LIMITS = st.fixed_dictionaries(
    {
        "blocks": st.integers(2, 20),
        "block_tokens": st.integers(1, 4),
        "rows": st.integers(1, 6),
        "budget": st.integers(1, 24),
    }
    | {"extra": st.integers(1, 5), "room": st.sampled_from([0, 3, 9])}
    | dict.fromkeys(("reuse", "chunking", "overlap"), st.booleans())
)
# Prompts of two letters share prefixes often.
ARRIVALS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=16),
        "max_tokens": st.integers(0, 20),
        "stops": st.booleans(),
        "width": st.sampled_from([1, 1, 2, 3]),
        "beams": st.booleans(),
        "draft": st.none() | st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=4),
        "scored_from": st.none() | st.integers(1, 16),
        "step": st.integers(0, 12),
        "cancel_after": st.none() | st.integers(0, 12),
    }
)


def make_job(index, arrival, limits):
    """Within the limits that a front end enforces."""
    size, blocks = limits["block_tokens"], limits["blocks"]
    prompt = arrival["prompt"][: min(blocks * size - 1, 99 if limits["chunking"] else limits["budget"])]
    width, room = min(arrival["width"], limits["rows"]), blocks * size - len(prompt)
    shared, rest = divmod(len(prompt) - 1, size)
    if (room_for_each := ((blocks - shared) // width - 1) * size - rest) < 1:
        width = 1
    stopping = Stopping(
        min(arrival["max_tokens"], room, room_for_each if width > 1 else room),
        token_ids=frozenset([STOP] * arrival["stops"]),
    )
    scores = (arrival["scored_from"] or 99) < len(prompt)
    beams = Beams() if arrival["beams"] and width > 1 else None
    return Job(
        index,
        prompt,
        stopping,
        scoring=Scoring(prompt_top=0, prompt_start=arrival["scored_from"]) if scores else Scoring(),
        num_sequences=width,
        beams=beams,
        draft=ClientDraft(arrival["draft"]) if arrival["draft"] and not beams else None,
    )


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(LIMITS, st.lists(ARRIVALS, min_size=1, max_size=12))
def test_any_workload_ends_with_its_own_answers_and_a_whole_pool(limits, arrivals):
    engine, jobs, sequences, news = make_engine(**limits), {}, [], defaultdict(list)
    for step in range(5000):
        deltas = []
        for index, arrival in enumerate(arrivals):
            if arrival["step"] == step:
                jobs[index] = make_job(index, arrival, limits)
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
        assert [bool(delta.summary) for delta in news[index]] == [False] * (len(news[index]) - 1) + [True]
        result = collect(job, news[index])
        answers = [completion.token_ids for completion in result.completions]
        if news[index][-1].ending.reason == "abort" or (job.beams and arrivals[index]["cancel_after"] is not None):
            assert job.beams or answers == [whole[: len(part)] for whole, part in zip(alone(job), answers, strict=True)]
            continue
        assert answers == alone(job)
        places = range(job.scoring.prompt_start, len(job.prompt) if job.scoring.prompt_top is not None else 0)
        wanted = [score(logits_after(job.prompt[:place]), job.prompt[place], 0, job.scoring) for place in places]
        assert result.prompt_scores == wanted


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
