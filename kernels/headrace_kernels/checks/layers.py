"""The checks of the kernels that most models need."""

import dataclasses
import functools

import numpy as np
import torch

from headrace_kernels import ops, scoring
from headrace_kernels.scoring import ScoreQuery
from headrace_kernels.trial import FIRST_STEP, LIMITS, Check, StoredAs, Trial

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


def embed_calls(trial: Trial, positions: bool, scheme: str | StoredAs | None = None) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    position_table = trial.weight(LIMITS.length, hidden) if positions else None
    return [ops.Embed(trial.weight(90, hidden, scheme), trial.buffer(hidden), position_table)]


def _embed_past_the_table(trial: Trial, types: bool) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    tables = trial.weight(30, hidden), trial.weight(LIMITS.length, hidden), trial.weight(3, hidden) if types else None
    return [ops.Embed(tables[0], trial.buffer(hidden), tables[1], 1.5, tables[2])]


def _pool(trial: Trial, mode: str) -> list[ops.Op]:
    return [ops.Pool(trial.buffer(trial.sizes.hidden), trial.buffer(trial.sizes.hidden), mode)]


def _norm(trial: Trial, bias: bool, rows: ops.Rows, accumulate: bool = False) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    shift = trial.vector(hidden) if bias else None
    return [ops.Norm(trial.buffer(hidden), trial.buffer(hidden), trial.vector(hidden), shift, 1e-5, rows, accumulate)]


def experts_calls(
    trial: Trial, normalize: bool, scheme: str | StoredAs | None = None, held: slice = slice(0, 5), count: int = 5
) -> list[ops.Op]:
    kernels = trial.kernels
    hidden = min(trial.sizes.hidden, 256)
    inner = 40
    choices = 2
    zeros = functools.partial(torch.zeros, device=kernels.device)
    chosen, shares = (zeros(LIMITS.tokens, choices, dtype=dtype) for dtype in (torch.int32, torch.float32))
    logits = trial.buffer(count, dtype=torch.float32)
    route = ops.Route(logits, chosen, shares, normalize, zeros(count, dtype=torch.int64))
    ups = kernels.stack([trial.weight(2 * inner, hidden, scheme) for _ in range(count)[held]])
    downs = kernels.stack([trial.weight(hidden, inner, scheme) for _ in range(count)[held]])
    wide, active, results = (kernels.buffer(LIMITS.tokens * choices, width) for width in (2 * inner, inner, hidden))
    x = trial.buffer(hidden)
    out = trial.buffer(hidden)
    activation = ops.Activation(wide, active, "silu", gated=True)
    return [route, ops.Experts(x, out, route, ups, downs, activation, results, held.start, not held.start)]


def _varied_experts(
    trial: Trial, in_groups: bool = False, biased: bool = False, weighs_inputs: bool = False
) -> list[ops.Op]:
    route, experts = experts_calls(trial, normalize=not weighs_inputs, held=slice(1, 8), count=9)
    assert isinstance(route, ops.Route)
    assert isinstance(experts, ops.Experts)
    route = dataclasses.replace(route, uses_sigmoid=not biased)
    if in_groups:
        bias = trial.kernels.vector(trial.random(len(route.load), scale=0.2), torch.float32)
        route = dataclasses.replace(route, bias=bias, num_groups=3, num_chosen_groups=2, factor=2.5)
    if biased:
        shapes = ((len(experts.ups), weights[0].outputs) for weights in (experts.ups, experts.downs))
        up_biases, down_biases = (trial.kernels.buffer(*shape).copy_(trial.random(*shape)) for shape in shapes)
        activation = dataclasses.replace(experts.activation, function="clamped_swiglu", limit=1.25, slope=1.7)
        experts = dataclasses.replace(experts, activation=activation, up_biases=up_biases, down_biases=down_biases)
    return [route, dataclasses.replace(experts, route=route, weighs_inputs=weighs_inputs)]


