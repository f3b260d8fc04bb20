"""The sampler of `headrace_kernels.sampling`, without sorting. A task is one row of logits."""

import math

import numpy as np

from headrace_kernels import NO_TOKEN, ops
from headrace_kernels.batch import Batch
from headrace_kernels.cpu.calls import Argument, Call, record_call
from headrace_kernels.cpu.jit import LANES, helper
from headrace_kernels.cpu.pointers import Pointer, Record, floats, ints, record_reader, row_address
from headrace_kernels.cpu.vectors import exp, lane_max, lane_sum, load, load_or, maximum, splat, store, where_less
from headrace_kernels.sampling import MIX_FIRST, MIX_SECOND, SETTINGS

settings_at = record_reader(SETTINGS)
LOWEST = np.finfo(np.float32).min


@helper
def _penalize(
    logits: Pointer, vocabulary: int, history: Pointer, length: int, settings: Record, counts: Pointer
) -> None:
    for position in range(length):
        if history[position] < vocabulary:
            counts[history[position]] = 0
    for position in range(settings.counted_from, length):
        if history[position] < vocabulary:
            counts[history[position]] += 1
    for position in range(length):
        token = history[position]
        if token < vocabulary and counts[token] >= 0:
            count = counts[token]
            value = logits[token]
            # This applies the penalties only once for each distinct token.
            counts[token] = -1
            value = value / settings.repetition_penalty if value > 0 else value * settings.repetition_penalty
            if count:
                value -= np.float32(count) * settings.frequency_penalty + settings.presence_penalty
            logits[token] = value


@helper
def highest_logit(logits: Pointer, vocabulary: int) -> tuple[float, int]:
    """Returns the largest logit and the first token that has it, or `NO_TOKEN`."""
    highest = splat(-np.inf)
    places = splat(0)
    invalid = splat(0)
    for index in range(0, vocabulary, LANES):
        values = load_or(logits, index, vocabulary, -np.inf)
        places = where_less(highest, values, splat(index), places)
        highest = maximum(highest, values)
        invalid = where_less(values, splat(np.inf), invalid, splat(1))
    top = lane_max(highest)
    if lane_max(invalid) > 0 or top == -np.inf:
        return top, NO_TOKEN
    token = int(-lane_max(where_less(highest, splat(top), splat(-np.inf), splat(0) - places)))
    while logits[token] != top:
        token += 1
    return top, token


@helper
def top_k_floor(logits: Pointer, vocabulary: int, top: float, k: int) -> np.float32:
    """Bisects for a value that exactly k logits reach, or else for the k-th largest."""
    low = LOWEST
    high = np.nextafter(np.float32(top), np.float32(np.inf))
    reach = np.float32(1)
    while True:
        # Logits crowd near the top, so step down from there until the floor is bracketed.
        middle = max(low / np.float32(2) + high / np.float32(2), np.nextafter(high - reach, LOWEST))
        reach *= np.float32(2)
        if not low < middle < high:
            return low
        counts = splat(0)
        for index in range(0, vocabulary, LANES):
            values = load_or(logits, index, vocabulary, -np.inf)
            counts = counts + where_less(values, splat(middle), splat(0), splat(1))
        count = lane_sum(counts)
        if count == k:
            return middle
        low, high = (middle, high) if count > k else (low, middle)


@helper
def _weigh(weights: Pointer, logits: Pointer, vocabulary: int, top: float, floor: float, settings: Record) -> float:
    """Fills in each token's weight relative to the likeliest, 0 if it is cut off, and returns their sum."""
    total = splat(0)
    zero = splat(0)
    for index in range(0, vocabulary, LANES):
        values = load_or(logits, index, vocabulary, -np.inf)
        weight = exp((values - splat(top)) / splat(settings.temperature))
        weight = where_less(values, splat(floor), zero, where_less(weight, splat(settings.min_p), zero, weight))
        store(weights, index, vocabulary, weight)
        total = total + weight
    return lane_sum(total)


@helper
def _keep_above(weights: Pointer, logits: Pointer, vocabulary: int, bar: float) -> float:
    total = splat(0)
    for index in range(0, vocabulary, LANES):
        weight = where_less(splat(bar), load(logits, index, vocabulary), load(weights, index, vocabulary), splat(0))
        store(weights, index, vocabulary, weight)
        total = total + weight
    return lane_sum(total)


