"""Drives the whole step loop with random workloads: no wrong block, no leak, and every request ends."""

import dataclasses
import logging
import math
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import ExecutorConfig
from headrace.api.result import Candidate
from headrace.base.tenants import Tenant
from headrace.engine.loop import EngineLoop
from headrace.engine.preparation import Preparation
from headrace.frontend.output_collector import OutputCollector, OutputOptions
from headrace.kv.tiers import HostTier
from headrace.protocol.request import (
    BeamSearchParams,
    ClientDraft,
    EncoderInput,
    EngineRequest,
    LogprobsParams,
    LoraRequest,
    Retention,
    SamplingParams,
    SessionParams,
    StopParams,
)
from headrace.scheduling import fairness, recurrent
from headrace_kernels.scoring import entries_of, score_row
from support.simulation import (
    STOP,
    VOCABULARY,
    MemoryStore,
    attached_to,
    audit,
    logits_after,
    make_engine,
    next_token,
)

SOURCES = [0] * 3, [1] * 3, [0] * 40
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
        "slots": st.integers(1, 3),
        "source_blocks": st.sampled_from([None, None, 2, 3]),
        "snapshot_blocks": st.sampled_from([None, None, None, 0, 1, 3]),
        "static": st.sampled_from([False, False, True]),
    }
    | dict.fromkeys(("reuse", "chunking", "overlap", "equal_progress", "no_evict"), st.booleans())
)
TURNS = st.fixed_dictionaries(
    {"continue_from": st.none() | st.integers(0, 3), "offset": st.none() | st.integers(0, 9)}
    | dict.fromkeys(("replaces", "drops_output"), st.booleans())
)
# Prompts of two letters share prefixes often.
ARRIVALS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=16),
        "repeats": st.sampled_from([1, 1, 3]),
        "max_tokens": st.integers(0, 20),
        "stops": st.booleans(),
        "width": st.sampled_from([1, 1, 1, 2, 3, 5]),
        "beams": st.booleans(),
        "draft": st.none() | st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=4),
        "scored_from": st.none() | st.integers(1, 16),
        "priority": st.integers(0, 2),
        "salt": st.sampled_from([None, None, "a"]),
        "keep": st.none()
        | st.builds(Retention, st.integers(0, 9), st.none(), st.sampled_from([0, 90]), st.sampled_from([None, 0.0])),
        "turn": st.none() | TURNS,
        "step": st.integers(0, 12) | st.integers(0, 60),
        "cancel_after": st.none() | st.integers(0, 12),
        "tenant": st.sampled_from("aabc"),
        "adapter": st.sampled_from([None, None, "x", "y", "pinned"]),
        "source": st.sampled_from(SOURCES),
        "transfer": st.sampled_from([None, None, "receives", "exports_kv"]),
        "blocked": st.sampled_from([(), (), range(4), range(2, 5), range(1, 40, 2)]),
        "token_seconds": st.sampled_from([0, 0.02, 0.2]),
        "logprobs": st.sampled_from([None, None, 2]),
        "decays": st.sampled_from([False, False, True]),
        "in_batch": st.sampled_from([False, False, False, True]),
    }
)
# A fourth unexplained failure would count as the device's.
EVENTS = st.fixed_dictionaries(
    {
        "faults": st.dictionaries(
            st.integers(1, 30), st.tuples(st.sampled_from([MemoryError, ArithmeticError]), st.booleans()), max_size=2
        ),
        "poisoned": st.none() | st.integers(0, 5),
        "flushes": st.sets(st.integers(0, 30), max_size=2),
        "has_tenants": st.booleans(),
        "copy_steps": st.sampled_from([1, 5]),
    }
)


@pytest.fixture(scope="module", autouse=True)
def short_turns_and_no_logs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fairness, "TURN_TOKENS", 3)
        patch.setattr(recurrent, "_MIN_INTERVAL_BLOCKS", 2)
        patch.setattr(logging.getLogger("headrace.engine.recovery"), "disabled", True)
        yield


def consistent(limits, store):
    """As a configuration would have to be."""
    limits = limits | {"no_evict": limits["no_evict"] or limits["static"]}
    limits["storage"] = store.open(*limits["storage"]) if limits["storage"] and limits["reuse"] else None
    if not limits["chunking"]:
        limits |= {"chunk": None, "equal_progress": False}
    if min(filter(None, limits["windows"]), default=99) < 11:
        limits["room"] = 0  # a tree must lie within the window
    return limits


