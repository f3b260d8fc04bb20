"""Compares a backend with the reference, kernel by kernel, on random data of a model's own sizes."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch

from headrace_kernels import BLOCK_TOKENS, ops, scoring
from headrace_kernels.batch import BatchLimits
from headrace_kernels.interface import Kernels
from headrace_kernels.links import RowLinks
from headrace_kernels.reference.backend import ReferenceKernels
from headrace_kernels.sampling import SETTINGS, seed_keys
from headrace_kernels.scoring import ScoreQuery

# The largest error allowed, as a share of a result's largest value.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A value may round to its next code. With int8 weights, only the CPU backend rounds the inputs too.
_8_BIT_TOLERANCES = {"int8": 1e-2, "fp8": 4e-2}
# Where a value lies on a tie, its last bit decides its FP8 code. The largest codes are a fourteenth of the peak apart.
_ONE_FP8_CODE = 1 / 14
_MAX_FLIPPED_SHARE = 1e-3

_SAMPLING_CASES: list[dict[str, float]] = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_k": 20},
    {"top_p": 0.4},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 50, "top_p": 0.8},
    {"temperature": 0, "repetition_penalty": 9, "presence_penalty": -4, "frequency_penalty": -6, "counted_from": 3},
]
_NAMED_IDS = (7, 0)
_SCORE_QUERIES = [
    ScoreQuery(num_top=5, choice=scoring.CHOOSE_SAMPLED, num_chosen=1),
    ScoreQuery(reads_saved=True, num_top=1, choice=scoring.CHOOSE_LIKELIEST, num_chosen=3),
    ScoreQuery(False, True, True, 24, scoring.CHOOSE_SAMPLED, 1, _NAMED_IDS),
    ScoreQuery(False, True, True, 2, scoring.CHOOSE_SAMPLED, 1),
    ScoreQuery(False, True, True, 0, scoring.CHOOSE_SAMPLED, 1, _NAMED_IDS),
    ScoreQuery(reads_saved=True, choice=scoring.CHOOSE_PROMPT, num_chosen=1, token_ids=_NAMED_IDS),
]
_RECORD_WORDS = max(query.record_words for query in _SCORE_QUERIES)
_LIMITS = BatchLimits(rows=len(_SAMPLING_CASES), tokens=160, length=160)
# Tokens of each row in each step: a prefill, a mix that resumes inside a block, and decodes of two sizes.
_STEPS = [[70, 33, 1, 31, 8, 9], [75, 1, 2, 1, 1, 1], [1, 1, 1, 1, 1, 1], [1]]
_TREE_MASK = {33: 0b110, 64: 2**31 - 1, 65: 0b1, 69: 0b10101}


@dataclass(frozen=True)
class Sizes:
    hidden: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocabulary: int


class Trial:
    """Holds one backend's buffers. Trials with the same sizes and dtype hold the same values."""

    def __init__(self, kernels: Kernels, sizes: Sizes, trees: bool = False) -> None:
        self.kernels = kernels
        self.sizes = sizes
        limits = dataclasses.replace(_LIMITS, trees=trees)
        self.batch = kernels.batch(limits, sizes.num_heads // sizes.num_kv_heads, sizes.num_kv_heads)
        self._generator = torch.Generator().manual_seed(0)
        self._inputs: list[tuple[torch.Tensor, float]] = []
        blocks_per_row = _LIMITS.length // BLOCK_TOKENS
        blocks = torch.randperm(_LIMITS.rows * blocks_per_row, generator=self._generator).tolist()
        self.batch.assign_blocks([(0, *divmod(place, blocks_per_row), block) for place, block in enumerate(blocks)])
        for row, case in enumerate(_SAMPLING_CASES):
            settings = np.zeros((), SETTINGS)
            for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | case).items():
                settings[name] = value
            settings["key_low"], settings["key_high"] = seed_keys(row)
            history = torch.randint(min(sizes.vocabulary, 90), [_LIMITS.length], generator=self._generator)
            self.batch.start_row(row, history.numpy(), settings)
            self.batch.link(row, RowLinks(adapter_slot=row % 4, length=_STEPS[0][row]))

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.kernels.dtype)

    def vector(self, *shape: int) -> torch.Tensor:
        return self.kernels.vector(self.random(*shape))

    def weight(self, outputs: int, inputs: int, scheme: str | None = None) -> ops.Weight:
        matrix = self.random(outputs, inputs, scale=inputs**-0.5)
        return self.kernels.pack_quantized(matrix, scheme) if scheme else self.kernels.pack(matrix)

    def buffer(self, width: int, rows: int = _LIMITS.tokens, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a buffer that is filled anew for every step."""
        buffer = self.kernels.buffer(rows, width, dtype)
        self._inputs.append((buffer, 3.0 if dtype else 1.0))
        return buffer

    def paged_kv(self, scheme: str | None) -> ops.PagedKV:
        block = self.kernels.block_format(2, self.sizes.num_kv_heads, self.sizes.head_dim, scheme is not None)
        pool = self.kernels.kv_pool(self.batch.block_tables.numel(), block)
        # These bytes are a NaN in every floating-point type.
        pool.view(torch.int8).fill_(-1)
        heads = self.sizes.num_heads, self.sizes.head_dim
        return ops.PagedKV(pool[:, 1], self.batch.block_tables[0], *heads, fp8=scheme == "fp8")

    def results(self, calls: list[ops.Op]) -> list[torch.Tensor]:
        program = self.kernels.build(calls, self.batch)
        last = calls[-1]
        results = []
        starts = np.zeros(_LIMITS.rows, np.int32)
        for step in _STEPS[: 1 if isinstance(last, ops.Pool) else None]:
            for buffer, scale in self._inputs:
                buffer.copy_(self.random(*buffer.shape, scale=scale))
            rows = np.arange(len(step), dtype=np.int32)
            counts = np.array(step, np.int32)
            tree_mask = _TREE_MASK if self.batch.limits.trees and step[0] > max(_TREE_MASK) else None
            shape = self.batch.describe_step(rows, starts[rows], counts, counts != 2, np.ones_like(counts), tree_mask)
            program.run(shape)
            starts[rows] += counts
            if isinstance(last, ops.Sample):
                results += [self.batch.sampled[: shape.outputs].cpu().clone(), self.batch.tokens.cpu().clone()]
            elif isinstance(last, ops.Mask):
                results.append(last.logits.isinf().int().cpu())
            elif isinstance(last, ops.Score):
                results += _unpack_records(last.records.cpu(), shape.outputs)
            elif not isinstance(last, ops.RopeWrite | ops.Route | ops.Exchange):
                results.append(last.out[: shape[getattr(last, "rows", ops.Rows.TOKENS)]].float().cpu().clone())
        return results + [call.load.cpu() for call in calls if isinstance(call, ops.Route)]


def _embed(trial: Trial, positions: bool, scheme: str | None = None) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    position_table = trial.weight(_LIMITS.length, hidden) if positions else None
    return [ops.Embed(trial.weight(90, hidden, scheme), trial.buffer(hidden), position_table)]


def _embed_past_the_table(trial: Trial, types: bool) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    tables = trial.weight(30, hidden), trial.weight(_LIMITS.length, hidden), trial.weight(3, hidden) if types else None
    return [ops.Embed(tables[0], trial.buffer(hidden), tables[1], 1.5, tables[2])]


def _pool(trial: Trial, mode: str) -> list[ops.Op]:
    return [ops.Pool(trial.buffer(trial.sizes.hidden), trial.buffer(trial.sizes.hidden), mode)]


def _norm(trial: Trial, bias: bool, rows: ops.Rows, accumulate: bool = False) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    shift = trial.vector(hidden) if bias else None
    return [ops.Norm(trial.buffer(hidden), trial.buffer(hidden), trial.vector(hidden), shift, 1e-5, rows, accumulate)]


def _adapt(trial: Trial, widths: tuple[int, ...], rows: ops.Rows) -> list[ops.Op]:
    """Checks three adapter slots: two of different ranks, and one that leaves the site unchanged."""
    kernels = trial.kernels
    hidden = trial.sizes.hidden
    start = 64
    slots = kernels.adapter_slots(3, start + kernels.adapter_size(hidden, widths, 24), 2, 24)
    for slot, rank in enumerate((8, 24)):
        down = trial.random(len(widths) * rank, hidden, scale=hidden**-0.5)
        packed = kernels.pack_adapter(down, [trial.random(width, rank, scale=rank**-0.5) for width in widths])
        slots.values[slot, start : start + len(packed)] = packed
        slots.directory[slot, 1] = torch.tensor([start, rank])
    return [ops.Adapt(trial.buffer(hidden), trial.buffer(sum(widths)), slots, 1, widths, rows)]


def _experts(trial: Trial, normalize: bool, scheme: str | None = None, held: slice = slice(0, 5)) -> list[ops.Op]:
    kernels = trial.kernels
    hidden = min(trial.sizes.hidden, 256)
    inner = 40
    count = 5
    choices = 2
    zeros = functools.partial(torch.zeros, device=kernels.device)
    chosen, shares = (zeros(_LIMITS.tokens, choices, dtype=dtype) for dtype in (torch.int32, torch.float32))
    logits = trial.buffer(count, dtype=torch.float32)
    route = ops.Route(logits, chosen, shares, normalize, zeros(count, dtype=torch.int64))
    ups = kernels.stack([trial.weight(2 * inner, hidden, scheme) for _ in range(count)[held]])
    downs = kernels.stack([trial.weight(hidden, inner, scheme) for _ in range(count)[held]])
    wide, active, results = (kernels.buffer(_LIMITS.tokens * choices, width) for width in (2 * inner, inner, hidden))
    x = trial.buffer(hidden)
    out = trial.buffer(hidden)
    return [route, ops.Experts(x, out, route, ups, downs, "silu", wide, active, results, held.start, not held.start)]


def _linear(
    trial: Trial, bias: bool, accumulate: bool, rows: ops.Rows = ops.Rows.TOKENS, scheme: str | None = None
) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    outputs = 104
    out = trial.buffer(outputs, dtype=torch.float32 if rows is ops.Rows.OUTPUTS else None)
    shift = trial.vector(outputs) if bias else None
    return [ops.Linear(trial.buffer(hidden), out, trial.weight(outputs, hidden, scheme), shift, accumulate, rows)]


def _activation(trial: Trial, function: str, gated: bool, limit: float = 1.0) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    return [ops.Activation(trial.buffer(hidden * (1 + gated)), trial.buffer(hidden), function, gated, limit=limit)]


def _attention(
    trial: Trial, rope: bool, head_norm: bool = False, window: ops.Window | None = None, scheme: str | None = None
) -> list[ops.Op]:
    """Each backend has its own layout of the pool, so the KV write is checked by attending to it."""
    sizes = trial.sizes
    kv = trial.paged_kv(scheme)
    qkv = trial.buffer((sizes.num_heads + 2 * sizes.num_kv_heads) * sizes.head_dim)
    angles = trial.random(_LIMITS.length, sizes.head_dim // 2).float()
    angles[0] = 0
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1).to(trial.kernels.device) if rope else None
    write = ops.RopeWrite(qkv, kv, rotation, trial.vector(2, sizes.head_dim) if head_norm else None, 1e-6)
    if window is not None and window.sinks:
        window = dataclasses.replace(window, rotation=rotation)
    attended = trial.buffer(sizes.num_heads * sizes.head_dim)
    return [write, ops.Attention(qkv, attended, kv, sizes.head_dim**-0.5, window)]


def _varied_attention(trial: Trial, whole: bool = False, bias: bool = False, cap: float = 0.0) -> list[ops.Op]:
    write, attention = _attention(trial, rope=False)
    assert isinstance(attention, ops.Attention)
    biases = trial.random(trial.sizes.num_heads, 2 * _LIMITS.length - 1).float().to(trial.kernels.device)
    return [write, dataclasses.replace(attention, whole=whole, bias=biases if bias else None, cap=cap)]


def _mask(trial: Trial) -> list[ops.Op]:
    """The masks go to the outputs in reverse order. Among their words are some that ban all, and some that ban none."""
    vocabulary = trial.sizes.vocabulary
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (_LIMITS.rows, 1 + -(-vocabulary // 32)), np.int32)
    words[:, 1::3] = 0
    words[1::2, 2::3] = -1
    words[:, 0] = np.arange(_LIMITS.rows)[::-1]
    logits = trial.buffer(vocabulary, _LIMITS.rows, torch.float32)
    return [ops.Mask(logits, torch.from_numpy(words).to(trial.kernels.device))]


def _score(trial: Trial) -> list[ops.Op]:
    """Each output gets one of `_SCORE_QUERIES`. They all name the ids at the start of the buffer."""
    logits, saved_logits = (trial.buffer(trial.sizes.vocabulary, _LIMITS.rows, torch.float32) for _ in range(2))
    records = torch.zeros((1 + _LIMITS.rows) * _RECORD_WORDS, dtype=torch.int32)
    records[: len(_NAMED_IDS)] = torch.tensor(_NAMED_IDS)
    tasks = [
        (output, (1 + output) * _RECORD_WORDS, 0, len(query.token_ids), *query[:-1])
        for output, query in enumerate(_SCORE_QUERIES)
    ]
    device = trial.kernels.device
    score = ops.Score(logits, saved_logits, torch.tensor(tasks, dtype=torch.int32).to(device), records.to(device))
    return [ops.Sample(logits), score]


def _unpack_records(words: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Returns the integers and the real numbers of the records. Minus infinity becomes 1, which is no log-prob."""
    integers = []
    reals = []
    for output, query in enumerate(_SCORE_QUERIES[:count]):
        record = words[(1 + output) * _RECORD_WORDS :][: query.record_words].numpy().tobytes()
        header = scoring.header_of(record)
        token_ids, logprobs, ranks = zip(*scoring.entries_of(record), strict=True)
        integers += [header.num_top, header.num_nans, *token_ids, *ranks]
        reals += [header.log_total, header.entropy, header.log_kept, *logprobs]
    return [torch.tensor(integers), torch.tensor(reals).nan_to_num(torch.nan, neginf=1.0)]


Check = Callable[[Trial], list[ops.Op]]


def _in_8_bits(scheme: str) -> dict[str, Check]:
    checks: dict[str, Check] = {
        "embed": lambda trial: _embed(trial, positions=True, scheme=scheme),
        "linear": lambda trial: _linear(trial, bias=False, accumulate=False, scheme=scheme),
        "linear with residual": lambda trial: _linear(trial, bias=True, accumulate=True, scheme=scheme),
        "linear to logits": lambda trial: _linear(trial, False, False, ops.Rows.OUTPUTS, scheme),
        "experts": lambda trial: _experts(trial, normalize=True, scheme=scheme),
        "attention": lambda trial: _attention(trial, rope=True, scheme=scheme),
        "attention with sinks": lambda trial: _attention(trial, rope=True, window=ops.Window(50, 4), scheme=scheme),
    }
    return {f"{name} in {scheme}": check for name, check in checks.items()}


CHECKS: dict[str, Check] = {
    "embed": lambda trial: _embed(trial, positions=False),
    "embed with positions": lambda trial: _embed(trial, positions=True),
    "gather": lambda trial: [ops.Gather(trial.buffer(trial.sizes.hidden), trial.buffer(trial.sizes.hidden))],
    "RMSNorm": lambda trial: _norm(trial, bias=False, rows=ops.Rows.TOKENS),
    "RMSNorm of outputs": lambda trial: _norm(trial, bias=False, rows=ops.Rows.OUTPUTS),
    "LayerNorm": lambda trial: _norm(trial, bias=True, rows=ops.Rows.TOKENS),
    "LayerNorm of outputs": lambda trial: _norm(trial, bias=True, rows=ops.Rows.OUTPUTS),
    "linear": lambda trial: _linear(trial, bias=False, accumulate=False),
    "linear with bias": lambda trial: _linear(trial, bias=True, accumulate=False),
    "linear with residual": lambda trial: _linear(trial, bias=True, accumulate=True),
    "linear to logits": lambda trial: _linear(trial, bias=False, accumulate=False, rows=ops.Rows.OUTPUTS),
    "gated SiLU": lambda trial: _activation(trial, "silu", gated=True),
    "GELU": lambda trial: _activation(trial, "gelu_tanh", gated=False),
    "attention": lambda trial: _attention(trial, rope=False),
    "attention with RoPE": lambda trial: _attention(trial, rope=True),
    "attention with head norms": lambda trial: _attention(trial, rope=True, head_norm=True),
    "attention in a window": lambda trial: _attention(trial, rope=True, window=ops.Window(40)),
    "attention with sinks": lambda trial: _attention(trial, rope=True, window=ops.Window(50, 4)),
    "attention with sinks and no RoPE": lambda trial: _attention(trial, rope=False, window=ops.Window(70, 35)),
    "sampling": lambda trial: [ops.Sample(trial.buffer(trial.sizes.vocabulary, _LIMITS.rows, torch.float32))],
    "sampling past the vocabulary": lambda trial: [ops.Sample(trial.buffer(50, _LIMITS.rows, torch.float32))],
    "masks": _mask,
    "log-probs": _score,
    "embed with given rows": lambda trial: _embed_past_the_table(trial, types=False),
    "embed with types": lambda trial: _embed_past_the_table(trial, types=True),
    **{f"pooling by {mode}": functools.partial(_pool, mode=mode) for mode in ops.POOLINGS},
    "RMSNorm with residual": lambda trial: _norm(trial, bias=False, rows=ops.Rows.TOKENS, accumulate=True),
    "exact GELU": lambda trial: _activation(trial, "gelu", gated=False),
    "gated ReLU": lambda trial: _activation(trial, "relu", gated=True),
    "soft cap": lambda trial: _activation(trial, "tanh", gated=False, limit=1.5),
    "attention with a cap": lambda trial: _varied_attention(trial, cap=1.5),
    "attention with biases": lambda trial: _varied_attention(trial, bias=True),
    "attention to all": lambda trial: _varied_attention(trial, whole=True),
    "attention to all with biases": lambda trial: _varied_attention(trial, whole=True, bias=True),
    "adapters": lambda trial: _adapt(trial, (150, 40, 64), ops.Rows.TOKENS),
    "adapters of outputs": lambda trial: _adapt(trial, (104,), ops.Rows.OUTPUTS),
    "experts": lambda trial: _experts(trial, normalize=False),
    "some experts": lambda trial: _experts(trial, normalize=True, held=slice(2, 4)),
    **_in_8_bits("int8"),
    **_in_8_bits("fp8"),
}


def checks_for(schemes: Collection[str]) -> list[str]:
    """Lists all checks but those of the 8-bit schemes that are not named."""
    return [check for check in CHECKS if (last := check.split()[-1]) in schemes or last not in _8_BIT_TOLERANCES]


def mismatch(kernels: Kernels, sizes: Sizes, check: str, trees: bool = False) -> str | None:
    """Says how the backend differs from the reference in one of `CHECKS`, or returns None if they agree."""
    trials = [
        Trial(backend, sizes, trees) for backend in (kernels, ReferenceKernels(torch.device("cpu"), kernels.dtype))
    ]
    tolerance = max(_TOLERANCES[kernels.dtype], _8_BIT_TOLERANCES.get(check.split()[-1], 0))
    for got, wanted in zip(*(trial.results(CHECKS[check](trial)) for trial in trials), strict=True):
        peak = wanted.abs().max() if wanted.is_floating_point() else 0
        errors = (got - wanted).abs()
        allowed = tolerance * peak
        if check.endswith("fp8") and (errors > allowed).sum() <= _MAX_FLIPPED_SHARE * errors.numel():
            allowed += _ONE_FP8_CODE * peak
        if not errors.max() <= allowed:
            return f"{check} is off by {errors.max():.3g}, where {allowed:.3g} is allowed"
    return None


def mismatches(
    kernels: Kernels, sizes: Sizes, trees: bool = False, schemes: Collection[str] = (), unused: Collection[str] = ()
) -> list[str]:
    """Leaves out the checks with one of the `unused` words in their name, since each costs a compilation."""
    unknown = set(unused).difference(word for check in CHECKS for word in check.split())
    if unknown:
        raise ValueError(f"no check has the word {min(unknown)!r} in its name")
    checks = (check for check in checks_for(schemes) if set(check.split()).isdisjoint(unused))
    return [found for check in checks if (found := mismatch(kernels, sizes, check, trees))]
