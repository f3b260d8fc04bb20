"""The log-probs of `headrace_kernels.scoring`, without sorting. A program takes one task.

A lane holds the tokens whose ids are equal modulo `LANES`.
"""

import triton
import triton.language as tl

from headrace_kernels import ops, scoring
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs
from headrace_kernels.cuda.sampler import (
    LANES,
    MIN_P,
    SETTINGS_WIDTH,
    STAGES,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WARPS,
    load_chunk,
    load_float,
    top_k_floor,
)


def _column(name: str) -> tl.constexpr:
    return tl.constexpr(scoring.TASK_FIELDS.index(name))


_TASK_WIDTH = tl.constexpr(len(scoring.TASK_FIELDS))
_OUTPUT, _RECORD, _NAMED_IDS, _NUM_NAMED = map(_column, ("output", "record", "named_ids", "num_named"))
_READS_SAVED, _IS_TEMPERED, _IS_TRUNCATED = map(_column, ("reads_saved", "is_tempered", "is_truncated"))
_NUM_TOP, _CHOICE, _NUM_CHOSEN = map(_column, ("num_top", "choice", "num_chosen"))
_HEADER_WORDS = tl.constexpr(scoring.HEADER_WORDS)
_ENTRY_WORDS = tl.constexpr(scoring.ENTRY_WORDS)
_NO_OUTPUT = tl.constexpr(scoring.NO_OUTPUT)
_CHOOSE_SAMPLED = tl.constexpr(scoring.CHOOSE_SAMPLED)
_CHOOSE_PROMPT = tl.constexpr(scoring.CHOOSE_PROMPT)
_CHOOSE_LIKELIEST = tl.constexpr(scoring.CHOOSE_LIKELIEST)
_TOP_P_ROUNDS = tl.constexpr(scoring.TOP_P_ROUNDS)
_TOP_P_REACH = tl.constexpr(scoring.TOP_P_REACH)


