"""Drives the whole step loop with random workloads: no wrong block, no leak, and every request ends."""

import dataclasses
from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import ExecutorConfig
from headrace.answer import Answer, Delivery
from headrace.core.loop import EngineLoop
from headrace.core.protocol import Beams, ClientDraft, Job, Keep, Scoring, SessionUse, Stopping
from headrace.decoding.scores import score
from headrace.kv.tiers import HostTier
from support.simulation import STOP, VOCABULARY, MemoryStore, audit, logits_after, make_engine, next_token

LIMITS = st.fixed_dictionaries(
    {
        "blocks": st.integers(2, 20),
        "block_tokens": st.integers(1, 4),
        "rows": st.integers(1, 6),
        "budget": st.integers(1, 24),
        "extra": st.integers(1, 5),
        "room": st.sampled_from([0, 3, 9]),
        "windows": st.sampled_from([(None,), (None,), (3,), (11,), (None, 4), (5, 12, 5)]),
        "sinks": st.integers(0, 2),
        "chunk": st.sampled_from([None, 1, 3]),
        "host": st.builds(HostTier, st.sampled_from([0, 2, 30]), st.booleans(), st.booleans()),
        "storage": st.none()
        | st.tuples(
            st.sampled_from(["write_through", "selective", "write_back"]), st.sampled_from(["wait", "best_effort"])
        ),
        "static": st.sampled_from([False, False, True]),
    }
    | dict.fromkeys(("reuse", "chunking", "overlap", "equal_progress", "no_evict"), st.booleans())
)
TURNS = st.fixed_dictionaries(
    {"parent": st.none() | st.integers(0, 3), "offset": st.none() | st.integers(0, 9)}
    | dict.fromkeys(("replaces", "drops_output"), st.booleans())
)
# Prompts of two letters share prefixes often.
ARRIVALS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=16),
        "repeats": st.sampled_from([1, 1, 3]),
        "max_tokens": st.integers(0, 20),
        "stops": st.booleans(),
        "width": st.sampled_from([1, 1, 2, 3]),
        "beams": st.booleans(),
        "draft": st.none() | st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=4),
        "scored_from": st.none() | st.integers(1, 16),
        "priority": st.integers(0, 2),
        "salt": st.sampled_from([None, None, "a"]),
        "keep": st.none()
        | st.builds(Keep, st.integers(0, 9), st.none(), st.sampled_from([0, 90]), st.sampled_from([None, 0.0])),
        "turn": st.none() | TURNS,
        "step": st.integers(0, 12) | st.integers(0, 60),
        "cancel_after": st.none() | st.integers(0, 12),
    }
)


def consistent(limits, store):
    """As a configuration would have to be."""
    limits = limits | {"no_evict": limits["no_evict"] or limits["static"]}
    limits["storage"] = store.open(*limits["storage"]) if limits["storage"] and limits["reuse"] else None
    if not limits["chunking"]:
        limits |= {"chunk": None, "equal_progress": False}
    if min(filter(None, limits["windows"]), default=99) < 11:
        limits["room"] = 0  # a tree must lie within the window
    return limits


def make_job(index, arrival, model, session_id):
    """Within the limits that a front end enforces."""
    prompt = (arrival["prompt"] * arrival["repeats"])[: model.max_prompt_len]
    width = min(arrival["width"], model.max_batch_size)
    width = width if model.room(len(prompt), width) > 0 else 1
    max_tokens = min(arrival["max_tokens"], model.room(len(prompt), width))
    scores = (arrival["scored_from"] or 99) < len(prompt)
    beams = Beams() if arrival["beams"] and width > 1 else None
    return Job(
        index,
        prompt,
        Stopping(max_tokens, token_ids=frozenset([STOP] * arrival["stops"])),
        scoring=Scoring(prompt_top=0, prompt_start=arrival["scored_from"]) if scores else Scoring(),
        num_sequences=width,
        beams=beams,
        draft=ClientDraft(arrival["draft"]) if arrival["draft"] and not beams else None,
        priority=arrival["priority"],
        salt=arrival["salt"],
        retention=(arrival["keep"],) if arrival["keep"] else (),
        session=arrival["turn"] and SessionUse(session_id, continuation=prompt, num_returned=width, **arrival["turn"]),
    )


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


