"""Computes log-probs, ranks and entropy from one row of logits alone, so that the batch cannot change them."""

import numpy as np

from headrace.api.result import Candidate, Candidates, TokenScores
from headrace.protocol.request import LogprobsParams, SamplingParams

_MAX_COUNTED_RANKS = 32
"""For more ids than this, one sort is faster than a count for each."""


def logsumexp(logits: np.ndarray) -> float:
    top = logits.max()
    with np.errstate(invalid="ignore"):
        return float(top + np.log(np.exp(logits - top).sum()))


def likeliest(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the ids of the `count` largest values, in falling order. Ties go to the lower id."""
    count = min(count, len(values))
    if not count:
        return np.empty(0, np.int64)
    # The maxima of some slices give a floor that few values reach, which is much faster than a partition.
    floor = values[: len(values) // count * count].reshape(count, -1).max(axis=1).min()
    reaching = np.flatnonzero(values >= floor)
    return reaching[np.argsort(-values[reaching], kind="stable")[:count]]


def apply_temperature(logits: np.ndarray, sampling: SamplingParams) -> np.ndarray:
    return logits / np.float32(sampling.temperature or 1)


def apply_truncation(logits: np.ndarray, sampling: SamplingParams) -> np.ndarray:
    """Applies the temperature, and sets the logits that min-p, top-k and top-p exclude to -inf.

    A greedy request keeps all logits, since its log-probs would otherwise all be 0.
    """
    values = apply_temperature(logits, sampling)
    if not sampling.temperature or sampling.top_k == 1:
        return values
    floor = values.max() + np.log(sampling.min_p) if sampling.min_p else -np.inf
    if 0 < sampling.top_k < len(values):
        floor = max(floor, np.partition(values, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        kept = -np.sort(-values[values >= floor])
        mass = np.cumsum(np.exp(kept - kept[0], dtype=np.float64))
        floor = kept[np.searchsorted(mass, sampling.top_p * mass[-1])]
    return np.where(values >= floor, values, np.float32(-np.inf))


def _ranks(values: np.ndarray, token_ids: list[int]) -> list[int]:
    """Returns the rank of each id, which is one more than the number of larger values."""
    if len(token_ids) <= _MAX_COUNTED_RANKS:
        return [int(np.count_nonzero(values > values[token_id])) + 1 for token_id in token_ids]
    named_values = values[token_ids]
    higher = np.sort(values[values > np.fmin.reduce(named_values)])
    ranks: list[int] = (len(higher) - higher.searchsorted(named_values, side="right") + 1).tolist()
    return ranks


def score(values: np.ndarray, token_id: int, top: int, wanted: LogprobsParams) -> TokenScores:
    """Scores the chosen token, the `top` likeliest ones, and the ids that the request has named."""
    total = logsumexp(values)
    token_ids = likeliest(values, top).tolist()
    ranks = list(range(1, len(token_ids) + 1))
    others = list(dict.fromkeys([*token_ids, *wanted.token_ids, token_id]))[len(token_ids) :]
    token_ids += others
    ranks += _ranks(values, others)
    logprobs = [logit - total for logit in values[token_ids].tolist()]
    index = token_ids.index(token_id)
    chosen = Candidate(token_ids.pop(index), logprobs.pop(index), ranks.pop(index))
    entropy = None
    if wanted.entropy:
        possible = values[values != -np.inf] - np.float32(total)
        entropy = -float((np.exp(possible) * possible).sum())
    num_nans = int(np.isnan(values).sum()) if wanted.num_nans else None
    return TokenScores(chosen, Candidates(tuple(token_ids), tuple(logprobs), tuple(ranks)), entropy, num_nans)
