"""Puts images' tokens into a prompt, in place of the one token that each had. No torch."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.base.errors import HeadraceError, RequestError
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import Job, Table


def check_length(job: Job, expansions: Sequence[list[int]], model: ModelInfo) -> int:
    """Returns the room for new tokens."""
    length = len(job.prompt) + sum(len(one) - 1 for one in expansions)
    room = model.room(length, job.num_sequences)
    if length > model.max_prompt_len or room < max(job.stopping.words_after, 1):
        raise RequestError(
            f"with its images, the prompt has {length} tokens, which leaves room for {max(room, 0)} new ones; "
            f"the limit is {model.max_prompt_len}"
        )
    if job.scoring.context_logits and 4 * length * model.vocab_size > model.max_logits_bytes:
        raise RequestError(
            f"with its images, the prompt's logits exceed {model.max_logits_bytes} bytes (max_logits_bytes)"
        )
    return room


def spliced(job: Job, expansions: Sequence[list[int]], rows: np.ndarray, model: ModelInfo) -> Job:
    """What the job says of places in its prompt moves along."""
    assert model.vision is not None
    placeholder, unused, virtual_ids = model.vision.token_id, iter(expansions), itertools.count(model.vocab_size)
    expanded = (own for one in job.prompt for own in (next(unused) if one == placeholder else [one]))
    prompt = [next(virtual_ids) if one == placeholder else one for one in expanded]
    if (count := next(virtual_ids) - model.vocab_size) != len(rows):
        raise HeadraceError(
            f"the checkpoint's processor gave {count} image tokens, but its tower {len(rows)} embeddings"
        )
    places = [place for place, one in enumerate(job.prompt) if one == placeholder]

    def moved(place: int) -> int:
        return place + sum(len(one) - 1 for one in expansions[: bisect.bisect_left(places, place)])

    room = check_length(job, expansions, model)
    return replace(
        job,
        prompt=prompt,
        images=(),
        table=Table(rows, model.vocab_size),
        stopping=replace(job.stopping, max_tokens=min(job.stopping.max_tokens, room)),
        scoring=replace(job.scoring, prompt_start=moved(job.scoring.prompt_start)),
        retention=tuple(replace(one, start=moved(one.start), end=one.end and moved(one.end)) for one in job.retention),
    )
