"""The startup check of a model that runs through transformers' layers.

Such a model is served by packing the tokens of many requests into one sequence, and by replacing its attention with a
paged kernel that knows only a scale, a cap and a window. Each check here tests one thing that this takes for granted.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import eager_mask

from headrace.base.errors import first_line
from headrace.models.families.modules import AttentionSpec, Block, MlpSpec
from headrace.models.families.spec import DecoderSpec, NotNativeError
from headrace.models.transformers_backend.model import ATTENTION_NAME, call_attend, packed_logits

_PROBE_NAME = "headrace_probe"
_PROBE_TOKENS = 12
_LAYER_TYPES = ("full_attention", "sliding_attention")
# The first three are applied, the masks show the effect of the fourth, and the others do not change attention's result.
_KNOWN_SETTINGS = (
    *("scaling", "softcap", "is_causal", "sliding_window"),
    *("dropout", "position_ids", "position_embeddings", "cache_position", "logits_to_keep"),
)

MaskRule = Callable[..., torch.Tensor]
"""Takes indices of the batch, the head, the query and the key, and tells whether the query sees the key."""


def _mask_with_rule(*, mask_function: MaskRule, **arguments: Any) -> torch.Tensor:
    """Makes the mask of eager attention, with the rule attached, so that it can be asked about any other position."""
    arguments["allow_is_bidirectional_skip"] = False
    mask: Any = eager_mask(mask_function=mask_function, **arguments)
    mask.headrace_rule = mask_function
    mask.headrace_original = mask.clone()
    return torch.as_tensor(mask)


AttentionInterface.register(_PROBE_NAME, call_attend)
AttentionMaskInterface.register(_PROBE_NAME, _mask_with_rule)


@dataclass(frozen=True)
class _AttentionCall:
    """What one call of attention asks for."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    cap: float
    window: int | None

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Computes what the paged kernel would. The queries are those of the last tokens."""
        # bfloat16 is rounded where eager attention rounds it, since a deep model would magnify the difference.
        dtype = torch.bfloat16 if queries.dtype == torch.bfloat16 else torch.float32
        group = self.num_heads // self.num_kv_heads
        keys = keys.to(dtype).repeat_interleave(group, 1)
        values = values.to(dtype).repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", queries.to(dtype), keys) * self.scale
        if self.cap:
            scores = (scores / self.cap).tanh() * self.cap
        visible = _visible(torch.arange(len(keys) - len(queries), len(keys))[:, None], len(keys), self.window)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, torch.float32).to(dtype)
        return torch.einsum("hqk,khd->qhd", weights, values).to(queries.dtype)


def _visible(queries: torch.Tensor, length: int, window: int | None) -> torch.Tensor:
    distances = queries - torch.arange(length)
    return (distances >= 0) & (distances < (window or length))


@torch.no_grad()
def describe_module(module: Any) -> DecoderSpec:
    """Leaves the module set to Headrace's attention, or raises `NotNativeError` with the reason why it cannot be."""
    try:
        return _describe(module)
    except (NotNativeError, MemoryError):
        raise
    except Exception as error:  # The model's code may fail in any way when it is called as Headrace calls it.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise NotNativeError(f"its layers do not run on Headrace's attention ({cause})") from error


