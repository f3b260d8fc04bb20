"""Refuses a layout that does not divide the model."""

from collections.abc import Callable

from headrace.config import ExecutorConfig
from headrace.errors import StartupError
from headrace.models.spec import DecoderSpec


def check_sizes(config: ExecutorConfig, spec: DecoderSpec) -> None:
    stacks, mixture = [spec, *filter(None, [spec.encoder])], spec.mixture
    facts = f"{spec.query_heads} heads, {spec.kv_heads} KV heads and "
    facts += f"{mixture.experts} experts" if mixture else f"an MLP of {spec.intermediate}"
    _require("tensor_parallel", config, facts, spec.query_heads, lambda size: all(_splits(one, size) for one in stacks))
    _require("pipeline_parallel", config, f"{spec.layers} layers", spec.layers, lambda size: True)
    if config.expert_parallel:
        if mixture is None:
            raise StartupError("expert_parallel cannot be applied to a model without experts of Headrace's own")
        count = mixture.experts
        _require("data_parallel", config, f"{count} experts", count, lambda size: count % size == 0)


def _splits(spec: DecoderSpec, size: int) -> bool:
    mixture = spec.mixture
    has_mlps = mixture is None or len(mixture.layers) < spec.layers
    widths = spec.query_heads, spec.intermediate * has_mlps, mixture.experts if mixture else 0
    return not any(width % size for width in widths) and not (spec.kv_heads % size and size % spec.kv_heads)


def _require(name: str, config: ExecutorConfig, facts: str, most: int, divides: Callable[[int], bool]) -> None:
    if (size := getattr(config, name)) > most or not divides(size):
        sizes = [one for one in range(1, most + 1) if divides(one)]
        listed = f"1 to {most}" if len(sizes) == most > 2 else ", ".join(map(str, sizes))
        raise StartupError(f"{name} is {size}, which does not divide a model with {facts}; these do: {listed}")
