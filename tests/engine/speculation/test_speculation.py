"""Drafts make an answer sooner, and never another one."""

import numpy as np
import pytest
import torch

from headrace import RequestError
from support.checkpoints import TINY_VOCABULARY, random_ids, reference_logits, write_speaking
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, request, run_together

PROMPT = random_ids(28, seed=0)
WAYS = [{}, {"seed": 1, "temperature": 0.7, "frequency_penalty": 0.3}]


@pytest.fixture(scope="module")
def plain(tiny):
    with open_executor(tiny) as opened:
        yield opened


@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_drafts_of_the_client_and_of_the_engine_change_nothing(tiny, plain, form):
    options = {"max_tokens": 16, "allowed_token_ids": [5, 6]}  # so few that the answer repeats itself
    wanted = [plain.generate(PROMPT, **options, **way).token_ids for way in WAYS]
    with open_executor(tiny, kernels=form, speculation="ngram", max_batch_size=4, overlap=True) as executor:
        looked_up = run_together(executor, [request(PROMPT, **options, **way) for way in WAYS])
        drafts = [[*answer[:6], 9, *answer[7:]] for answer in wanted]
        drafted = run_together(
            executor,
            [request(PROMPT, draft_token_ids=draft, **options, **way) for draft, way in zip(drafts, WAYS, strict=True)],
        )
    assert [one.token_ids for one in looked_up] == [one.token_ids for one in drafted] == wanted
    assert sum(one.drafts.num_accepted for one in looked_up) > 0
    assert [one.drafts.accepted_histogram[6] for one in drafted] == [1, 1]


def test_an_answer_can_end_after_the_draft(plain):
    answer = plain.generate(PROMPT, max_tokens=9).token_ids
    for draft, length in ((answer[:4], 5), ([*answer[:2], 0, 0], 3), ([0], 1)):
        assert plain.generate(PROMPT, draft_token_ids=draft, stop_after_draft=True).token_ids == answer[:length]


def test_what_a_grammar_forces_is_drafted_and_changes_nothing(tmp_path):
    schema = {"type": "object", "properties": {"a rather long name for a key": {"const": "and a value that is fixed"}}}
    asked = {"structured_outputs": {"json": schema | {"required": list(schema["properties"])}}, "max_tokens": 90}
    folder = write_speaking(tmp_path)
    with open_executor(folder, speculation="ngram") as executor:
        drafted = executor.generate("x", **asked)
        assert drafted.token_ids == executor.generate("x", num_draft_tokens=0, **asked).token_ids
    assert drafted.drafts.num_accepted > len(drafted.token_ids) / 2


@pytest.mark.lengthy
@pytest.mark.parametrize("with_logits", [False, True])
def test_sampled_frequencies_are_exact(tiny, plain, with_logits):
    draws, random, prompt = 3000, np.random.default_rng(0), PROMPT[:3]
    target = reference_logits(tiny, prompt, [0])[0]
    draft_logits = target.numpy() + random.standard_normal(TINY_VOCABULARY, np.float32)
    drafts = random.choice(
        TINY_VOCABULARY, draws, p=torch.from_numpy(draft_logits).double().softmax(0).numpy()
    ).tolist()
    logits = {"draft_logits": draft_logits[None]} if with_logits else {}
    requests = [
        request(prompt, max_tokens=2, seed=seed, draft_token_ids=[draft], **logits) for seed, draft in enumerate(drafts)
    ]
    firsts = torch.tensor([result.token_ids[0] for result in run_together(plain, requests)])
    expected = target.softmax(0) * draws
    assert ((torch.bincount(firsts, minlength=TINY_VOCABULARY) - expected).abs() <= 4 * expected.sqrt() + 2).all()
    assert ((firsts == torch.tensor(drafts)).float().mean() > 0.5) == with_logits


def test_a_threshold_accepts_what_is_likely_enough(tiny, plain):
    target = reference_logits(tiny, PROMPT, [0])
    third = int(target[0].topk(3).indices[-1])
    sure = torch.full_like(target, -1e4).index_fill(1, torch.tensor([third]), 0).numpy()
    probability = float(target.softmax(1)[0, third])
    options = {"max_tokens": 1, "temperature": 1, "draft_token_ids": [third], "draft_logits": sure}
    firsts = [
        plain.generate(PROMPT, draft_acceptance_threshold=probability * share, **options).token_ids[0]
        for share in (0.9, 1.1)
    ]
    assert [first == third for first in firsts] == [True, False]
    with pytest.raises(RequestError, match=r"draft_logits has the shape \[1, 5\], but must have \[1, 211\]"):
        plain.generate(PROMPT, **options | {"draft_logits": sure[:, :5]})


def test_huge_draft_logits_are_only_very_sure(plain):
    logits = np.full((1, TINY_VOCABULARY), -3e38, np.float32)
    logits[0, 0] = 3e38
    result = plain.generate(PROMPT, max_tokens=2, temperature=1e-5, draft_token_ids=[0], draft_logits=logits)
    assert result.token_ids == plain.generate(PROMPT, max_tokens=2).token_ids
