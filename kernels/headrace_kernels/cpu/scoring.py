"""The log-probs of `headrace_kernels.scoring`, without sorting. A task of the team is one scoring task."""

import math

import numpy as np

from headrace_kernels import ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.pointers import Pointer, Record, floats, ints, record_reader, row_address
from headrace_kernels.cpu.sampler import LOWEST, highest_logit, settings_at, top_k_floor
from headrace_kernels.cpu.vectors import Vector, exp, lane_max, lane_sum, load_or, maximum, splat, store, where_less
from headrace_kernels.scoring import (
    CHOOSE_LIKELIEST,
    CHOOSE_PROMPT,
    CHOOSE_SAMPLED,
    ENTRY_WORDS,
    HEADER_WORDS,
    TASK,
    TOP_P_REACH,
    TOP_P_ROUNDS,
)

_task_at = record_reader(TASK)
_HIGHEST = np.finfo(np.float32).max
# The search for the likeliest tokens keeps the largest logit of each chunk of this many.
_CHUNK = 256


@helper
def _kept(logits: Pointer, index: int, vocabulary: int, floor: float) -> Vector:
    """Loads logits, with minus infinity for NaNs and for those below `floor`."""
    values = maximum(splat(-np.inf), load_or(logits, index, vocabulary, -np.inf))
    return where_less(values, splat(floor), splat(-np.inf), values)


@helper
def _survey(logits: Pointer, vocabulary: int) -> tuple[float, int]:
    """Returns the largest logit, and the number of NaNs."""
    highest = splat(-np.inf)
    nans = splat(0)
    for index in range(0, vocabulary, LANES):
        values = load_or(logits, index, vocabulary, -np.inf)
        highest = maximum(highest, values)
        is_number = where_less(values, splat(1), splat(1), where_less(splat(0), values, splat(1), splat(0)))
        nans = nans + splat(1) - is_number
    return lane_max(highest), int(lane_sum(nans))


@helper
def _softmax_sums(logits: Pointer, vocabulary: int, top: float, floor: float, divisor: float) -> tuple[float, float]:
    """Returns the sum of the weights, and the sum of each weight times its logarithm. The likeliest token weighs 1."""
    total = splat(0)
    weighted_logs = splat(0)
    for index in range(0, vocabulary, LANES):
        logs = maximum(splat(LOWEST), (_kept(logits, index, vocabulary, floor) - splat(top)) / splat(divisor))
        weights = exp(logs)
        total = total + weights
        weighted_logs = weighted_logs + weights * logs
    return lane_sum(total), lane_sum(weighted_logs)


@helper
def _cutoff(logits: Pointer, vocabulary: int, top: float, settings: Record) -> np.float32:
    temperature = settings.temperature
    floor = np.float32(-np.inf)
    if temperature == 0 or settings.top_k == 1 or not abs(top) < np.inf:
        return floor
    if settings.min_p > 0:
        floor = np.float32(top + temperature * math.log(settings.min_p))
    if 0 < settings.top_k < vocabulary:
        floor = max(floor, top_k_floor(logits, vocabulary, top, settings.top_k))
    if settings.top_p < 1:
        nucleus = settings.top_p * _softmax_sums(logits, vocabulary, top, floor, temperature)[0]
        floor = max(floor, np.float32(top - TOP_P_REACH * temperature))
        ceiling = np.nextafter(np.float32(top), np.float32(np.inf))
        for _ in range(TOP_P_ROUNDS):
            middle = np.minimum(np.float32(floor / 2 + ceiling / 2), top)
            if _softmax_sums(logits, vocabulary, top, middle, temperature)[0] >= nucleus:
                floor = middle
            else:
                ceiling = middle
    return floor


@helper
def _list_likeliest(logits: Pointer, vocabulary: int, floor: float, entries: int, count: int, scratch: int) -> None:
    """Writes the ids of the `count` likeliest tokens into the entries at this address, in falling order."""
    if not count:
        return
    # In this copy, every token is finite until it is taken.
    left = floats(scratch)
    maxima = floats(scratch + 4 * vocabulary)
    num_chunks = (vocabulary + _CHUNK - 1) // _CHUNK
    for chunk in range(num_chunks):
        highest = splat(LOWEST)
        for index in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, vocabulary), LANES):
            values = maximum(splat(LOWEST), _kept(logits, index, vocabulary, floor))
            values = where_less(values, splat(_HIGHEST), values, splat(_HIGHEST))
            store(left, index, vocabulary, values)
            highest = maximum(highest, values)
        maxima[chunk] = lane_max(highest)
    for rank in range(count):
        chunk = highest_logit(maxima, num_chunks)[1]
        first = chunk * _CHUNK
        members = floats(scratch + 4 * first)
        size = min(_CHUNK, vocabulary - first)
        token = first + highest_logit(members, size)[1]
        ints(entries)[rank * ENTRY_WORDS] = token
        left[token] = -np.inf
        maxima[chunk] = highest_logit(members, size)[0]


