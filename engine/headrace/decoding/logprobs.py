"""Says which log-probs the kernels must compute for a request."""

import numpy as np

from headrace.protocol.request import EngineRequest, SamplingParams
from headrace_kernels import scoring
from headrace_kernels.scoring import ScoreQuery


def output_query(request: EngineRequest) -> ScoreQuery | None:
    """Returns the query for each generated token, or None if the request wants no log-probs."""
    wanted = request.logprobs
    if wanted.num_logprobs is None:
        return None
    return ScoreQuery(
        reads_saved=wanted.mode == "raw" and request.changes_logits,
        is_tempered=wanted.mode != "raw",
        is_truncated=wanted.mode == "normalized",
        num_top=wanted.num_logprobs,
        choice=scoring.CHOOSE_SAMPLED,
        num_chosen=1,
        token_ids=wanted.token_ids,
    )


def prompt_query(request: EngineRequest) -> ScoreQuery | None:
    """Returns the query for each scored token of the prompt, or None if the request wants no log-probs of it."""
    wanted = request.logprobs
    if wanted.num_prompt_logprobs is None:
        return None
    return ScoreQuery(
        reads_saved=request.changes_logits,
        num_top=wanted.num_prompt_logprobs,
        choice=scoring.CHOOSE_PROMPT,
        num_chosen=1,
        token_ids=wanted.token_ids,
    )


def cutoff(logits: np.ndarray, sampling: SamplingParams) -> float:
    """Returns the lowest logit that min-p, top-k and top-p keep."""
    return scoring.cutoff(logits, sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p)


def score_on_host(logits: np.ndarray, query: ScoreQuery, sampling: SamplingParams, token_id: int) -> bytes:
    """Answers a query for a token that the host has chosen in the sampler's place."""
    temperature = sampling.temperature if query.is_tempered and sampling.temperature else 1.0
    floor = min(cutoff(logits, sampling), logits[token_id]) if query.is_truncated else -np.inf
    return scoring.score_row(logits, temperature, floor, min(query.num_top, len(logits)), [*query.token_ids, token_id])