def _experts_with_factors(trial: Trial) -> list[ops.Op]:
    route, experts = _varied_experts(trial, in_groups=True)
    assert isinstance(route, ops.Route)
    assert isinstance(experts, ops.Experts)
    factors = trial.kernels.vector(trial.random(len(route.load)), torch.float32)
    route = dataclasses.replace(route, uses_sigmoid=False, ranks_groups_by_best=True, expert_factors=factors)
    return [route, dataclasses.replace(experts, route=route)]


def linear_calls(
    trial: Trial, bias: bool, accumulate: bool, rows: ops.Rows = ops.Rows.TOKENS, scheme: str | StoredAs | None = None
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
    trial: Trial,
    rope: bool,
    head_norm: bool = False,
    window: ops.Window | None = None,
    scheme: str | None = None,
    rotary_dim: int | None = None,
) -> list[ops.Op]:
    """Each backend has its own layout of the pool, so the KV write is checked by attending to it."""
    sizes = trial.sizes
    kv = trial.paged_kv(scheme)
    qkv = trial.buffer((sizes.num_heads + 2 * sizes.num_kv_heads) * sizes.head_dim)
    rotation = trial.rotation(rotary_dim or sizes.head_dim) if rope else None
    write = ops.RopeWrite(qkv, kv, rotation, trial.vector(2, sizes.head_dim) if head_norm else None, 1e-6)
    if window is not None and window.sinks:
        window = dataclasses.replace(window, rotation=rotation)
    attended = trial.buffer(sizes.num_heads * sizes.head_dim)
    return [write, ops.Attention(qkv, attended, kv, sizes.head_dim**-0.5, window)]


def _varied_attention(trial: Trial, whole: bool = False, bias: bool = False, cap: float = 0.0) -> list[ops.Op]:
    write, attention = _attention(trial, rope=False)
    assert isinstance(attention, ops.Attention)
    biases = trial.random(trial.sizes.num_heads, 2 * LIMITS.length - 1).float().to(trial.kernels.device)
    return [write, dataclasses.replace(attention, whole=whole, bias=biases if bias else None, cap=cap)]


def _attention_within_a_radius(trial: Trial) -> list[ops.Op]:
    write, attention = _attention(trial, rope=True, window=ops.Window(20))
    assert isinstance(attention, ops.Attention)
    return [write, dataclasses.replace(attention, whole=True)]