def _describe(module: Any) -> DecoderSpec:
    config = module.config.get_text_config()
    embedding = module.get_input_embeddings().weight
    layer_types = getattr(config, "layer_types", None) or ()
    if unknown := sorted(set(layer_types).difference(_LAYER_TYPES)):
        raise NotNativeError(f"it has layers of the type {unknown[0]}")
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not context:
        raise NotNativeError("its config has no max_position_embeddings")
    ids = probe_ids(len(embedding), getattr(config, "pad_token_id", None))

    module.set_attn_implementation("eager")
    wanted = module(input_ids=ids[None], use_cache=False).logits[0]
    numbered = module(input_ids=ids[None], position_ids=torch.arange(len(ids))[None], use_cache=False).logits[0]
    if not is_close(numbered, wanted, exact_tolerance(module)):
        raise NotNativeError("it does not number its positions from 0")
    module.set_attn_implementation(_PROBE_NAME)
    layers = _observe_layers(module, ids, context)
    if not layers:
        raise NotNativeError("it does not use transformers' attention interface")
    first = layers[0]
    shapes = {(layer.num_heads, layer.num_kv_heads, layer.head_dim, layer.cap) for layer in layers}
    if len(shapes) > 1 or first.head_dim % 2:
        raise NotNativeError("its layers' heads differ, or have an odd size")
    if layer_types and len(layer_types) != len(layers):
        raise NotNativeError("its layers do not attend once each")
    _check_cache_windows(module.config, layers, context)

    module.set_attn_implementation(ATTENTION_NAME)
    _check_chunks(module, ids, layers, wanted)
    _check_isolation(module, ids, layers, context)
    _check_ends(module, ids, layers)
    intermediate = getattr(config, "intermediate_size", None)
    # The MLP stands for all that the module computes by itself, in estimates of memory.
    mlp = MlpSpec(intermediate if isinstance(intermediate, int) else 4 * embedding.shape[1], "transformers'")
    return DecoderSpec(
        vocab_size=min(len(embedding), wanted.shape[1]),
        hidden_size=embedding.shape[1],
        layers=tuple((Block(AttentionSpec(**vars(layer))), Block(mlp)) for layer in layers),
        max_positions=context,
        norm_eps=0.0,
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
    )


def probe_ids(vocab_size: int, pad_token_id: int | None) -> torch.Tensor:
    """The text has a padding token in its middle, since some models mask those or do not count them."""
    ids = (torch.arange(_PROBE_TOKENS) * 7 + 11) % vocab_size
    if pad_token_id is not None and 0 <= pad_token_id < vocab_size:
        ids[3] = pad_token_id
    return ids


def _observe_layers(module: Any, ids: torch.Tensor, context: int) -> list[_AttentionCall]:
    """Runs the model with its own masks, and notes what each call of attention asks for."""
    layers: list[_AttentionCall] = []
    windows: dict[MaskRule, int | None] = {}

    def attend(
        queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: Any, **settings: Any
    ) -> torch.Tensor:
        _check_settings(settings)
        if keys.shape != values.shape or len(keys) != len(ids):
            raise NotNativeError("its keys and values differ in size, or are not one for each token")
        rule = getattr(mask, "headrace_rule", None)
        if rule is None or not torch.equal(mask, mask.headrace_original):
            raise NotNativeError("it builds or changes its attention mask itself")
        if rule not in windows:
            windows[rule] = _window_of(rule, context)
        _, heads, head_dim = queries.shape
        scale = settings.get("scaling")
        scale = head_dim**-0.5 if scale is None else scale
        layers.append(
            _AttentionCall(heads, keys.shape[1], head_dim, scale, settings.get("softcap") or 0.0, windows[rule])
        )
        return layers[-1].attend(queries, keys, values)

    packed_logits(module, ids, torch.arange(len(ids)), attend, torch.arange(len(ids)))
    return layers


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("s_aux") is not None:
        raise NotNativeError("its attention has learned sinks")
    if settings.get("is_causal") is False:
        raise NotNativeError("its attention is not causal")
    for name, value in settings.items():
        # Flags such as use_cache and output_attentions are passed down through every layer.
        if name not in _KNOWN_SETTINGS and value is not None and not isinstance(value, bool):
            raise NotNativeError(f"its attention takes {name}, which Headrace's does not")


