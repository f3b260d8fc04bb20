"""What the three backends share in computing log-probs: the task that asks for them, and the record that holds them.

A task scores one row of logits by itself, so the batch cannot change its record. A record is a header, and then an
entry for each of the likeliest tokens, for each named token, and for each chosen token, in this order. Ties among the
likeliest go to the lower id. The rank of any other token is one more than the number of likelier ones. A NaN counts as
minus infinity in ranks, and makes all log-probs NaN.

This module imports no torch.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHOOSE_NOTHING = 0
CHOOSE_SAMPLED = 1
CHOOSE_PROMPT = 2
"""The chosen token is the one that follows in the sequence's row."""
CHOOSE_LIKELIEST = 3
"""The chosen tokens are the likeliest after all edits and penalties, which are the candidates of a beam."""

NO_OUTPUT = -1
"""A task with this output only pads a launch, for a backend that replays shapes."""

HEADER = struct.Struct("iffif")
"""Its fields are those of `RecordHeader`."""
ENTRY = struct.Struct("ifi")
"""Its fields are a token's id, its log-prob and its rank."""
HEADER_WORDS = HEADER.size // 4
ENTRY_WORDS = ENTRY.size // 4

TOP_P_ROUNDS = 32
TOP_P_REACH = 64.0
"""Top-p's cutoff is found by `TOP_P_ROUNDS` bisections of this range of log-probs below the likeliest token."""


class RecordHeader(NamedTuple):
    num_top: int
    log_total: float
    """The logarithm of the softmax's denominator. A token's log-prob plus this is its logit over the temperature."""
    entropy: float
    num_nans: int
    log_kept: float
    """The logarithm of the probability mass that min-p, top-k and top-p have kept."""


class ScoreQuery(NamedTuple):
    """Says what to compute from a row of logits. The temperature and the cutoffs are those of the row's settings."""

    reads_saved: bool = False
    """Whether it reads the copy of the logits that was saved before the edits and the penalties."""
    is_tempered: bool = False
    is_truncated: bool = False
    """Whether min-p, top-k and top-p apply. They never do if the row is greedy, since its log-prob would be 0."""
    num_top: int = 0
    choice: int = CHOOSE_NOTHING
    num_chosen: int = 0
    token_ids: tuple[int, ...] = ()
    """The named tokens."""

    @property
    def record_words(self) -> int:
        return HEADER_WORDS + ENTRY_WORDS * (self.num_top + len(self.token_ids) + self.num_chosen)


TASK_FIELDS = ("output", "record", "named_ids", "num_named", *ScoreQuery._fields[:-1])
"""The columns of a task. `record` and `named_ids` are indices into the buffer of records."""
TASK = np.dtype([(name, "i4") for name in TASK_FIELDS])


def entries_of(record: bytes) -> list[tuple[int, float, int]]:
    return list(ENTRY.iter_unpack(record[HEADER.size :]))


def header_of(record: bytes) -> RecordHeader:
    return RecordHeader(*HEADER.unpack_from(record))


def with_one_chosen(record: bytes, num_chosen: int, index: int) -> bytes:
    """Returns a record that keeps only one of its chosen tokens."""
    first_chosen = len(record) - num_chosen * ENTRY.size
    start = first_chosen + index * ENTRY.size
    return record[:first_chosen] + record[start : start + ENTRY.size]


def likeliest(logits: NDArray[np.float32], count: int) -> list[int]:
    """Returns the ids of the `count` largest logits in falling order. NaNs sort last."""
    token_ids: list[int] = np.argsort(-np.fmax(logits, -np.inf), kind="stable")[:count].tolist() if count else []
    return token_ids


def cutoff(logits: NDArray[np.float32], temperature: float, min_p: float, top_k: int, top_p: float) -> float:
    """Returns the lowest logit that min-p, top-k and top-p keep."""
    if not temperature or top_k == 1:
        return -np.inf
    floor = float(logits.max()) + temperature * np.log(min_p) if min_p else -np.inf
    if 0 < top_k < len(logits):
        floor = max(floor, np.partition(logits, -top_k)[-top_k])
    if top_p < 1 and np.isfinite(logits.max()):
        kept = -np.sort(-logits[logits >= floor].astype(np.float64))
        mass = np.exp((kept - kept[0]) / temperature).cumsum()
        floor = kept[mass.searchsorted(top_p * mass[-1])]
    return float(floor)


def score_row(logits: NDArray[np.float32], temperature: float, floor: float, num_top: int, others: list[int]) -> bytes:
    """Computes a record on the host. `others` has the named and the chosen ids, and logits below `floor` are cut."""
    kept = np.where(logits >= floor, logits, -np.inf)
    num_nans = int(np.isnan(logits).sum())
    with np.errstate(all="ignore"):
        top = np.float64(kept.max())
        shifted = (kept.astype(np.float64) - top) / temperature
        log_sum = np.nan if num_nans else np.log(np.exp(shifted).sum())
        logprobs = shifted - log_sum
        possible = logprobs[logprobs != -np.inf]
        entropy = -(np.exp(possible) * possible).sum()
        log_kept = log_sum - np.log(np.exp((logits.astype(np.float64) - top) / temperature).sum())
        log_total = np.float32(top / temperature + log_sum)
        logprobs = logprobs.astype(np.float32)
    ranked = [(token_id, rank) for rank, token_id in enumerate(likeliest(kept, num_top), 1)]
    ranked += [(token_id, 1 + int((kept > kept[token_id]).sum())) for token_id in others]
    entries = (ENTRY.pack(token_id, logprobs[token_id], rank) for token_id, rank in ranked)
    return HEADER.pack(num_top, log_total, entropy, num_nans, log_kept) + b"".join(entries)
