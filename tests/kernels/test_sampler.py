"""The samplers draw from the distribution that transformers' processors define."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace.runner.scorer import Scorer
from headrace_kernels import BACKENDS, NO_TOKEN, ops, scoring
from headrace_kernels.backends import open_kernels
from headrace_kernels.batch import BatchLimits
from headrace_kernels.sampling import SETTINGS, seed_keys

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2


def sampled_batch(form, logits, **options):
    """Samples one token for each row of logits, each with its own seed. Returns the kernels and their buffers."""
    device = torch.device("cuda" if form == "cuda" and torch.cuda.is_available() else "cpu")
    kernels, count = open_kernels(form, device, torch.float32), len(logits)
    batch = kernels.batch(BatchLimits(rows=count, tokens=count, length=2), group=1)
    settings = np.zeros((), SETTINGS)
    for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | options).items():
        settings[name] = value
    for row in range(count):
        settings["key_low"], settings["key_high"] = seed_keys(row)
        batch.start_row(row, [0], settings)
    buffer = kernels.buffer(*logits.shape, torch.float32).copy_(logits)
    ones = np.ones(count, np.int32)
    shape = batch.describe_step(np.arange(count, dtype=np.int32), ones - 1, ones, ones > 0)
    kernels.build([ops.Sample(buffer)], batch).run(shape)
    return kernels, batch, buffer


def sample(form, logits, **options):
    _, batch, _ = sampled_batch(form, logits, **options)
    return batch.sampled.cpu()


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 2.5}, [TemperatureLogitsWarper(2.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2, "top_k": 20, "top_p": 0.8},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(20), TopPLogitsWarper(0.8)],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",  # an address would differ between workers
)
def test_draws_follow_the_distribution(options, warpers):
    draws, scores = 20000, LOGITS[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].softmax(0) * draws
    counts = torch.bincount(sample("cpu", LOGITS.expand(draws, -1), **options), minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("form", ["cpu", "cuda", "reference"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_gives_no_token_and_harms_no_other(form, temperature):
    logits = torch.full((4, 40), -torch.inf)
    logits[1:, 7] = 0
    logits[2, 39], logits[3, 3] = torch.nan, torch.inf
    assert sample(form, logits, temperature=temperature).tolist() == [NO_TOKEN, 7, NO_TOKEN, NO_TOKEN]


def top_k_rows():
    """Logits with ties, with few tokens allowed, with a wide gap, and with the likeliest all in one lane of a GPU."""
    rows = torch.randn(5, 9000, generator=torch.Generator().manual_seed(0)) * 3
    rows[1] = rows[1].round()
    rows[2, 4:] = -torch.inf
    rows[3, 10:] -= 1e30
    rows[4, 7::4096] += 30
    return rows.bfloat16().float()


@pytest.mark.parametrize("top_k", [2, 20, 5000])
def test_the_cuda_top_k_keeps_what_the_reference_keeps(top_k):
    logits = top_k_rows().repeat(200 if torch.cuda.is_available() else 3, 1)
    options = {"temperature": 1000, "top_k": top_k}  # so flat that each kept token is about as likely as the others
    assert sample("cuda", logits, **options).tolist() == sample("reference", logits, **options).tolist()


def score(backend, logits, query, **options):
    """Returns the record of each row of logits."""
    kernels, batch, buffer = sampled_batch(backend, logits, **options)
    collect = Scorer(kernels, batch, buffer).score({query: list(range(len(logits)))})
    if buffer.is_cuda:
        torch.cuda.synchronize()
    return list(collect()[query].values())


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"temperature": 3, "top_p": 0.5}], ids=str)
def test_log_probs_of_rows_with_ties_gaps_and_bans_agree_with_the_reference(backend, options):
    query = scoring.ScoreQuery(False, True, True, 9, scoring.CHOOSE_SAMPLED, 1, (0, 5, 8999))
    got, wanted = (score(one, top_k_rows(), query, **options) for one in (backend, "reference"))
    for own, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(scoring.header_of(own), scoring.header_of(other), rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(scoring.entries_of(own), scoring.entries_of(other), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nans_are_counted_and_more_top_tokens_than_the_vocabulary_give_all(backend):
    logits = torch.tensor([[1.0, torch.nan, 3.0, torch.nan], [1.0, -torch.inf, 3.0, 1.0]])
    with_nans, plain = score(backend, logits, scoring.ScoreQuery(num_top=100))
    assert [scoring.header_of(record).num_nans for record in (with_nans, plain)] == [2, 0]
    assert all(np.isnan(logprob) for _, logprob, _ in scoring.entries_of(with_nans))
    token_ids, logprobs, ranks = zip(*scoring.entries_of(plain), strict=True)
    assert (token_ids, ranks) == ((2, 0, 3, 1), (1, 2, 3, 4))
    np.testing.assert_allclose(logprobs, logits[1].log_softmax(0)[list(token_ids)], rtol=1e-6)


def test_records_that_outgrow_one_launch_all_come_back():
    logits = torch.randn(100, 2000, generator=torch.Generator().manual_seed(0))
    records = score("cpu", logits, scoring.ScoreQuery(num_top=1000))
    token_ids = [[entry[0] for entry in scoring.entries_of(record)] for record in records]
    assert token_ids == logits.sort(descending=True, stable=True).indices[:, :1000].tolist()