class Simulation:
    def __init__(self, limits):
        self.store, self.news, self.started, self.sequences = MemoryStore(), defaultdict(list), {}, []
        self.engine = make_engine(**consistent(limits, self.store))
        self.loop = EngineLoop(self.engine, ExecutorConfig(), self.receive)
        add = self.engine.add

        def watch(job, *arguments):
            add(job, *arguments)
            self.started[job.id] = job
            self.sequences += self.engine.scheduler.find(job.id).sequences

        self.engine.add = watch

    def receive(self, deltas):
        for delta in deltas:
            self.news[delta.job_id].append(delta)

    def turn(self, with_storage=True):
        self.loop.cancel(-9)  # so that the turn does not wait for work
        self.loop.turn()
        audit(self.engine.scheduler, self.sequences)
        if with_storage:
            self.store.work()

    def use_session(self, job_id, use):
        self.loop.submit([Job(job_id, [], Stopping(0), session=use)])
        self.turn()
        return self.news[job_id][0].summary.session.id

    def has_ended(self, job_id):
        return any(delta.summary for delta in self.news[job_id])


@settings(max_examples=2500, derandomize=True, deadline=None)
@given(LIMITS, st.lists(ARRIVALS, min_size=1, max_size=12))
def test_any_workload_ends_with_its_own_answers_and_a_whole_pool(limits, arrivals):
    run, jobs = Simulation(limits), {}
    scheduler, session_id = run.engine.scheduler, run.use_session(-1, SessionUse(None))
    for step in range(9000):
        for index, arrival in enumerate(arrivals):
            if arrival["step"] == step:
                jobs[index] = make_job(index, arrival, run.engine.model, session_id)
                assert run.loop.submit([jobs[index]]) == {}
            if arrival["cancel_after"] == step - arrival["step"]:
                run.loop.cancel(index)
        run.turn(with_storage=step % 2)
        if len(jobs) == len(arrivals) and not run.engine.busy and all(map(run.has_ended, jobs)):
            break
    assert not run.engine.busy
    assert scheduler.kv.pool.num_free == scheduler.kv.pool.capacity
    assert not (scheduler.policy.no_evict and scheduler.num_preempted)
    run.use_session(-2, SessionUse(session_id, closes=True))
    assert not run.loop.sessions.open
    assert not any(session for claims in scheduler.kv.tiers.retention.claims.values() for _, session in claims)
    assert not (scheduler.kv.tiers.storage and scheduler.kv.tiers.storage.fetched)

    turns = {0: ([], [])}
    for index in jobs:
        assert [bool(delta.summary) for delta in run.news[index]] == [False] * (len(run.news[index]) - 1) + [True]
    for index, job in run.started.items():
        news = run.news[index]
        result = collect(job, news)
        if job.session:
            check_history(job, jobs[index].prompt, turns)
            turns[result.session_turn] = job.prompt, result.token_ids
        answers = [completion.token_ids for completion in result.completions]
        if any(delta.ending and delta.ending.reason == "abort" for delta in news) or (
            job.beams and (job.session or arrivals[index]["cancel_after"] is not None)
        ):
            assert job.beams or answers == [whole[: len(part)] for whole, part in zip(alone(job), answers, strict=True)]
            continue
        assert answers == alone(dataclasses.replace(job, session=None))
        places = range(job.scoring.prompt_start, len(job.prompt) if job.scoring.prompt_top is not None else 0)
        wanted = [score(logits_after(job.prompt[:place]), job.prompt[place], 0, job.scoring) for place in places]
        assert result.prompt_scores == wanted


def check_history(job, own, turns):
    use = job.session
    histories = [
        (prompt + answer)[: use.offset] if use.offset is not None or not use.drops_output else prompt
        for prompt, answer in (turns.values() if use.parent is None else [turns[use.parent]])
    ]
    assert job.prompt in [history + own for history in histories]
