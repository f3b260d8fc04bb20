"""The sampler of `headrace_kernels.sampling`, without sorting. A program takes one row of logits."""

import torch
import triton
import triton.language as tl

from headrace_kernels import NO_TOKEN, ops
from headrace_kernels.batch import StepShape
from headrace_kernels.cuda.launch import Launch, Workspace, await_inputs
from headrace_kernels.sampling import MIX_FIRST, MIX_SECOND, SETTINGS

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_MIX_FIRST = tl.constexpr(MIX_FIRST)
_MIX_SECOND = tl.constexpr(MIX_SECOND)
_LOWEST = tl.constexpr(-3e38)
# A program reads so many tokens of the vocabulary, or of a history, at a time.
LANES = tl.constexpr(4096)
STAGES = tl.constexpr(4)
_BOUND_ROUNDS = tl.constexpr(20)
_NEAR_SURPLUS = tl.constexpr(6)
WARPS = 16


def _column(name: str) -> tl.constexpr:
    return tl.constexpr(SETTINGS.fields[name][1] // 4)  # type: ignore[index]


SETTINGS_WIDTH = tl.constexpr(SETTINGS.itemsize // 4)
TEMPERATURE, TOP_K, TOP_P, MIN_P = map(_column, ("temperature", "top_k", "top_p", "min_p"))
_REPETITION, _PRESENCE, _FREQUENCY = (_column(f"{kind}_penalty") for kind in ("repetition", "presence", "frequency"))
_COUNTED_FROM, _KEY_LOW, _KEY_HIGH = map(_column, ("counted_from", "key_low", "key_high"))


@triton.jit
def load_float(setting: tl.tensor) -> tl.tensor:
    return tl.load(setting).to(tl.float32, bitcast=True)


@triton.jit
def load_chunk(logits: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, LANES)
    return tl.load(logits + ids, ids < VOCABULARY, -float("inf"))


@triton.jit
def _penalize(
    logits: tl.tensor,
    history: tl.tensor,
    length: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """Applies the penalties.

    A mark's lowest bit says that the token was seen, and the other bits count it. The marks are left at zero.
    """
    repetition = load_float(settings + _REPETITION)
    presence = load_float(settings + _PRESENCE)
    frequency = load_float(settings + _FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        counted_from = tl.load(settings + _COUNTED_FROM)
        for start in range(0, length, LANES):
            positions = start + tl.arange(0, LANES)
            ids = tl.load(history + positions, positions < length, VOCABULARY)
            tl.atomic_or(marks + ids, 1, ids < VOCABULARY, sem="relaxed")
            tl.atomic_add(marks + ids, 2, (ids < VOCABULARY) & (positions >= counted_from), sem="relaxed")
        tl.debug_barrier()
        for start in range(0, length, LANES):
            positions = start + tl.arange(0, LANES)
            ids = tl.load(history + positions, positions < length, VOCABULARY)
            mark = tl.atomic_xchg(marks + ids, 0, ids < VOCABULARY, sem="relaxed")
            # Only one of a token's occurrences takes the mark.
            first = (ids < VOCABULARY) & (mark != 0)
            values = tl.load(logits + ids, first, 0.0)
            values = tl.where(values > 0, values / repetition, values * repetition)
            values -= tl.where(mark > 1, (mark >> 1).to(tl.float32) * frequency + presence, 0.0)
            tl.store(logits + ids, values, first)
        tl.debug_barrier()


@triton.jit
def _first_best(scores: tl.tensor, starts: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores), starts + tl.arange(0, LANES), VOCABULARY))


@triton.jit
def _highest(logits: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest logit of each lane, and the first token that has the largest of all.

    A NaN counts as infinite. A lane holds the tokens whose ids are equal modulo `LANES`.
    """
    highest = tl.full([LANES], -float("inf"), tl.float32)
    starts = tl.zeros([LANES], tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        values = load_chunk(logits, start, VOCABULARY)
        values = tl.where(values == values, values, float("inf"))
        starts = tl.where(values > highest, start, starts)
        highest = tl.maximum(highest, values)
    return highest, _first_best(highest, starts, VOCABULARY)


@triton.jit
def _top_k_bound(lane_maxima: tl.tensor, top: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Returns a value that at least k logits exceed, or `_LOWEST`.

    It is usually tight, since the top k rarely share a lane.
    """
    reach = 1 + tl.abs(top) * 1e-3
    low = tl.full([], _LOWEST, tl.float32)
    high = top
    rounds = 0
    while (rounds < _BOUND_ROUNDS) & (low < high):
        # Logits crowd near the top, so the search steps down from there until it has a bracket.
        reach *= 2
        middle = tl.maximum(low * 0.5 + high * 0.5, high - reach)
        count = tl.sum((lane_maxima > middle).to(tl.int32))
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
        rounds += 1
    return low


@triton.jit
def top_k_floor(
    logits: tl.tensor, lane_maxima: tl.tensor, top: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Returns the k-th largest logit, or `_LOWEST` if fewer are finite.

    Each pass over the vocabulary moves a bound to a value that occurs, so ties and gaps cost no further passes.
    """
    low = _top_k_bound(lane_maxima, top, k)
    high = top
    pivot = low
    while low < high:
        counts = tl.zeros([LANES], tl.int32)
        least_above = tl.full([LANES], float("inf"), tl.float32)
        max_below = tl.full([LANES], -float("inf"), tl.float32)
        for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
            values = load_chunk(logits, start, VOCABULARY)
            is_above = values > pivot
            counts += is_above.to(tl.int32)
            least_above = tl.where(is_above, tl.minimum(least_above, values), least_above)
            max_below = tl.where(is_above, max_below, tl.maximum(max_below, values))
        surplus = tl.sum(counts) - k
        low = tl.where(surplus >= 0, tl.min(least_above), low)
        high = tl.where(surplus < 0, tl.max(max_below), tl.where(surplus == 0, low, high))
        middle = low * 0.5 + high * 0.5
        # A few values too many are dropped one by one, which is sooner than bisecting down to them.
        is_near = (surplus > 0) & (surplus <= _NEAR_SURPLUS)
        pivot = tl.where(is_near | (middle >= high), low, middle)
    return low


@triton.jit
def _weights(values: tl.tensor, top: tl.tensor, floor: tl.tensor, bar: tl.tensor, settings: tl.tensor) -> tl.tensor:
    weights = tl.exp((values - top) / load_float(settings + TEMPERATURE))
    return tl.where((values >= floor) & (values > bar) & (weights >= load_float(settings + MIN_P)), weights, 0.0)


@triton.jit
def _mass(
    logits: tl.tensor, top: tl.tensor, floor: tl.tensor, bar: tl.tensor, settings: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        total += _weights(load_chunk(logits, start, VOCABULARY), top, floor, bar, settings)
    return tl.sum(total)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 15)) * _MIX_SECOND
    return bits ^ (bits >> 16)


@triton.jit
def _race(
    logits: tl.tensor,
    top: tl.tensor,
    floor: tl.tensor,
    bar: tl.tensor,
    settings: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    inner = _mix(_mix(position.to(tl.uint32)) ^ tl.load(settings + _KEY_LOW).to(tl.uint32, bitcast=True))
    outer = _mix(inner ^ tl.load(settings + _KEY_HIGH).to(tl.uint32, bitcast=True))
    best = tl.zeros([LANES], tl.float32)
    starts = tl.zeros([LANES], tl.int32)
    for start in tl.range(0, VOCABULARY, LANES, num_stages=STAGES):
        bits = _mix(_mix((start + tl.arange(0, LANES)).to(tl.uint32) ^ inner) ^ outer)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
        # Winners have little noise, and there the series is exact where 1 - uniform would round.
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
        noise = tl.where(uniform < 0.03, series, -tl.log(1 - uniform))
        scores = _weights(load_chunk(logits, start, VOCABULARY), top, floor, bar, settings) / noise
        starts = tl.where(scores > best, start, starts)
        best = tl.maximum(best, scores)
    return _first_best(best, starts, VOCABULARY)


@triton.jit
def _draw(
    logits: tl.tensor,
    lane_maxima: tl.tensor,
    top: tl.tensor,
    settings: tl.tensor,
    position: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    top_k = tl.load(settings + TOP_K)
    floor = tl.full([], _LOWEST, tl.float32)
    if (top_k > 0) & (top_k < VOCABULARY):
        floor = top_k_floor(logits, lane_maxima, top, top_k, VOCABULARY)
    bar = tl.full([], _LOWEST, tl.float32)
    token = _race(logits, top, floor, bar, settings, position, VOCABULARY)
    top_p = load_float(settings + TOP_P)
    if top_p < 1:
        nucleus = top_p * _mass(logits, top, floor, bar, settings, VOCABULARY)
        bar = tl.load(logits + token)
        # A winner outside the nucleus rules out all that is no likelier. The race among the rest keeps its noise.
        while (bar < top) & (_mass(logits, top, floor, bar, settings, VOCABULARY) >= nucleus):
            token = _race(logits, top, floor, bar, settings, position, VOCABULARY)
            bar = tl.load(logits + token)
    return token


@triton.jit
def _sample(
    sampled: tl.tensor,
    logits: tl.tensor,
    marks: tl.tensor,
    tokens: tl.tensor,
    settings: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    rope_positions: tl.tensor,
    output_tokens: tl.tensor,
    output_kept: tl.tensor,
    HISTORY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    output = tl.program_id(0).to(tl.int64)
    last_token = tl.load(output_tokens + output)
    row = tl.load(token_rows + last_token).to(tl.int64)
    position = tl.load(positions + last_token) + STEP
    logits = logits + output * VOCABULARY
    settings = settings + row * SETTINGS_WIDTH
    history = tokens + row * HISTORY

    _penalize(logits, history, position, settings, marks + output * VOCABULARY, VOCABULARY)
    lane_maxima, token = _highest(logits, VOCABULARY)
    top = tl.max(lane_maxima)
    finite = tl.abs(top) < float("inf")
    if finite & (load_float(settings + TEMPERATURE) > 0):
        token = _draw(logits, lane_maxima, top, settings, tl.load(rope_positions + last_token) + STEP, VOCABULARY)
    tl.store(sampled + output, tl.where(finite, token, _NO_TOKEN))
    tl.store(history + position, tl.where(finite, token, 0), tl.load(output_kept + output) != 0)


def plan_sample(op: ops.Sample, shape: StepShape, workspace: Workspace) -> list[Launch]:
    batch = workspace.batch
    marks = workspace.scratch("penalty marks", tuple(op.logits.shape), torch.int32)
    state = (
        batch.tokens,
        batch.settings,
        batch.token_rows,
        batch.positions,
        batch.rope_positions,
        batch.output_tokens,
        batch.output_kept,
    )
    constants = {"HISTORY": batch.tokens.stride(0), "VOCABULARY": op.logits.shape[1], "STEP": 1 + op.shift}
    tensors = batch.sampled, op.logits, marks, *state
    return [Launch(_sample, (shape.outputs,), tensors, constants, {"num_warps": WARPS})]


@triton.jit
def _mask(
    logits: tl.tensor, bitmask: tl.tensor, WORDS: tl.constexpr, VOCABULARY: tl.constexpr, PDL: tl.constexpr
) -> None:
    await_inputs(PDL)
    words = bitmask + tl.program_id(0).to(tl.int64) * WORDS
    ids = tl.program_id(1) * LANES + tl.arange(0, LANES)
    is_banned = (tl.load(words + 1 + ids // 32, ids < VOCABULARY, -1) >> (ids % 32)) & 1 == 0
    tl.store(logits + tl.load(words).to(tl.int64) * VOCABULARY + ids, -float("inf"), is_banned)


def plan_mask(op: ops.Mask, shape: StepShape, workspace: Workspace) -> list[Launch]:
    vocabulary = op.logits.shape[1]
    grid = shape.outputs, triton.cdiv(vocabulary, LANES.value)
    return [Launch(_mask, grid, (op.logits, op.bitmask), {"WORDS": op.bitmask.stride(0), "VOCABULARY": vocabulary})]
