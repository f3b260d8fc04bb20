"""TensorRT-LLM's word lists. One row has all words' ids end to end, and another each word's end, padded with -1."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.option_types import is_integer


def pack_words(words: Sequence[Sequence[int]]) -> list[list[int]]:
    token_ids = [token_id for word in words for token_id in word]
    ends = list(itertools.accumulate(len(word) for word in words if word))
    return [token_ids, ends + [-1] * (len(token_ids) - len(ends))]


def unpack_words(name: str, rows: Any) -> list[list[int]]:
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    if not rows:
        return []
    if len(rows) != 2 or not isinstance(rows[1], list) or not all(map(is_integer, rows[1])):
        raise RequestError(f"{name} must have a row of ids and a row of offsets, not {show(rows)}")
    token_ids, offsets = rows
    ends = list(itertools.takewhile(lambda offset: offset != -1, offsets))
    if set(offsets[len(ends) :]) - {-1}:
        raise RequestError(f"{name} has an offset after a -1: {show(offsets)}")
    spans = list(itertools.pairwise([0, *ends]))
    for start, end in spans:
        if not start < end <= len(token_ids):
            raise RequestError(f"{name} has the offset {end} after {start}; offsets must rise, up to {len(token_ids)}")
    return [token_ids[start:end] for start, end in spans]
