"""Figures from one row of logits. Each is computed from that row alone, so the batch cannot change it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from headrace.core.protocol import Sampling, Scoring
from headrace.result import Candidate, TokenScores


def log_total(logits: np.ndarray) -> float:
    top = logits.max()
    with np.errstate(invalid="ignore"):
        return float(top + np.log(np.exp(logits - top).sum()))


def likeliest(values: np.ndarray, count: int) -> np.ndarray:
    """Ids in falling order, with ties by id."""
    count = min(count, len(values))
    if not count:
        return np.empty(0, np.int64)
    # The maxima of some slices give a floor that few values reach, which is much faster than a partition.
    floor = values[: len(values) // count * count].reshape(count, -1).max(axis=1).min()
    reaching = np.flatnonzero(values >= floor)
    return reaching[np.argsort(-values[reaching], kind="stable")[:count]]


def sampling_after(sampling: Sampling, answer: Sequence[int]) -> Sampling:
    """With top-p as it has decayed."""
    if sampling.top_p_decay == 1:
        return sampling
    since = next((age for age, one in enumerate(reversed(answer)) if one in sampling.top_p_reset_ids), len(answer))
    decayed = max(sampling.top_p * sampling.top_p_decay**since, sampling.top_p_min, 1e-30) if since else sampling.top_p
    return dataclasses.replace(sampling, top_p=decayed)


def tempered(logits: np.ndarray, sampling: Sampling) -> np.ndarray:
    return logits / np.float32(sampling.temperature or 1)


def truncated(logits: np.ndarray, sampling: Sampling) -> np.ndarray:
    """Tempered, and -inf where the sampler never goes. A greedy request keeps all, or its log-probs would all be 0."""
    values = tempered(logits, sampling)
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


def score(values: np.ndarray, token_id: int, top: int, scoring: Scoring) -> TokenScores:
    total = log_total(values)

    def candidate(one: int, rank: int | None = None) -> Candidate:
        return Candidate(one, float(values[one]) - total, rank or int(np.count_nonzero(values > values[one])) + 1)

    best = {one: candidate(one, rank) for rank, one in enumerate(likeliest(values, top).tolist(), 1)}
    best |= {one: candidate(one) for one in scoring.token_ids if one not in best}
    entropy = None
    if scoring.entropy:
        logprobs = values[values != -np.inf] - np.float32(total)
        entropy = -float((np.exp(logprobs) * logprobs).sum())
    num_nans = int(np.isnan(values).sum()) if scoring.num_nans else None
    chosen = best.pop(token_id) if token_id in best else candidate(token_id)
    return TokenScores(chosen, list(best.values()), entropy, num_nans)