def make_job(index, arrival, model, session_id, limits, events):
    """Within the limits that a front end enforces."""
    prompt = (arrival["prompt"] * arrival["repeats"])[: model.max_prompt_len]
    exports_kv = arrival["transfer"] == "exports_kv" and not arrival["turn"]
    if exports_kv:
        arrival = arrival | {"width": 1, "max_tokens": 1, "draft": None}
    width = min(arrival["width"], model.max_batch_size)
    width = width if model.max_new_tokens(len(prompt), width) > 0 else 1
    max_tokens = min(arrival["max_tokens"], model.max_new_tokens(len(prompt), width))
    scores = (arrival["scored_from"] or 99) < len(prompt)
    beams = BeamSearchParams() if arrival["beams"] and width > 1 else None
    tenant = Tenant(arrival["tenant"], 3) if events["has_tenants"] and not arrival["turn"] else Tenant()
    # As in a configuration, pins leave a slot free.
    adapter = None if arrival["adapter"] == "pinned" and limits["slots"] == 1 else arrival["adapter"]
    return EngineRequest(
        index,
        prompt,
        StopParams(max_tokens, token_ids=frozenset([STOP] * arrival["stops"])),
        SamplingParams(seed=index, top_p_decay=0.5 if arrival["decays"] and not beams else 1.0),
        tenant=tenant,
        lora=adapter and LoraRequest(adapter),
        encoder_input=EncoderInput(arrival["source"]) if limits["source_blocks"] else None,
        exports_kv=exports_kv,
        batch_id="batch" if arrival["in_batch"] else None,
        logprobs=LogprobsParams(arrival["logprobs"], *((0, arrival["scored_from"]) if scores else ())),
        num_sequences=width,
        beam_search=beams,
        draft=ClientDraft(arrival["draft"]) if arrival["draft"] and not beams else None,
        priority=arrival["priority"],
        cache_salt=tenant.salted(arrival["salt"]),
        retention=(arrival["keep"],) if arrival["keep"] else (),
        session=arrival["turn"]
        and SessionParams(session_id, continuation=prompt, num_returned=width, **arrival["turn"]),
    )


def collect(request, outputs):
    answer = OutputCollector(request, OutputOptions(num_returned=request.num_sequences), None)
    for output in outputs:
        answer.add(output)
    return answer.take()


def alone(request):
    """Sampled answers by their definition, and beams from a roomy engine."""
    if request.beam_search:
        engine, outputs = make_engine(blocks=999), []
        engine.add(dataclasses.replace(request, encoder_input=None), 0.0)
        while engine.busy:
            outputs += engine.step()
        return [beam.token_ids for beam in collect(request, outputs).completions]
    histories = [list(request.prompt_token_ids) for _ in range(request.num_sequences)]
    for index, history in enumerate(histories):
        for _ in range(request.stopping.max_tokens):
            history.append(next_token(history, index))
            if history[-1] in request.stopping.token_ids:
                break
    return [history[len(request.prompt_token_ids) :] for history in histories]


def note_hand_overs(engine):
    """Returns the pages that the engine will hand over, by job and name."""
    kv = engine.scheduler.kv
    outbox = {}

    def export_kv(sequence):
        request = sequence.request.params
        outbox[request.id] = kv.read_for_transfer(sequence.blocks, request.prompt_token_ids, 999)

    engine.scheduler.residency.export_kv = export_kv
    return outbox


def with_pages(engine, request, pages):
    """What is attached to a job for which a peer has sent these pages. One that was never filled does not arrive."""
    received = engine.scheduler.kv.tiers.received
    arrived = [received.setdefault(name, page) for name, page in pages.items() if page.data is not None]
    return dataclasses.replace(attached_to(request), received=arrived)


def run_on_peer(limits, request, pages):
    """Computes the job's prompt on another engine, which gets these pages, and returns what that one hands over."""
    peer = make_engine(**consistent(limits | {"storage": None}, None))
    outbox = note_hand_overs(peer)
    request = EngineRequest(
        request.id,
        request.prompt_token_ids,
        StopParams(1),
        request.sampling,
        cache_salt=request.cache_salt,
        lora=request.lora,
        encoder_input=request.encoder_input,
    )
    peer.runner.jobs[request.id] = request
    peer.add(dataclasses.replace(request, exports_kv=True), 0.0, attachments=with_pages(peer, request, pages))
    while peer.busy:
        peer.step()
        peer.runner.finish_adapter_copies()
    return outbox[request.id]


class Simulation:
    def __init__(self, limits, arrivals, events):
        self.store, self.news, self.started, self.sequences = MemoryStore(), defaultdict(list), {}, []
        self.engine = make_engine(**consistent(limits, self.store))
        self.loop = EngineLoop(
            self.engine,
            ExecutorConfig().scheduler_config,
            ExecutorConfig().session_config,
            ExecutorConfig().observability_config,
            self.receive,
        )
        self.outbox = note_hand_overs(self.engine)
        runner = self.engine.runner
        runner.faults = events["faults"]
        runner.poisoned_seed = events["poisoned"]
        runner.token_seconds = {index: arrival["token_seconds"] for index, arrival in enumerate(arrivals)}
        self.engine.scheduler.pacer.long_prompt_tokens = 12

        def prepare(request, transcription):
            pages = run_on_peer(limits, request, {}) if arrivals[request.id]["transfer"] == "receives" else {}
            attached = with_pages(self.engine, request, pages)
            return Preparation(lambda: (request, attached))

        self.engine.preparer.begin = prepare
        add = self.engine.add

        def watch(request, *arguments):
            add(request, *arguments)
            self.started[request.id] = request
            runner.jobs[request.id] = request
            self.sequences += self.engine.scheduler.find(request.id).sequences

        self.engine.add = watch

    def receive(self, outputs):
        for output in outputs:
            self.news[output.request_id].append(output)

    def turn(self, with_storage=True):
        self.loop.cancel(-9)  # so that the turn does not wait for work
        self.loop.turn()
        audit(self.engine.scheduler, self.sequences)
        if with_storage:
            self.store.work()

    def flush(self):
        """As the control operation does it."""
        self.loop._report(self.engine.settle())
        self.engine.scheduler.flush()

    def use_session(self, request_id, use):
        self.loop.submit([EngineRequest(request_id, [], StopParams(0), session=use)])
        self.turn()
        return self.news[request_id][0].summary.session.id

    def has_ended(self, request_id):
        return any(output.summary for output in self.news[request_id])