def _window_of(rule: MaskRule, context: int) -> int | None:
    """Asks a mask's rule about positions up to the end of the context, which no short text would reach."""
    zero = torch.zeros((), dtype=torch.long)
    keys = torch.arange(context)

    def row(query: int) -> torch.Tensor:
        return rule(zero, zero, torch.tensor(query), keys).expand(context)

    width = int(row(context - 1).sum())
    for query in (0, 1, width - 1, width, width + 1, context // 2, context - 2, context - 1):
        if 0 <= query < context and not torch.equal(row(query), _visible(torch.tensor(query), context, width)):
            raise NotNativeError("its attention mask is neither causal nor a causal sliding window")
    return width if width < context else None


class UnreliableCacheError(NotNativeError):
    """transformers' own cache for the model changes its answers, in a way that a short text does not show."""


def _check_cache_windows(config: Any, layers: list[_AttentionCall], context: int) -> None:
    """transformers' cache forgets by the config. If the masks do not, its answers depend on how a text is chunked."""
    for layer, cached in zip(layers, DynamicCache(config=config).layers, strict=False):
        kept = getattr(cached, "sliding_window", None) or context
        if kept < (layer.window or context):
            raise UnreliableCacheError(
                f"transformers applies its sliding_window of {kept} to its cache, but not to its masks"
            )


def exact_tolerance(module: Any) -> float:
    """Returns the tolerance for two passes that do the same arithmetic, though perhaps not in the same order."""
    return 1e-4 if module.dtype == torch.float32 else 0.01


def is_close(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    """Compares the median token, since rounding may send a few tokens to other experts."""
    wanted = wanted.float().flatten(1)
    errors = (got.float().flatten(1) - wanted).norm(dim=1)
    spreads = (wanted - wanted.mean(1, keepdim=True)).norm(dim=1)
    return bool((errors - tolerance * spreads).median() <= 0)


def _check_chunks(module: Any, ids: torch.Tensor, layers: list[_AttentionCall], wanted: torch.Tensor) -> None:
    """A text in two chunks, with only keys and values carried between them, must give the model's own logits."""
    cached_keys: list[list[torch.Tensor]] = [[] for _ in layers]
    cached_values: list[list[torch.Tensor]] = [[] for _ in layers]
    calls = 0

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **_: Any) -> torch.Tensor:
        nonlocal calls
        index = calls % len(layers)
        calls += 1
        cached_keys[index].append(keys)
        cached_values[index].append(values)
        return layers[index].attend(queries, torch.cat(cached_keys[index]), torch.cat(cached_values[index]))

    first, second = torch.arange(len(ids)).chunk(2)
    packed_logits(module, ids[first], first, attend, torch.arange(len(first)))
    got = packed_logits(module, ids[second], second, attend, torch.arange(len(second)))
    tolerance = 2e-3 if module.dtype == torch.float32 else 0.08
    if calls != 2 * len(layers) or not is_close(got, wanted[second], tolerance):
        raise NotNativeError("its attention is not standard, or it keeps more than keys and values")


class _LongCache(DynamicCache):
    """Claims to hold many tokens, and stores nothing."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states


def _check_isolation(module: Any, ids: torch.Tensor, layers: list[_AttentionCall], context: int) -> None:
    """Outside attention, a token's result may depend on nothing but its id and its position id.

    The second pass has the tokens in reverse, behind a long cache, and is given the first pass's results of attention.
    Both do the same arithmetic, so this sees effects that the rounding in `_check_chunks` would hide.
    """
    results: list[torch.Tensor] = []
    inputs: list[torch.Tensor] = []
    reversed_inputs: list[torch.Tensor] = []

    def record(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **_: Any) -> torch.Tensor:
        inputs.extend([queries, keys, values])
        results.append(layers[len(results)].attend(queries, keys, values))
        return results[-1].clone()

    def replay(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **_: Any) -> torch.Tensor:
        reversed_inputs.extend([queries, keys, values])
        return results.pop(0).flip(0)

    order = torch.arange(len(ids))
    inputs.append(packed_logits(module, ids, order, record, order))
    # Later versions of transformers have renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    cache = {cache_name: _LongCache(max(context - len(ids), 0))}
    reversed_inputs.append(packed_logits(module, ids.flip(0), order.flip(0), replay, order, **cache))
    for got, wanted in zip(reversed_inputs, inputs, strict=True):
        if not is_close(got.flip(0), wanted, exact_tolerance(module)):
            raise NotNativeError("its tokens depend on their neighbors or on the cache's length outside attention")


def _check_ends(module: Any, ids: torch.Tensor, layers: list[_AttentionCall]) -> None:
    """Requests bring embeddings in at the input embedding, and take hidden states out before the head."""
    embedding = module.get_input_embeddings()
    remaining = iter(layers)
    shapes: list[tuple[int, ...]] = []

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **_: Any) -> torch.Tensor:
        return next(remaining).attend(queries, keys, values)

    with (
        embedding.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape))),
        module.get_output_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape))),
    ):
        logits = packed_logits(module, ids, torch.arange(len(ids)), attend, torch.tensor([1, 4]))
    hidden = embedding.weight.shape[1]
    if len(logits) != 2 or shapes != [(1, len(ids), hidden), (1, 2, hidden)]:
        raise NotNativeError("its input table or its head is not standard")