@triton.jit
def _kept(values: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Puts minus infinity in place of NaNs, and of the values below `floor`."""
    return tl.where(values >= floor, values, -float("inf"))


@triton.jit
def _store_float(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit
def _survey(logits: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the largest logit of each lane, the first token that has it, and the number of NaNs."""
    maxima = tl.full([LANES], -float("inf"), tl.float32)
    leaders = tl.arange(0, LANES)
    nans = tl.zeros([LANES], tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        values = load_chunk(logits, start, VOCABULARY)
        nans += (values != values).to(tl.int32)
        leaders = tl.where(values > maxima, start + tl.arange(0, LANES), leaders)
        maxima = tl.where(values > maxima, values, maxima)
    return maxima, leaders, tl.sum(nans)


@triton.jit
def _softmax_sums(
    logits: tl.tensor, top: tl.tensor, floor: tl.tensor, divisor: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sum of the weights, and the sum of each weight times its logarithm. The likeliest token weighs 1."""
    total = tl.zeros([LANES], tl.float32)
    weighted_logs = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        logs = (_kept(load_chunk(logits, start, VOCABULARY), floor) - top) / divisor
        weights = tl.exp(logs)
        total += weights
        weighted_logs += weights * tl.where(weights > 0, logs, 0.0)
    return tl.sum(total), tl.sum(weighted_logs)


@triton.jit
def _cutoff(
    logits: tl.tensor, lane_maxima: tl.tensor, top: tl.tensor, settings: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    temperature = load_float(settings + TEMPERATURE)
    min_p = load_float(settings + MIN_P)
    top_k = tl.load(settings + TOP_K)
    top_p = load_float(settings + TOP_P)
    floor = tl.full([], -float("inf"), tl.float32)
    if (temperature > 0) & (top_k != 1) & (tl.abs(top) < float("inf")):
        if min_p > 0:
            floor = top + temperature * tl.log(min_p)
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = tl.maximum(floor, top_k_floor(logits, lane_maxima, top, top_k, VOCABULARY))
        if top_p < 1:
            total, _weighted = _softmax_sums(logits, top, floor, temperature, VOCABULARY)
            floor = tl.maximum(floor, top - _TOP_P_REACH * temperature)
            ceiling = top + 1
            for _round in range(_TOP_P_ROUNDS):
                middle = tl.minimum(floor * 0.5 + ceiling * 0.5, top)
                mass, _logs = _softmax_sums(logits, top, middle, temperature, VOCABULARY)
                ceiling = tl.where(mass >= top_p * total, ceiling, middle)
                floor = tl.where(mass >= top_p * total, middle, floor)
    return floor


@triton.jit
def _list_likeliest(
    logits: tl.tensor,
    maxima: tl.tensor,
    leaders: tl.tensor,
    floor: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    VOCABULARY: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes the ids of the likeliest tokens into the entries. After each, only that token's lane is read again."""
    lanes = tl.arange(0, LANES)
    leaders = tl.where(maxima >= floor, leaders, lanes)
    maxima = _kept(maxima, floor)
    for rank in range(count):
        value = tl.max(maxima)
        token = tl.min(tl.where(maxima == value, leaders, VOCABULARY))
        tl.store(entries + rank * _ENTRY_WORDS, token)
        members = token % LANES + tl.arange(0, DEPTH) * LANES
        values = _kept(tl.load(logits + members, members < VOCABULARY, -float("inf")), floor)
        follows = (members < VOCABULARY) & ((values < value) | ((values == value) & (members > token)))
        next_value = tl.max(tl.where(follows, values, -float("inf")))
        next_token = tl.min(tl.where(follows & (values == next_value), members, VOCABULARY))
        maxima = tl.where(lanes == token % LANES, next_value, maxima)
        leaders = tl.where(lanes == token % LANES, next_token, leaders)


@triton.jit
def _rank(logits: tl.tensor, floor: tl.tensor, value: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    counts = tl.zeros([LANES], tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        counts += (_kept(load_chunk(logits, start, VOCABULARY), floor) > value).to(tl.int32)
    return 1 + tl.sum(counts)


@triton.jit
def _score(
    records: tl.tensor,
    tasks: tl.tensor,
    all_logits: tl.tensor,
    saved_logits: tl.tensor,
    sampled: tl.tensor,
    tokens: tl.tensor,
    all_settings: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    output_tokens: tl.tensor,
    HISTORY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    task = tasks + tl.program_id(0) * _TASK_WIDTH
    output = tl.load(task + _OUTPUT).to(tl.int64)
    if output == _NO_OUTPUT:
        return
    choice = tl.load(task + _CHOICE)
    num_top = tl.load(task + _NUM_TOP)
    num_named = tl.load(task + _NUM_NAMED)
    num_chosen = tl.load(task + _NUM_CHOSEN)
    last_token = tl.load(output_tokens + output)
    row = tl.load(token_rows + last_token).to(tl.int64)
    settings = all_settings + row * SETTINGS_WIDTH
    processed = all_logits + output * VOCABULARY
    logits = processed
    if tl.load(task + _READS_SAVED) != 0:
        logits = saved_logits + output * VOCABULARY
    temperature = load_float(settings + TEMPERATURE)
    divisor = tl.where((tl.load(task + _IS_TEMPERED) != 0) & (temperature > 0), temperature, 1.0)
    header = records + tl.load(task + _RECORD)
    entries = header + _HEADER_WORDS
    named = entries + num_top * _ENTRY_WORDS
    chosen = named + num_named * _ENTRY_WORDS

    no_floor = tl.full([], -float("inf"), tl.float32)
    if choice == _CHOOSE_LIKELIEST:
        best, best_tokens, _nans = _survey(processed, VOCABULARY)
        _list_likeliest(processed, best, best_tokens, no_floor, chosen, num_chosen, VOCABULARY, DEPTH)
    maxima, leaders, num_nans = _survey(logits, VOCABULARY)
    top = tl.max(maxima)
    floor = no_floor
    if tl.load(task + _IS_TRUNCATED) != 0:
        floor = _cutoff(logits, maxima, top, settings, VOCABULARY)
    if choice == _CHOOSE_SAMPLED:
        sampled_id = tl.maximum(tl.load(sampled + output), 0)
        tl.store(chosen, sampled_id)
        # At the very edge of top-p, the sampler's sums may have kept a token that these would cut.
        sampled_logit = tl.load(logits + sampled_id)
        floor = tl.where(sampled_logit < floor, sampled_logit, floor)
    if choice == _CHOOSE_PROMPT:
        tl.store(chosen, tl.load(tokens + row * HISTORY + tl.load(positions + last_token) + 1) % VOCABULARY)
    _list_likeliest(logits, maxima, leaders, floor, entries, num_top, VOCABULARY, DEPTH)
    for index in range(num_named):
        tl.store(named + index * _ENTRY_WORDS, tl.load(records + tl.load(task + _NAMED_IDS) + index))

    total, weighted_logs = _softmax_sums(logits, top, floor, divisor, VOCABULARY)
    log_sum = tl.where(num_nans == 0, tl.log(total), float("nan"))
    uncut_total = total
    if floor > no_floor:
        uncut_total, _uncut_logs = _softmax_sums(logits, top, no_floor, divisor, VOCABULARY)
    tl.store(header, num_top)
    _store_float(header + 1, top / divisor + log_sum)
    _store_float(header + 2, log_sum - weighted_logs / total)
    tl.store(header + 3, num_nans)
    _store_float(header + 4, log_sum - tl.log(uncut_total))
    tl.debug_barrier()  # One thread has written the ids, and all read them.
    for entry in range(num_top + num_named + num_chosen):
        words = entries + entry * _ENTRY_WORDS
        value = _kept(tl.load(logits + tl.load(words)), floor)
        _store_float(words + 1, (value - top) / divisor - log_sum)
        if entry < num_top:
            tl.store(words + 2, entry + 1)
        else:
            tl.store(words + 2, _rank(logits, floor, value, VOCABULARY))


def plan_score(op: ops.Score, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    vocabulary = op.logits.shape[1]
    state = batch.sampled, batch.tokens, batch.settings, batch.token_rows, batch.positions, batch.output_tokens
    constants = {
        "HISTORY": batch.tokens.stride(0),
        "VOCABULARY": vocabulary,
        "DEPTH": triton.next_power_of_2(triton.cdiv(vocabulary, LANES.value)),
    }
    tensors = op.records, op.tasks, op.logits, op.saved_logits, *state
    return [Launch(_score, (shape.outputs,), tensors, constants, {"num_warps": WARPS})]