@pytest.mark.parametrize("num_examples", [200, pytest.param(1500, marks=pytest.mark.sweep)])
def test_any_workload_ends_with_its_own_answers_and_a_whole_pool(num_examples):
    workloads = given(LIMITS, st.lists(ARRIVALS, min_size=1, max_size=12), EVENTS)
    seeded = settings(max_examples=num_examples, derandomize=True, deadline=None)
    seeded(workloads(check_workload))()


def check_workload(limits, arrivals, events):
    run, requests = Simulation(limits, arrivals, events), {}
    scheduler, session_id = run.engine.scheduler, run.use_session(-1, SessionParams(None))
    runner = run.engine.runner
    for step in range(9000):
        for index, arrival in enumerate(arrivals):
            if arrival["step"] == step:
                requests[index] = make_job(index, arrival, run.engine.model, session_id, limits, events)
                assert run.loop.submit([requests[index]]) == {}
            if arrival["cancel_after"] == step - arrival["step"]:
                run.loop.cancel(index)
            if (request := scheduler.find(index)) and not (request.is_plain and request.params.num_sequences == 1):
                request.is_blocked = step - arrival["step"] in arrival["blocked"]
        if step in events["flushes"]:
            run.flush()
        if step % events["copy_steps"] == 0:
            runner.finish_adapter_copies()
        run.turn(with_storage=step % 2)
        if len(requests) == len(arrivals) and not run.engine.busy and all(map(run.has_ended, requests)):
            break
    assert not run.engine.busy
    assert scheduler.kv.pool.num_free == scheduler.kv.pool.capacity
    has_failed = runner.failed_seeds or any(number <= runner.num_launches for number in runner.faults)
    assert has_failed or not (scheduler.policy.no_evict and scheduler.num_preempted)
    assert not scheduler.limits.suspects
    assert not scheduler.pacer.num_watched
    assert not limits["source_blocks"] or scheduler.attachments.cross_pool.num_free == limits["source_blocks"]
    run.use_session(-2, SessionParams(session_id, closes=True))
    assert not run.loop.sessions.open
    assert not any(session for claims in scheduler.kv.tiers.retention.claims.values() for _, session in claims)
    assert not (scheduler.kv.tiers.storage and scheduler.kv.tiers.storage.fetched)

    turns = {0: ([], [])}
    for index in requests:
        assert [bool(output.summary) for output in run.news[index]] == [False] * (len(run.news[index]) - 1) + [True]
    for index, engine_request in run.started.items():
        news = run.news[index]
        if any(output.finish and output.finish.reason == "error" for output in news):
            assert index in runner.failed_seeds
            assert events["faults"] or index == runner.poisoned_seed
            continue
        if index in run.outbox:
            run_on_peer(limits, engine_request, run.outbox[index])
        result = collect(engine_request, news)
        if engine_request.session:
            check_history(engine_request, requests[index].prompt_token_ids, turns)
            turns[result.session_turn] = engine_request.prompt_token_ids, result.token_ids
        answers = [completion.token_ids for completion in result.completions]
        if any(output.finish and output.finish.reason == "abort" for output in news) or (
            engine_request.beam_search and (engine_request.session or arrivals[index]["cancel_after"] is not None)
        ):
            assert engine_request.beam_search or answers == [
                whole[: len(part)] for whole, part in zip(alone(engine_request), answers, strict=True)
            ]
            continue
        assert answers == alone(dataclasses.replace(engine_request, session=None))
        for completion in result.completions if engine_request.logprobs.num_logprobs else ():
            assert [position.chosen.token_id for position in completion.scores] == completion.token_ids
        places = range(
            engine_request.logprobs.prompt_start,
            len(engine_request.prompt_token_ids) if engine_request.logprobs.num_prompt_logprobs is not None else 0,
        )
        prompt = engine_request.prompt_token_ids
        records = [score_row(logits_after(prompt[:place]), 1.0, -math.inf, 0, [prompt[place]]) for place in places]
        wanted = [Candidate(*entries_of(record)[0]) for record in records]
        assert [position.chosen for position in result.prompt_scores] == wanted


def check_history(request, own, turns):
    use = request.session
    histories = [
        (prompt + answer)[: use.offset] if use.offset is not None or not use.drops_output else prompt
        for prompt, answer in (turns.values() if use.continue_from is None else [turns[use.continue_from]])
    ]
    assert request.prompt_token_ids in [history + own for history in histories]