@helper
def _rank(logits: Pointer, vocabulary: int, floor: float, value: float) -> int:
    counts = splat(0)
    for index in range(0, vocabulary, LANES):
        counts = counts + where_less(splat(value), _kept(logits, index, vocabulary, floor), splat(1), splat(0))
    return 1 + int(lane_sum(counts))


def _score(args: Record, index: int, end: int, column: int, scratch: int) -> None:
    task = _task_at(row_address(args.tasks, index))
    vocabulary = args.vocabulary
    last_token = ints(args.output_tokens)[task.output]
    row = ints(args.token_rows)[last_token]
    settings = settings_at(row_address(args.settings, row))
    processed = floats(row_address(args.logits, task.output))
    logits = floats(row_address(args.saved_logits, task.output)) if task.reads_saved else processed
    divisor = settings.temperature if task.is_tempered and settings.temperature > 0 else np.float32(1)
    header = args.records + 4 * np.int64(task.record)
    entries = header + 4 * HEADER_WORDS
    named = entries + 4 * ENTRY_WORDS * task.num_top
    chosen = named + 4 * ENTRY_WORDS * task.num_named

    no_floor = np.float32(-np.inf)
    top, num_nans = _survey(logits, vocabulary)
    floor = _cutoff(logits, vocabulary, top, settings) if task.is_truncated else no_floor
    if task.choice == CHOOSE_SAMPLED:
        ints(chosen)[0] = max(ints(args.sampled)[task.output], 0)
        # At the very edge of top-p, the sampler's sums may have kept a token that these would cut.
        if logits[ints(chosen)[0]] < floor:
            floor = logits[ints(chosen)[0]]
    elif task.choice == CHOOSE_PROMPT:
        ints(chosen)[0] = ints(row_address(args.tokens, row))[ints(args.positions)[last_token] + 1] % vocabulary
    elif task.choice == CHOOSE_LIKELIEST:
        _list_likeliest(processed, vocabulary, no_floor, chosen, task.num_chosen, scratch)
    _list_likeliest(logits, vocabulary, floor, entries, task.num_top, scratch)
    for entry in range(task.num_named):
        ints(named)[entry * ENTRY_WORDS] = ints(args.records)[task.named_ids + entry]

    total, weighted_logs = _softmax_sums(logits, vocabulary, top, floor, divisor)
    log_sum = math.log(np.float64(total)) if abs(top) < np.inf and not num_nans else np.nan
    uncut_total = _softmax_sums(logits, vocabulary, top, no_floor, divisor)[0] if floor > no_floor else total
    ints(header)[0] = task.num_top
    floats(header)[1] = np.float64(top) / divisor + log_sum
    floats(header)[2] = log_sum - weighted_logs / total
    ints(header)[3] = num_nans
    floats(header)[4] = log_sum - math.log(np.float64(uncut_total))
    for entry in range(task.num_top + task.num_named + task.num_chosen):
        word = entry * ENTRY_WORDS
        value = logits[ints(entries)[word]]
        value = value if value >= floor else no_floor
        floats(entries)[word + 1] = (np.float64(value) - top) / divisor - log_sum
        ints(entries)[word + 2] = entry + 1 if entry < task.num_top else _rank(logits, vocabulary, floor, value)


def record_score(op: ops.Score, batch: Batch) -> Call:
    vocabulary = op.logits.shape[1]
    arguments: dict[str, Argument] = {
        "logits": op.logits,
        "saved_logits": op.saved_logits,
        "tasks": op.tasks,
        "records": op.records,
        "vocabulary": vocabulary,
        "tokens": batch.tokens,
        "settings": batch.settings,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "output_tokens": batch.output_tokens,
        "sampled": batch.sampled,
    }
    scratch_bytes = 4 * (vocabulary + vocabulary // _CHUNK + 1)
    return record_call(_score, arguments, ops.Rows.OUTPUTS, 1, scratch_bytes=scratch_bytes)
