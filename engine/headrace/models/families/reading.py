"""Reads the keys that many families' configs share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from headrace.models.families.modules import Routing

T = TypeVar("T")


def longrope_threshold(config: Any) -> int | None:
    """Returns the length past which LongRoPE changes to its long factors, if the model has them."""
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    lengths = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
    return min(lengths, default=None)


def max_rope_positions(config: Any) -> int:
    rope = config.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards switch YaRN on by adding its factor, and leave max_position_embeddings as it was.
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return int(config.max_position_embeddings)


def windows_by_layer(
    config: Any, kind: str = "sliding_attention", size_key: str = "sliding_window"
) -> list[int | None]:
    """Returns the size under `size_key` for each layer of this kind, and None for each layer of full attention."""
    windows = {"full_attention": None}
    if (size := getattr(config, size_key)) is not None:
        windows[kind] = size
    if unknown := sorted(set(config.layer_types) - windows.keys()):
        raise ValueError(f"layer_types has {unknown[0]}, but with this {size_key} may have only {list(windows)}")
    return for_each_layer(config, "layer_types", windows.get)


def is_causal(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    if not isinstance(is_causal, bool):
        raise ValueError(f"is_causal must be true or false, not {is_causal!r}")
    return is_causal


def get_if_declared(config: Any, key: str) -> Any:
    """Returns None for a key that the family's config class lacks, since transformers' layers ignore such a key."""
    return getattr(config, key) if key in config.__dataclass_fields__ else None


def for_each_layer(config: Any, key: str, convert: Callable[[Any], T]) -> list[T]:
    """Reads a list that has an entry for each layer. As in transformers, further entries are ignored."""
    entries = getattr(config, key)[: config.num_hidden_layers]
    if len(entries) < config.num_hidden_layers:
        raise ValueError(f"{key} has {len(entries)} entries, but num_hidden_layers is {config.num_hidden_layers}")
    return [convert(entry) for entry in entries]


def by_layer_type(config: Any, choices: Mapping[str, T], key: str = "layer_types") -> list[T]:
    """Returns for each layer the choice that the list under `key` names."""
    if unknown := sorted(set(getattr(config, key)) - choices.keys()):
        raise ValueError(f"{key} has {unknown[0]}, but may have only {list(choices)}")
    return for_each_layer(config, key, choices.__getitem__)


def grouped_routing(config: Any) -> Routing:
    """Reads the routing that DeepSeek-V3 introduced."""
    return Routing(
        normalizes=config.norm_topk_prob,
        uses_sigmoid=True,
        num_groups=config.n_group,
        num_chosen_groups=config.topk_group,
        factor=config.routed_scaling_factor,
    )
