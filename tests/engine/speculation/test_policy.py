"""Drafts are as long as pays. The engine here has no model, and a clock by which each token has a known cost."""

import random

import pytest

from headrace.kv.manager import KvCacheManager
from headrace.kv.tiers import HostTier, KvTiers
from headrace.protocol.kv_layout import KvLayout
from headrace.protocol.request import EngineRequest, StopParams
from headrace.scheduling.policy import Policy
from headrace.scheduling.scheduler import Scheduler
from headrace.scheduling.state import DraftResult
from headrace.speculation.costs import StepCosts
from headrace.speculation.drafting import Drafting
from headrace.speculation.ngram import NgramProposer

VOCABULARY = 5000
NUM_TOKENS = 1500


def text_of(kind, seed):
    """Returns a prompt and its answer. A chat repeats short phrases, and goes on otherwise after each."""
    chance = random.Random(seed)
    prompt = chance.choices(range(VOCABULARY), k=NUM_TOKENS)
    if kind == "edit":
        return prompt, [0 if index % 60 == 59 else token_id for index, token_id in enumerate(prompt)]
    phrases = [chance.choices(range(VOCABULARY), k=chance.choice([1, 1, 2, 2, 3])) for _ in range(300)]
    return prompt[:20], [one for phrase in chance.choices(phrases, k=NUM_TOKENS) for one in phrase][:NUM_TOKENS]


def speedup(kind, num_sequences, free_tokens, overhead=0.0):
    """A step takes as long as its tokens and `free_tokens` more, and `overhead` of that again if it has drafts."""
    now = [0.0]
    noise = random.Random(0)
    drafting = Drafting([NgramProposer()], 11, VOCABULARY, StepCosts(8), clock=lambda: now[0])
    kv = KvCacheManager(KvTiers(4000, HostTier(), None), KvLayout(), reuse=False)
    scheduler = Scheduler(kv, num_sequences, 10**5, Policy(), 128, drafting)
    texts = {}
    for seed in range(num_sequences):
        prompt, answer = text_of(kind, seed)
        request = scheduler.add(EngineRequest(seed, prompt, StopParams(2 * NUM_TOKENS)), 0.0)
        texts[request.sequences[0]] = prompt + answer
    num_generated = 0
    seconds = 0.0
    while all(len(sequence.token_ids) < len(text) - 12 for sequence, text in texts.items()):
        plan = scheduler.schedule()
        is_decode = all(sequence.num_output_tokens for sequence in texts)
        step_seconds = (free_tokens + sum(plan.step.counts)) * (1 + overhead * bool(plan.step.draft_lengths))
        now[0] += step_seconds * noise.lognormvariate(0, 0.1)
        scheduler.retire(plan)
        drafts = {scheduled.sequence: scheduled.draft.nodes for scheduled in plan.scheduled}
        for sequence, samples in zip(plan.sequences, plan.step.samples, strict=True):
            following = texts[sequence][len(sequence.token_ids) :]
            accepted = max(
                (len(path) for path in drafts.get(sequence, ()) if list(path) == following[: len(path)]), default=0
            )
            if samples:
                sequence.token_ids += following[: accepted + 1]
                scheduler.accept_draft(sequence, DraftResult(accepted, {}), accepted)
                num_generated += (accepted + 1) * is_decode
        seconds += step_seconds * is_decode
    return num_generated / seconds / (num_sequences / (free_tokens + num_sequences))


@pytest.mark.parametrize(
    ("num_sequences", "free_tokens", "least"), [(1, 8, 3.8), (1, 200, 7.0), (32, 200, 2.6), (32, 8, 1.03)]
)
def test_an_edit_gains_alone_and_under_load(num_sequences, free_tokens, least):
    assert speedup("edit", num_sequences, free_tokens) > least


@pytest.mark.parametrize(
    ("num_sequences", "free_tokens", "overhead"), [(1, 8, 0), (1, 0, 0), (32, 8, 0), (4, 200, 0.5)]
)
def test_a_chat_loses_nothing_even_if_the_first_estimate_of_the_costs_is_wrong(num_sequences, free_tokens, overhead):
    assert speedup("chat", num_sequences, free_tokens, overhead) > 0.97
