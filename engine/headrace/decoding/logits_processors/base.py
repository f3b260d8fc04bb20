"""Defines the interface of a logits processor, and the processors that need no state."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from headrace.base.gil import paced
from headrace.scheduling.step import Ban, Bias, LogitsEdit, Mask, Process, bitmask_bytes

State = TypeVar("State")

_CHUNK_SIZE = 4096
# A bias is made dense once it covers one id in this many.
_DENSE_RATIO = 16


class LogitsProcessor(Generic[State]):
    """A state is never changed, so the sequences, drafts and beams of a request share one logits processor."""

    start: Any = None
    """The state before the first output token."""

    def advance(self, state: State, token_id: int) -> State:
        return state

    def edits(self, state: State, token_ids: list[int]) -> Iterable[LogitsEdit]:
        """Returns the edits for the token after `token_ids`, which begin with the prompt and have led to the state."""
        raise NotImplementedError


class ConstantEdit(LogitsProcessor[None]):
    """Makes the same edit for every token."""

    def __init__(self, edit: LogitsEdit) -> None:
        self._edits = [edit]

    def edits(self, state: None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        return self._edits


def to_array(values: Iterable[float], count: int, dtype: type[np.generic]) -> np.ndarray:
    """Converts in chunks, between which the step loop can run."""
    array = np.empty(count, dtype)
    rest = iter(values)
    for start in paced(range(0, count, _CHUNK_SIZE)):
        array[start : start + _CHUNK_SIZE] = np.fromiter(itertools.islice(rest, _CHUNK_SIZE), dtype)
    return array


def bans(*arrays: np.ndarray) -> list[LogitsEdit]:
    """Returns a ban for each array of ids that is not empty."""
    return [Ban(cast("Sequence[int]", token_ids)) for token_ids in arrays if len(token_ids)]


def logit_bias(values: Mapping[int, float], vocab_size: int) -> ConstantEdit:
    token_ids = to_array(values, len(values), np.int64)
    biases = to_array(values.values(), len(values), np.float32)
    if len(values) * _DENSE_RATIO < vocab_size:
        return ConstantEdit(Bias(token_ids, biases))
    # Adding a whole row is faster than adding at many scattered indices.
    row = np.zeros(vocab_size, np.float32)
    row[token_ids] = biases
    return ConstantEdit(Bias(np.arange(vocab_size), row))


def allow_only(token_ids: Sequence[int], vocab_size: int) -> Mask:
    flags = np.zeros(8 * bitmask_bytes(vocab_size), np.bool_)
    flags[to_array(token_ids, len(token_ids), np.int64)] = True
    return Mask(np.packbits(flags, bitorder="little").tobytes())


def is_allowed(bitmask: bytearray, token_id: int) -> bool:
    return bool(bitmask[token_id // 8] >> token_id % 8 & 1)


def set_allowed(bitmask: bytearray, token_id: int, allowed: bool) -> None:
    if is_allowed(bitmask, token_id) != allowed:
        bitmask[token_id // 8] ^= 1 << token_id % 8


class CustomProcessors(LogitsProcessor[None]):
    """Has the model runner call the operator's logits processors of these names."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def edits(self, state: None, token_ids: list[int]) -> Iterable[LogitsEdit]:
        return [Process(name, list(token_ids)) for name in self._names]
