"""The guide's interface, and the guides that need no state."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from headrace.base.gil import paced
from headrace.scheduling.step import Ban, Bias, LogitsEdit, Mask, Process

State = TypeVar("State")

_CHUNK = 4096
_DENSE_SHARE = 16


class LogitsProcessor(Generic[State]):
    """A state is never changed, so the sequences, drafts and beams of a request share one guide."""

    start: Any = None
    """The state before the answer's first token."""

    def advance(self, state: State, token_id: int) -> State:
        return state

    def edits(self, state: State, token_ids: list[int]) -> Iterable[LogitsEdit]:
        """The edits for the token after `token_ids`, which begin with the prompt and have led to the state."""
        raise NotImplementedError


class Constant(LogitsProcessor[None]):
    def __init__(self, edit: LogitsEdit) -> None:
        self._edits = [edit]

    def edits(self, state: None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        return self._edits


def to_array(values: Iterable[float], count: int, dtype: type[np.generic]) -> np.ndarray:
    """Converts in chunks, between which the step loop can run."""
    array = np.empty(count, dtype)
    rest = iter(values)
    for start in paced(range(0, count, _CHUNK)):
        array[start : start + _CHUNK] = np.fromiter(itertools.islice(rest, _CHUNK), dtype)
    return array


def bans(*arrays: np.ndarray) -> list[LogitsEdit]:
    """A ban for each array of ids that is not empty."""
    return [Ban(cast("Sequence[int]", token_ids)) for token_ids in arrays if len(token_ids)]


def bias(values: Mapping[int, float], vocab_size: int) -> Constant:
    token_ids = to_array(values, len(values), np.int64)
    biases = to_array(values.values(), len(values), np.float32)
    if len(values) * _DENSE_SHARE < vocab_size:
        return Constant(Bias(token_ids, biases))
    # Adding a whole row is faster than adding at many scattered places.
    row = np.zeros(vocab_size, np.float32)
    row[token_ids] = biases
    return Constant(Bias(np.arange(vocab_size), row))


def allow_only(token_ids: Sequence[int], vocab_size: int) -> Mask:
    banned = np.ones(vocab_size, np.bool_)
    banned[to_array(token_ids, len(token_ids), np.int64)] = False
    return Mask(banned)


class Processors(LogitsProcessor[None]):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def edits(self, state: None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        return [Process(name, list(token_ids)) for name in self._names]
