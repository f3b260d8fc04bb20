"""The startup check of a model that keeps a cache of its own: how it can go on from that, and how large that gets."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from headrace.base.errors import first_line
from headrace.models.families.modules import AttentionSpec, Block, MlpSpec
from headrace.models.families.spec import DecoderSpec, NotNativeError, OwnCache, Stepping
from headrace.models.transformers_backend.own_cache import SequenceCache, Stepper
from headrace.models.transformers_backend.probing import exact_tolerance, is_close, probe_ids

_STEPPINGS = (
    Stepping("chunks"),
    Stepping("chunks", passes_positions=True),
    Stepping("tokens"),
    Stepping("tokens", passes_positions=True),
    Stepping("none"),
)
"""These are tried in order, from the fastest."""
_TOLERANCE = 1e-3
_DEFAULT_LENGTHS = {"chunks": 8192, "tokens": 2048, "none": 2048}
"""Memory is kept for a whole context in each row of the batch, and without chunks, attention's grows by its square."""
_UNLIMITED_POSITIONS = 2**20
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_MEASURED_LENGTHS = (8, 16)
NO_ATTENTION = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=2, scale=1.0)
"""The scheduler counts tokens in KV blocks. These are the smallest there can be, and nothing is written to them."""


@torch.no_grad()
def describe_with_own_cache(module: Any, trusts_cache: bool) -> DecoderSpec:
    """Raises `NotNativeError` if the module cannot generate. Without `trusts_cache`, its cache is not used.

    The check runs in float32, since the rounding of 16 bits would hide a cache that loses a part of its state.
    """
    stored_dtypes = [(tensor, tensor.dtype) for tensor in module.parameters()]
    module.float()
    try:
        spec = _describe(module, trusts_cache)
    except (NotNativeError, MemoryError):
        raise
    except Exception as error:  # The model's code may fail in any way.
        raise NotNativeError(f"it does not run on token ids alone ({first_line(error)})") from error
    for parameter, dtype in stored_dtypes:
        parameter.data = parameter.data.to(dtype)
    assert spec.own_cache is not None
    try:
        _cache_bytes(Stepper(module, spec.own_cache.stepping), torch.arange(2), max(_MEASURED_LENGTHS))
    except RuntimeError:
        module.float()  # Some of transformers' models mix float32 tensors of their own with the weights.
    return spec


def _describe(module: Any, trusts_cache: bool) -> DecoderSpec:
    config = module.config.get_text_config()
    embedding = module.get_input_embeddings().weight
    ids = probe_ids(len(embedding), getattr(config, "pad_token_id", None))
    half = len(ids) // 2
    module.set_attn_implementation("eager")
    wanted = module(input_ids=ids[None], use_cache=False).logits[0]
    changed = module(input_ids=torch.cat([ids[:half], ids[:half].flip(0)])[None], use_cache=False).logits[0]
    if len(wanted) != len(ids) or not is_close(changed[:half], wanted[:half], exact_tolerance(module)):
        raise NotNativeError("its tokens see later ones")

    steppings = _STEPPINGS if trusts_cache else _STEPPINGS[-1:]
    stepping = next((way for way in steppings if _continues(Stepper(module, way), ids, wanted)), None)
    if stepping is None:
        raise NotNativeError("its logits depend on the length of the text")
    mode = stepping.mode
    short, long = (_cache_bytes(Stepper(module, stepping), ids, length) for length in _MEASURED_LENGTHS)
    token_bytes = max(long - short, 0) // (_MEASURED_LENGTHS[1] - _MEASURED_LENGTHS[0])
    attends = token_bytes > 0 or mode == "none"
    num_heads = getattr(config, "num_attention_heads", 1) if attends else 0
    intermediate_size = getattr(config, "intermediate_size", None)
    mlp = MlpSpec(intermediate_size if isinstance(intermediate_size, int) else 4 * embedding.shape[1], "transformers'")
    max_positions = context_length(module, config)
    return DecoderSpec(
        vocab_size=min(len(embedding), wanted.shape[1]),
        hidden_size=embedding.shape[1],
        layers=((Block(NO_ATTENTION), Block(mlp)),),
        max_positions=max_positions,
        default_length=min(max_positions, _DEFAULT_LENGTHS[mode]),
        norm_eps=0.0,
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        own_cache=OwnCache(stepping, long, token_bytes, num_heads, module.num_parameters()),
    )


def _continues(stepper: Stepper, ids: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether a text in two chunks and some single tokens gives the logits of the whole.

    In between, another text runs and the cache is copied, since the module itself must remember nothing.
    """
    state = SequenceCache()
    third = len(ids) // 3
    try:
        chunks = [stepper.advance(state, ids[:end], third) for end in (third, 2 * third)]
        stepper.advance(SequenceCache(), ids.flip(0), 1)
        state = copy.deepcopy(state)
        singles = [stepper.advance(state, ids[: end + 1], 1) for end in range(2 * third, 3 * third)]
        parts = [*chunks, torch.cat([single for single in singles if single is not None])]
    except MemoryError:
        raise
    except Exception:  # The model's code may fail in any way when it is called with a cache.
        return False
    pairs = zip(parts, wanted.split(third), strict=False)
    return all(got is not None and is_close(got, expected, _TOLERANCE) for got, expected in pairs)


def _cache_bytes(stepper: Stepper, ids: torch.Tensor, length: int) -> int:
    """Returns the size of the cache after so many tokens, if all its values were float32."""
    state = SequenceCache()
    stepper.advance(state, ids.repeat(length)[:length], 1)
    return 4 * sum(tensor.numel() for tensor in _tensors_in(state.cache, set()))


def _tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member, seen)
    else:
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for member in members.values():
            yield from _tensors_in(member, seen)


def context_length(module: Any, config: Any) -> int:
    """RoBERTa and its kin number their positions from after the padding token's id."""
    context = next(filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS)), _UNLIMITED_POSITIONS)
    tables = (part for name, part in module.named_modules() if name.endswith("position_embeddings"))
    padding_ids = [table.padding_idx for table in tables if getattr(table, "padding_idx", None) is not None]
    return int(context if context > 0 else _UNLIMITED_POSITIONS) - 1 - max(padding_ids, default=-1)