def _attention_with_lookahead(trial: Trial, window: ops.Window | None) -> list[ops.Op]:
    """The second prompt has an image, whose tokens also take other rows of RoPE's table."""
    image = np.arange(31)
    trial.batch.tables.write("lookahead", FIRST_STEP[0] + 2, image[::-1].copy())
    trial.batch.tables.write("rope_offsets", FIRST_STEP[0] + 2, -(image // 2))
    write, attention = _attention(trial, rope=True, window=window)
    assert isinstance(attention, ops.Attention)
    return [write, dataclasses.replace(attention, looks_ahead=True)]


def _attention_with_partial_rope(trial: Trial, is_interleaved: bool, window: ops.Window) -> list[ops.Op]:
    rotary_dim = trial.sizes.head_dim * 3 // 8 * 2
    write, attention = _attention(trial, rope=True, head_norm=True, window=window, rotary_dim=rotary_dim)
    assert isinstance(write, ops.RopeWrite)
    query_scales = trial.kernels.vector(trial.random(LIMITS.length), torch.float32)
    return [dataclasses.replace(write, is_interleaved=is_interleaved, query_scales=query_scales), attention]


def _attention_with_joint_norms(trial: Trial) -> list[ops.Op]:
    write, attention = _attention(trial, rope=True)
    assert isinstance(write, ops.RopeWrite)
    sizes = trial.sizes
    mean_squares = trial.kernels.buffer(LIMITS.tokens, 2, torch.float32)
    widths = sizes.num_heads * sizes.head_dim, sizes.num_kv_heads * sizes.head_dim
    scales = trial.vector(sizes.num_heads + sizes.num_kv_heads, sizes.head_dim)
    write = dataclasses.replace(write, head_scales=scales, mean_squares=mean_squares)
    return [ops.MeanSquares(write.qkv, mean_squares, *widths, factor=1.5), write, attention]


def _attention_with_learned_sinks(trial: Trial) -> list[ops.Op]:
    write, attention = _attention(trial, rope=False)
    assert isinstance(attention, ops.Attention)
    sink_logits = trial.kernels.vector(trial.random(trial.sizes.num_heads) + 3, torch.float32)
    return [write, dataclasses.replace(attention, sink_logits=sink_logits)]


def _select(trial: Trial, rows: ops.Rows = ops.Rows.TOKENS) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    columns = torch.arange(hidden - 1, -1, -2, dtype=torch.int32).to(trial.kernels.device)
    return [ops.Select(trial.buffer(hidden), trial.buffer(len(columns)), columns, rows)]


def _gather_named_rows(trial: Trial) -> list[ops.Op]:
    hidden = trial.sizes.hidden
    sources = torch.arange(LIMITS.tokens, dtype=torch.int32).flip(0).to(trial.kernels.device)
    return [ops.Gather(trial.buffer(hidden), trial.buffer(hidden), ops.Rows.TOKENS, sources)]


def _sigmoid_gate(trial: Trial, run_length: int) -> list[ops.Op]:
    return [ops.sigmoid_gate(trial.buffer(40)[:, 3:], trial.buffer(37 * run_length))]


def _gated_norm(trial: Trial, gates_first: bool, uses_sigmoid: bool = False) -> list[ops.Op]:
    group_size = trial.sizes.head_dim
    width = 2 * group_size
    gate = trial.buffer(width + 8)[:, 8:]
    return [
        ops.GatedNorm(
            trial.buffer(width),
            gate,
            trial.buffer(width),
            trial.vector(width),
            group_size,
            1e-5,
            gates_first,
            uses_sigmoid,
        )
    ]


def _causal_conv(trial: Trial, taps: int, is_gated: bool) -> list[ops.Op]:
    width = 75
    x, input_gate, output_gate = trial.buffer(3 * width).chunk(3, dim=1)
    conv = ops.CausalConv(x, trial.buffer(width), trial.state((taps - 1) * width), trial.vector(taps, width))
    if is_gated:
        return [dataclasses.replace(conv, input_gate=input_gate, output_gate=output_gate)]
    return [dataclasses.replace(conv, bias=trial.vector(width), uses_silu=True)]


def _recurrence(trial: Trial, is_delta_rule: bool) -> list[ops.Op]:
    num_heads = 2
    key_dim = min(trial.sizes.head_dim, 128)
    value_dim = 70
    num_key_heads = 2 if is_delta_rule else 1
    widths = [num_key_heads * key_dim, num_key_heads * key_dim, num_heads * value_dim]
    queries, keys, values = trial.buffer(sum(widths)).split(widths, dim=1)
    steps, betas = trial.buffer(2 * num_heads).chunk(2, dim=1)
    rates, step_bias, skip = (trial.kernels.vector(trial.random(num_heads), torch.float32) for _ in range(3))
    out = trial.buffer(num_heads * value_dim)
    state = trial.state(num_heads * key_dim * value_dim)
    recurrence = ops.Recurrence(queries, keys, values, steps, out, state, key_dim, -0.1 * rates.abs(), step_bias)
    if is_delta_rule:
        return [dataclasses.replace(recurrence, betas=betas)]
    return [dataclasses.replace(recurrence, skip=skip, step_limits=(0.2, 1.5))]


def _mask(trial: Trial) -> list[ops.Op]:
    """The masks go to the outputs in reverse order. Among their words are some that ban all, and some that ban none."""
    vocabulary = trial.sizes.vocabulary
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (LIMITS.rows, 1 + -(-vocabulary // 32)), np.int32)
    words[:, 1::3] = 0
    words[1::2, 2::3] = -1
    words[:, 0] = np.arange(LIMITS.rows)[::-1]
    logits = trial.buffer(vocabulary, LIMITS.rows, torch.float32)
    return [ops.Mask(logits, torch.from_numpy(words).to(trial.kernels.device))]


def _score(trial: Trial) -> list[ops.Op]:
    """Each output gets one of `_SCORE_QUERIES`. They all name the ids at the start of the buffer."""
    logits, saved_logits = (trial.buffer(trial.sizes.vocabulary, LIMITS.rows, torch.float32) for _ in range(2))
    records = torch.zeros((1 + LIMITS.rows) * _RECORD_WORDS, dtype=torch.int32)
    records[: len(_NAMED_IDS)] = torch.tensor(_NAMED_IDS)
    tasks = [
        (output, (1 + output) * _RECORD_WORDS, 0, len(query.token_ids), *query[:-1])
        for output, query in enumerate(_SCORE_QUERIES)
    ]
    device = trial.kernels.device
    score = ops.Score(logits, saved_logits, torch.tensor(tasks, dtype=torch.int32).to(device), records.to(device))
    return [ops.Sample(logits), score]


def unpack_records(words: torch.Tensor, count: int) -> list[torch.Tensor]:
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


def _in_8_bits(scheme: str) -> dict[str, Check]:
    checks: dict[str, Check] = {
        "embed": lambda trial: embed_calls(trial, positions=True, scheme=scheme),
        "linear": lambda trial: linear_calls(trial, bias=False, accumulate=False, scheme=scheme),
        "linear with residual": lambda trial: linear_calls(trial, bias=True, accumulate=True, scheme=scheme),
        "linear to logits": lambda trial: linear_calls(trial, False, False, ops.Rows.OUTPUTS, scheme),
        "experts": lambda trial: experts_calls(trial, normalize=True, scheme=scheme),
        "attention": lambda trial: _attention(trial, rope=True, scheme=scheme),
        "attention with sinks": lambda trial: _attention(trial, rope=True, window=ops.Window(50, 4), scheme=scheme),
    }
    return {f"{name} in {scheme}": check for name, check in checks.items()}


CHECKS: dict[str, Check] = {
    "embed": lambda trial: embed_calls(trial, positions=False),
    "embed with positions": lambda trial: embed_calls(trial, positions=True),
    "gather": lambda trial: [ops.Gather(trial.buffer(trial.sizes.hidden), trial.buffer(trial.sizes.hidden))],
    "RMSNorm": lambda trial: _norm(trial, bias=False, rows=ops.Rows.TOKENS),
    "RMSNorm of outputs": lambda trial: _norm(trial, bias=False, rows=ops.Rows.OUTPUTS),
    "LayerNorm": lambda trial: _norm(trial, bias=True, rows=ops.Rows.TOKENS),
    "LayerNorm of outputs": lambda trial: _norm(trial, bias=True, rows=ops.Rows.OUTPUTS),
    "linear": lambda trial: linear_calls(trial, bias=False, accumulate=False),
    "linear with bias": lambda trial: linear_calls(trial, bias=True, accumulate=False),
    "linear with residual": lambda trial: linear_calls(trial, bias=True, accumulate=True),
    "linear to logits": lambda trial: linear_calls(trial, bias=False, accumulate=False, rows=ops.Rows.OUTPUTS),
    "gated SiLU": lambda trial: _activation(trial, "silu", gated=True),
    "GELU": lambda trial: _activation(trial, "gelu_tanh", gated=False),
    "attention": lambda trial: _attention(trial, rope=False),
    "attention with RoPE": lambda trial: _attention(trial, rope=True),
    "attention with head norms": lambda trial: _attention(trial, rope=True, head_norm=True),
    "attention in a window": lambda trial: _attention(trial, rope=True, window=ops.Window(40)),
    "attention with sinks": lambda trial: _attention(trial, rope=True, window=ops.Window(50, 4)),
    "attention with sinks and no RoPE": lambda trial: _attention(trial, rope=False, window=ops.Window(70, 35)),
    "attention with partial RoPE": lambda trial: _attention_with_partial_rope(trial, False, ops.Window(50, 4)),
    "attention in chunks": lambda trial: _attention_with_partial_rope(trial, True, ops.Window(40, chunk=48)),
    "attention with joint norms": _attention_with_joint_norms,
    "attention with learned sinks": _attention_with_learned_sinks,
    "gates from columns": _select,
    "gates by value": lambda trial: _sigmoid_gate(trial, run_length=1),
    "gates by head": lambda trial: _sigmoid_gate(trial, run_length=20),
    "recurrent norm, gated before": lambda trial: _gated_norm(trial, gates_first=True),
    "recurrent norm, gated after": lambda trial: _gated_norm(trial, gates_first=False),
    "recurrent norm, gated by a sigmoid": lambda trial: _gated_norm(trial, gates_first=False, uses_sigmoid=True),
    "recurrent convolution": lambda trial: _causal_conv(trial, taps=4, is_gated=False),
    "recurrent convolution, gated": lambda trial: _causal_conv(trial, taps=7, is_gated=True),
    "recurrent delta rule": lambda trial: _recurrence(trial, is_delta_rule=True),
    "recurrent scan": lambda trial: _recurrence(trial, is_delta_rule=False),
    "sampling": lambda trial: [ops.Sample(trial.buffer(trial.sizes.vocabulary, LIMITS.rows, torch.float32))],
    "sampling past the vocabulary": lambda trial: [ops.Sample(trial.buffer(50, LIMITS.rows, torch.float32))],
    "embed for drafts": lambda trial: [
        ops.Embed(trial.weight(90, trial.sizes.hidden), trial.buffer(trial.sizes.hidden), shift=1)
    ],
    "gather for drafts": _gather_named_rows,
    "columns for drafts": lambda trial: _select(trial, ops.Rows.OUTPUTS),
    "sampling for drafts": lambda trial: [ops.Sample(trial.buffer(50, LIMITS.rows, torch.float32), shift=1)],
    "masks": _mask,
    "log-probs": _score,
    "embed with given rows": lambda trial: _embed_past_the_table(trial, types=False),
    "embed with types": lambda trial: _embed_past_the_table(trial, types=True),
    **{f"pooling by {mode}": functools.partial(_pool, mode=mode) for mode in ops.POOLINGS},
    "RMSNorm with residual": lambda trial: _norm(trial, bias=False, rows=ops.Rows.TOKENS, accumulate=True),
    "exact GELU": lambda trial: _activation(trial, "gelu", gated=False),
    "gated ReLU": lambda trial: _activation(trial, "relu", gated=True),
    "squared ReLU": lambda trial: _activation(trial, "relu2", gated=False),
    "soft cap": lambda trial: _activation(trial, "tanh", gated=False, limit=1.5),
    "attention with a cap": lambda trial: _varied_attention(trial, cap=1.5),
    "attention with biases": lambda trial: _varied_attention(trial, bias=True),
    "attention within a radius": _attention_within_a_radius,
    "attention with lookahead": lambda trial: _attention_with_lookahead(trial, None),
    "attention with lookahead in a window": lambda trial: _attention_with_lookahead(trial, ops.Window(40)),
    "attention to all": lambda trial: _varied_attention(trial, whole=True),
    "attention to all with biases": lambda trial: _varied_attention(trial, whole=True, bias=True),
    "experts": lambda trial: experts_calls(trial, normalize=False),
    "some experts": lambda trial: experts_calls(trial, normalize=True, held=slice(2, 4)),
    "experts in groups": lambda trial: _varied_experts(trial, in_groups=True),
    "experts with factors": _experts_with_factors,
    "experts that are clamped": lambda trial: _varied_experts(trial, biased=True),
    "experts of weighted inputs": lambda trial: _varied_experts(trial, weighs_inputs=True),
    **_in_8_bits("int8"),
    **_in_8_bits("fp8"),
}