@helper
def _mix(bits: int) -> int:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST & 0xFFFFFFFF
    bits = (bits ^ (bits >> 15)) * MIX_SECOND & 0xFFFFFFFF
    return bits ^ (bits >> 16)


@helper
def _race(weights: Pointer, vocabulary: int, position: int, settings: Record) -> int:
    inner = _mix(_mix(position) ^ np.int64(settings.key_low))
    outer = _mix(inner ^ np.int64(settings.key_high))
    winner = 0
    best = 0.0
    for token in range(vocabulary):
        if weights[token] > 0:
            uniform = (_mix(_mix(token ^ inner) ^ outer) + 0.5) * 2.0**-32
            # The noise is at least `uniform`, which spares nearly every logarithm.
            if weights[token] > best * uniform:
                score = weights[token] / -math.log1p(-uniform)
                if score > best:
                    winner = token
                    best = score
    return winner


@helper
def _draw(logits: Pointer, vocabulary: int, top: float, position: int, settings: Record, weights: Pointer) -> int:
    floor = top_k_floor(logits, vocabulary, top, settings.top_k) if 0 < settings.top_k < vocabulary else LOWEST
    nucleus = np.float64(settings.top_p) * _weigh(weights, logits, vocabulary, top, floor, settings)
    token = _race(weights, vocabulary, position, settings)
    # A winner outside the nucleus rules out all that is no likelier. The race among the rest keeps its noise.
    while settings.top_p < 1 and _keep_above(weights, logits, vocabulary, logits[token]) >= nucleus > 0:
        token = _race(weights, vocabulary, position, settings)
    return token


def _sample(args: Record, output: int, end: int, column: int, scratch: int) -> None:
    last_token = ints(args.output_tokens)[output]
    row = ints(args.token_rows)[last_token]
    position = ints(args.positions)[last_token] + args.step
    settings = settings_at(row_address(args.settings, row))
    history = ints(row_address(args.tokens, row))
    logits = floats(row_address(args.logits, output))
    if settings.repetition_penalty != 1 or settings.presence_penalty != 0 or settings.frequency_penalty != 0:
        _penalize(logits, args.vocabulary, history, position, settings, ints(scratch))
    top, token = highest_logit(logits, args.vocabulary)
    if token != NO_TOKEN and settings.temperature > 0:
        token = _draw(
            logits, args.vocabulary, top, ints(args.rope_positions)[last_token] + args.step, settings, floats(scratch)
        )
    ints(args.sampled)[output] = token
    if ints(args.output_kept)[output]:
        history[position] = max(token, 0)


def record_sample(op: ops.Sample, batch: Batch) -> Call:
    vocabulary = op.logits.shape[1]
    arguments: dict[str, Argument] = {
        "logits": op.logits,
        "vocabulary": vocabulary,
        "step": 1 + op.shift,
        "tokens": batch.tokens,
        "settings": batch.settings,
        "token_rows": batch.token_rows,
        "positions": batch.positions,
        "rope_positions": batch.rope_positions,
        "output_tokens": batch.output_tokens,
        "output_kept": batch.output_kept,
        "sampled": batch.sampled,
    }
    return record_call(_sample, arguments, ops.Rows.OUTPUTS, 1, scratch_bytes=4 * vocabulary)


def _mask(args: Record, index: int, end: int, column: int, scratch: int) -> None:
    words = ints(row_address(args.bitmask, index))
    logits = floats(row_address(args.logits, words[0]))
    for first in range(0, args.vocabulary, 32):
        allowed = words[1 + first // 32]
        last = min(first + 32, args.vocabulary)
        if allowed == 0:
            for token in range(first, last, LANES):
                store(logits, token, last, splat(-np.inf))
        elif allowed != -1:
            for token in range(first, last):
                logits[token] = logits[token] if allowed >> (token - first) & 1 else -np.inf


def record_mask(op: ops.Mask, batch: Batch) -> Call:
    arguments: dict[str, Argument] = {"logits": op.logits, "bitmask": op.bitmask, "vocabulary": op.logits.shape[1]}
    return record_call(_mask, arguments, ops.Rows.OUTPUTS, 1)
